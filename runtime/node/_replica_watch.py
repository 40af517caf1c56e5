"""The actor that watches a node's replicas, so that neither the head nor a router has to poll idle ones."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import actors
from actors import wire
from runtime.base._settings import Settings
from runtime.base._waiting import first_of, persistently
from runtime.model.serving._spec import UserConfig
from runtime.node._process import WorkerProcess
from runtime.services._serving import (
    CHECK_INTERVAL_SECONDS,
    Configured,
    Health,
    ReplicaService,
    ReplicaWatchService,
)
from runtime.services._worker import read_pulse, replica_pulse_seconds, stall_timeout_of

_BLOCKED_SECONDS = 2.0
"""A replica is reported as not answering once its pulse is this late."""


class _Watched:
    """One replica's pulse. Time is counted in ticks, so that a pause of the node is not held against it."""

    def __init__(self, worker: WorkerProcess, service: ReplicaService, settings: Settings) -> None:
        self.service = service
        self._worker = worker
        self._period = replica_pulse_seconds(worker.assignment.spec, settings)
        self._stall_timeout = stall_timeout_of(worker.assignment.spec, settings)
        self._pulse = 0
        self._seconds_still = 0.0

    @property
    def is_dead(self) -> bool:
        return self._worker.notice is not None or self._worker.process is None

    def is_late(self, seconds: float = 0) -> bool:
        return self._seconds_still > self._period + seconds and self._read() == self._pulse

    def is_stalled(self) -> bool:
        return self.is_late(self._stall_timeout)

    def is_busy(self) -> bool:
        return self._read() % 2 == 1

    def look(self, seconds_since: float) -> None:
        pulse = self._read()
        self._seconds_still = self._seconds_still + seconds_since if pulse == self._pulse else 0
        self._pulse = pulse
        if pulse % 2 or self._seconds_still > self._period:
            self._worker.changes.notify()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Also return if the replica dies."""
        await self._worker.changes.wait_until(lambda: self.is_dead or condition())

    def _read(self) -> int:
        process = self._worker.process
        return 0 if process is None else read_pulse(process.memory)


class ReplicaWatch(ReplicaWatchService, concurrency=1_000_000, grace=0):
    def __init__(
        self, endpoint: wire.Endpoint, settings: Settings, workers: Mapping[str, WorkerProcess]
    ) -> None:
        self._endpoint = endpoint
        self._settings = settings
        self._workers = workers
        self._watched: dict[str, _Watched] = {}
        self._changes = wire.ChangeNotifier()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._keep_looking)
            yield

    async def check(self, id: str, last: Health, waits: bool) -> Health | actors.Stalled | None:
        if (replica := self._find(id)) is None:
            return None
        ask = partial(persistently, replica.service.check, last, waits)

        def has_news() -> bool:
            return replica.is_stalled() or (not last.is_blocked and replica.is_late(_BLOCKED_SECONDS))

        found: Health | actors.Stalled | None = await first_of(ask, partial(replica.wait_until, has_news))
        if found or replica.is_dead:
            return found
        return actors.Stalled() if replica.is_stalled() else replace(last, is_blocked=True)

    async def configure(self, id: str, config: UserConfig | None) -> Configured | None:
        if (replica := self._find(id)) is None:
            return None
        ask = partial(persistently, replica.service.configure, config)
        found: Configured | None = await first_of(ask, partial(replica.wait_until, lambda: False))
        return found

    async def wait_until_not_idle(self, id: str) -> bool:
        if (replica := self._find(id)) is None:
            return False
        await replica.wait_until(lambda: replica.is_late() or replica.is_busy())
        return replica.is_late()

    def _find(self, id: str) -> _Watched | None:
        worker = self._workers.get(id)
        if worker is None or worker.location is None or worker.location.address is None:
            return None
        if id not in self._watched:
            service = ReplicaService.at(self._endpoint, worker.location.address)
            self._watched[id] = _Watched(worker, service, self._settings)
            self._changes.notify()
        return self._watched[id]

    async def _keep_looking(self) -> None:
        seconds = min(CHECK_INTERVAL_SECONDS, self._settings.silence_timeout / 6)
        while True:
            await self._changes.wait_until(lambda: self._watched)
            await wire.tick(seconds)
            self._watched = {id: each for id, each in self._watched.items() if not each.is_dead}
            for replica in self._watched.values():
                replica.look(seconds)
