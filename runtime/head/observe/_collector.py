"""The actor that gathers the whole cluster's metrics when they are asked for."""

import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

import actors
from actors import wire
from actors.wire import MetricValues
from runtime.client.observe._asking import NODE_SECONDS, PROCESS_SECONDS, ask_all, registry_at
from runtime.daemon._metric_totals import MetricTotals, add_up_levels
from runtime.head.observe._ledger import RequestLedger
from runtime.head.observe._observation import Observation, Sample, read_sample, traffic_of
from runtime.model._status import Status
from runtime.services._base import SystemService
from runtime.services._cluster_info import ClusterInfoService
from runtime.services._membership import MembershipService
from runtime.services._observing import ObserverService
from runtime.services._serving import ControllerService

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SCRIPT = "(script)"
_SAMPLE_SECONDS = 3.0
_SAMPLE_WAIT_SECONDS = 0.5
_FRESH_SECONDS = _SAMPLE_SECONDS + NODE_SECONDS + 3


class Collector(SystemService, concurrency=16, grace=0):
    published_as = "metrics"

    def __init__(self, endpoint: wire.Endpoint, requests: RequestLedger) -> None:
        self._requests = requests
        self._endpoint = endpoint
        self._cluster_info = ClusterInfoService.at(endpoint, endpoint.address)
        self._membership = MembershipService.at(endpoint, endpoint.address)
        self._controller = ControllerService.at(endpoint, endpoint.address)
        self._metric_totals = MetricTotals()
        self._processes: dict[wire.Address, str] = {}
        self._sample = Sample()
        self._sampled_at = -math.inf
        self._is_watched = False
        self._changes = wire.ChangeNotifier()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._keep_sampling)
            yield

    @actors.idempotent
    async def exposition(self) -> str:
        """Return the metrics in Prometheus's text format."""
        levels = await self._gather(with_users=True)
        status = await self._cluster_info.status()
        totals = self._metric_totals.totals | _request_totals(self._requests)
        return await trio.to_thread.run_sync(_render, totals, levels, status)

    @actors.idempotent
    async def observe(self, names: list[str], with_points: bool) -> Observation:
        """Return these deployments' traffic, and what the processes last said of themselves."""

        def is_fresh() -> bool:
            return trio.current_time() < self._sampled_at + _FRESH_SECONDS

        self._is_watched = True
        self._changes.notify()
        with trio.move_on_after(_SAMPLE_WAIT_SECONDS):
            await self._changes.wait_until(is_fresh)
        ledger, now, date = self._requests, trio.current_time(), time.time()
        return Observation(
            {name: traffic_of(ledger, name, now) for name in names},
            {name: ledger.points(name, now, date) for name in names if with_points},
            self._sample if is_fresh() else None,
        )

    async def _keep_sampling(self) -> None:
        """A sample wakes every worker, so none is taken while no page is open."""
        while True:
            await self._changes.wait_until(lambda: self._is_watched)
            self._is_watched = False
            with suppress(actors.ActorDied, actors.ActorUnreachable):
                names = [each.name for each in await self._controller.status()]
                levels, now = await self._gather(with_users=False), trio.current_time()
                seconds, self._sampled_at = now - self._sampled_at, now
                before = self._sample if seconds < _FRESH_SECONDS else Sample()
                self._sample = read_sample(levels, names, before, seconds)
                for name, load in self._sample.loads.items():
                    self._requests.note_queue(name, load.queued, load.ongoing, now)
                self._changes.notify()
            await trio.sleep(_SAMPLE_SECONDS)

    async def _gather(self, *, with_users: bool) -> MetricValues:
        """Bring the totals up to date, and return the gauges."""
        endpoint = self._endpoint
        nodes = {info.address for info, state in await self._membership.nodes() if state != "dead"}
        # A client inside a worker is read by its node.
        clients = [each for each in await self._cluster_info.clients() if each.node is None]

        async def ask(process: wire.Address) -> wire.MetricsReading | None:
            if process in nodes:
                return await ObserverService.at(endpoint, process).measure(with_users)
            with trio.move_on_after(PROCESS_SECONDS):
                actor = (_SCRIPT, str(process.id)[-6:]) if with_users else None
                return await registry_at(endpoint, process).measure(actor)
            return None

        asked = [*nodes, *clients]
        answers = {key: each for key, each in (await ask_all(asked, ask, NODE_SECONDS)).items() if each}
        own = answers[endpoint.address] = wire.read_metrics(endpoint.actor_host, None)
        for node in nodes:
            own.levels["unanswering nodes", str(node.id)] = [float(node not in answers)]
        self._processes = {key: self._processes[key] for key in asked if key in self._processes}
        self._processes.update((key, each.process) for key, each in answers.items())
        # A script may have connected more than once.
        readings = {each.process: each for each in answers.values()}
        now = trio.current_time()
        for process, reading in readings.items():
            self._metric_totals.absorb(process, reading, now)
        self._metric_totals.sweep(set(self._processes.values()), now)
        return add_up_levels(readings.values())


def _render(totals: MetricValues, levels: MetricValues, status: Status) -> str:
    from runtime.head.observe._exposition import render

    return render(totals, levels, status)


def _request_totals(ledger: RequestLedger) -> MetricValues:
    totals: MetricValues = {}
    for labels, counts in ledger.series():
        totals[("requests", *labels)] = [counts.total, counts.seconds, *counts.buckets]
        outcomes = {
            "ok": counts.ok,
            "client_error": counts.client_errors,
            "server_error": counts.server_errors,
        }
        for outcome, count in outcomes.items():
            totals[(f"requests{wire.OUTCOMES_SUFFIX}", *labels, outcome)] = [count]
    return totals
