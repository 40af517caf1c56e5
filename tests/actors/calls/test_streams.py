from collections.abc import AsyncIterator

import pytest
import trio

import actors
from actors._transport.messages import STREAM_CREDIT
from tests.actors.calls.cast import Producer, Refused


async def read_all(stream):
    async with stream as items:
        return [item async for item in items]


@pytest.mark.parametrize("method", ["count", "count_plainly"])
async def test_items_arrive_in_order(spawn, clock, method):
    count = getattr(await spawn(Producer), method)
    assert await read_all(count(100)) == list(range(100))
    assert await read_all(count(0)) == []


async def test_producer_runs_only_as_far_as_its_credit(spawn, clock):
    producer = await spawn(Producer)
    async with producer.endless() as items:
        assert await anext(items) == 1
        # Each call lets the stream have a turn, if it wants one.
        for _ in range(2 * STREAM_CREDIT):
            produced = await producer.add(0)
        assert produced == STREAM_CREDIT


class Bulk(Producer):
    made = 0

    @actors.stream
    async def blocks(self, size: int, count: int) -> AsyncIterator[bytes]:
        for _ in range(count):
            self.made += 1
            yield bytes(size)

    async def count_made(self) -> int:
        return self.made


@pytest.mark.parametrize(("size", "ahead"), [(3 * 2**20, 6), (9 * 2**20, 3)])
async def test_a_large_item_uses_more_credit(spawn, clock, size, ahead):
    bulk = await spawn(Bulk)
    async with bulk.blocks(size, 8) as items:
        await anext(items)
        for _ in range(8):
            made = await bulk.count_made()
        assert made == ahead
        assert [len(item) async for item in items] == [size] * 7


async def test_leaving_early_ends_the_producer(spawn, probe, clock):
    producer = await spawn(Producer)
    async with producer.endless() as items:
        await anext(items)
    await probe.wait_for("producer ended")
    assert await producer.add(0) == await producer.add(0)
    with pytest.raises(trio.ClosedResourceError):
        await anext(items)


async def test_cancelling_the_consumer_cancels_a_waiting_producer(spawn, probe, begin, clock):
    producer = await spawn(Producer)
    reading = await begin(read_all, producer.after_hold())
    await probe.wait_for("call started")
    await reading.cancel()
    await probe.wait_for("call cancelled")
    assert await producer.add() == 1


async def test_generator_may_yield_inside_a_nursery(spawn, probe, clock):
    producer = await spawn(Producer)
    async with producer.from_nursery() as items:
        assert [await anext(items) for _ in range(50)] == [1] * 50
    await probe.wait_for("feeder ended")
    assert await producer.add() == 1


async def test_calling_the_producer_from_inside_the_loop(spawn, clock):
    producer = await spawn(Producer)
    async with producer.count(50) as numbers:
        async for number in numbers:
            total = await producer.add(number)
    assert total == sum(range(50))


async def test_streams_of_one_actor_interleave(spawn, clock):
    producer = await spawn(Producer)
    async with producer.count(80) as one, producer.count(80) as other:
        assert [await anext(one) + await anext(other) for _ in range(80)] == list(range(0, 160, 2))


async def test_stream_holds_the_turn_while_it_computes(spawn, probe, begin, clock):
    producer = await spawn(Producer)
    reading = await begin(read_all, producer.after_hold())
    await probe.wait_for("call started")
    call = await begin(producer.relay, [probe], "note", "other call")
    await probe.note("release call")
    assert await reading.result() == ["call"]
    await call.result()
    assert (await probe.notes())[-2:] == ["call finished", "other call"]


@pytest.mark.parametrize(("method", "error"), [("then_refuse", Refused), ("then_lie", actors.EncodingError)])
async def test_error_comes_after_the_items_before_it(spawn, clock, method, error):
    producer = await spawn(Producer)
    before = actors.count_unclaimed_errors()
    async with getattr(producer, method)() as items:
        assert await anext(items) == 1
        with pytest.raises(error):
            await anext(items)
    assert await producer.add() == 1
    assert actors.count_unclaimed_errors() == before


async def test_error_that_the_consumer_leaves_unread_is_counted(spawn, clock):
    producer = await spawn(Producer)
    before = actors.count_unclaimed_errors()
    async with producer.then_refuse() as items:
        await anext(items)
        await producer.add()
        await producer.add()
    assert actors.count_unclaimed_errors() == before + 1


async def test_stream_that_has_yielded_is_never_restarted(spawn, clock):
    producer = await spawn(Producer)
    async with producer.endless() as items:
        seen = [await anext(items)]
        await actors.kill(producer)
        with pytest.raises(actors.ActorDied) as caught:
            async for item in items:
                seen.append(item)
    assert caught.value.may_have_run
    assert seen == list(range(1, len(seen) + 1))
    assert await producer.add(0) == 0


async def test_idempotent_stream_that_has_not_yielded_is_restarted(spawn, probe, begin, clock):
    producer = await spawn(Producer)
    reading = await begin(read_all, producer.after_hold())
    await probe.wait_for("call started")
    await actors.kill(producer)
    await probe.note("release call")
    assert await reading.result() == ["call"]


async def test_actor_reads_its_own_stream_through_self(spawn, clock):
    assert await (await spawn(Producer)).sum_own_stream() == 6


async def test_misuse_says_how_to_read_a_stream(spawn, clock):
    producer = await spawn(Producer)
    with pytest.raises(TypeError, match="async with"):
        await producer.count(1)
    with pytest.raises(trio.ClosedResourceError, match="async with"):
        await anext(producer.count(1))
    with pytest.raises(actors.UnknownMethod, match="cannot be told"):
        await actors.tell(producer.count, 1)
