"""Starting children, and what leaving the block does to them."""

from contextlib import asynccontextmanager

import pytest
import trio

import actors
from tests.actors.local.cast import Parent, Worker


async def test_failed_first_start_is_not_retried_and_frees_the_name(log, clock):
    failures = ["a", "a"]
    async with actors.open_supervisor(max_restarts=0) as supervisor:
        with pytest.raises(actors.SpawnFailed, match="a cannot start") as caught:
            await supervisor.spawn(Worker, log, "a", failures, name="a")
        assert isinstance(caught.value.__cause__, OSError)
        await trio.sleep(10)
        assert (failures, supervisor.children()) == (["a"], [])
        await supervisor.spawn(Worker, log, "a", name="a")


async def test_mistakes_in_a_spawn_say_what_to_do(log, clock):
    class Undecorated(actors.Actor):
        async def lifespan(self):
            yield

    async with actors.open_supervisor() as supervisor:
        with pytest.raises(actors.SpawnFailed, match="asynccontextmanager"):
            await supervisor.spawn(Undecorated)
        with pytest.raises(actors.SpawnFailed, match="missing 2 required"):
            await supervisor.spawn(Worker)
        with pytest.raises(TypeError, match="subclass of actors.Actor"):
            await supervisor.spawn(dict)
        with pytest.raises(ValueError, match="restart must be one of"):
            await supervisor.spawn(Worker, log, "a", restart="always")
    with pytest.raises(actors.SpawnFailed, match="block has ended"):
        await supervisor.spawn(Worker, log, "a")
    with pytest.raises(ValueError, match="strategy must be one of"):
        actors.open_supervisor("one_for_none")


async def test_one_of_ten_starting_children_fails(log, clock):
    async def spawn_after(seconds, name):
        await trio.sleep(seconds)
        await supervisor.spawn(Worker, log, name, ["5"])

    with pytest.RaisesGroup(pytest.RaisesExc(actors.SpawnFailed, match="5 cannot start")):
        async with actors.open_supervisor() as supervisor, trio.open_nursery() as nursery:
            for number in range(10):
                nursery.start_soon(spawn_after, number / 10_000, str(number))
    assert log == ["+0", "+1", "+2", "+3", "+4", "-4", "-3", "-2", "-1", "-0"]


async def test_spawn_fails_if_the_block_ends_first(log, begin, clock):
    async with actors.open_supervisor() as supervisor:
        spawning = await begin(supervisor.spawn, Worker, log, "a")
    with pytest.raises(actors.SpawnFailed, match="ended while"):
        await spawning.result()
    assert log == []


async def test_error_in_the_block_stops_children_in_order_and_is_raised_as_itself(log, clock):
    with pytest.raises(KeyError) as caught:
        async with actors.open_supervisor() as supervisor:
            for name in "ab":
                await supervisor.spawn(Worker, log, name)
            try:
                raise OSError("context")
            except OSError:
                raise KeyError("mine") from ValueError("cause")
    assert (str(caught.value.__cause__), str(caught.value.__context__)) == ("cause", "context")
    assert log == ["+a", "+b", "-b", "-a"]


async def test_error_in_the_block_survives_cancellation_of_the_shutdown(log, clock):
    with pytest.raises(KeyError), trio.move_on_after(1):
        async with actors.open_supervisor() as supervisor:
            await actors.tell((await supervisor.spawn(Worker, log, "a")).sleep, 100)
            raise KeyError("mine")
    assert log == ["+a", "!a"]


async def test_giving_up_while_the_block_fails_raises_both(log, clock):
    with pytest.RaisesGroup(actors.TooManyRestarts, KeyError):
        async with actors.open_supervisor(max_restarts=0) as supervisor:
            await actors.tell((await supervisor.spawn(Worker, log, "a")).fail)
            try:
                await trio.sleep_forever()
            finally:
                raise KeyError("mine")


async def test_cancelled_block_cancels_children_at_once(log, clock):
    with trio.move_on_after(1):
        async with actors.open_supervisor() as supervisor:
            parent = await supervisor.spawn(Parent, log, "parent")
            await trio.sleep_forever()
    assert log == ["+parent", "+child", "!child", "!parent"]
    with pytest.raises(actors.ActorDied):
        await parent.ping()


@pytest.mark.parametrize(("busy", "takes", "ending"), [(4, 4.001, "-a"), (100, 5, "!a")])
async def test_stop_waits_for_the_grace_and_no_longer(log, clock, busy, takes, ending):
    async with actors.open_supervisor() as supervisor:
        await actors.tell((await supervisor.spawn(Worker, log, "a")).sleep, busy)
        began = trio.current_time()
    assert (trio.current_time() - began, log[-1]) == (pytest.approx(takes), ending)


async def test_lifespan_resumes_in_the_task_that_entered_it(log, clock):
    class Tasks(actors.Actor):
        @asynccontextmanager
        async def lifespan(self):
            log.append(trio.lowlevel.current_task())
            yield
            log.append(trio.lowlevel.current_task())

    async with actors.open_supervisor() as supervisor:
        await supervisor.spawn(Tasks)
    assert log[0] is log[1]


async def test_stopping_an_ancestor_only_asks(log, clock):
    async with actors.open_supervisor() as supervisor:
        parent = await supervisor.spawn(Parent, log, "parent")
        await (await parent.child()).stop(parent)
        assert await actors.wait_dead(parent) == actors.Stopped()
        assert log[2:] == ["-child", "-parent"]


async def test_child_may_tell_its_starting_parent_but_not_call_it(log, clock):
    class Child(actors.Actor):
        def __init__(self, parent):
            self.parent = parent

        @asynccontextmanager
        async def lifespan(self):
            await actors.tell(self.parent.register)
            with pytest.raises(actors.CallCycle):
                await self.parent.register()
            yield

    class Owner(actors.Actor):
        @asynccontextmanager
        async def lifespan(self):
            async with actors.open_supervisor() as supervisor:
                await supervisor.spawn(Child, actors.current(self))
                yield

        async def register(self):
            log.append("registered")

    async with actors.open_supervisor() as supervisor:
        await supervisor.spawn(Owner)
    assert log == ["registered"]


class Lingering(Worker):
    @asynccontextmanager
    async def lifespan(self):
        try:
            yield
        finally:
            with trio.move_on_after(10, shield=True):
                await trio.sleep_forever()

    async def ignore_cancellation(self) -> None:
        with trio.move_on_after(100, shield=True):
            await trio.sleep_forever()


async def test_caller_gives_up_while_its_callee_is_tearing_down(log, begin, clock):
    async with actors.open_supervisor() as supervisor:
        worker = await supervisor.spawn(Lingering, log, "a")
        call = await begin(worker.sleep, 100)
        await begin(actors.stop, worker)
        await trio.sleep(6)
        await call.cancel()
        assert await actors.wait_dead(worker) == actors.Stopped()


async def test_kill_after_the_grace_frees_the_callers_of_a_stuck_handler(log, begin, clock):
    async with actors.open_supervisor() as supervisor:
        worker = await supervisor.spawn(Lingering, log, "a")
        call = await begin(worker.ignore_cancellation)
        await begin(actors.stop, worker)
        await trio.sleep(6)
        await begin(actors.kill, worker)
        with trio.fail_after(1), pytest.raises(actors.ActorDied):
            await call.result()


async def test_background_nursery_cancels_its_tasks_and_unwraps_a_lone_error(clock):
    async def fail(error):
        raise error

    async with actors.open_background() as nursery:
        nursery.start_soon(trio.sleep_forever)
    with pytest.raises(KeyError):
        async with actors.open_background() as nursery:
            nursery.start_soon(fail, KeyError())
    with pytest.RaisesGroup(KeyError, OSError):
        async with actors.open_background() as nursery:
            nursery.start_soon(fail, KeyError())
            nursery.start_soon(fail, OSError())


async def test_lone_error_is_unwrapped_beside_cancelled_nurseries(clock):
    async def nested():
        async with trio.open_nursery() as inner:
            inner.start_soon(trio.sleep_forever)

    with pytest.raises(KeyError), trio.move_on_after(1):
        async with actors.open_background() as nursery:
            nursery.start_soon(nested)
            try:
                await trio.sleep_forever()
            finally:
                raise KeyError
