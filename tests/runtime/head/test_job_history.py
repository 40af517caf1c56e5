"""The head's actor for jobs, with a real store and a directory whose runners the test plays."""

import random
from types import SimpleNamespace

import pytest
import trio

import actors
from actors.wire import unwrap_actor_errors
from runtime.head import _jobs
from runtime.model._bundle import CodePath
from runtime.model._jobs import JobRecord, JobStatus, Output
from runtime.model._specs import Exit, Program
from tests.runtime.head.storage.stores import spawn_store

RUNNER = Program("Runner", CodePath("module", "Runner", None), None, 1.0)


class FakeDirectory:
    """The directory and the leases. Like a new head's, it knows of no runner from before."""

    def __init__(self):
        self.ends = {}

    async def overview(self):
        return []

    clients = overview

    async def begin(self, spec):
        self.ends[spec.id] = trio.Event()

    async def wait_exit(self, id):
        if id in self.ends:
            await self.ends[id].wait()
        return Exit(actors.ProcessExited())


@pytest.fixture
async def store(supervisor, tmp_path):
    return await spawn_store(supervisor, tmp_path / "store")


async def start(supervisor, store):
    directory = FakeDirectory()
    endpoint = SimpleNamespace(actor_host=SimpleNamespace(random=random.Random(0)))
    head = SimpleNamespace(endpoint=endpoint, store=store, leases=directory)
    return await supervisor.spawn(_jobs.Jobs, head, directory), directory


async def begin(jobs, id):
    await jobs.submit(JobRecord(JobStatus(id, ["x"], 0.0), RUNNER))
    await jobs.begin(f"{id}-1", "node")


async def test_history_is_bounded_by_count_and_by_bytes(supervisor, store, monkeypatch):
    monkeypatch.setattr(_jobs, "HISTORY_JOBS", 2)
    monkeypatch.setattr(_jobs, "HISTORY_BYTES", 10)
    jobs, directory = await start(supervisor, store)
    await begin(jobs, "running")
    kept = []
    for id, size in ("a", 1), ("b", 1), ("c", 1), ("d", 10):
        await begin(jobs, id)
        await jobs.report_output(f"{id}-1", Output(0, b"x" * size))
        directory.ends[f"{id}-1"].set()
        await jobs.wait_ended(id)
        kept.append("".join(each.id for each in (await jobs.listing())[1:]))
    assert kept == ["a", "ab", "bc", "d"]
    assert [(record.status.id, record.runner) for record, _ in await store.read_jobs()] == [
        ("running", RUNNER),
        ("d", None),
    ]
    assert (await store.read_job_output("c", 0, 100)).data == b""


async def test_repeated_reports_count_once_and_a_former_runners_not_at_all(supervisor, store):
    jobs, _ = await start(supervisor, store)
    for _ in range(2):
        await begin(jobs, "a")
        await jobs.report_output("a-1", Output(0, b"once"))
    await jobs.report_output("a-0", Output(4, b"stale"))
    await jobs.report_exit("a-0", 0)
    assert await jobs.begin("a-0", "node") is None
    assert await jobs.read_output("a", 0, False) == Output(0, b"once")
    assert [each.exit_code for each in await jobs.listing()] == [None]


async def test_a_head_that_died_between_the_exit_and_the_verdict_does_not_run_it_again(supervisor, store):
    jobs, _ = await start(supervisor, store)
    await begin(jobs, "a")
    await jobs.report_exit("a-1", 0)
    await actors.stop(jobs)
    jobs, directory = await start(supervisor, store)
    assert (await jobs.wait_ended("a")).state == "succeeded"
    assert not directory.ends


async def test_limits_and_unknown_ids(supervisor, store, monkeypatch):
    monkeypatch.setattr(_jobs, "MAX_UNFINISHED", 2)
    jobs, _ = await start(supervisor, store)
    await begin(jobs, "ab")
    await begin(jobs, "ac")
    with pytest.raises(actors.Overloaded), unwrap_actor_errors():
        await begin(jobs, "ad")
    for id, problem in ("a", "several jobs"), ("b", "no job"), ("", "no job"):
        with pytest.raises(actors.ActorNotFound, match=problem), unwrap_actor_errors():
            await jobs.status(id)
