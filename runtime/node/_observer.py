"""The actor that measures and inspects a node's workers, so that the head needs no link to them."""

from collections.abc import Mapping

import trio

from actors.wire import Endpoint, MetricsReading, Registry, add_metric_values, metered_name, read_metrics
from runtime.base.logs._query import matches
from runtime.client.observe import _asking
from runtime.daemon._metric_totals import MetricTotals, add_up_levels, is_users
from runtime.node._process import WorkerProcess
from runtime.node._stuck import force_snapshot
from runtime.services._observing import FoundActor, ObserverService


class Observer(ObserverService, concurrency=64, grace=0):
    def __init__(self, endpoint: Endpoint, workers: Mapping[str, WorkerProcess]) -> None:
        self._endpoint = endpoint
        self._workers = workers
        self._totals = MetricTotals()

    async def measure(self, with_users: bool) -> MetricsReading:
        async def ask(worker: WorkerProcess) -> MetricsReading:
            spec = worker.assignment.spec
            return await self._registry(worker).measure((_name(worker), spec.id) if with_users else None)

        workers = self._reachable()
        readings = await _asking.ask_all(workers, ask, _asking.PROCESS_SECONDS)
        own = read_metrics(self._endpoint.actor_host, None)
        own.levels["workers", str(self._endpoint.address.node)] = [float(len(workers))]
        for each in workers:
            is_silent = each not in readings and bool(each.pid)
            add_metric_values(own.levels, ("unanswering", _name(each)), [float(is_silent)])
            if is_silent and not each.halting:
                own.levels["silent", each.assignment.spec.id, each.assignment.spec.label] = [1.0]
        self._absorb({"node": own} | {worker.id: reading for worker, reading in readings.items()})
        totals = {key: each for key, each in self._totals.totals.items() if with_users or not is_users(key)}
        return MetricsReading(totals, add_up_levels([own, *readings.values()]), with_users)

    async def take_last(self, worker: str, reading: MetricsReading) -> None:
        self._absorb({worker: reading})

    async def find_workers(self, query: str) -> list[FoundActor]:
        specs = ((each, each.assignment.spec) for each in self._workers.values())
        found = [
            each for each, spec in specs if matches(query, spec.label, spec.id, spec.program.code.qualname)
        ]
        return list((await _asking.ask_all(found, self._inspect, 2 * _asking.PROCESS_SECONDS + 1)).values())

    async def find_inner(self, query: str) -> list[FoundActor]:
        own = _asking.registry_at(self._endpoint, self._endpoint.address)
        return await _asking.find_in_processes([*map(self._registry, self._reachable()), own], query)

    async def count_unanswered(self, ids: list[str]) -> list[int]:
        callers = [each for each in self._reachable() if each.assignment.spec.id not in ids]
        return await _asking.count_in_processes([*map(self._registry, callers)], ids)

    async def _inspect(self, worker: WorkerProcess) -> FoundActor:
        snapshot, state = None, "starting"
        if worker.location is not None:
            with trio.move_on_after(_asking.PROCESS_SECONDS):
                snapshot = await self._registry(worker).inspect(None)
            state = "stuck" if snapshot is None else "stopping" if worker.halting else "running"
        if snapshot is None and worker.process is not None and worker.output is not None:
            snapshot = await force_snapshot(worker.process, worker.output)
        spec = worker.assignment.spec
        return FoundActor(spec.id, spec.label, state, worker.pid, self._endpoint.address.node, snapshot)

    def _absorb(self, readings: dict[str, MetricsReading]) -> None:
        now = trio.current_time()
        for source, reading in readings.items():
            self._totals.absorb(source, reading, now)
        self._totals.sweep({"node", *self._workers}, now)

    def _reachable(self) -> list[WorkerProcess]:
        return [each for each in self._workers.values() if each.location and each.pid]

    def _registry(self, worker: WorkerProcess) -> Registry:
        assert worker.location is not None and worker.location.address is not None
        return _asking.registry_at(self._endpoint, worker.location.address)


def _name(worker: WorkerProcess) -> str:
    return metered_name(worker.assignment.spec.label, worker.assignment.spec.id)
