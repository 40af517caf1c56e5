"""A turn is a transaction. These run on a simulated cluster."""

import logging
from functools import partial

import pytest
import trio

import actors
from runtime import Settings, with_key
from tests.runtime.scripted import scripted
from tests.runtime.worker.keyed.cast import Room, noted


async def lobby_of(cluster, **options):
    return with_key(await cluster.deploy(Room, name="rooms", **options), "lobby")


@scripted
async def test_keys_run_at_once_and_each_runs_one_turn_at_a_time(stage, cluster):
    rooms = await cluster.deploy(Room, replicas=3)
    results, began = [], trio.current_time()

    async def say(key):
        results.append((key, await with_key(rooms, key).say("hi", 1)))

    keys = [f"room {number}" for number in range(20)] + ["a/b\0%\udc80 é", "k" * 1024]
    async with trio.open_nursery() as nursery:
        for key in keys * 3:
            nursery.start_soon(say, key)
    assert sorted(results) == sorted((key, count) for key in keys for count in (1, 2, 3))
    assert trio.current_time() - began == pytest.approx(3, abs=0.5)
    assert sorted(noted("up")) == sorted((key, 0) for key in keys)


@pytest.mark.parametrize("settings", [Settings(max_state_size=1000)])
@scripted
async def test_a_turn_that_fails_or_is_cancelled_leaves_nothing(stage, cluster, settings):
    lobby = await lobby_of(cluster)
    await lobby.say("kept")
    with pytest.raises(ValueError, match="no"):
        await lobby.fail("no")
    for how, problem in ("type", r"state.lines\[1\]"), ("size", "max_state_size"), ("result", "return"):
        with pytest.raises(actors.EncodingError, match=problem):
            await lobby.spoil(how)
    with trio.move_on_after(1):
        await lobby.say("cancelled", 5)
    async with lobby.dictate(["left", "early"]) as words:
        await anext(words)
    with pytest.raises(RuntimeError, match="read-only"):
        await lobby.scribble()
    await trio.sleep(10)
    assert (await lobby.history(), await lobby.say("next")) == (["kept"], 2)
    await cluster.undeploy("rooms")
    assert await (await lobby_of(cluster)).history() == ["kept", "next"]


@scripted
async def test_a_shielded_turn_a_tell_and_a_whole_stream_commit(stage, cluster):
    lobby = await lobby_of(cluster)
    with trio.move_on_after(0.5):
        await lobby.finish("shielded")
    await actors.tell(lobby.say, "told")
    async with lobby.dictate(["one", "two"]) as words:
        assert [(word, await lobby.history()) async for word in words][-1] == ("two", ["shielded", "told"])
    assert await lobby.history() == ["shielded", "told", "one", "two"]
    assert len(noted("up")) == 1


@scripted
async def test_readers_see_committed_state_beside_a_long_turn(stage, cluster):
    lobby = await lobby_of(cluster)
    async with lobby.watch() as counts, trio.open_nursery() as nursery:
        assert await anext(counts) == 0
        nursery.start_soon(lobby.say, "slow", 20)
        await trio.sleep(1)
        with trio.fail_after(1):
            assert await lobby.history() == []
        assert await anext(counts) == 1
        await lobby.clear()
        assert await anext(counts) == 0
    assert await lobby.call_myself(readonly=True) == []
    with pytest.raises(actors.RemoteError, match="CallCycle.*'lobby'"):
        await lobby.call_myself(readonly=False)


@scripted
async def test_a_repeated_idempotency_key_gets_the_first_result(stage, cluster):
    lobby = await lobby_of(cluster)

    async def dictate():
        async with lobby.dictate(["a", "b"]) as words:
            return [word async for word in words]

    for _ in range(2):
        with actors.use_idempotency_key("m-1"):
            assert [await lobby.say("hi"), await lobby.say(text="hi", seconds=0)] == [1, 1]
            for other in partial(lobby.say, "other"), partial(lobby.insist, "hi", 0):
                with pytest.raises(actors.EncodingError, match="idempotency key"):
                    await other()
        with actors.use_idempotency_key("m-2"):
            assert await dictate() == ["a", "b"]
        await cluster.undeploy("rooms")
        lobby = await lobby_of(cluster)
    with actors.use_idempotency_key("m-1"):
        assert await with_key(lobby, "another").say("other") == 1
    assert await lobby.history() == ["hi", "a", "b"]


@scripted
async def test_a_reused_idempotency_key_is_not_logged_as_a_failure_of_the_replica(stage, cluster):
    lobby = await lobby_of(cluster)
    records = []
    logger = logging.getLogger("runtime.serve")
    logger.filters.insert(0, keep := lambda record: records.append(record.msg) or True)
    try:
        with actors.use_idempotency_key("m-1"):
            await lobby.say("hi")
            with pytest.raises(actors.EncodingError, match="idempotency key"):
                await lobby.say("other")
    finally:
        logger.removeFilter(keep)
    assert records == []


@pytest.mark.parametrize("settings", [Settings(key_idle_timeout=10, max_resident_keys=3)])
@scripted
async def test_keys_leave_memory_by_count_and_by_idle_time(stage, cluster, settings):
    rooms = await cluster.deploy(Room)
    for key in "abcad":
        await with_key(rooms, key).say("hi")
    assert noted("down") == [("b", 1)]
    await with_key(rooms, "c").say("long", 20)
    assert sorted(noted("down")) == [("a", 2), ("b", 1), ("d", 1)]
    assert (await with_key(rooms, "a").say("again"), noted("up")[-1]) == (3, ("a", 2))


@scripted
async def test_a_flooded_key_is_refused_and_holds_up_no_other(stage, cluster):
    lobby, refused = await lobby_of(cluster), []

    async def say():
        try:
            await lobby.say("hi", 100)
        except actors.Overloaded as error:
            refused.append(str(error))

    async with actors.open_background() as nursery:
        for _ in range(60):
            nursery.start_soon(say)
        await trio.sleep(1)
        assert len(refused) == 9 and "'lobby'" in refused[0]
        with trio.fail_after(1):
            assert await with_key(lobby, "another").say("hi") == 1


@pytest.mark.parametrize("settings", [Settings(start_timeout=5)])
@scripted
async def test_a_lifespan_that_hangs_does_not_block_its_key_for_ever(stage, cluster, settings):
    room = with_key(await cluster.deploy(Room), "hangs at first")
    with pytest.raises(TimeoutError, match="start_timeout"):
        await room.say("lost")
    assert await room.say("hi") == 1


class Batched(actors.Actor, keyed=True):
    @actors.batched()
    async def add(self, numbers: list[int]) -> list[int]:
        return numbers


class NoFirstValue(actors.Actor, keyed=True):
    state: range


class NotKeyed(actors.Actor):
    @actors.readonly
    async def look(self) -> None:
        actors.set_timer("t", 1, self.look)


@scripted
async def test_what_makes_no_sense_gets_a_clear_error(stage, cluster):
    for cls, problem in (Batched, "batched"), (NoFirstValue, "default"), (NotKeyed, "keyed=True"):
        with pytest.raises(TypeError, match=problem):
            await cluster.deploy(cls)
    for options in {"concurrency": 2}, {"replicas": 257}:
        with pytest.raises(ValueError, match="keyed"):
            await cluster.deploy(Room, **options)
    async with actors.open_supervisor() as supervisor:
        for start in cluster.spawn, supervisor.spawn, lambda cls: cluster.open_pool(cls).__aenter__():
            with pytest.raises(TypeError, match="cluster.deploy"):
                await start(Room)
    with pytest.raises(RuntimeError, match="keyed=True"):
        await NotKeyed().look()
    rooms = await cluster.deploy(Room, name="rooms")
    for handle, problem in (
        (rooms, "with_key"),
        (with_key(rooms, ""), "with_key"),
        (with_key(rooms, "é" * 513), "1,024"),
    ):
        with pytest.raises(actors.EncodingError, match=problem):
            await handle.say("hi")
    with pytest.raises(actors.NameTaken, match="undeploy"):
        await cluster.deploy(Plain, name="rooms")


class Plain(actors.Actor):
    pass
