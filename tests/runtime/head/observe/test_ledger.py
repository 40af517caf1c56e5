"""The counts of requests and their charts, from one head to the next."""

import random
from contextlib import suppress

import numpy
import pytest
import trio

import actors
from actors._base.meters import TIMING_BUCKET_SECONDS, Timing
from runtime.client.serving._counting import _Tally
from runtime.head.observe._collector import Collector
from runtime.head.observe._ledger import RequestLedger
from runtime.model.serving._counts import Counts, Report
from tests.runtime.scripted import Tally, scripted

DATE = 1_700_000_000


def counts_of(latencies):
    tally = _Tally()
    for seconds in latencies:
        tally.add(seconds, "ok")
    return tally.as_counts()


@pytest.mark.parametrize("typical", [0.0002, 0.03, 6.5, 400])
def test_percentiles_are_numpys_and_the_metrics_keep_their_buckets(typical):
    draw = random.Random(0).lognormvariate
    latencies = [*(typical * draw(0, 0.5) for _ in range(1000)), *TIMING_BUCKET_SECONDS]
    counts = counts_of(latencies[:300]) + counts_of(latencies) - counts_of(latencies[:300])
    for fraction in 0.5, 0.9, 0.99:
        exact = numpy.quantile(latencies, fraction, method="inverted_cdf")
        assert counts.quantile(fraction) == pytest.approx(exact, rel=0.025)
    timing = Timing()
    for seconds in latencies:
        timing.add(seconds, "ok")
    assert counts.buckets == timing.buckets
    assert Counts().quantile(0.5) is None


def new_ledger(stored=(), numbers=(), date=DATE):
    ledger = RequestLedger()
    ledger.load([dict(each) for each in stored], list(numbers), 0, date)
    return ledger


def charted(ledger, now):
    """The time of each point that has requests, with how many it has and how many of them failed."""
    points = ledger.points("m", now, now)
    return [(p.time, round(p.rate * p.seconds), round(p.error_rate * p.seconds)) for p in points if p.rate]


def test_every_request_is_charted_at_its_time_though_nobody_looked():
    ledger = new_ledger()
    ledger.add("m", "v", "http", Counts(server_errors=280), 1)
    ledger.add("m", "v", "http", Counts(ok=150), 41)
    assert charted(ledger, 42) == [(5, 280, 280), (42, 150, 0)]
    assert ledger.points("m", 42, 42)[0].rate == 0
    assert ledger.last_minute("m", 42) == {"v": Counts(150, 0, 280)}
    ledger.add_report("late", Report(1, {("m", "v", "http"): Counts(ok=7)}, age=90), 102)
    assert charted(ledger, 102) == [(5, 280, 280), (15, 7, 0), (45, 150, 0)]
    assert ledger.last_minute("m", 102) == {"v": Counts()}
    assert charted(ledger, 1830) == [(45, 150, 0)]


@pytest.mark.parametrize("skew", [0, -3600])
def test_the_next_head_goes_on_from_what_was_stored_and_adds_each_report_once(skew):
    first, second = (Report(n, {("m", "v", "grpc"): Counts(ok=n, server_errors=5)}) for n in (1, 2))
    ledger = new_ledger()
    assert [ledger.add_report("a", first, 1) for _ in range(2)] == [True, False]
    with suppress(OSError), ledger.saving(2):
        raise OSError("the disk is full")
    with ledger.saving(3) as (_, changed, _, numbers):
        ledger.add_report("a", second, 3)
    assert ledger.has_unsaved

    successor = new_ledger(changed.values(), [numbers], DATE + 4 + skew)
    assert [successor.add_report("a", each, 0) for each in (first, second)] == [False, True]
    expected = Counts(3, 0, 10)
    assert successor.totals("m") == successor.last_minute("m", 1) == {"v": expected}
    assert successor.by_protocol("m") == {"grpc": expected}
    assert [each[1:] for each in charted(successor, 1)] == [(13, 10)]


@scripted
async def test_a_callers_count_is_the_clusters_however_often_the_head_dies(stage, cluster):
    handle, made = await cluster.deploy(Tally, name="m"), 0
    collector = Collector.at(cluster._session.endpoint, cluster._session.head)

    async def restart_head_often():
        for pause in 0.3, 1.1, 1.52, 1.75, 2.01, 3.3:
            await trio.sleep(pause)
            await stage.restart_head()
        stage.simulated.head.kill()
        await trio.sleep(20)
        stage.simulated.start_head()

    await handle.add()
    async with actors.open_background() as nursery:
        nursery.start_soon(restart_head_often)
        for _ in range(160):
            await trio.sleep(0.25)
            made = await handle.add()
    await trio.sleep(5)
    await stage.restart_head()
    assert (await cluster.status()).deployments[0].requests.ok == made == 161
    points = (await collector.observe(["m"], True)).points["m"]
    assert round(sum(each.rate * each.seconds for each in points)) == made
    assert max(each.rate for each in points) < 8  # The outage's requests did not land in one point.

    await cluster.undeploy("m")
    await cluster.deploy(Tally, name="m")
    await trio.sleep(1)
    await stage.restart_head()
    assert (await cluster.status()).deployments[0].requests.ok == 0
