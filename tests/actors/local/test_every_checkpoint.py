"""Each scenario is cancelled after its first task step, then after its second, and so on to its end."""

import itertools
from collections.abc import AsyncIterator
from contextlib import contextmanager, suppress

import pytest
import trio

import actors
from actors._calls.chains import chains
from actors._local.runners import is_idle_runner
from actors.testing import open_network
from actors.wire import current_actor_host
from tests.actors.local.cast import Parent, Worker


class _CancelAtStep(trio.abc.Instrument):
    def __init__(self, step):
        self.scope = trio.CancelScope()
        self._steps_left = step

    def after_task_step(self, task):
        self._steps_left -= 1
        if self._steps_left == 0:
            self.scope.cancel()


@contextmanager
def _cancelled_at(step):
    trio.lowlevel.add_instrument(instrument := _CancelAtStep(step))
    try:
        with instrument.scope:
            yield instrument.scope
    finally:
        trio.lowlevel.remove_instrument(instrument)


async def at_every_step(scenario, check):
    for step in itertools.count(1):
        with _cancelled_at(step) as scope:
            await scenario()
        await check()
        if not scope.cancel_called:
            assert step > 3
            return


class Busy(Worker, mailbox=1):
    @actors.stream
    async def count(self) -> AsyncIterator[int]:
        async with actors.open_background() as nursery:
            nursery.start_soon(trio.sleep_forever)
            for number in range(3):
                yield number

    @actors.batched(max_size=2)
    async def double(self, items: list[int]) -> list[int]:
        await trio.sleep(0.01)
        return [2 * item for item in items]


async def use(busy):
    async with trio.open_nursery() as nursery:
        for number in range(3):
            nursery.start_soon(busy.double, number)
            nursery.start_soon(busy.sleep, 0.01)
    await actors.tell(busy.ping)
    async with busy.count() as numbers:
        assert [number async for number in numbers] == [0, 1, 2]


def assert_all_ended(log):
    assert sorted(entry[1:] for entry in log if entry[0] == "+") == sorted(
        entry[1:] for entry in log if entry[0] != "+"
    )


def assert_idle(ref, actor_host):
    target = actors.wire.target_of(ref)
    mailbox = actor_host.running_actors[target.id].mailbox
    assert (target.ready().busy, mailbox.unanswered, len(mailbox.queue)) == (0, {}, 0)
    assert all(map(is_idle_runner, mailbox.nursery.child_tasks))


@pytest.mark.parametrize("strategy", ["one_for_one", "one_for_all"])
async def test_whole_life_of_a_supervisor(log, clock, caplog, strategy):
    async def scenario():
        async with actors.open_supervisor(strategy) as supervisor:
            parent = await supervisor.spawn(Parent, log, "parent")
            busy = await supervisor.spawn(Busy, log, "busy")
            await use(busy)
            await actors.kill(parent)
            await parent.ping()
            await actors.tell(busy.sleep, 1)

    async def check():
        assert_all_ended(log)
        assert (current_actor_host().running_actors, current_actor_host().records, chains) == ({}, {}, {})

    await at_every_step(scenario, check)
    assert not caplog.records


async def test_spawn(log, clock):
    async def scenario():
        spawned.append(await supervisor.spawn(Parent, log, "parent", name="taken"))

    async def check():
        assert [child.ref for child in supervisor.children()] == spawned
        if spawned:
            await actors.stop(spawned.pop())
        assert_all_ended(log)
        assert current_actor_host().running_actors == {}

    spawned = []
    async with actors.open_supervisor() as supervisor:
        await at_every_step(scenario, check)


@pytest.mark.parametrize("operation", [actors.stop, actors.kill])
async def test_stop_and_kill(log, clock, operation):
    async def scenario():
        await operation(await supervisor.spawn(Parent, log, "parent", restart="temporary"))

    async def check():
        for child in supervisor.children():
            with suppress(actors.ActorDied):
                await actors.stop(child.ref)
        assert_all_ended(log)
        assert current_actor_host().running_actors == {}

    async with actors.open_supervisor() as supervisor:
        await at_every_step(scenario, check)


async def test_calls(log, clock):
    async def check():
        await trio.sleep(0.1)
        assert_idle(busy, current_actor_host())

    async with actors.open_supervisor(max_restarts=0) as supervisor:
        busy = await supervisor.spawn(Busy, log, "busy")
        await busy.ping()
        await at_every_step(lambda: use(busy), check)


async def test_calls_across_a_link(log, clock):
    async def check():
        await trio.sleep(0.1)
        assert_idle(busy, host.endpoint.actor_host)

    async with open_network() as network:
        host = await network.add_host("far", max_restarts=0)
        busy = await host.spawn(Busy, log, "busy")
        await busy.ping()
        await at_every_step(lambda: use(busy), check)


async def test_whole_life_of_a_link(log, clock, caplog):
    async def scenario():
        async with open_network() as network:
            host = await network.add_host("far")
            await (await host.spawn(Worker, log, "far")).ping()

    async def check():
        assert_all_ended(log)
        assert (current_actor_host().running_actors, current_actor_host().endpoints, chains) == ({}, {}, {})

    await at_every_step(scenario, check)
    assert not caplog.records
