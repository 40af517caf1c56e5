"""Choosing replicas, admission and queueing, on the in-memory network."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import trio

import actors
import runtime
from actors.wire import target_of
from tests.runtime.client.serving.stage import gather, open_stage


async def test_load_is_spread_evenly(autojump_clock):
    async with open_stage("abcd", max_ongoing=100, concurrency=100) as stage:
        handle = await stage.warm_handle()
        counts = Counter(await gather(*[partial(handle.work, "", 1)] * 200))
        assert max(counts.values()) - min(counts.values()) <= 6


async def test_load_from_other_callers_rides_on_replies(autojump_clock):
    async with open_stage("ab", max_ongoing=100, concurrency=100) as stage:
        handle = await stage.warm_handle()
        other = runtime.with_key(
            await stage.warm_handle((await stage.network.add_host("other")).endpoint), "k"
        )
        async with actors.open_background() as nursery:
            for _ in range(10):
                nursery.start_soon(other.work, "long", 100)
            await trio.sleep(0.01)
            loaded = stage.starts[0][0]
            assert [await handle.work() for _ in range(30)].count(loaded) <= 1


async def test_the_queue_is_first_in_first_out_and_bounded(autojump_clock):
    async with open_stage("a", max_ongoing=1, max_queued=3) as stage:
        handle = await stage.warm_handle()
        results = await gather(*(partial(handle.work, str(tag), 1) for tag in range(6)), spacing=0.001)
        assert [type(result) for result in results] == [str] * 4 + [actors.Overloaded] * 2
        assert [tag for _, tag in stage.starts] == ["0", "1", "2", "3"]
        await trio.sleep(1)
        assert max(stage.queue_reports) == 3
        assert stage.queue_reports[-1] == 0


async def test_the_bound_holds_for_a_routers_very_first_burst(autojump_clock):
    async with open_stage("ab", max_ongoing=2, max_queued=3) as stage:
        results = await gather(*[partial(stage.handle().work, "", 1)] * 50)
        assert Counter(map(type, results)) == {str: 7, actors.Overloaded: 43}


async def test_a_request_waits_out_a_slow_start_from_zero(autojump_clock):
    async def start_slowly():
        await trio.sleep(100)
        await stage.add("a")

    async with open_stage("") as stage:
        stage.table = replace(stage.table, first_replica_timeout=300)
        assert await gather(stage.handle().work, start_slowly) == ["a", None]


async def test_a_cancelled_request_gives_up_its_place(autojump_clock):
    async with open_stage("a", max_ongoing=1, max_queued=1) as stage:
        handle = await stage.warm_handle()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(handle.work, "first", 1)
            await trio.sleep(0.01)
            with trio.move_on_after(0.1):
                await handle.work("cancelled")
            await handle.work("last")
        assert [tag for _, tag in stage.starts] == ["first", "last"]


async def test_sequential_calls_at_capacity_one_never_wait_and_leave_no_load(autojump_clock):
    async with open_stage("a", max_ongoing=1, max_queued=0) as stage:
        handle = await stage.warm_handle()
        stage.network.delay(0.03)
        began = trio.current_time()
        for _ in range(20):
            await handle.work("", 1.17)  # Long enough to be probed, so that probes and replies cross.
        assert trio.current_time() - began == pytest.approx(20 * 1.23)
        assert target_of(handle).routing.replicas["a"].load() == 0


async def test_the_replica_has_the_last_word_and_both_routers_get_their_share(autojump_clock):
    async with open_stage("a", max_ongoing=2, concurrency=10) as stage:
        handles = [
            await stage.warm_handle(),
            await stage.warm_handle((await stage.network.add_host("other")).endpoint),
        ]
        # Unequal delays, so that Trio's random order among simultaneous events decides nothing.
        stage.network.delay(0.001, "a", "here")
        stage.network.delay(0.0013, "a", "other")
        began = trio.current_time()
        calls = [
            partial(handle.work, str(index), 1) for index, handle in enumerate(handles) for _ in range(20)
        ]
        assert await gather(*calls) == ["a"] * 40
        assert 20 <= trio.current_time() - began < 22
        assert min(Counter(tag for _, tag in stage.starts[:20]).get(tag, 0) for tag in "01") >= 8


async def test_slow_links_give_slower_service_but_service(autojump_clock):
    async with open_stage("ab") as stage:
        stage.network.delay(0.3)
        handle = stage.handle()
        results = await gather(*[partial(handle.work, "", 0.1)] * 100, spacing=0.2)
        assert set(results) == {"a", "b"}


async def test_scaling_down_with_late_tables_fails_no_call(autojump_clock):
    async with open_stage("abcd", concurrency=2, max_ongoing=4) as stage:
        handle = await stage.warm_handle()

        async def scale_down():
            await trio.sleep(1)
            for name in "bcd":
                stage.running_actors[name].stop(actors.Stopped())
            await trio.sleep(2)
            stage.list("a")

        calls = (partial(handle.work, str(tag), 0.1) for tag in range(200))
        _, *results = await gather(scale_down, *calls, spacing=0.02)
        assert set(results) == set("abcd")
        assert sorted(int(tag) for _, tag in stage.starts) == list(range(200))


async def test_a_replica_on_the_same_node_is_preferred_while_it_is_free(autojump_clock):
    async with open_stage("ab") as stage:
        await stage.add("near", node="caller")
        handle = await stage.warm_handle((await stage.network.add_host("caller")).endpoint)
        assert {await handle.work() for _ in range(20)} == {"near"}
        assert set(await gather(*[partial(handle.work, "", 1)] * 12)) == {"a", "b", "near"}


async def test_keys_stick_and_few_move_when_replicas_change(autojump_clock):
    async def owners():
        await trio.sleep(0.01)
        return [await runtime.with_key(handle, str(key)).work() for key in range(200)]

    async with open_stage("abcd") as stage:
        handle = await stage.warm_handle()
        before = await owners()
        assert before == await owners()
        await stage.add("e")
        moved = [new for old, new in zip(before, await owners(), strict=True) if old != new]
        assert set(moved) == {"e"}
        assert 20 < len(moved) < 60


async def test_a_key_finds_its_replica_from_the_first_call(autojump_clock):
    async with open_stage("abcd") as stage:
        owner = await runtime.with_key(await stage.warm_handle(), "k").work()
        newcomer = await stage.network.add_host("newcomer")
        stage.network.delay(0.05, newcomer, owner)
        assert await runtime.with_key(stage.handle(newcomer.endpoint), "k").work() == owner


async def test_a_key_waits_for_its_own_replica_and_holds_up_no_other(autojump_clock):
    async with open_stage("ab", max_ongoing=1) as stage:
        handle = await stage.warm_handle()
        sticky = runtime.with_key(handle, "k")
        calls = [partial(sticky.work, "sticky", 10)] * 2 + [partial(handle.work, "free")]
        first, second, free = await gather(*calls, spacing=0.01)
        assert first == second != free
        assert [tag for _, tag in stage.starts] == ["sticky", "free", "sticky"]


async def test_a_handle_follows_its_name_through_undeploy_and_deploy(autojump_clock):
    async with open_stage("a") as stage:
        handle = await stage.warm_handle()
        table, stage.table = stage.table, None
        stage.changes.notify()
        await trio.sleep(0.01)
        with pytest.raises(actors.ActorNotFound):
            await handle.work()
        stage.table = table
        assert await handle.work() == "a"
