"""The actor that gathers the whole cluster's metrics when they are asked for."""

import trio

import actors
from actors import wire
from actors.basics import dataclass
from actors.wire import MetricValues
from runtime.client.observe._asking import NODE_SECONDS, PROCESS_SECONDS, ask_all, registry_at
from runtime.daemon._metric_totals import MetricTotals, add_up_levels
from runtime.head.observe._ledger import RequestLedger
from runtime.model._status import Status
from runtime.model.serving._counts import Counts
from runtime.services._base import SystemService
from runtime.services._cluster_info import ClusterInfoService
from runtime.services._membership import MembershipService
from runtime.services._observing import ObserverService
from runtime.services._serving import ControllerService

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SCRIPT = "(script)"


@dataclass
class Traffic:
    """A deployment's requests by handle, HTTP and gRPC."""

    ended: Counts
    queued: int = 0
    """The requests that wait in callers' processes for a replica with room."""
    ongoing: int = 0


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

    @actors.idempotent
    async def exposition(self) -> str:
        """Return the metrics in Prometheus's text format."""
        levels = await self._gather(with_users=True)
        status = await self._cluster_info.status()
        totals = self._metric_totals.totals | _request_totals(self._requests)
        return await trio.to_thread.run_sync(_render, totals, levels, status)

    @actors.idempotent
    async def traffic(self) -> dict[str, Traffic]:
        names = [each.name for each in await self._controller.status()]
        if not names:
            return {}
        levels = await self._gather(with_users=False)
        found = {name: Traffic(self._requests.total(name)) for name in names}
        for (kind, *labels), values in levels.items():
            if labels and (traffic := found.get(labels[0])) is not None:
                traffic.queued += int(values[0]) if kind == "queued" else 0
                traffic.ongoing += int(values[0]) if kind in ("running", "waiting") else 0
        return found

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
