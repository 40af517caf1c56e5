"""What clients and operators see when a node stops, or when a replica is replaced under a long request."""

import httpx
import pytest
import trio

import runtime
from runtime.ingress._traffic import Traffic
from runtime.services._observing import EventLogService
from tests.clusters import eventually, open_rig
from tests.runtime.ingress.cast import Gate, Shop
from tests.runtime.ingress.support import async_client_for, data_of


class Pipeline(Gate):
    def __init__(self, shop: Shop):
        super().__init__()
        self._shop = shop

    @runtime.endpoint
    async def add_later(self) -> int:
        await self.enter()
        return await self._shop.add(1)


async def events_of(cluster):
    session = cluster._session
    return await EventLogService.at(session.endpoint, session.head).read(0, False)


async def read_until_cut(reply):
    lines = []
    with pytest.raises(httpx.RemoteProtocolError):
        async for line in reply.aiter_lines():
            lines.append(line)
    return data_of(lines)[-1]["status"]


async def wait_unready(http):
    async def is_unready():
        reply = await http.get("/-/ready")
        return reply.status_code == 503 and reply

    return await eventually(is_unready)


async def test_nodes_stop_one_after_the_other(tmp_path, no_leaks):
    async with (
        open_rig(tmp_path, {"CPU": 1, "last": 9}, {"CPU": 1, "first": 1}) as rig,
        rig.connect() as cluster,
    ):
        shop = await cluster.deploy(Shop, route="/shop", resources={"last": 1}, drain_timeout=0.5)
        pipeline = await cluster.deploy(Pipeline, shop, route="/pipeline", resources={"last": 1})
        await cluster.deploy(Gate, resources={"first": 1})
        last, first = (await cluster.status()).nodes

        async with async_client_for(first.http_url) as http:
            async with http.stream("POST", "/shop/say", json={"words": ["a"], "then": "hang"}) as stream:
                assert (await http.get("/-/ready")).status_code == 200
                rig.nodes[1].terminate()
                assert "stopping" in (await wait_unready(http)).json()["error"]
                reply = await http.post("/shop/add", json={"a": 1})
                assert (reply.json(), reply.headers["connection"]) == (2, "close")
                assert await read_until_cut(stream) == 502
            assert await rig.nodes[1].wait() == 0
        [warning] = [each for each in await events_of(cluster) if each.level != "info"]
        assert warning.subject == "Shop" and "drain_timeout of 0.5 s" in warning.text

        # On the last node, a request in flight still finds the deployment that it calls later.
        async with async_client_for(last.http_url) as http, trio.open_nursery() as nursery:

            async def add_later():
                assert (await http.post("/pipeline/add_later")).json() == 2

            nursery.start_soon(add_later)
            await pipeline.wait_entered()
            rig.nodes[0].terminate()
            await wait_unready(http)
            await trio.sleep(1.3)  # The notice is over by now.
            assert (await http.get("/-/healthz")).status_code == 200
            await pipeline.open()
        assert await rig.nodes[0].wait() == 0
        texts = [each.text for each in await events_of(cluster)]
        assert sum("was stopped" in each for each in texts) == 3
        assert [each for each in texts if "lost" in each or "died" in each] == []


async def test_a_request_that_a_rollout_cuts_is_an_event(cluster):
    options = {"name": "cut-by-rollout", "route": "/cut", "drain_timeout": 0.2}
    await cluster.deploy(Shop, version="1", **options)
    async with (
        async_client_for(cluster.http_url) as http,
        http.stream("POST", "/cut/say", json={"words": ["a"], "then": "hang"}) as stream,
    ):
        await cluster.deploy(Shop, version="2", **options)
        assert await read_until_cut(stream) == 502
    await cluster.undeploy("cut-by-rollout")
    events = [each for each in await events_of(cluster) if each.subject == "cut-by-rollout"]
    [warning] = [each for each in events if each.level != "info"]
    assert "drain_timeout of 0.2 s" in warning.text


@pytest.mark.parametrize(
    ("probes", "wait"),
    [
        ([96, 98, 100], 6),
        ([40, 70, 100], 20),
        ([98, 100], 0),
        ([90, 99, 100], 0),
        ([90, 92, 94], 0),
    ],
    ids=["regular", "rare", "too few", "irregular", "ceased"],
)
def test_a_stopping_node_waits_only_for_a_balancer_that_still_probes(probes, wait):
    traffic = Traffic()
    for time in probes:
        traffic.note_probe("10.0.0.100", time)
    assert max(0, traffic.time_for_probes(100) - 100) == wait


def test_probes_that_went_to_several_ingresses_show_their_rhythm_together():
    one, other = Traffic(), Traffic()
    for traffic, time in (one, 90), (one, 92), (other, 94), (other, 96), (one, 98), (other, 100):
        traffic.note_probe("10.0.0.100", time)
    assert one.time_for_probes(100) < 100
    for probe in [*one.recent_probes(), *other.recent_probes()]:
        one.note_probe(*probe)
    assert one.time_for_probes(100) == 106
