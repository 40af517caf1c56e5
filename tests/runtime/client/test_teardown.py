"""Stopping a tree: a parent's grace does not cut its children's short, and any cut is logged."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest
import trio

import actors
import runtime
from runtime import Settings
from tests.actors.probe import Probe
from tests.runtime.scripted import scripted


class Session(actors.Actor, grace=30):
    def __init__(self, probe: Probe, name: str, seconds: float):
        self.probe, self.name, self.seconds = probe, name, seconds

    @asynccontextmanager
    async def lifespan(self):
        yield
        await trio.sleep(self.seconds)
        await self.probe.note(self.name)


class Shard(actors.Actor):
    def __init__(self, probe: Probe, count: int, seconds: float, on_cluster: bool = False):
        self.probe, self.count, self.seconds, self.on_cluster = probe, count, seconds, on_cluster

    @asynccontextmanager
    async def lifespan(self):
        async with (runtime.current_cluster() if self.on_cluster else actors).open_supervisor() as supervisor:
            for number in range(self.count):
                await supervisor.spawn(Session, self.probe, str(number), self.seconds)
            yield
        await self.probe.note("parent")

    async def hang(self) -> None:
        await trio.sleep_forever()


class AsyncioShard(Shard, loop="asyncio"):
    async def hang(self) -> None:
        await asyncio.Event().wait()


class Detached(Shard):
    @asynccontextmanager
    async def lifespan(self):
        async def supervise():
            async with Shard.lifespan(self):
                started.set()
                await trio.sleep_forever()

        started = trio.Event()
        async with actors.open_background() as nursery:
            nursery.start_soon(supervise)
            await started.wait()
            yield


class Blocker(actors.Actor, grace=0.1):
    @asynccontextmanager
    async def lifespan(self):
        yield
        time.sleep(100)


@pytest.fixture
async def probe(supervisor):
    return await supervisor.spawn(Probe)


async def seconds_to_stop(ref):
    began = trio.current_time()
    await actors.stop(ref)
    return trio.current_time() - began


@pytest.mark.parametrize("cls", [Shard, AsyncioShard])
async def test_a_few_children_stop_in_turn_and_the_parent_then_finishes(
    supervisor, probe, autojump_clock, caplog, cls
):
    assert await seconds_to_stop(await supervisor.spawn(cls, probe, 3, 20)) == pytest.approx(60)
    assert (await probe.notes(), caplog.messages) == (["2", "1", "0", "parent"], [])


async def test_many_children_stop_together(supervisor, probe, autojump_clock):
    assert await seconds_to_stop(await supervisor.spawn(Shard, probe, 300, 20)) == pytest.approx(20)
    assert len(set(await probe.notes())) == 301


@pytest.mark.parametrize("cls", [Shard, AsyncioShard])
async def test_children_stop_in_order_when_the_parent_runs_out_of_grace(
    supervisor, probe, autojump_clock, caplog, cls
):
    shard = await supervisor.spawn(cls, probe, 2, 20)
    await actors.tell(shard.hang)
    assert await seconds_to_stop(shard) == pytest.approx(45)
    assert await probe.notes() == ["1", "0"]
    [warning] = caplog.messages
    assert f"{cls.__name__}(" in warning
    assert "did not stop within its grace of 5 s" in warning


@pytest.mark.parametrize("seconds", [1, 6], ids=["within its grace", "past its grace"])
@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.parametrize("how", ["kill", "cancel"])
async def test_a_kill_or_a_cancellation_still_ends_a_stopping_tree_at_once(
    probe, autojump_clock, hangs, how, seconds
):
    began = trio.current_time()
    with trio.move_on_after(seconds if how == "cancel" else 100):
        async with actors.open_supervisor() as supervisor, trio.open_nursery() as nursery:
            shard = await supervisor.spawn(Shard, probe, 2, 20)
            if hangs:
                await actors.tell(shard.hang)
            nursery.start_soon(actors.stop, shard)
            await trio.sleep(seconds if how == "kill" else 100)
            await actors.kill(shard, 1)
    assert (trio.current_time() - began, await probe.notes()) == (pytest.approx(seconds), [])


async def test_every_cut_is_logged(supervisor, probe, autojump_clock, caplog):
    await actors.stop(await supervisor.spawn(Shard, probe, 1, 31))
    await actors.stop(await supervisor.spawn(Detached, probe, 2, 1))
    slow, cancelled = caplog.messages
    assert slow.startswith("Session(")
    assert "grace of 30 s" in slow
    assert "cancelled 2 of its children" in cancelled


@pytest.mark.parametrize("settings", [Settings(head_timeout=3)])
@pytest.mark.parametrize("on_cluster", [False, True])
@scripted
async def test_the_node_agent_and_a_supervisor_wait_for_a_workers_children(
    stage, cluster, settings, on_cluster
):
    probe = await cluster.spawn(Probe)
    async with cluster.open_supervisor() as supervisor:
        await supervisor.spawn(Shard, probe, 2, 15.0, on_cluster)
    assert await probe.notes() == ["1", "0", "parent"]


async def test_the_node_agent_logs_a_teardown_that_it_cuts(cluster, capfd):
    await actors.stop(await cluster.spawn(Blocker))
    assert "its process was killed before its teardown had finished" in capfd.readouterr().err
