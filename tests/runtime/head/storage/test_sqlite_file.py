"""The head's store: what earlier releases wrote opens whole, and what cannot be read is left alone."""

import errno
import shutil
import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import trio

import actors
import runtime
from runtime.head.storage._store import Store
from runtime.model._bundle import bundle_of
from runtime.model._jobs import JobRecord, JobStatus, Output
from runtime.model._needs import Grant, Needs
from runtime.store._head_schema import HEAD_STORE
from tests.runtime.head.storage.stores import setup_of, spawn_store
from tests.runtime.store.test_sqlite import connections

__all__ = ["connections"]


def write(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


async def test_schema_1_opens_whole(supervisor, tmp_path):
    write(tmp_path / "store", Path(__file__).with_name("schema_1.sql").read_text())
    store = await spawn_store(supervisor, tmp_path / "store")
    [actor] = await store.read_actors()
    assert (actor.spec.name, actor.spec.restart, actor.incarnation) == ("counter", "permanent", 2)
    assert actor.spec.needs == Needs({"GPU": 1}, {"zone": "a"})
    assert actor.grant == Grant("node", (1,))
    assert await store.read_names() == [("counter", 2)]
    [deployment] = [each.current for each in await store.read_deployments()]
    assert (deployment.name, deployment.replicas) == ("model", runtime.Autoscale(0, 3, 2))
    assert deployment.exposure.route == "/model"
    # Or an upgrade would restart every replica.
    assert deployment.revision == "0d2b815d"
    assert (await store.read_code(deployment.program.code.bundle)).files == {"app.py": b"pass\n"}


def overwrite(path, offset):
    data = path.read_bytes()
    path.write_bytes(data[:offset] + b"x" * 100 + data[offset + 100 :])


def write_and_die(path, script):
    """As a killed head does, leave the write in the log."""
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"PRAGMA journal_mode = WAL; {script}")
        files = {file: file.read_bytes() for file in path.parent.iterdir()}
    for file, data in files.items():
        file.write_bytes(data)


NEWER = f"PRAGMA user_version = {len(HEAD_STORE.migrations) + 1}"
HARMS = {
    "newer": lambda path: write(path, NEWER),
    "newer, in its log": lambda path: write_and_die(path, NEWER),
    "header": lambda path: overwrite(path, 0),
    "page": lambda path: overwrite(path, 4096),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:6000]),
    "emptied, beside its log": lambda path: (write_and_die(path, "DELETE FROM names"), path.write_bytes(b"")),
    "row": lambda path: write(path, "UPDATE specs SET spec = x'c1'"),
    "row, in its log": lambda path: write_and_die(path, "UPDATE deployments SET spec = 'text'"),
    "lost row": lambda path: write(path, "DELETE FROM specs"),
    "lost table": lambda path: write(path, "DROP TABLE code"),
    "another program's": lambda path: (path.unlink(), write(path, "CREATE TABLE theirs (x)")),
}


@pytest.mark.parametrize("harm", HARMS)
async def test_a_store_that_cannot_be_read_is_refused_and_untouched(supervisor, tmp_path, harm):
    path = tmp_path / "store"
    write(path, Path(__file__).with_name("schema_1.sql").read_text())
    HARMS[harm](path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(actors.SpawnFailed, match="upgrade" if "newer" in harm else "damaged.*move it away"):
        await spawn_store(supervisor, path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


async def test_a_full_disk_is_not_blamed_on_the_store(supervisor, tmp_path, monkeypatch):
    def copy(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    await actors.stop(await spawn_store(supervisor, tmp_path / "store"))
    monkeypatch.setattr(shutil, "copyfile", copy)
    with pytest.raises(actors.SpawnFailed, match="its disk is full; make room"):
        await spawn_store(supervisor, tmp_path / "store")


async def test_a_full_disk_fails_new_work_and_delays_the_rest(supervisor, tmp_path, connections):
    store = await supervisor.spawn(Store, replace(setup_of(tmp_path / "store"), syncs=True))
    assert connections[-1].execute("PRAGMA synchronous").fetchone() == (2,), "each commit is synced"
    connections[-1].execute("PRAGMA max_page_count = 1")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.add_job_output, "job", output := Output(0, bytes(100_000)), 2**20)
        with pytest.raises(actors.RemoteError, match="cannot write to its store: the disk .* is full; make"):
            await store.put_code(bundle_of({"big": bytes(100_000)}))
        assert await store.read_job_output("job", 0, 1) == Output(0, b"")
        assert nursery.child_tasks, "it was acknowledged"
        connections[-1].execute("PRAGMA max_page_count = 100000")
    assert await store.read_job_output("job", 0, 1) == output


async def test_each_epoch_is_above_the_last_even_if_the_clock_is_set_back(supervisor, tmp_path, monkeypatch):
    store = await spawn_store(supervisor, tmp_path / "store")
    first = await store.begin_epoch()
    monkeypatch.setattr(time, "time", lambda: first + 10)
    assert await (await spawn_store(supervisor, tmp_path / "afresh")).begin_epoch() > first
    monkeypatch.setattr(time, "time", lambda: 0)
    assert await store.begin_epoch() == first + 1


async def test_schema_1_gains_the_tables_for_jobs_once(supervisor, tmp_path):
    write(tmp_path / "store", Path(__file__).with_name("schema_1.sql").read_text())
    record = JobRecord(JobStatus("a", ["true"], 1.0), None)
    store = await spawn_store(supervisor, tmp_path / "store")
    await store.put_job(record)
    await store.add_job_output("a", Output(0, b"hello"), 100)
    await actors.stop(store)
    store = await spawn_store(supervisor, tmp_path / "store")
    assert await store.read_jobs() == [(record, 5)]
    assert len(await store.read_actors()) == 1
