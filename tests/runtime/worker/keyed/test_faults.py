"""Deaths, pauses, moves and a store that is away, on a simulated cluster."""

import outcome
import pytest
import trio

import actors
import runtime
from runtime import with_key
from runtime.model.keyed._keys import shard_of
from tests.runtime.scripted import scripted
from tests.runtime.worker.keyed.cast import Room, noted


async def process_of(stage, room):
    worker = await room.where()
    return next(each for each in stage.world.workers() if each.worker == worker)


async def capture(results, name, call, *args):
    results[name] = await outcome.acapture(call, *args)


@scripted
async def test_after_a_death_only_a_turn_that_ran_and_is_not_idempotent_fails(stage, cluster):
    rooms, results = await cluster.deploy(Room), {}
    lobby = with_key(rooms, "lobby")
    owner = await process_of(stage, lobby)
    async with trio.open_nursery() as nursery:
        for name, call in ("ran", lobby.say), ("queued", lobby.say), ("safe", with_key(rooms, "b").insist):
            nursery.start_soon(capture, results, name, call, name, 1)
            await trio.sleep(0.1)
        owner.kill()
    assert type(results["ran"].error) is actors.ActorDied and results["ran"].error.may_have_run
    assert (results["queued"].unwrap(), results["safe"].unwrap()) == (1, 1)
    assert await lobby.history() == ["queued"]


@scripted
async def test_a_turn_that_committed_gets_its_result_though_its_reply_was_lost(stage, cluster):
    lobby, results = with_key(await cluster.deploy(Room, replicas=2), "lobby"), {}
    owner = await process_of(stage, lobby)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(capture, results, "say", lobby.say, "hi", 0.5)
        await trio.sleep(0.1)
        with stage.fault("cut from client", owner.machine):
            await trio.sleep(1)
            owner.kill()
    assert (results["say"].unwrap(), noted("say")) == (1, [("hi",)])


@pytest.mark.parametrize("fault", ["frozen", "cut from head"])
@scripted
async def test_a_replaced_owner_cannot_commit(stage, cluster, fault):
    lobby, results = with_key(await cluster.deploy(Room, replicas=2), "lobby"), {}
    owner = await process_of(stage, lobby)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(capture, results, "old", lobby.say, "old", 2)
        await trio.sleep(0.1)
        with stage.fault(fault, owner.machine):
            await trio.sleep(5)
            assert await lobby.say("new") == 1
    assert isinstance(results["old"].error, actors.ActorDied | actors.ActorUnreachable)
    await trio.sleep(5)
    assert (await lobby.say("last"), await lobby.history()) == (2, ["new", "last"])


@pytest.mark.parametrize("change", [{"replicas": 3}, {"version": "2"}, {"version": "2", "canary": 0.5}])
@scripted
async def test_a_move_loses_nothing_and_a_long_turn_pauses_only_its_key(stage, cluster, change):
    rooms, waits = await cluster.deploy(Room, name="rooms", replicas=1), []
    keys = [str(number) for number in range(40)]

    slow = [
        next(f"s{n}" for n in range(9999) if shard_of(f"s{n}".encode()) == shard_of(k.encode())) for k in keys
    ]

    async def chatter(key):
        for count in range(1, 11):
            began = trio.current_time()
            assert await with_key(rooms, key).say("hi") == count
            waits.append(trio.current_time() - began)
            await trio.sleep(1)

    async def ponder(key):
        assert await with_key(rooms, key).say("slow", 20) == 1

    async with trio.open_nursery() as nursery:
        for key in keys:
            nursery.start_soon(chatter, key)
        for key in set(slow):
            nursery.start_soon(ponder, key)
        await trio.sleep(1)
        nursery.start_soon(lambda: cluster.deploy(Room, name="rooms", **change))
        await trio.sleep(10)
        assert [await with_key(rooms, key).say("after") for key in set(slow)] == [2] * len(set(slow))
    assert max(waits) < 0.5
    assert len(noted("down")) > 10


@scripted
async def test_turns_go_on_while_the_head_is_down(stage, cluster):
    lobby = with_key(await cluster.deploy(Room, replicas=2), "lobby")
    await lobby.remind("a", 5, "rung")
    await trio.sleep(1)
    stage.simulated.head.kill()
    await trio.sleep(8)
    assert (await lobby.say("hi"), await with_key(lobby, "new").say("hi")) == (2, 1)
    stage.simulated.start_head()
    await trio.sleep(15)
    assert (await lobby.say("hi"), noted("down")) == (3, [])


@scripted
async def test_a_store_that_is_away_fails_turns_within_a_bound_and_all_recovers(stage, cluster):
    lobby, results = with_key(await cluster.deploy(Room), "lobby"), {}
    await lobby.say("first")
    stage.simulated.keys.process.kill()
    assert await lobby.say("across a restart") == 2
    stage.simulated.keys.process.pause()
    with trio.fail_after(25):
        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(capture, results, number, lobby.say, "unsure")
    errors = [each.error for each in results.values()]
    assert {type(each) for each in errors} == {runtime.StoreUnavailable}
    assert sum(each.may_have_run for each in errors) == 1
    stage.simulated.keys.process.resume()
    await trio.sleep(5)
    assert await lobby.history() == ["first", "across a restart", "unsure"]
