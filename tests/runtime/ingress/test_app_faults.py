"""What an ASGI app's clients see when a replica dies or a node stops."""

import json
import os
import signal
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
import trio
from fastapi import FastAPI
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import actors
import runtime
from tests.clusters import open_rig
from tests.runtime.ingress.live_apps import Live, LiveOnAsyncio
from tests.runtime.ingress.support import async_client_for
from tests.runtime.ingress.test_draining import events_of


class DiesOnce(actors.Actor):
    def __init__(self, folder):
        self._folder = folder

    @runtime.asgi
    def app(self):
        async def app(scope, receive, send):
            assert scope["type"] == "http"
            body = (await receive())["body"]
            if not (mark := self._folder / scope["method"]).exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": body})

        return app


async def test_a_safe_request_is_retried_with_its_small_body_and_another_is_not(cluster, tmp_path):
    async def slowly():
        yield b"a"
        await trio.sleep(0.1)
        yield b"b"

    await cluster.deploy(DiesOnce, tmp_path, route="/dies", replicas=2)
    async with async_client_for(cluster.http_url) as http:
        assert (await http.request("GET", "/dies", content=slowly())).text == "ab"
        assert (await http.post("/dies", content=b"ab")).status_code == 502


async def test_a_stopping_node_keeps_its_sockets_until_drain_timeout(tmp_path, no_leaks):
    journal = tmp_path / "journal"
    async with open_rig(tmp_path, {"CPU": 1, "stays": 1}, {"CPU": 1}) as rig, rig.connect() as cluster:
        await cluster.deploy(Live, journal, route="/live", resources={"stays": 1}, drain_timeout=0.5)
        [url] = [each.http_url for each in (await cluster.status()).nodes if "stays" not in each.resources]

        def talk_until_closed():
            echoes = 0
            with connect(f"ws{url[4:]}/live/echo", proxy=None) as websocket, pytest.raises(ConnectionClosed):
                rig.nodes[1].terminate()
                for echoes in range(1_000_000):
                    websocket.send(str(echoes))
                    assert json.loads(websocket.recv(20))["text"] == str(echoes)
            return echoes, websocket.close_code

        echoes, code = await trio.to_thread.run_sync(talk_until_closed)
        assert echoes > 10 and code == 1012
        assert await rig.nodes[1].wait() == 0
        assert journal.read_text() == "echo closed with 1012\n"


async def warnings_about(cluster, name):
    return [each.text for each in await events_of(cluster) if each.subject == name and each.level != "info"]


@pytest.mark.parametrize("cls", [Live, LiveOnAsyncio])
async def test_an_app_shuts_down_after_its_endless_stream_is_cut(cluster, tmp_path, cls):
    journal, name = tmp_path / "journal", f"feed-{cls.__name__}"
    await cluster.deploy(cls, journal, name=name, route="/feed", drain_timeout=1)
    async with async_client_for(cluster.http_url) as http, http.stream("GET", "/feed/feed") as reply:
        await cluster.undeploy(name)
        with pytest.raises(httpx.RemoteProtocolError):
            await reply.aread()
    assert journal.read_text() == "old shut down\n"
    [warning] = await warnings_about(cluster, name)
    assert "drain_timeout of 1 s" in warning


class NeverShutsDown(actors.Actor, loop="asyncio"):
    @runtime.asgi
    def app(self):
        @asynccontextmanager
        async def lifespan(app):
            yield
            await anyio.sleep_forever()

        return FastAPI(lifespan=lifespan)


async def test_a_shutdown_that_is_cut_is_a_warning_and_not_the_apps_failure(cluster, capfd):
    await cluster.deploy(NeverShutsDown, route="/never", drain_timeout=0.1)
    await cluster.undeploy("NeverShutsDown")
    [warning] = await warnings_about(cluster, "NeverShutsDown")
    assert "drain_timeout of 0.1 s" in warning
    assert "Traceback" not in capfd.readouterr().err
