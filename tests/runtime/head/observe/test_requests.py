"""What callers saw, as status, the metrics and the dashboard have it. The callers' counts are the oracle."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import suppress

import pytest
import trio

import actors
import runtime
from runtime.head.observe._collector import Collector
from runtime.head.observe._ledger import RECENT_SECONDS, RequestLedger
from runtime.model.serving._counts import Counts
from tests.clusters import eventually
from tests.runtime.head.observe.test_metrics import Scrape
from tests.runtime.ingress.support import async_client_for


class Till(actors.Actor):
    @runtime.endpoint
    async def pay(self, then: str = "", seconds: float = 0.0) -> int:
        await trio.sleep(seconds)
        if then == "raise":
            raise ValueError("no change")
        if then == "die":
            os._exit(1)
        if then.isdigit():
            raise runtime.HTTPError(int(then))
        return then or 1

    @runtime.endpoint
    @actors.stream
    async def ring(self, then: str = "") -> AsyncIterator[int]:
        yield 1
        yield await self.pay(then)

    @runtime.asgi
    def app(self):
        async def app(scope, receive, send):
            if scope["type"] == "http":
                await send({"type": "http.response.start", "status": int(scope["path"][-3:]), "headers": []})
                await send({"type": "http.response.body"})

        return app


class Relay(actors.Actor):
    async def pay(self, till: Till) -> int:
        return await till.pay()


async def status_of(cluster, total):
    async def counted():
        [found] = (await cluster.status()).deployments
        return sum(outcomes(found.requests)) >= total and found

    return await eventually(counted)


def outcomes(counts):
    return counts.ok, counts.client_errors, counts.server_errors


async def test_each_request_is_counted_once_as_its_caller_saw_it(cluster, shared_cluster):
    till = await cluster.deploy(Till, name="till", route="/till", request_timeout=0.5, max_queued=1)
    relay = await cluster.spawn(Relay)
    script = "import runtime.sync as s\nwith s.connect() as c: c.lookup(Till, 'till').pay()"
    script = f"from {__name__} import Till\n{script}"

    async def read(then, most=None):
        async with till.ring(then) as items:
            async for item in items:
                if item == most:
                    break

    async def leave():
        with trio.move_on_after(0.05):
            await till.pay(seconds=60)

    async def call_and_exit():
        await relay.pay(till)
        await actors.stop(relay)

    def run_script():
        env = os.environ | {"RUNTIME_ADDRESS": shared_cluster.url, "RUNTIME_TOKEN": shared_cluster.token}
        subprocess.run([sys.executable, "-c", script], env=env, check=True)

    ok, client, server = range(3)
    seen = [0, 0, 0]
    async with async_client_for(f"{cluster.http_url}/till") as http:
        rows = [
            (ok, till.pay),
            (server, lambda: till.pay("raise")),
            (client, lambda: till.pay("404")),
            (server, lambda: till.pay("503")),
            (client, lambda: till.pay(5)),
            (server, lambda: till.pay("a result of the wrong type")),
            (client, leave),
            (ok, lambda: actors.tell(till.pay)),
            (ok, lambda: read("")),
            (ok, lambda: read("", most=1)),
            (server, lambda: read("raise")),
            (client, lambda: read(5)),
            (ok, call_and_exit),
            (ok, lambda: trio.to_thread.run_sync(run_script)),
            (ok, lambda: http.post("/pay", json={})),
            (client, lambda: http.post("/pay", json={"then": 5})),
            (client, lambda: http.get("/pay")),
            (server, lambda: http.post("/pay", json={"then": "raise"})),
            (server, lambda: http.post("/pay", json={"seconds": 60})),
            (ok, lambda: http.post("/ring", json={})),
            (ok, lambda: http.get("/302")),
            (client, lambda: http.get("/418")),
            (server, lambda: http.get("/500")),
            (server, lambda: till.pay("die")),
        ]
        for outcome, request in rows:
            seen[outcome] += 1
            with suppress(actors.ActorError):
                await request()
    status = await status_of(cluster, len(rows))
    assert outcomes(status.requests) == tuple(seen)
    # The three requests that never left their caller, or the ingress, have no version.
    assert outcomes(status.requests_by_version[status.version]) == (seen[ok], seen[client] - 3, seen[server])

    collector = Collector.at(cluster._session.endpoint, cluster._session.head)
    values = Scrape(await collector.exposition()).values
    for outcome, count in zip(("ok", "client_error", "server_error"), seen, strict=True):
        assert sum(values("actors_requests_total", deployment="till", outcome=outcome)) == count
    assert sum(values("actors_request_seconds_count", deployment="till", protocol="http")) == 9
    assert outcomes((await collector.observe(["till"], False)).traffic["till"].last_minute) == tuple(seen)


async def test_latency_includes_the_queue_and_a_failing_version_is_not_ready(cluster):
    till = await cluster.deploy(Till, name="till", max_ongoing=1, max_queued=6)
    latencies, refused = [], []

    async def pay():
        began = time.perf_counter()
        try:
            await till.pay(seconds=0.06)
        except actors.Overloaded as error:
            refused.append(error)
        latencies.append(time.perf_counter() - began)

    await pay()
    async with trio.open_nursery() as nursery:
        for _ in range(9):
            nursery.start_soon(pay)
    status = await status_of(cluster, 10)
    assert outcomes(status.requests) == (8, 0, len(refused)) and status.state == "ready"
    collector = Collector.at(cluster._session.endpoint, cluster._session.head)
    seconds = Scrape(await collector.exposition()).values("actors_request_seconds_sum", deployment="till")
    assert sum(seconds) == pytest.approx(sum(latencies), rel=0.1)
    assert status.requests.p50 == pytest.approx(statistics.median_low(latencies), rel=0.1)
    assert status.requests.p99 == pytest.approx(max(latencies), rel=0.1)

    for _ in range(20):
        with pytest.raises(ValueError, match="no change"):
            await till.pay("raise")
    status = await status_of(cluster, 30)
    assert status.state == "degraded" and f"version {status.version} failed" in status.note
    for _ in range(30):
        await till.pay()
    assert (await status_of(cluster, 60)).state == "ready"


async def test_a_sample_has_the_requests_that_are_queued_and_at_replicas(cluster):
    till = await cluster.deploy(Till, name="till", max_ongoing=2)
    collector = Collector.at(cluster._session.endpoint, cluster._session.head)

    async def is_sampled():
        await trio.sleep(0.2)
        sample = (await collector.observe(["till"], False)).sample
        return sample and (load := sample.loads.get("till")) and (load.queued, load.ongoing) == (3, 2)

    async with actors.open_background() as nursery:
        for _ in range(5):
            nursery.start_soon(till.pay, "", 600)
        await eventually(is_sampled)


@pytest.mark.parametrize(
    ("seconds", "failure"),
    [
        ([Counts(server_errors=2)], None),
        ([Counts(server_errors=1)] * 3, "3 of its last 3"),
        ([Counts(client_errors=100, server_errors=3)], "3 of its last 3"),
        ([Counts(client_errors=100)], None),
        ([Counts(server_errors=50, lost=50)], None),
        ([Counts(ok=5, server_errors=5)], None),
        ([Counts(ok=1000), Counts(ok=9, server_errors=11)], "11 of its last 20"),
        ([Counts(server_errors=1000), Counts(ok=20)], None),
        ([Counts(server_errors=1000), *[Counts()] * RECENT_SECONDS], None),
    ],
)
def test_when_a_version_is_failing(seconds, failure):
    ledger = RequestLedger()
    for now, counts in enumerate(seconds):
        ledger.add("m", "v1", "http", counts, now)
    assert ledger.failure_of("m", "v1", len(seconds)) == (failure and f"version v1 failed {failure} requests")


def test_the_ledger_is_bounded():
    ledger = RequestLedger()
    for number in range(100):
        ledger.add("m", f"v{number}", "http", Counts(ok=1), 0)
        ledger.add(f"pool{number}", "v", "handle", Counts(ok=1), 0)
    ledger.sweep({"m"}, 3600)
    assert len(list(ledger.series())) == 16 and ledger.total("m").ok == 100
