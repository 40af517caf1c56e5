"""What a supervisor, and the log, say about actors."""

from contextlib import asynccontextmanager

import pytest
import trio

import actors
from actors.wire import ActorHost, use_actor_host
from tests.actors.local.cast import Worker, end


async def test_names_are_unique_and_their_incarnations_only_rise(log, begin, clock):
    async with actors.open_supervisor() as supervisor:

        async def spawn():
            return await supervisor.spawn(Worker, log, "a", name="a")

        starting = await begin(spawn)
        with pytest.raises(actors.NameTaken):
            await spawn()
        first = await starting.result()
        await actors.kill(first)
        with pytest.raises(actors.NameTaken):
            await spawn()
        assert (await actors.info(first)).incarnation == 2
        await actors.stop(first)
        second = await spawn()
        assert (await actors.info(second)).incarnation == 3
        with pytest.raises(actors.ActorDied):
            await first.ping()


async def test_children(log, clock):
    async with actors.open_supervisor() as supervisor:
        named = await supervisor.spawn(Worker, log, "a", name="a")
        unnamed = await supervisor.spawn(Worker, log, "b", restart="transient")
        await actors.kill(named)
        assert supervisor.children() == [
            actors.ChildInfo("a", named, "permanent", 1, running=False),
            actors.ChildInfo(None, unnamed, "transient", 1, running=True),
        ]
        await named.ping()
        assert supervisor.children()[0] == actors.ChildInfo("a", named, "permanent", 2, running=True)
    assert supervisor.children() == []


async def test_events_tell_the_story_and_end_with_the_block(log, nursery, clock):
    async def collect(task_status):
        async with supervisor.events() as events:
            task_status.started()
            seen.extend([event async for event in events])
        collected.set()

    seen, collected = [], trio.Event()
    async with actors.open_supervisor() as supervisor:
        await nursery.start(collect)
        worker = await supervisor.spawn(Worker, log, "a", name="a")
        await actors.kill(worker)
        await worker.ping()
    await collected.wait()
    assert seen == [
        actors.SupervisorEvent("started", "a", worker, 1),
        actors.SupervisorEvent("died", "a", worker, 1, actors.Killed()),
        actors.SupervisorEvent("restarted", "a", worker, 2),
        actors.SupervisorEvent("died", "a", worker, 2, actors.Stopped("supervisor")),
    ]


async def test_unread_events_are_bounded(log, clock, monkeypatch):
    monkeypatch.setattr("actors._local.supervisor._MAX_UNREAD_EVENTS", 2)
    async with actors.open_supervisor() as supervisor, supervisor.events() as events:
        for name in "abc":
            await supervisor.spawn(Worker, log, name, name=name)
        assert [(await anext(events)).name for _ in range(2)] == ["a", "b"]
        with pytest.raises(actors.Overloaded):
            await anext(events)


async def test_crash_is_logged_with_its_exception(log, clock, caplog):
    async with actors.open_supervisor() as supervisor:
        await end(await supervisor.spawn(Worker, log, "a", name="a"), "crash")
    [record] = caplog.records
    assert (record.getMessage(), str(record.exc_info[1])) == ("Worker(a) crashed", "a failed")


class Untidy(actors.Actor):
    @asynccontextmanager
    async def lifespan(self):
        yield
        raise OSError("in the tear-down")

    async def fail_when_cancelled(self):
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("in the clean-up")

    async def stall(self):
        with trio.move_on_after(40, shield=True):
            await trio.sleep_forever()


async def test_errors_that_nobody_waits_for_are_logged(log, clock, caplog):
    async with actors.open_supervisor() as supervisor:
        untidy = await supervisor.spawn(Untidy)
        with trio.move_on_after(1):
            await untidy.fail_when_cancelled()
    assert actors.count_unclaimed_errors() == 1
    assert [str(record.exc_info[1]) for record in caplog.records] == ["in the clean-up", "in the tear-down"]


async def test_handler_that_outlasts_the_stall_limit_is_reported_with_its_stack(log, clock, caplog):
    stalls = []
    with use_actor_host(ActorHost(on_stall=stalls.append)):
        async with actors.open_supervisor() as supervisor:
            untidy = await supervisor.spawn(Untidy)
            with trio.move_on_after(1):
                await untidy.stall()
            await trio.sleep(29)
            assert stalls == []
            await trio.sleep(2)
            assert "in stall" in stalls[0].stack
            assert "Untidy.stall is still running 30 s after it was cancelled" in caplog.text


async def test_operations_explain_their_misuse(log):
    with pytest.raises(RuntimeError, match="only inside"):
        actors.exit()
    with pytest.raises(TypeError, match="actors.current"):
        await actors.stop(Worker(log, "a"))
    with pytest.raises(TypeError, match="a ref's method"):
        await actors.tell(Worker(log, "a").ping)
