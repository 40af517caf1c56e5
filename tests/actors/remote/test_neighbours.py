"""One call's crash does not fail the calls around it."""

from collections.abc import AsyncIterator
from functools import partial

import numpy as np
import outcome
import pytest
import trio

import actors
from actors._transport import kept_replies


async def gather(*functions):
    """Start the functions in order, and return their outcomes."""
    outcomes = [None] * len(functions)
    waiting = list(enumerate(functions))[::-1]

    async def run_next():
        index, function = waiting.pop()
        outcomes[index] = await outcome.acapture(function)

    async with trio.open_nursery() as nursery:
        for _ in functions:
            nursery.start_soon(run_next)
    return outcomes


class Fragile(actors.Actor):
    def __init__(self, die) -> None:
        self._die = die

    async def zeros(self, size: int) -> np.ndarray | bytes:
        if size < 0:
            raise ValueError(size)
        return np.zeros(size, np.uint8) if size % 2 else bytes(size)

    async def crash(self, after: float = 0) -> None:
        if after:
            await trio.sleep(after)
        self._die()
        await trio.sleep_forever()

    @actors.stream
    async def items(self, sizes: list[int]) -> AsyncIterator[bytes]:
        for size in sizes:
            yield bytes(size)
        await self.crash()

    @actors.batched(max_size=8, max_wait=1)
    async def double(self, numbers: list[int]) -> list[int]:
        if -1 in numbers:
            await self.crash()
        return [2 * each for each in numbers]


@pytest.fixture
async def fragile(network, host):
    def die():
        network.cut(host)  # What is in the sockets is lost too.
        network.kill(host)

    fragile = await host.spawn(Fragile, die)
    await fragile.zeros(0)
    network.delay(0.01)
    return fragile


def may_have_run(result):
    with pytest.raises(actors.ActorDied) as caught:
        result.unwrap()
    return caught.value.may_have_run


@pytest.mark.parametrize(
    "sizes",
    [[0, 2] * 25, [8000] * 50, [20_000, 2, 3_000_001, 6_000_000, 2]],
    ids=["small", "full log", "large"],
)
async def test_a_crash_fails_only_the_call_that_was_running(fragile, sizes, clock):
    calls = [partial(fragile.zeros, size) for size in sizes]
    raised, *finished, running, queued = await gather(
        partial(fragile.zeros, -1), *calls, fragile.crash, partial(fragile.zeros, 0)
    )
    with pytest.raises(ValueError, match="-1"):
        raised.unwrap()
    results = [each.unwrap() for each in finished]
    assert [bytes(each) for each in results] == [bytes(size) for size in sizes]
    assert all(each.flags.writeable for each in results if isinstance(each, np.ndarray))
    assert (may_have_run(running), may_have_run(queued)) == (True, False)


async def test_a_lone_large_reply_is_kept_once_another_call_arrives(fragile, begin, clock):
    large = await begin(fragile.zeros, 20_000_000)
    await trio.sleep(0.015)
    with pytest.raises(actors.ActorDied):
        await fragile.crash()
    assert len(await large.result()) == 20_000_000


async def read_until_death(stream):
    sizes = []
    with pytest.raises(actors.ActorDied):
        async with stream as items:
            async for item in items:
                sizes.append(len(item))
    return sizes


async def test_a_stream_delivers_every_item_from_before_the_crash(fragile, clock):
    sizes = [*range(100), 1_000_000, 1, 2, 300_000, 3]
    assert await read_until_death(fragile.items(sizes)) == sizes


async def test_a_stream_skips_no_item_that_was_too_large_to_keep(fragile, monkeypatch, clock):
    monkeypatch.setattr(kept_replies, "_MAX_BLOCK_BYTES", 500_000)
    assert await read_until_death(fragile.items([1, 2, 1_000_000, 3])) == [1, 2]


async def test_copies_are_dropped_once_their_replies_have_arrived(network, host, fragile, clock):
    await gather(*[partial(fragile.zeros, size) for size in [8000, 300_000] * 20])
    file = network._memories[host.name].obj.file
    assert len(file.getvalue()) > 300_000
    await trio.sleep(3)
    assert not file.getvalue()


async def test_a_call_that_waits_for_its_batch_has_not_started(fragile, clock):
    waiting, running = await gather(partial(fragile.double, 1), fragile.crash)
    assert (may_have_run(waiting), may_have_run(running)) == (False, True)


async def test_a_call_that_a_batch_has_overtaken_has_not_started(fragile, clock):
    first = [partial(fragile.double, 1)] * 8
    outcomes = await gather(*first, partial(fragile.double, -1), partial(fragile.zeros, 0), *first[1:])
    assert [each.unwrap() for each in outcomes[:8]] == [2] * 8
    assert isinstance(outcomes[9], outcome.Value) or not may_have_run(outcomes[9])
    assert may_have_run(outcomes[8])


class Shared(actors.Actor, concurrency=100):
    def __init__(self) -> None:
        self._released = trio.Event()

    @actors.idempotent
    async def slow(self) -> str:
        await trio.sleep(3)
        return "done"

    @actors.idempotent
    async def wait(self) -> None:
        await self._released.wait()

    async def release(self) -> None:
        self._released.set()

    async def crash(self) -> None:
        raise RuntimeError("poison")


async def test_crashes_beside_an_idempotent_call_do_not_use_up_its_retries(host, nursery, clock):
    shared = await host.spawn(Shared)

    async def keep_crashing():
        while True:
            await trio.sleep(1)
            await actors.tell(shared.crash)

    nursery.start_soon(keep_crashing)
    assert await shared.slow() == "done"
    nursery.cancel_scope.cancel()


async def test_last_attempts_that_wait_for_another_call_hold_it_up_only_once(host, begin, clock):
    shared = await host.spawn(Shared)
    waiters = [await begin(shared.wait) for _ in range(10)]
    for _ in range(2):
        await actors.tell(shared.crash)
        await trio.sleep(1)
    with trio.fail_after(5):
        await shared.release()
        for each in waiters:
            await each.result()
