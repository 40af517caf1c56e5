"""Keyed actors as deployments of real processes: each kind of method, and HTTP."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from urllib.parse import quote

import httpx
import openapi_spec_validator
import pytest
import trio

import actors
import runtime
from runtime import with_key
from runtime.head.observe._collector import Collector
from tests.e2e.shell import EXAMPLES, post
from tests.runtime.cli.conftest import command, shared_home

__all__ = ["command", "shared_home"]


class Counter(actors.Actor, keyed=True):
    state: int = 10

    @runtime.endpoint
    async def add(self, amount: int = 1) -> int:
        self.state += amount
        if amount < 0:
            raise runtime.HTTPError(409, "only upwards")
        return self.state

    @runtime.endpoint
    @actors.readonly
    async def look(self) -> tuple[str, int]:
        return actors.current_key(), self.state

    @runtime.endpoint
    @actors.stream
    async def count(self, times: int) -> AsyncIterator[int]:
        for _ in range(times):
            self.state += 1
            yield self.state

    @actors.blocking
    def add_later(self) -> bool:
        self.state += 100
        actors.set_timer("soon", 0, self.add, 1000)
        return threading.current_thread() is not threading.main_thread()

    @actors.readonly
    @actors.stream
    async def watch(self) -> AsyncIterator[int]:
        async for _ in actors.commits():
            yield self.state

    @actors.readonly
    @actors.stream
    @actors.blocking
    def watch_on_a_thread(self) -> Iterator[int]:
        for _ in actors.commits():
            yield self.state


class OnAsyncio(Counter, loop="asyncio"):
    @asynccontextmanager
    async def lifespan(self):
        self.loop, self.first = asyncio.get_running_loop(), self.state
        yield

    async def add(self, amount: int = 1) -> int:
        await asyncio.sleep(0)
        assert (self.loop, self.first) == (asyncio.get_running_loop(), 10)
        return await super().add(amount)


pytestmark = pytest.mark.usefixtures("running_store")


@pytest.fixture
def name(request):
    """State outlives its deployment, so each test has a name of its own."""
    return "keyed-" + "".join(filter(str.isalnum, request.node.name))[-40:]


@pytest.mark.parametrize("cls", [Counter, OnAsyncio])
async def test_each_kind_of_method_is_a_turn(cluster, name, cls):
    counter = with_key(await cluster.deploy(cls, name=name, replicas=2), "a")
    await actors.tell(counter.add, -1)
    with pytest.raises(runtime.HTTPError):
        await counter.add(-1)
    async with counter.watch() as counts, counter.watch_on_a_thread() as others:
        assert (await anext(counts), await anext(others)) == (10, 10)
        assert await counter.add_later()
        for each in counts, others:
            while await anext(each) != 1110:
                pass
    async with counter.count(2) as counts:
        assert [each async for each in counts] == [1111, 1112]
    await cluster.delete_key(name, "a")
    assert await counter.add() == 11


async def test_http_takes_the_key_from_the_path(cluster, name):
    await cluster.deploy(Counter, name=name, route="/counters", cors_origins=["*"])
    async with httpx.AsyncClient(base_url=f"{cluster.http_url}/counters", trust_env=False) as client:
        for key in "plain", "{key}", "a/b c%2F?é\0", "openapi.json":
            path = f"/{quote(key, safe='')}"
            assert (await client.post(f"{path}/add")).json() == 11
            assert (await client.post(f"{path}/add", json={"amount": -1})).status_code == 409
            assert (await client.post(f"{path}/look", headers={"x-routing-key": "other"})).json() == [key, 11]

        async def post(path, key, **body):
            return await client.post(f"/plain/{path}", json=body, headers={"Idempotency-Key": key})

        for _ in range(2):
            assert (await post("add", "one", amount=5)).json() == 16
            assert (await post("count", "two", times=2)).text == "data: 17\n\ndata: 18\n\n"
        assert (await client.post("/plain/add")).json() == 19
        refused = [
            await post("add", "one", amount=6),
            await post("add", "x" * 257),
            await client.post("/%FF/add"),
            await client.post(f"/{'x' * 1025}/add"),
            await client.post("/add"),
            await client.get("/plain/add"),
        ]
        assert [each.status_code for each in refused] == [422, 422, 422, 422, 404, 405]
        assert "/counters/{key}/add" in refused[4].text
        document = (await client.get("/openapi.json")).json()
    openapi_spec_validator.validate(document)
    assert "/counters/{key}/add" in document["paths"]


async def test_inspect_and_metrics_know_of_keys(cluster, shared_cluster, name):
    counter = with_key(await cluster.deploy(Counter, name=name), "the\x1bkey")
    async with counter.watch() as counts:
        await anext(counts)
        command = [sys.executable, "-m", "runtime", "inspect", name]
        environment = os.environ | {"RUNTIME_HOME": str(shared_cluster.home.path)}
        shown = (await trio.run_process(command, env=environment, capture_stdout=True)).stdout.decode()
        metrics = await Collector.at(cluster._session.endpoint, cluster._session.head).exposition()
    assert "watch, key 'the\\x1bkey'" in shown
    assert f'actors_resident_keys{{deployment="{name}"}} 1' in metrics


def test_deploy_prints_urls_that_have_a_place_for_the_key(command, shared_home, name):
    code, output, _ = command(
        "deploy", f"{EXAMPLES / 'agents.py'}:Agent", "--name", name, "--route", "/agents"
    )
    [url] = [each for each in output.split() if each.endswith("/send")]
    assert (code, post(url.replace("{key}", "ada"), {"text": "Remind me to rest."})) == (0, 0)
    assert command("undeploy", name)[0] == 0


async def test_a_synchronous_client(cluster, shared_cluster, name, monkeypatch):
    monkeypatch.setenv("RUNTIME_HOME", str(shared_cluster.home.path))

    def main():
        with runtime.sync.connect() as connected:
            counter = with_key(connected.deploy(Counter, name=name), "a")
            with actors.use_idempotency_key("once"):
                return [counter.add(), actors.sync.submit(counter.add).result()]

    assert await trio.to_thread.run_sync(main) == [11, 11]
