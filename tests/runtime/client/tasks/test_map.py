"""The shape of `map`, apart from where the work runs."""

import itertools
import math

import pytest
import trio

from runtime.client.tasks._map import Map


async def after(seconds):
    await trio.sleep(abs(seconds))
    if seconds < 0:
        raise KeyError(seconds)
    return seconds


def mapping(items, apply=after, limit=10, ordered=True, return_errors=False):
    return Map(apply, limit, ordered, return_errors).open(items)


async def collect(*args, **options):
    async with mapping(*args, **options) as results:
        return [each async for each in results]


async def test_results_come_in_order_or_as_they_finish(autojump_clock):
    assert await collect([3, 1, 2]) == [3, 1, 2]
    assert trio.current_time() == 3
    assert await collect([3, 1, 2], ordered=False) == [1, 2, 3]
    assert await collect([]) == []


async def test_items_are_begun_in_order():
    async def note(item):
        begun.append(item)

    begun = []
    await collect(range(200), note)
    assert begun == list(range(200))


@pytest.mark.parametrize("ordered", [True, False])
async def test_an_endless_input_is_taken_only_so_far_ahead(autojump_clock, ordered):
    taken = itertools.count()
    async with mapping((0 for _ in taken), limit=5, ordered=ordered) as results:
        for _ in range(3):
            await anext(results)
        await trio.sleep(100)
    assert next(taken) == 8


async def test_a_slow_async_input_holds_up_no_result_and_is_closed(autojump_clock):
    closed = []

    async def trickle():
        try:
            while True:
                yield 1
                await trio.sleep(100)
        finally:
            closed.append(True)

    async with mapping(trickle()) as results:
        await anext(results)
    assert (trio.current_time(), closed) == (1, [True])


async def test_an_error_is_raised_in_its_place_and_cancels_the_rest(autojump_clock):
    seen = []
    with pytest.raises(KeyError):
        async with mapping([2, -1, 100]) as results:
            async for each in results:
                seen.append(each)
    assert (seen, trio.current_time()) == ([2], 2)


async def test_errors_can_be_returned_instead(autojump_clock):
    first, error, last = await collect([1, -1, 2], return_errors=True)
    assert (first, type(error), last) == (1, KeyError, 2)


async def test_an_error_in_the_input_comes_after_the_results_before_it(autojump_clock):
    async with mapping(2 / each for each in [1, 2, 0]) as results:
        assert [await anext(results), await anext(results)] == [2, 1]
        with pytest.raises(ZeroDivisionError):
            await anext(results)


async def test_an_input_that_is_not_iterable_is_refused():
    with pytest.raises(TypeError, match="not iterable"):
        await collect(5)


@pytest.mark.parametrize("ordered", [True, False])
async def test_an_error_names_its_item(autojump_clock, ordered):
    with pytest.raises(KeyError) as caught:
        await collect([3, 2, -1.5], ordered=ordered)
    assert caught.value.__notes__ == ["This was the map's item at index 2: -1.5"]
    (error,) = await collect(["x" * 10**6], ordered=ordered, return_errors=True)
    assert "index 0: 'xxx" in error.__notes__[0] and len(error.__notes__[0]) < 300


async def test_an_item_that_cannot_be_printed_keeps_its_error(cluster):
    async with cluster.map(math.sqrt, [10**5000, 4], return_errors=True) as results:
        error, root = [each async for each in results]
    assert isinstance(error, OverflowError) and root == 2
    assert "index 0" in error.__notes__[-1]


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize(("seconds", "finished"), [(0, []), (0.5, []), (1.5, [1])])
async def test_reading_cancelled_work_after_the_block_is_an_error(autojump_clock, ordered, seconds, finished):
    async with mapping([1, 2, 3], limit=2, ordered=ordered) as results:
        if seconds:
            await trio.sleep(seconds)
    assert [await anext(results) for _ in finished] == finished
    with trio.fail_after(100), pytest.raises(RuntimeError, match="inside the `with` block"):
        await anext(results)


async def test_work_that_finished_in_the_block_can_be_read_after_it(autojump_clock):
    async with mapping([1, 2]) as results:
        await trio.sleep(3)
    assert [each async for each in results] == [1, 2]
