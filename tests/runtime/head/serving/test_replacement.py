"""What replacing a replica does to its callers and to routing keys, in a simulated cluster."""

import itertools
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

import numpy
import pytest
import trio

import actors
import runtime
from tests.runtime.client.serving.stage import gather
from tests.runtime.scripted import scripted

START_SECONDS = 40
"""This is longer than a request waits in a router that has no replica."""
_serials = itertools.count()


class Transcriber(actors.Actor, concurrency=4, stall_timeout=5):
    def __init__(self, start_seconds: float = 0):
        self.start_seconds, self.serial = start_seconds, next(_serials)

    @asynccontextmanager
    async def lifespan(self):
        await trio.sleep(self.start_seconds)
        yield

    async def work(self, seconds: float = 0) -> int:
        """Like a call of native code, it cannot be cancelled."""
        with trio.move_on_after(seconds, shield=True):
            await trio.sleep_forever()
        return self.serial

    async def leave(self) -> None:
        actors.exit()


async def walk_away(handle):
    with trio.move_on_after(1):
        await handle.work(200)


async def replicas_of(cluster):
    [deployment] = (await cluster.status()).deployments
    return deployment.replicas


@scripted
async def test_a_stalled_replica_serves_until_it_is_replaced_and_is_then_drained(stage, cluster):
    async def keep_calling():
        served = []
        while len(set(served)) < 2:
            with trio.fail_after(1):
                served.append(await handle.work())
            await trio.sleep(1)
        return served

    handle = await cluster.deploy(Transcriber, START_SECONDS)
    old = await handle.work()
    _, patient, served = await gather(partial(walk_away, handle), partial(handle.work, 60), keep_calling)
    assert patient == old
    assert served.count(old) > START_SECONDS
    await trio.sleep(10)  # This is less than what is left of `drain_timeout`.
    assert [each.state for each in await replicas_of(cluster)] == ["running"]


@scripted
async def test_a_stalled_replica_gives_way_if_its_replacement_needs_its_room(stage, cluster):
    handle = await cluster.deploy(Transcriber, replicas=2, resources={"CPU": 4})
    keyed = runtime.with_key(handle, "k")
    old = await keyed.work()
    assert await gather(partial(walk_away, keyed), partial(keyed.work, 20)) == [None, old]
    await trio.sleep(10)
    assert [each.state for each in await replicas_of(cluster)] == ["running"] * 2
    assert await keyed.work() != old


@scripted
async def test_a_stalled_replica_with_no_turn_left_ends_at_once(stage, cluster):
    handle = await cluster.deploy(Transcriber, concurrency=1)
    old = await handle.work()
    await walk_away(handle)
    with trio.fail_after(15):
        assert await handle.work() != old


def test_the_cause_names_the_option():
    assert "stall_timeout" in str(actors.Stalled())


async def owners(handle):
    return [await runtime.with_key(handle, f"key {number}").work() for number in range(40)]


@scripted
async def test_a_replacement_after_a_head_restart_takes_only_the_dead_replicas_keys(stage, cluster):
    handle = await cluster.deploy(Transcriber, replicas=3)
    before = await owners(handle)
    await stage.restart_head()
    await trio.sleep(5)
    await runtime.with_key(handle, "key 0").leave()
    await trio.sleep(5)
    after = await owners(handle)
    assert after[0] not in before
    assert after == [after[0] if each == before[0] else each for each in before]


@pytest.mark.parametrize("canary_first", [False, True])
@scripted
async def test_no_key_goes_back_in_a_rollout_and_keys_end_up_as_they_were_grouped(
    stage, cluster, canary_first
):
    # There is room for only one more replica, so the replicas are replaced one at a time.
    deploy = partial(cluster.deploy, Transcriber, 1.0, replicas=3, resources={"CPU": 2})
    handle = await deploy(version="1")
    history = [await owners(handle)]
    if canary_first:
        await deploy(version="2", canary=0.3)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(
            partial(cluster.promote, "Transcriber") if canary_first else partial(deploy, version="2")
        )
        while set(history[0]) & set(history[-1]):
            history.append(await owners(handle))
            await trio.sleep(0.3)
    history.append(await owners(handle))
    assert sorted(Counter(zip(history[0], history[-1], strict=True)).values()) == sorted(
        Counter(history[0]).values()
    )
    for visits in zip(*history, strict=True):
        is_new = [each not in history[0] for each in visits]
        assert is_new == sorted(is_new)
        assert canary_first or len(set(visits)) == 2


@scripted
async def test_an_old_replica_that_dies_while_the_new_version_starts_is_replaced(stage, cluster):
    handle = await cluster.deploy(Transcriber)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(cluster.deploy, Transcriber, 6)
        await trio.sleep(1)
        await handle.leave()
        await trio.sleep(1)
        with trio.fail_after(2):
            stand_in = await handle.work()
    assert await handle.work() != stand_in
    assert len(await replicas_of(cluster)) == 1


@scripted
async def test_a_stopping_nodes_only_replica_is_replaced_while_it_drains(stage, cluster):
    handle = await cluster.deploy(Transcriber)
    old, [replica] = await handle.work(), await replicas_of(cluster)

    async def call_during_the_drain():
        await trio.sleep(1)
        [machine] = [each for each in "ab" if f"{replica.id}.1" in stage.workers(each)]
        stage.simulated.stop_requests[machine].set()
        await trio.sleep(1)
        with trio.fail_after(2):
            return await handle.work()

    patient, later = await gather(partial(handle.work, 20), call_during_the_drain)
    assert patient == old != later
    await trio.sleep(1)
    assert [each.state for each in await replicas_of(cluster)] == ["running"]


@scripted
async def test_an_old_replica_that_is_stuck_starting_gives_its_room_to_the_new_version(stage, cluster):
    stage.simulated.add_node("c", 1, seat=1)
    await trio.sleep(1)
    handle = await cluster.deploy(Transcriber, 10, resources={"seat": 1})
    await handle.leave()
    await trio.sleep(2)
    with trio.fail_after(10):
        await cluster.deploy(Transcriber, resources={"seat": 1})


class Weights(actors.Actor):
    def __init__(self, weights: object): ...


@pytest.mark.parametrize("make", [bytes, lambda size: {"layer": numpy.zeros(size, "uint8")}])
@scripted
async def test_arguments_that_are_too_large_are_refused_before_they_are_copied(stage, cluster, make):
    # The size is that of the buffer alone. Its pages are never touched, so it takes no memory.
    with pytest.raises(actors.EncodingError, match="is 1,100,000,000 bytes"):
        await cluster.deploy(Weights, make(1_100_000_000))
