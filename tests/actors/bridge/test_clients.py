"""In-process actors, from programs that do not run Trio."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import trio

import actors
from actors.testing import check_process_leaks
from tests.actors.calls.cast import Producer, Refused, Subject
from tests.actors.probe import Probe


@pytest.fixture(autouse=True)
def nothing_is_left():
    with check_process_leaks():
        yield


@dataclass(frozen=True)
class Team:
    members: dict[str, tuple[Subject, ...]]


class Slow(Subject):
    @actors.stream
    async def when_told(self):
        await self.probe.wait_for("go")
        yield "item"

    async def press_ctrl_c(self):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await self.hold()

    @actors.blocking
    def add_from_thread(self, other: Subject) -> int:
        return actors.sync.ref(other).add()

    @actors.blocking
    def hold_from_thread(self, other: Subject) -> None:
        actors.sync.ref(other).hold()

    @actors.blocking
    def add_from_asyncio_run(self, other: Subject) -> int:
        return asyncio.run(other.add())


@pytest.fixture
def ctrl_c_works():
    """A shell's background jobs ignore it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_asyncio_has_the_same_verbs_and_errors():
    async def main():
        async with actors.open_supervisor() as supervisor, supervisor.events() as events:
            probe = await supervisor.spawn(Probe)
            producer = await supervisor.spawn(Producer, probe, 10, name="p")
            assert [(await anext(events)).ref for _ in range(2)] == [probe, producer]
            await actors.tell(producer.add, 5)
            assert await (await producer.me()).add() == 16
            async with producer.count(70) as numbers:
                assert [number async for number in numbers] == list(range(70))
            with pytest.raises(Refused) as caught:
                await producer.refuse()
            assert [entry.name for entry in caught.traceback] == ["main"]
            with pytest.raises(TypeError, match="async with"):
                await producer.count(1)
            assert await actors.kill(producer) == await actors.wait_dead(producer, 1) == actors.Killed()
            assert (await actors.info(producer)).incarnation == 2
            await actors.stop(producer)
        with pytest.raises(actors.ActorDied):
            await probe.notes()

    asyncio.run(main())


def test_asyncios_cancellation_reaches_the_handler_and_loses_no_item():
    async def main():
        async with actors.open_supervisor() as supervisor:
            probe = await supervisor.spawn(Probe)
            slow = await supervisor.spawn(Slow, probe)
            call = asyncio.create_task(slow.hold())
            await probe.wait_for("call started")
            call.cancel()
            await probe.wait_for("call cancelled")
            assert call.cancelled()
            async with slow.when_told() as items:
                read = asyncio.create_task(anext(items))
                await asyncio.sleep(0)
                # This loop is held until the item is on its way to the reader.
                actors.sync.ref(probe).note("go")
                for _ in range(3):
                    actors.sync.ref(slow).add()
                read.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await read
                assert [item async for item in items] == ["item"]

    asyncio.run(main())


def test_a_supervisor_that_gives_up_interrupts_an_asyncio_body():
    async def main():
        with pytest.raises(actors.TooManyRestarts):
            async with actors.open_supervisor(max_restarts=0) as supervisor:
                await actors.kill(await supervisor.spawn(Probe))
                await asyncio.Event().wait()
        assert asyncio.current_task().cancelling() == 0

    asyncio.run(main())


@pytest.mark.parametrize(("error", "notes"), [(KeyError, ["torn down"]), (asyncio.CancelledError, [])])
def test_an_error_stops_the_children_and_a_cancellation_kills_them(error, notes):
    async def main():
        async with actors.open_supervisor() as outer:
            probe = await outer.spawn(Probe)
            with pytest.raises(error):
                async with actors.open_supervisor() as inner:
                    await inner.spawn(Subject, probe)
                    raise error
            assert inner.children() == []
            assert await probe.notes() == notes

    asyncio.run(main())


def test_synchronous_code_has_the_same_verbs_and_errors():
    with actors.sync.open_supervisor() as supervisor, supervisor.events() as events:
        probe = supervisor.spawn(Probe)
        producer = supervisor.spawn(Producer, probe, 10)
        assert next(events).ref.notes() == []
        actors.sync.tell(producer.add, 5)
        assert producer.me().add() == 16
        assert producer.echo([Team({"a": (producer,)})])[0].members["a"][0].add() == 17
        assert supervisor.children()[1].ref.add() == 18
        with producer.count(70) as numbers:
            assert list(numbers) == list(range(70))
        with producer.endless() as numbers:
            next(numbers)
        probe.wait_for("producer ended")
        with pytest.raises(Refused) as caught:
            producer.refuse()
        assert len(caught.traceback) == 1
        with pytest.raises(TypeError, match="open it first"):
            list(producer.count(1))
        with pytest.raises(TypeError, match="expected a ref"):
            actors.sync.stop("producer")
        assert actors.sync.kill(producer) == actors.sync.wait_dead(producer, 1) == actors.Killed()
        assert actors.sync.info(producer).incarnation == 2
        actors.sync.stop(producer)
    with pytest.raises(actors.ActorDied):
        probe.notes()


def test_a_supervisor_that_gave_up_says_so_when_a_synchronous_block_ends():
    with pytest.raises(actors.TooManyRestarts), actors.sync.open_supervisor(max_restarts=0) as supervisor:
        probe = supervisor.spawn(Probe)
        actors.sync.kill(probe)
        probe.notes()


def test_threads_share_a_ref():
    with actors.sync.open_supervisor() as supervisor, ThreadPoolExecutor(4) as threads:
        subject = supervisor.spawn(Subject, None)
        assert sorted(threads.map(subject.add, [1] * 40)) == list(range(1, 41))


def test_ctrl_c_cancels_a_synchronous_call(ctrl_c_works):
    with actors.sync.open_supervisor() as supervisor:
        probe = supervisor.spawn(Probe)
        slow = supervisor.spawn(Slow, probe)
        with pytest.raises(KeyboardInterrupt):
            slow.press_ctrl_c()
        assert slow.add() == 1
        with pytest.raises(KeyboardInterrupt), actors.sync.open_supervisor() as inner:
            child = inner.spawn(Slow, probe)
            child.press_ctrl_c()
        assert actors.sync.wait_dead(child) == actors.Killed()


async def test_a_blocking_method_calls_with_its_callers_ancestry_and_cancellation(supervisor, probe, begin):
    slow, other = await supervisor.spawn(Slow, probe), await supervisor.spawn(Subject, probe)
    assert [await slow.add_from_thread(other), await slow.add_from_asyncio_run(other)] == [1, 2]
    for method in slow.add_from_thread, slow.add_from_asyncio_run:
        with pytest.raises(actors.RemoteError, match="CallCycle"):
            await method(slow)
    holding = await begin(slow.hold_from_thread, other)
    await probe.wait_for("call started")
    await holding.cancel()
    await probe.wait_for("call cancelled")


def test_a_ref_from_a_trio_program_that_has_ended():
    async def main():
        async with actors.open_supervisor() as supervisor:
            return await supervisor.spawn(Probe)

    with pytest.raises(RuntimeError, match="has ended"):
        actors.sync.ref(trio.run(main)).notes()


class Napper(actors.Actor, loop="asyncio"):
    async def nap(self) -> str:
        await asyncio.sleep(0)
        return "rested"


def test_trio_run_in_an_asyncio_task_as_in_a_notebooks_cell():
    async def on_trio():
        async with actors.open_supervisor() as supervisor:
            return await (await supervisor.spawn(Napper)).nap()

    async def cell():
        task = asyncio.current_task()
        assert trio.run(on_trio) == "rested"
        await asyncio.sleep(0)
        assert asyncio.current_task() is task

    asyncio.run(cell())
