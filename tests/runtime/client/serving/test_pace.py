"""With no `max_ongoing` given, a replica holds more requests for as long as it answers them quickly."""

from collections import Counter
from functools import partial

import pytest
import trio

import actors
from actors.wire import target_of
from tests.runtime.cast import Counter as CounterActor
from tests.runtime.client.serving.stage import gather, open_stage


async def most_held(stage, handle, seconds, callers=200):
    """By replica "a", while each caller makes three calls whose handlers take `seconds`."""
    mailbox, held = stage.running_actors["a"].mailbox, []

    async def keep_calling():
        for _ in range(3):
            await handle.work("", seconds)
            held.append(len(mailbox.unanswered))

    assert await gather(*[keep_calling] * callers) == [None] * callers
    return max(held)


@pytest.mark.parametrize(
    ("elastic", "seconds", "fewest", "most"),
    [(True, 0.0001, 120, 128), (True, 0.001, 20, 25), (True, 0.01, 7, 8), (False, 0.0001, 7, 8)],
)
async def test_it_holds_what_it_answers_in_25_ms(autojump_clock, elastic, seconds, fewest, most):
    async with open_stage("a", max_queued=1000, elastic=elastic) as stage:
        assert fewest <= await most_held(stage, await stage.warm_handle(), seconds) <= most
        assert stage.running_actors["a"].mailbox.arrivals == 601, "none was refused"


async def test_the_usual_limit_is_back_after_a_pause(autojump_clock):
    async with open_stage("a", max_queued=100, elastic=True) as stage:
        handle = await stage.warm_handle()
        assert await most_held(stage, handle, 0.0001, callers=100) > 90
        await trio.sleep(0.03)
        results = await gather(*[partial(handle.work, "", 1)] * 120)
        assert Counter(map(type, results)) == {str: 108, actors.Overloaded: 12}


async def test_cancelled_calls_are_not_quick_answers(autojump_clock):
    async def give_up():
        for _ in range(3):
            with trio.move_on_after(0.01):
                await handle.work("", 1)

    async with open_stage("a", max_queued=1000, elastic=True) as stage:
        handle = await stage.warm_handle()
        await gather(*[give_up] * 200, spacing=0.0001)
        assert stage.running_actors["a"].mailbox.arrivals > 20
        assert target_of(handle).routing.most_held == 0


async def test_a_slow_replica_still_has_the_last_word(autojump_clock):
    async with open_stage("a", elastic=True) as stage:
        hosts = [await stage.network.add_host(name) for name in "xyz"]
        handles = [await stage.warm_handle(host.endpoint) for host in hosts]
        await trio.sleep(0.1)
        async with trio.open_nursery() as nursery:
            for handle in handles * 8:
                nursery.start_soon(handle.work, "", 1)
            await trio.sleep(0.5)
            assert len(stage.running_actors["a"].mailbox.unanswered) == 8
        assert len(stage.starts) == 24


async def test_losing_a_stretched_replica_fails_no_idempotent_call(autojump_clock):
    async def keep_calling():
        while trio.current_time() < end:
            await handle.safe("", 0.01)

    async def kill():
        await trio.sleep(0.095)
        assert len(stage.running_actors["a"].mailbox.unanswered) > 100
        stage.kill("a")

    async with open_stage("ab", max_queued=1000, concurrency=128, elastic=True) as stage:
        handle = await stage.warm_handle()
        end = trio.current_time() + 0.1
        assert await gather(kill, *[keep_calling] * 256) == [None] * 257


@pytest.mark.parametrize("max_ongoing", [None, 8])
async def test_only_the_default_stretches(cluster, max_ongoing):
    async with cluster.open_pool(CounterActor, max_ongoing=max_ongoing) as pool:
        [member] = target_of(pool).routing.table.members
        assert (member.max_ongoing, member.elastic) == (8, max_ongoing is None)
