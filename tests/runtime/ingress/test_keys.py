"""A routing key reaches its handler by every way in, and picks a model there."""

import os
from collections.abc import AsyncIterator, Iterator
from functools import partial

import grpc
import pytest
import trio
from fastapi import FastAPI

import actors
import runtime
from tests.benchmarks import echo_proto
from tests.runtime.client.serving.stage import gather
from tests.runtime.ingress.support import async_client_for
from tests.runtime.scripted import scripted


class Tenants(actors.Actor, concurrency=8):
    @runtime.multiplexed(max_loaded=2)
    def load(self, key: str) -> str:
        return f"{key} in {os.getpid()}"

    @runtime.endpoint
    async def predict(self) -> str:
        return await self.load(actors.current_key())

    async def plain(self, ballast: bytes = b"") -> str | None:
        return actors.current_key()

    @actors.blocking
    def blocking(self) -> str | None:
        return actors.current_key()

    @actors.stream
    async def stream(self) -> AsyncIterator[str | None]:
        yield actors.current_key()
        yield actors.current_key()

    @actors.blocking
    @actors.stream
    def blocking_stream(self) -> Iterator[str | None]:
        yield actors.current_key()
        yield actors.current_key()

    @actors.batched(max_size=3, max_wait=20)
    async def batch(self, items: list[str]) -> list[tuple[str | None, list[str]]]:
        return [(actors.current_key(), items)] * len(items)

    async def onward(self, other: "Tenants") -> list[str | None]:
        async with actors.open_supervisor() as supervisor:
            child = await supervisor.spawn(Tenants)
            return [await other.plain(), await child.plain(), actors.current_key()]

    @runtime.grpc_method(echo_proto.PATH)
    async def size_of_key(self, request):
        return echo_proto.Size(value=len(actors.current_key()))

    @runtime.asgi
    def app(self):
        app = FastAPI()
        app.get("/async")(self.predict)
        app.get("/sync")(lambda: self.load(actors.current_key()))
        return app


class AsyncioTenants(Tenants, loop="asyncio"):
    pass


async def read(method):
    async with method() as items:
        return [each async for each in items]


def call_grpc(address, key):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        method = channel.unary_unary(echo_proto.PATH, None, echo_proto.Size.FromString)
        return method(b"", metadata=[("x-routing-key", key)], timeout=30).value


@pytest.mark.parametrize("cls", [Tenants, AsyncioTenants])
async def test_the_key_reaches_every_kind_of_handler_and_goes_no_further(cluster, cls):
    handle = await cluster.deploy(cls, route="/tenants", grpc=True)
    for key in "zoë", "", "k" * 65536:
        assert await runtime.with_key(handle, key).plain(bytes(1_000_000)) == key
    with pytest.raises(ValueError, match="at most 64 KiB"):
        runtime.with_key(handle, "é" * 40_000)

    keyed = runtime.with_key(handle, "a")
    assert [await keyed.blocking(), await handle.blocking(), await handle.plain()] == ["a", None, None]
    assert await read(keyed.stream) == await read(keyed.blocking_stream) == ["a", "a"]
    assert await keyed.onward(handle) == [None, None, "a"]
    batches = await gather(*(partial(runtime.with_key(handle, key).batch, key) for key in "ababab"))
    assert batches == [(key, [key] * 3) for key in "ababab"]

    model = await keyed.predict()
    assert await trio.to_thread.run_sync(call_grpc, cluster.grpc_address, "seven 7") == 7
    async with async_client_for(f"{cluster.http_url}/tenants") as http:
        for method, path in ("POST", "/predict"), ("GET", "/async"), ("GET", "/sync"):
            assert (await http.request(method, path, headers={"X-Routing-Key": "a"})).json() == model
            missing = await http.request(method, path)
            assert (missing.status_code, "X-Routing-Key" in missing.text) == (400, True)
        for key, status in (b"k" * 65536, 200), (b"\xe9" * 900_000, 431):
            assert (await http.post("/predict", headers={b"X-Routing-Key": key})).status_code == status


class Sessions(actors.Actor):
    @actors.batched(max_size=3, max_wait=5)
    async def together(self, items: list[str]) -> list[int]:
        return [len(items)] * len(items)

    @actors.batched(max_size=3, max_wait=0.01)
    async def apart(self, items: list[str]) -> list[str | None]:
        return [actors.current_key()] * len(items)

    @actors.batched(max_size=3, max_wait=5)
    async def indirect(self, items: list[str]) -> list[str | None]:
        return [await self.key()] * len(items)

    async def key(self) -> str | None:
        try:
            return actors.current_key()
        except RuntimeError as error:
            return str(error)


@scripted
async def test_sticky_sessions_share_a_batch_unless_it_needs_their_key(stage, cluster):
    def call(method, keys):
        return gather(*(partial(getattr(runtime.with_key(handle, key), method), key) for key in keys))

    handle = await cluster.deploy(Sessions)
    assert await call("together", "abc") == [3, 3, 3]
    assert await call("apart", "abc") == [*"abc"]
    assert await call("indirect", "aaa") == [*"aaa"]
    assert all("several routing keys" in each for each in await call("indirect", "abc"))
