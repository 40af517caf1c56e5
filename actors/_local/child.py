"""An actor that runs in its supervisor's process."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import trio

from actors._base.addresses import Location
from actors._base.causes import Cause, Killed, Stopped
from actors._base.errors import SpawnFailed
from actors._calls.actor import Actor
from actors._calls.chains import Chain, current_chain
from actors._calls.descriptions import Description
from actors._calls.interface import interface_of
from actors._calls.outgoing import Channel
from actors._calls.refs import Ref
from actors._calls.scope import Scope
from actors._local.host import HostEndpoint, Site, enclosing_cell
from actors._local.records import Record
from actors._local.routes import Route
from actors._local.running_actor import Cell

logger = logging.getLogger("actors")


def label_for(cls: type, name: str | None, id: str) -> str:
    """How an actor is named in errors and logs."""
    return f"{cls.__name__}({name or id[:6]})"


def current_lineage() -> tuple[str, ...]:
    """The ids of the current actor's supervising ancestors, and its own last."""
    cell = enclosing_cell()
    return () if cell is None else (*cell.ancestors, cell.id)


class LocalRecord(Record):
    """The record of an in-process actor, and the `Child` through which its supervisor runs it."""

    def __init__(
        self,
        site: Site,
        cls: type[Actor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        name: str | None,
        ancestors: tuple[str, ...],
        last_incarnation: int,
    ) -> None:
        id = site.new_id()
        super().__init__(id, label_for(cls, name, id), ancestors, last_incarnation)
        self.ref = Ref(_LocalRoute(site, self), cls)
        self._site = site
        self._interface = interface_of(cls)
        self._construct: Callable[[], Actor] | None = partial(cls, *args, **kwargs)
        self._spawner: Chain = current_chain()

    async def run(self, delay: float, started: Callable[[int], None]) -> Cause:
        if delay:
            with trio.move_on_after(delay):
                await self.changes.wait_until(lambda: self.ending)
        if self.ending is not None or self._construct is None:
            return self.ending or Killed()
        site = self._site
        site.records[self.id] = self
        self.begin()
        cell = Cell(
            site,
            self._interface,
            id=self.id,
            label=self.label,
            ref=self.ref,
            ancestors=self.ancestors,
            incarnation=self.incarnation,
        )

        def on_start() -> None:
            self.started(cell.location(self.incarnation))
            started(self.incarnation)

        chain, self._spawner = self._spawner, ()
        cause: Cause = Killed()
        try:
            cause = await cell.run(self._construct, on_start, chain)
            failed_to_start = self.location is None
        finally:
            self.died(cause)
        if failed_to_start and self.incarnation == self.first_incarnation:
            raise SpawnFailed(f"{self.label} failed to start: {cause}") from cell.error
        if failed_to_start and cell.error is not None:
            logger.error("%s failed to restart", self.label, exc_info=cell.error)
        return Stopped() if self.ending == Stopped() else cause

    def request_stop(self, *, final: bool) -> None:
        if final:
            self.end(Stopped("supervisor"))
        else:
            self.halt(Stopped("supervisor"))

    async def retire(self, cause: Cause) -> None:
        self.end(self.last_death or cause)
        self._construct = None
        self._site.cells.pop(self.id, None)
        self._site.records.pop(self.id, None)
        self._site.retired.put(self.id, self)

    def halt(self, cause: Cause) -> None:
        self._site.cells[self.id].halt(cause)


class _LocalRoute(Route):
    def __init__(self, site: Site, record: LocalRecord) -> None:
        super().__init__(site, record.id, record.label)
        self._record = record

    def ready(self) -> Channel | None:
        record = self._record
        if record.location is not self.location or record.ending is not None:
            return None
        cell = self.scope.find_cell(self.id)
        return None if cell is None or cell.mailbox.refusing else super().ready()

    def open_channel(self, location: Location) -> Channel:
        return Channel(self.scope.site.loopback.outgoing, self.id, self.label, location.window)

    async def locate(self, after: int) -> Location | Cause:
        cell = self.scope.find_cell(self.id)
        # It may be dead but for its clean-up, which the record learns only afterwards.
        dying = cell is not None and cell.mailbox.refusing
        return await self._record.locate(self._record.incarnation if dying else after)

    async def wait_dead(self, incarnation: int | None) -> Cause:
        return await self._record.wait_dead(incarnation)

    async def stop(self, wait: bool) -> None:
        await self._record.stop(wait)

    async def kill(self, incarnation: int | None) -> Cause:
        return await self._record.kill(incarnation)

    def describe(self, class_name: str, scope: Scope) -> Description:
        site = self.scope.site
        # So that the ref can be restored even if the actor has long been dead.
        if self.id not in site.records:
            site.retired.put(self.id, self._record)
        home = None if scope is site else cast(HostEndpoint, scope).registry
        return Description("actor", self.id, self.label, class_name, home)
