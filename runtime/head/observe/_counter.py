"""The actor that takes callers' reports of their requests, writes them in the ledger, and stores that."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

import actors
from actors import wire
from actors.wire import tick
from runtime.base._waiting import persistently
from runtime.head.observe._ledger import RequestLedger
from runtime.head.storage._events import record_event
from runtime.head.storage._store import Store
from runtime.model.serving._counts import Report
from runtime.services._counting import RequestCounterService
from runtime.services._serving import ControllerService

_SAVE_INTERVAL_SECONDS = 0.5
_VERSIONS_REMEMBERED = 1000
_SWEEP_SECONDS = 300.0
_EVENT_INTERVAL_SECONDS = 300.0
"""A version that keeps failing gets an event this often."""


class RequestCounter(RequestCounterService, concurrency=1_000_000, grace=0):
    def __init__(self, endpoint: wire.Endpoint, ledger: RequestLedger, store: Store) -> None:
        self._controller = ControllerService.at(endpoint, endpoint.address)
        self._ledger = ledger
        self._store = store
        self._quiet_until: wire.BoundedDict[tuple[str, str], float] = wire.BoundedDict(_VERSIONS_REMEMBERED)
        self._reported = trio.Event()
        self._latest_save, self._next_save = trio.Event(), trio.Event()
        """Each is set when that save has ended."""
        self._latest_save.set()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._keep_sweeping)
            nursery.start_soon(self._keep_saving)
            yield

    async def report(self, sender: str, reports: list[Report], wait: bool) -> None:
        self._reported.set()
        now = trio.current_time()
        new = [each for each in reports if self._ledger.add_report(sender, each, now)]
        erring = {key[:2] for report in new for key, each in report.counts.items() if each.server_errors}
        for name, version in sorted(erring):
            is_due = now >= (self._quiet_until.get((name, version)) or now)
            if is_due and (failure := self._ledger.failure_of(name, version, now)):
                self._quiet_until.put((name, version), now + _EVENT_INTERVAL_SECONDS)
                text = f"deployment {name} is failing: {failure}"
                record_event("deployment", name, text, level="warning", log=name)
        if wait:
            await (self._next_save if self._ledger.has_unsaved else self._latest_save).wait()

    async def _keep_saving(self) -> None:
        """One write serves all the callers, however many there are."""
        while True:
            await self._ledger.changes.wait_until(lambda: self._ledger.has_unsaved)
            self._latest_save, self._next_save = self._next_save, trio.Event()
            # A full disk has an event of its own. The counts stay unsaved, and go with the next write.
            with suppress(actors.ActorError), self._ledger.saving(trio.current_time()) as changes:
                await persistently(self._store.put_requests, *changes)
            self._latest_save.set()
            await trio.sleep(_SAVE_INTERVAL_SECONDS)

    async def _keep_sweeping(self) -> None:
        while True:
            await self._reported.wait()
            await tick(_SWEEP_SECONDS)
            self._reported = trio.Event()
            deployed = {each.name for each in await persistently(self._controller.status)}
            self._ledger.sweep(deployed, trio.current_time())
