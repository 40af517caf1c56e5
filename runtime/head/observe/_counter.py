"""The actor that takes callers' reports of their requests, and writes them in the ledger."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

import actors
from actors import wire
from actors.wire import tick
from runtime.base._waiting import persistently
from runtime.head.observe._ledger import RequestLedger
from runtime.head.storage._events import record_event
from runtime.model.serving._counts import CountedAs, Counts
from runtime.services._counting import RequestCounterService
from runtime.services._serving import ControllerService

_SENDERS_REMEMBERED = 10_000
_VERSIONS_REMEMBERED = 1000
_SWEEP_SECONDS = 300.0
_EVENT_INTERVAL_SECONDS = 300.0
"""A version that keeps failing gets an event this often."""


class RequestCounter(RequestCounterService, grace=0):
    def __init__(self, endpoint: wire.Endpoint, ledger: RequestLedger) -> None:
        self._controller = ControllerService.at(endpoint, endpoint.address)
        self._ledger = ledger
        self._last_numbers: wire.BoundedDict[str, int] = wire.BoundedDict(_SENDERS_REMEMBERED)
        self._quiet_until: wire.BoundedDict[tuple[str, str], float] = wire.BoundedDict(_VERSIONS_REMEMBERED)
        self._reported = trio.Event()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._keep_sweeping)
            yield

    async def report(self, sender: str, number: int, counts: dict[CountedAs, Counts]) -> None:
        if number <= (self._last_numbers.get(sender) or 0):
            return
        self._last_numbers.put(sender, number)
        self._reported.set()
        now = trio.current_time()
        for key, each in counts.items():
            self._ledger.add(*key, each, now)
        for name, version in {key[:2] for key, each in counts.items() if each.server_errors}:
            is_due = now >= (self._quiet_until.get((name, version)) or now)
            if is_due and (failure := self._ledger.failure_of(name, version, now)):
                self._quiet_until.put((name, version), now + _EVENT_INTERVAL_SECONDS)
                record_event("deployment", name, f"deployment {name} is failing: {failure}", level="warning")

    async def _keep_sweeping(self) -> None:
        while True:
            await self._reported.wait()
            await tick(_SWEEP_SECONDS)
            self._reported = trio.Event()
            deployed = {each.name for each in await persistently(self._controller.status)}
            self._ledger.sweep(deployed, trio.current_time())
