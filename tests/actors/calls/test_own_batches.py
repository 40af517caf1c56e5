"""Calls that an actor's methods make to its own batched method."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import trio

import actors


class Front(actors.Actor, concurrency=3, grace=1000):
    sleep = staticmethod(trio.sleep)

    def __init__(self, log: list) -> None:
        self.log = log

    @asynccontextmanager
    async def lifespan(self):
        assert await self._sizes("warm up") == ("warm up", 1)
        self.log.clear()
        yield

    async def ask(self, item: str) -> tuple[str, int]:
        return await self._sizes(item)

    async def nothing(self) -> None: ...

    @actors.batched(max_size=3, max_wait=10)
    async def _sizes(self, items: list[str]) -> list[tuple[str, int] | Exception]:
        self.log.append((sorted(items), sorted((actors.current_request_id() or "").split(","))))
        if "raise" in items:
            raise KeyError("all")
        if "cycle" in items:
            await actors.current(self).nothing()
        if "slow" in items:
            try:
                await self.sleep(100)
            finally:
                self.log.append("ended")
        return [ValueError(item) if item == "bad" else (item, len(items)) for item in items]


class AsyncioFront(Front, loop="asyncio"):
    sleep = staticmethod(asyncio.sleep)


@pytest.fixture
def log():
    return []


@pytest.fixture(params=[Front, AsyncioFront])
async def front(request, supervisor, log):
    return await supervisor.spawn(request.param, log)


async def ask_all(front, *items, patience=None):
    """Ask at once. `patience` has the seconds after which some of the callers leave."""
    outcomes = {}

    async def ask(item):
        with trio.move_on_after((patience or {}).get(item, 5000)), actors.use_request_id(item):
            try:
                outcomes[item] = await front.ask(item)
            except Exception as error:
                outcomes[item] = error

    async with trio.open_nursery() as nursery:
        for item in items:
            nursery.start_soon(ask, item)
    return outcomes


async def test_callers_that_hold_every_turn_share_a_batch_at_once(front, log, autojump_clock):
    began = trio.current_time()
    assert await ask_all(front, *"abcdef") == {item: (item, 3) for item in "abcdef"}
    assert trio.current_time() == began
    assert [items for items, _ in log] == [ids for _, ids in log]


async def test_a_partial_batch_starts_after_max_wait(front, autojump_clock):
    began = trio.current_time()
    assert await ask_all(front, "a", "b") == {"a": ("a", 2), "b": ("b", 2)}
    assert trio.current_time() - began == pytest.approx(10)


async def test_a_returned_error_fails_one_caller_and_a_raised_one_fails_all(front, autojump_clock):
    outcomes = await ask_all(front, "bad", "good")
    assert isinstance(outcomes["bad"], ValueError)
    assert outcomes["good"] == ("good", 2)
    outcomes = await ask_all(front, "raise", "good")
    assert [isinstance(each, KeyError) for each in outcomes.values()] == [True, True]


async def test_a_caller_that_leaves_early_is_left_out(front, autojump_clock):
    assert await ask_all(front, "a", "b", patience={"a": 1}) == {"b": ("b", 1)}
    assert await ask_all(front, "a", patience={"a": 1}) == {}
    assert await front.ask("c") == ("c", 1)


async def test_a_running_batch_is_cancelled_only_when_all_its_callers_have_gone(front, log, autojump_clock):
    assert await ask_all(front, "slow", "b", patience={"slow": 20}) == {"b": ("b", 2)}
    log.clear()
    assert await ask_all(front, "slow", "b", patience={"slow": 20, "b": 30}) == {}
    await trio.sleep(1)
    assert log[1:] == ["ended"]


async def test_a_call_back_that_could_get_no_turn_is_a_cycle(front, autojump_clock):
    assert "CallCycle" in str((await ask_all(front, "cycle", "b", "c"))["b"])


@pytest.mark.parametrize("end", [actors.stop, actors.kill])
async def test_an_actor_that_ends_does_not_wait_for_the_batch_to_fill(front, end, autojump_clock):
    async def end_soon():
        await trio.sleep(1)
        await end(front)

    began = trio.current_time()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(end_soon)
        outcome = (await ask_all(front, "a"))["a"]
    assert outcome == ("a", 1) if end is actors.stop else isinstance(outcome, actors.ActorDied)
    assert trio.current_time() - began < 10


@pytest.mark.parametrize("base", [Front, AsyncioFront])
async def test_a_stop_does_not_wait_for_a_background_tasks_call(supervisor, base, log, autojump_clock):
    class Busy(base, grace=5):
        @asynccontextmanager
        async def lifespan(self):
            async with actors.open_background() as nursery:
                nursery.start_soon(self._sizes, "slow")
                yield
            await self.sleep(1)
            self.log.append("torn down")

    busy = await supervisor.spawn(Busy, log)
    await trio.sleep(20)
    await actors.stop(busy)
    assert log[1:] == ["ended", "torn down"]
