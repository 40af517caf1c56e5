"""Where the requests for a model go, on the in-memory network."""

from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio

import actors
import runtime
from tests.runtime.client.serving.stage import Model, gather, open_stage

LOAD_SECONDS = 1


class Zoo(Model):
    @runtime.multiplexed(max_loaded=3)
    async def _load(self, key: str) -> str:
        self.stage.starts.append((self.name, key))
        await trio.sleep(LOAD_SECONDS)
        return key

    async def predict(self, seconds: float = 0) -> str:
        await self._load(actors.current_key())
        await trio.sleep(seconds)
        return self.name


@asynccontextmanager
async def open_zoo(names):
    """`stage.starts` lists the loads."""
    async with open_stage("", concurrency=2, max_ongoing=4) as stage:
        for name in names:
            await stage.add(name, cls=Zoo)
        yield stage, stage.handle(cls=Zoo)


async def new_router(stage, name="other"):
    return stage.handle((await stage.network.add_host(name)).endpoint, Zoo)


async def predict(handle, key, seconds=0):
    return await runtime.with_key(handle, key).predict(seconds)


async def keep_busy(handle, keys, clients, seconds):
    async def client(key):
        with trio.move_on_after(seconds):
            while True:
                await predict(handle, key, 0.2)

    await gather(*(partial(client, key) for key in keys for _ in range(clients)))


async def test_a_burst_of_first_requests_from_two_routers_loads_once(autojump_clock):
    async with open_zoo("abc") as (stage, handle):
        handles = handle, await new_router(stage)
        names = await gather(*(partial(predict, each, "k", 0.01) for each in handles * 20))
        assert stage.starts == [(names[0], "k")]
        assert len(set(names)) == 1


@pytest.mark.parametrize("at_once", [False, True])
async def test_as_many_models_as_fit_are_each_loaded_once(autojump_clock, at_once):
    async with open_zoo("abc") as (stage, handle):
        calls = [partial(predict, handle, f"model {number}") for number in range(9)]
        for _ in range(3):
            await gather(*calls, spacing=0 if at_once else 5)
        assert len(stage.starts) == 9


async def test_a_new_set_of_models_settles_in_place_of_the_old(autojump_clock):
    async with open_zoo("abc") as (stage, handle):
        for generation in range(4):
            for _ in range(4):
                stage.starts.clear()
                for number in range(8):
                    await predict(handle, f"model {generation}.{number}")
            assert stage.starts == []


async def test_a_new_router_finds_the_holder_after_replicas_are_added(autojump_clock):
    async with open_zoo("a") as (stage, handle):
        await gather(*(partial(predict, handle, key) for key in "xyz"))
        for name in "bcd":
            await stage.add(name, cls=Zoo)
        for each in handle, await new_router(stage):
            assert await gather(*(partial(predict, each, key) for key in "xyz")) == ["a"] * 3
        assert await predict(handle, "another") != "a"


async def test_a_hot_key_spreads_and_a_quiet_one_does_not(autojump_clock):
    async with open_zoo("abcd") as (stage, handle):
        await keep_busy(handle, ["quiet"], clients=2, seconds=20)
        await keep_busy(handle, ["hot"], clients=6, seconds=20)
        assert [key for _, key in stage.starts] == ["quiet", "hot", "hot", "hot"]


async def test_long_requests_that_wait_in_the_queue_spread_their_key(autojump_clock):
    async with open_zoo("ab") as (_, handle):
        await predict(handle, "k")
        assert set(await gather(*[partial(predict, handle, "k", 100)] * 6)) == {"a", "b"}
        assert trio.current_time() < 210


async def test_keys_do_not_spread_while_every_replica_is_busy(autojump_clock):
    async with open_zoo("ab") as (stage, handle):
        keys = [f"model {number}" for number in range(6)]
        for key in keys:
            await predict(handle, key)
        await keep_busy(handle, keys, clients=4, seconds=20)
        assert len(stage.starts) == 6


async def test_a_dead_holders_key_is_loaded_by_another(autojump_clock):
    async with open_zoo("ab") as (stage, handle):
        stage.kill(holder := await predict(handle, "k"))
        await trio.sleep(3)
        assert {holder, await predict(handle, "k")} == {"a", "b"}


async def test_in_a_rollout_models_are_loaded_only_by_the_new_version(autojump_clock):
    async with open_zoo("ab") as (stage, handle):
        holder = await predict(handle, "k")
        await stage.add("new", cls=Zoo, version="2")
        await trio.sleep(0.01)
        assert await predict(handle, "k") == holder
        stage.list(*{"a", "b"} - {holder}, "new")
        await trio.sleep(0.01)
        assert {await predict(handle, key) for key in "kxy"} == {"new"}
