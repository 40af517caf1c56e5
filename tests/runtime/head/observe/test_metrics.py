import httpx
import pytest
import trio
from prometheus_client import REGISTRY, Counter, Gauge
from prometheus_client.parser import text_string_to_metric_families

import actors
from actors._base import meters as _meters
from actors.wire import MetricsReading, current_actor_host, read_metrics
from runtime.daemon import _metric_totals
from runtime.daemon._metric_totals import MetricTotals
from runtime.head.observe._collector import Collector
from runtime.head.observe._exposition import DEFINITIONS, render
from runtime.model._status import HeadStatus, Status
from tests.clusters import eventually
from tests.manual import ROOT
from tests.runtime.client.observe.cast import Shop, Slow

NO_NODES = Status(HeadStatus(1, ""), None, [], [], [])


class Scrape:
    def __init__(self, text):
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]
        keys = [(sample.name, tuple(sorted(sample.labels.items()))) for sample in self.samples]
        assert len(set(keys)) == len(keys)

    def values(self, name, **labels):
        return [
            each.value for each in self.samples if each.name == name and labels.items() <= each.labels.items()
        ]


@pytest.fixture
def collector(cluster):
    session = cluster._session
    return Collector.at(session.endpoint, session.head)


async def test_one_scrape_covers_the_cluster(cluster, collector):
    shop = await cluster.deploy(Shop, name="shops", replicas=2, route="/shops")
    odd = 'a "b"\\\n'
    for _ in range(6):
        await shop.sell(odd)
    async with httpx.AsyncClient(base_url=cluster.http_url, trust_env=False, timeout=60) as http:
        assert (await http.post("/shops/sell", json={"thing": ""})).status_code == 400

    async def scrape_in_full():
        scrape = Scrape(await collector.exposition())
        silent = scrape.values("actors_unanswering_workers") + scrape.values("actors_unanswering_nodes")
        return not any(silent) and scrape

    values = (await eventually(scrape_in_full)).values
    assert values("actors_calls_total", actor="shops", method="sell", outcome="ok") == [6]
    assert values("actors_calls_total", actor="shops", method="sell", outcome="error") == [1]
    assert values("actors_call_seconds_bucket", actor="shops", le="+Inf") == [7]
    assert values("actors_ingress_requests_total", deployment="shops", status="400") == [1]
    assert values("actors_replicas", deployment="shops", state="running") == [2]
    assert (
        values("actors_mailbox_depth", actor="shops")
        == values("actors_queued_requests", deployment="shops")
        == [0]
    )
    assert values("actors_deaths_total", actor="shops") == [0] * 6
    assert values("actors_nodes", state="alive") == [2]
    assert values("actors_node_resources", resource="CPU") == [4, 4]
    assert values("shop_sold_total", actor="shops", thing=odd, exported_actor="theirs") == [6]
    assert values("shop_price_bucket", actor="shops") == [0, 6, 6]
    assert values("shop_stock", actor="shops") == [7, 7]
    assert not values("process_cpu_seconds_total") and not values(
        "actors_calls_total", actor="Replica(replica)"
    )


async def test_counts_outlive_a_crash_that_no_scrape_came_before(cluster, collector):
    shop = await cluster.spawn(Shop, name="fragile", restart="permanent")
    await shop.sell("x")
    await actors.tell(shop.crash)
    await actors.wait_dead(shop, 1)
    await shop.sell("x")

    async def scrape_with_both():
        scrape = Scrape(await collector.exposition())
        return scrape.values("shop_sold_total", actor="Shop(fragile)") == [2] and scrape

    values = (await eventually(scrape_with_both)).values
    assert values("actors_restarts_total", actor="Shop(fragile)") == [1]
    assert values("actors_deaths_total", actor="Shop(fragile)", cause="Crashed") == [1]


def scrape_this_process():
    reading = read_metrics(current_actor_host(), ("here", "abcdef"))
    return Scrape(render(reading.totals, reading.levels, NO_NODES))


@pytest.fixture
def fresh_meters(monkeypatch):
    monkeypatch.setattr(_meters.meters, "timings", {})
    monkeypatch.setattr(_meters.meters, "counts", {})


async def test_mailboxes_retries_and_failures(fresh_meters, tmp_path, autojump_clock):
    async def wait():
        with pytest.raises(actors.ActorDied):
            await slow.wait(tmp_path / "flag")

    async with actors.open_supervisor() as supervisor, trio.open_nursery() as nursery:
        slow = await supervisor.spawn(Slow)
        nursery.start_soon(wait)
        await trio.sleep(1)
        for _ in range(3):
            nursery.start_soon(slow.ping)
        await trio.sleep(1)
        values = scrape_this_process().values
        assert values("actors_mailbox_depth", actor="Slow") == [3]
        assert values("actors_running_calls", actor="Slow") == [1]
        await actors.kill(slow)
    values = scrape_this_process().values
    assert values("actors_retries_total", actor="Slow", error="ActorDied") == [3]
    assert values("actors_call_failures_total", actor="Slow", error="ActorDied") == [1]
    assert values("actors_calls_total", method="ping", outcome="ok") == [3]


async def test_users_metrics_cannot_spoil_a_scrape(fresh_meters, caplog):
    class Broken:
        def describe(self):
            return []

        def collect(self):
            raise OSError("no database")

    made = [Counter("by_user", "", ["user"]), Gauge("actors_restarts_total", "")]
    REGISTRY.register(broken := Broken())
    try:
        _meters.meters.count("restarts", "x")
        for user in range(_meters.MAX_SERIES + 9):
            made[0].labels(user).inc()
        values = scrape_this_process().values
    finally:
        for each in (*made, broken):
            REGISTRY.unregister(each)
    assert len(values("by_user_total")) == _meters.MAX_SERIES
    assert values("actors_dropped_series", metric="by_user") == [9]
    assert (
        values("actors_restarts_total")
        == values("actors_dropped_series", metric="actors_restarts_total")
        == [1]
    )
    assert "no database" in caplog.text


def test_a_process_has_a_bounded_number_of_series():
    meters = _meters.Meters()
    for name in range(_meters.MAX_SERIES + 5):
        meters.count("deaths", f"User({name})", "Killed")
    assert len(meters.counts) == _meters.MAX_SERIES + 1
    assert meters.counts["deaths", "(other)", "(other)"] == 5


def test_totals_never_fall():
    sums, series = MetricTotals(), ("retries", "a", "ActorDied")
    early, late = MetricsReading({series: [2.0]}), MetricsReading({series: [5.0]})
    for source, reading in ("one", late), ("one", early), ("one", late), ("two", early):
        sums.absorb(source, reading, 0)
    assert sums.totals == {series: [7]}
    sums.absorb("one", MetricsReading({series: [1.0]}), 0)
    assert sums.totals == {series: [8]}


def test_series_of_the_dead_make_room_in_time(monkeypatch):
    monkeypatch.setattr(_metric_totals, "MAX_SERIES_PER_METRIC", 2)
    sums = MetricTotals()
    for name in "abc":
        sums.absorb(name, MetricsReading({("restarts", name): [1.0]}), 0)
    assert [series[1] for series in sums.totals] == ["a", "b", "(other)"]
    sums.sweep({"a"}, 1000)
    sums.absorb("d", MetricsReading({("restarts", "d"): [1.0]}), 1000)
    assert [series[1] for series in sums.totals] == ["a", "d"]


def test_the_manual_lists_every_metric():
    page = (ROOT / "docs/reference/metrics.md").read_text()
    names = [each.name + "_total" * (each.type == "counter") for each in DEFINITIONS.values()]
    assert [name for name in names if f"`{name}`" not in page] == []
