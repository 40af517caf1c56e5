"""A node with several ingress processes behaves as one."""

import sys
from collections import Counter
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
import trio

import runtime
from actors.wire import listening_socket
from runtime.base import _platform
from runtime.head.observe._collector import Collector
from runtime.node import _ingress_ports
from tests.clusters import eventually, ingress_pids, open_rig, sigkill
from tests.runtime.head.observe.test_metrics import Scrape
from tests.runtime.ingress.cast import Gate, Shop
from tests.runtime.ingress.support import async_client_for
from tests.runtime.ingress.test_access_log import read_log
from tests.runtime.ingress.test_draining import wait_unready

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems run one ingress")

MOST = 24
"""With this many connections, the chance that one of two ingresses gets none is one in eight million."""


@pytest.mark.parametrize(
    ("cpus", "setting", "is_linux", "expected"),
    [
        (2, 0, True, 1),
        (7.5, 0, True, 1),
        (8, 0, True, 2),
        (96, 0, True, 8),
        (2, 3, True, 3),
        (96, 3, False, 1),
    ],
)
def test_how_many_a_node_runs(monkeypatch, cpus, setting, is_linux, expected):
    monkeypatch.setattr(_ingress_ports, "usable_cpus", lambda: cpus)
    monkeypatch.setattr(_platform, "_LINUX", is_linux)
    settings = runtime.Settings(ingress_processes=setting)
    with (
        listening_socket("127.0.0.1", 0) as first,
        _ingress_ports.open_ingress_files(first.fileno(), -1, settings, can_share_port=True) as files,
    ):
        assert len(files.listeners) == expected
        with pytest.raises(OSError, match="in use"):  # Another node must still be refused the port.
            listening_socket(*first.getsockname())


@pytest.mark.parametrize("value", [-1, 65, "2", True])
def test_a_bad_number_is_refused(value):
    with pytest.raises(runtime.ConfigError, match="ingress_processes"):
        runtime.Settings(ingress_processes=value)


def served_by(pid, url):
    """The client ports of the connections that an ingress has."""
    found = psutil.Process(pid).net_connections()
    return {each.raddr.port for each in found if each.laddr.port == urlsplit(url).port and each.raddr}


async def connect(stack, url):
    """A client with one connection that has been served, and that connection's port."""
    http = await stack.enter_async_context(async_client_for(url))
    reply = await http.post("/shop/add", json={"a": 1})
    assert reply.json() == 2
    return http, reply.extensions["network_stream"].get_extra_info("client_addr")[1]


async def test_two_ingresses_share_a_port_its_limit_and_its_stop(tmp_path, no_leaks):
    settings = {"ingress_processes": 2, "max_connections": MOST}
    async with (
        open_rig(tmp_path, {"CPU": 2}, **settings) as rig,
        rig.connect() as cluster,
        AsyncExitStack() as stack,
    ):
        await cluster.deploy(Shop, route="/shop")
        gate = await cluster.deploy(Gate, route="/gate")
        url, (victim, survivor) = cluster.http_url, await ingress_pids(cluster)

        clients = {port: http for http, port in [await connect(stack, url) for _ in range(MOST)]}
        lost, kept = served_by(victim, url), served_by(survivor, url)
        assert lost and kept and lost | kept == clients.keys()
        async with async_client_for(url) as http:
            assert "too many connections" in (await http.post("/shop/add", json={"a": 1})).text
            assert (await http.get("/-/ready")).status_code == 503

        async def all_are_recorded():
            lines = [each for each in await read_log(cluster, "access") if "deployment=Shop" in each]
            statuses = Counter(each.partition("status=")[2][:3] for each in lines)
            [shop] = [each for each in (await cluster.status()).deployments if each.name == "Shop"]
            scrape = Scrape(await Collector.at(cluster._session.endpoint, cluster._session.head).exposition())
            scraped = sum(scrape.values("actors_ingress_requests_total", deployment="Shop", status="200"))
            return statuses == {"200": MOST, "503": 1} and shop.requests.ok == scraped == MOST

        await eventually(all_are_recorded)

        # A crash costs only its own connections, whose places are free again. New ones wait for the restart.
        sigkill(victim)
        await eventually(lambda: not psutil.pid_exists(victim))
        for port in kept:
            assert (await clients[port].post("/shop/add", json={"a": 2})).json() == 3
        await stack.aclose()
        await eventually(lambda: not served_by(survivor, url))
        clients = {port: http for http, port in [await connect(stack, url) for _ in range(MOST)]}
        [successor] = set(await ingress_pids(cluster)) - {survivor}
        busy, idle = (clients[served_by(pid, url).pop()] for pid in (survivor, successor))

        # Both turn unready, and the node waits for a request that only one of them has.
        async with trio.open_nursery() as nursery:

            async def enter():
                assert (await busy.post("/gate/enter")).status_code == 200

            nursery.start_soon(enter)
            await gate.wait_entered()
            rig.nodes[0].terminate()
            assert "stopping" in (await wait_unready(idle)).text
            other = next(clients[port] for port in served_by(survivor, url) if clients[port] is not busy)
            assert "stopping" in (await wait_unready(other)).text
            await gate.open()
        assert await rig.nodes[0].wait() == 0
        with pytest.raises(httpx.ConnectError):
            await idle.get("/-/healthz")
