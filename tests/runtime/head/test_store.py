"""The head's store: what earlier releases wrote opens whole, and what cannot be read is left alone."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import actors
import runtime
from runtime._needs import Grant, Needs
from runtime.head._database import SCHEMA_VERSION
from runtime.head._store import Store
from runtime.jobs._records import JobRecord, JobStatus, Output


def write(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


async def test_schema_1_opens_whole(supervisor, tmp_path):
    write(tmp_path / "store", Path(__file__).with_name("schema_1.sql").read_text())
    store = await supervisor.spawn(Store, tmp_path / "store")
    [actor] = await store.read_actors()
    assert (actor.spec.name, actor.spec.restart, actor.incarnation) == ("counter", "permanent", 2)
    assert actor.spec.needs == Needs({"GPU": 1}, {"zone": "a"})
    assert actor.grant == Grant("node", (1,))
    assert await store.read_names() == [("counter", 2)]
    [deployment] = await store.read_deployments()
    assert (deployment.name, deployment.replicas) == ("model", runtime.Autoscale(0, 3, 2))
    assert deployment.exposure.route == "/model"
    # Or an upgrade would restart every replica.
    assert deployment.revision == "0d2b815d"
    assert (await store.read_code(deployment.program.code.bundle)).files == {"app.py": b"pass\n"}


@pytest.mark.parametrize("kind", ["newer", "damaged"])
async def test_a_store_that_cannot_be_read_is_refused_and_untouched(supervisor, tmp_path, kind):
    path = tmp_path / "store"
    write(path, f"CREATE TABLE future (x); PRAGMA user_version = {SCHEMA_VERSION + 1}")
    if kind == "damaged":
        path.write_bytes(b"x" * 100 + path.read_bytes()[100:])
    before = path.read_bytes()
    with pytest.raises(actors.SpawnFailed, match="upgrade" if kind == "newer" else "damaged"):
        await supervisor.spawn(Store, path)
    assert path.read_bytes() == before


async def test_schema_1_gains_the_tables_for_jobs_once(supervisor, tmp_path):
    write(tmp_path / "store", Path(__file__).with_name("schema_1.sql").read_text())
    record = JobRecord(JobStatus("a", ["true"], 1.0), None)
    store = await supervisor.spawn(Store, tmp_path / "store")
    await store.put_job(record)
    await store.add_job_output("a", Output(0, b"hello"), 100)
    await actors.stop(store)
    store = await supervisor.spawn(Store, tmp_path / "store")
    assert await store.read_jobs() == [(record, 5)]
    assert len(await store.read_actors()) == 1


async def test_a_jobs_output_is_read_up_to_a_gap_and_loses_its_start(supervisor, tmp_path):
    store = await supervisor.spawn(Store, tmp_path / "store")
    for offset, data in (0, b"old"), (3, b"abc"), (6, b"def"), (12, b"xyz"):
        await store.add_job_output("a", Output(offset, data), 12)
    assert await store.read_job_output("a", 0, 100) == Output(3, b"abcdef")
    assert await store.read_job_output("a", 4, 1) == Output(4, b"bc")
    assert await store.read_job_output("a", 9, 100) == Output(12, b"xyz")
    assert await store.read_job_output("a", 15, 100) == Output(15, b"")
