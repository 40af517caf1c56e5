"""The cache behind `runtime.multiplexed`, in one actor."""

import asyncio
import threading
import weakref
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio

import actors
import runtime
from tests.runtime.client.serving.stage import gather


class Weights:
    def __init__(self, key):
        self.key, self.cycle = key, self


class Shelf(actors.Actor, concurrency=16):
    def __init__(self):
        self.loads, self.alive, self.most_alive = [], weakref.WeakSet(), 0

    @runtime.multiplexed(max_loaded=2)
    async def load(self, key: str) -> Weights:
        self.loads.append(key)
        self.alive.add(weights := Weights(key))
        self.most_alive = max(self.most_alive, len(self.alive))
        await trio.sleep(1)
        if key == "flaky" and self.loads.count(key) == 1:
            raise FileNotFoundError("no weights")
        return weights

    async def use(self, key: str | None) -> str:
        return (await self.load(key)).key

    async def report(self) -> tuple[list[str], int]:
        return self.loads, self.most_alive


@asynccontextmanager
async def spawned(cls):
    async with actors.open_supervisor() as supervisor:
        yield await supervisor.spawn(cls)


async def test_the_least_recently_used_model_goes_before_the_next_is_loaded(autojump_clock):
    async with spawned(Shelf) as shelf:
        assert [await shelf.use(key) for key in "abacab"] == list("abacab")
        assert await shelf.report() == (list("abcb"), 2)


async def test_loads_of_more_keys_than_fit_wait_for_each_other(autojump_clock):
    async with spawned(Shelf) as shelf:
        assert await gather(*(partial(shelf.use, key) for key in "abcdabcd")) == list("abcdabcd")
        loads, _ = await shelf.report()
        assert (sorted(loads), trio.current_time()) == (list("abcd"), 2)


@pytest.mark.parametrize("second_arrives", [0.1, 0.7])
async def test_a_load_goes_on_when_its_first_caller_leaves(autojump_clock, second_arrives):
    async def leave():
        with trio.move_on_after(0.5):
            await shelf.use("a")

    async with spawned(Shelf) as shelf:
        assert await gather(leave, partial(shelf.use, "a"), spacing=second_arrives) == [None, "a"]
        assert await shelf.report() == (["a"], 1)


async def test_a_load_that_nobody_waits_for_does_not_hold_up_a_stop(autojump_clock):
    async with spawned(Shelf) as shelf:
        with trio.move_on_after(0.1):
            await shelf.use("a")
    assert trio.current_time() == 0.1


async def test_a_failed_load_fails_those_who_waited_and_is_not_kept(autojump_clock):
    async with spawned(Shelf) as shelf:
        errors = await gather(*[partial(shelf.use, "flaky")] * 3)
        assert all(isinstance(error, FileNotFoundError) for error in errors)
        assert await shelf.use("flaky") == "flaky"
        assert (await shelf.report())[0] == ["flaky"] * 2


async def test_a_missing_key_is_the_callers_error_and_names_the_remedy():
    async with spawned(Shelf) as shelf:
        with pytest.raises(runtime.HTTPError, match=r"400 .*X-Routing-Key.*runtime\.with_key"):
            await shelf.use(None)


async def test_a_lifespan_can_load_ahead_of_traffic(autojump_clock):
    class Eager(Shelf):
        @asynccontextmanager
        async def lifespan(self):
            await self.load(key="a")
            yield

    async with spawned(Eager) as shelf:
        await shelf.use("a")
        assert await shelf.report() == (["a"], 1)


async def test_an_instance_that_a_test_constructs_has_the_cache_too(autojump_clock):
    shelf = Shelf()
    assert [await shelf.use(key) for key in "abacb"] == list("abacb")
    assert shelf.loads == list("abcb")


def _plain_loader(self, key: str) -> str:
    self.loads.append(threading.current_thread() is self.loop_thread)
    return key.upper()


async def _async_loader(self, key: str) -> str:
    await (asyncio if self.__actor_options__.loop == "asyncio" else trio).sleep(0.001)
    self.loads.append(False)
    return key.upper()


LOADERS = {
    "async": lambda mark: mark(_async_loader),
    "plain": lambda mark: mark(_plain_loader),
    "blocking inside": lambda mark: mark(actors.blocking(_plain_loader)),
    "blocking outside": lambda mark: actors.blocking(mark(_plain_loader)),
}


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@pytest.mark.parametrize("loader", LOADERS)
async def test_every_kind_of_loader_serves_every_kind_of_method(loader, loop, concurrency):
    class Mixed(actors.Actor, loop=loop, concurrency=concurrency):
        load = LOADERS[loader](runtime.multiplexed(max_loaded=4))

        def __init__(self):
            self.loads, self.loop_thread = [], threading.current_thread()

        async def on_loop(self) -> str:
            return await self.load("a")

        @actors.blocking
        def on_thread(self) -> str:
            return self.load("b")

        @actors.blocking
        def through_trio(self) -> str:
            return trio.from_thread.run(self.load, "c")

        async def on_own_thread(self) -> str:
            to_thread = asyncio.to_thread if loop == "asyncio" else trio.to_thread.run_sync
            return await to_thread(lambda: self.load("d"))

        async def report(self) -> list[bool]:
            return self.loads

    async with spawned(Mixed) as mixed:
        calls = [mixed.on_loop, mixed.on_thread, mixed.through_trio, mixed.on_own_thread]
        expected = list("ABCD")
        if loader == "blocking outside":  # Like any blocking method, it has to be awaited.
            calls, expected = calls[::2], expected[::2]
        assert await gather(*calls * 2) == expected * 2
        assert await mixed.report() == [False] * len(calls)


def test_a_mistaken_use_of_the_decorator_is_explained():
    with pytest.raises(ValueError, match="max_loaded must be a whole number"):
        runtime.multiplexed(max_loaded=0)
    with pytest.raises(TypeError, match="takes `self` and a key"):
        runtime.multiplexed()(lambda self: None)
