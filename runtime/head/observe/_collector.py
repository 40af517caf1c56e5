"""The actor that gathers the whole cluster's metrics when they are asked for."""

from dataclasses import dataclass, field

import trio

import actors
from actors import wire
from actors.wire import MetricValues
from runtime.client.observe._asking import NODE_SECONDS, PROCESS_SECONDS, ask_all, registry_at
from runtime.daemon._metric_totals import MetricTotals, add_up_levels
from runtime.model._status import Status
from runtime.services._base import SystemService
from runtime.services._cluster_info import ClusterInfoService
from runtime.services._membership import MembershipService
from runtime.services._observing import ObserverService
from runtime.services._serving import ControllerService

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SCRIPT = "(script)"


@dataclass
class Traffic:
    """A deployment's requests by handle, HTTP and gRPC. All but `queued` and `ongoing` are totals."""

    requests: int = 0
    errors: int = 0
    """The requests whose handler raised, and those that no handler answered."""
    buckets: list[int] = field(default_factory=lambda: [0] * (len(wire.TIMING_BUCKET_SECONDS) + 1))
    """A histogram of time spent in a replica. `TIMING_BUCKET_SECONDS` has the buckets' upper bounds."""
    queued: int = 0
    """The requests that wait in callers' processes for a replica with room."""
    ongoing: int = 0


class Collector(SystemService, concurrency=16, grace=0):
    published_as = "metrics"

    def __init__(self, endpoint: wire.Endpoint) -> None:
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
        return await trio.to_thread.run_sync(_render, dict(self._metric_totals.totals), levels, status)

    @actors.idempotent
    async def traffic(self) -> dict[str, Traffic]:
        names = [each.name for each in await self._controller.status()]
        if not names:
            return {}
        levels = await self._gather(with_users=False)
        return _sum_traffic(names, self._metric_totals.totals, levels)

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


def _sum_traffic(names: list[str], totals: MetricValues, levels: MetricValues) -> dict[str, Traffic]:
    found = {name: Traffic() for name in names}
    for (kind, *labels), values in (totals | levels).items():
        if not labels or (traffic := found.get(labels[0])) is None:
            continue
        if kind == "calls":
            traffic.buckets = [old + int(new) for old, new in zip(traffic.buckets, values[2:], strict=True)]
        # A request that a replica refuses is sent again, or else becomes its caller's failure.
        elif kind == "failures" or (kind == f"calls{wire.OUTCOMES_SUFFIX}" and labels[-1] != "refused"):
            traffic.requests += int(values[0])
            traffic.errors += int(values[0]) if kind == "failures" or labels[-1] == "error" else 0
        elif kind == "queued":
            traffic.queued += int(values[0])
        elif kind in ("running", "waiting"):
            traffic.ongoing += int(values[0])
    return found
