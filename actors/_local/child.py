"""An actor that runs in its supervisor's process."""

import logging
from collections.abc import Callable
from functools import partial
from typing import cast

import trio

from actors._base.addresses import Location
from actors._base.causes import Cause, Killed, Stopped
from actors._base.errors import SpawnFailed
from actors._base.forks import forks
from actors._calls.actor import Actor
from actors._calls.chains import CallChain, current_chain
from actors._calls.descriptions import Description
from actors._calls.interface import ConstructorCall, interface_of
from actors._calls.outgoing import CallChannel
from actors._calls.refs import Ref
from actors._calls.scope import CallScope
from actors._local.host import ActorHost, HostEndpoint, enclosing_actor
from actors._local.records import ActorRecord
from actors._local.routes import Route
from actors._local.running_actor import RunningActor

logger = logging.getLogger("actors")


def actor_label(cls: type, name: str | None, id: str) -> str:
    """How an actor is named in errors and logs."""
    return f"{cls.__name__}({name or id[:6]})"


def current_lineage() -> tuple[str, ...]:
    """The ids of the current actor's supervising ancestors, and its own last."""
    actor = enclosing_actor()
    return () if actor is None else (*actor.ancestors, actor.id)


class LocalRecord(ActorRecord):
    """The record of an in-process actor, and the `Child` through which its supervisor runs it."""

    def __init__(
        self, host: ActorHost, call: ConstructorCall, name: str | None, ancestors: tuple[str, ...], last: int
    ) -> None:
        """`last` is the number of the last incarnation that had this name."""
        cls, args, kwargs = call
        id = host.new_id()
        super().__init__(id, actor_label(cls, name, id), ancestors, last)
        self.ref = Ref(_LocalRoute(host, self), cls)
        self._host = host
        self._interface = interface_of(cls)
        self._interface.check_unkeyed()
        self.cls: type = cls
        self.grace = self._interface.options.grace
        self._construct: Callable[[], Actor] | None = partial(cls, *args, **kwargs)
        self._spawner: CallChain = current_chain()

    async def run(self, delay: float, started: Callable[[int], None]) -> Cause:
        if delay:
            with trio.move_on_after(delay):
                await self.changes.wait_until(lambda: self.ending)
        if self.ending is not None or self._construct is None:
            return self.ending or Killed()
        host = self._host
        host.records[self.id] = self
        self.begin()
        actor = RunningActor(
            host, self._interface, self.id, self.label, self.ref, self.ancestors, incarnation=self.incarnation
        )

        def on_start() -> None:
            self.started(actor.location(self.incarnation))
            started(self.incarnation)

        chain, self._spawner = self._spawner, ()
        cause: Cause = Killed()
        try:
            cause = await actor.run(self._construct, on_start, chain)
            failed_to_start = self.location is None
        finally:
            self.died(cause)
        if failed_to_start and self.incarnation == self.first_incarnation:
            raise SpawnFailed(f"{self.label} failed to start: {cause}") from actor.error
        if failed_to_start and actor.error is not None:
            logger.error("%s failed to restart", self.label, exc_info=actor.error)
        return Stopped() if self.ending == Stopped() else cause

    def request_stop(self, *, final: bool) -> None:
        if final:
            self.end(Stopped("supervisor"))
        else:
            self.halt(Stopped("supervisor"))

    async def retire(self, cause: Cause) -> None:
        self.end(self.last_death or cause)
        self._construct = None
        self._host.running_actors.pop(self.id, None)
        self._host.records.pop(self.id, None)
        self._host.retired.put(self.id, self)

    def halt(self, cause: Cause) -> None:
        self._host.running_actors[self.id].halt(cause)


class _LocalRoute(Route):
    def __init__(self, host: ActorHost, record: LocalRecord) -> None:
        super().__init__(host, record.id, record.label)
        self._record = record

    def ready(self) -> CallChannel | None:
        record = self._record
        if record.location is not self.location or record.ending is not None:
            return None
        actor = self.scope.find_running_actor(self.id)
        return None if actor is None or actor.mailbox.refusing else super().ready()

    def open_channel(self, location: Location) -> CallChannel:
        return CallChannel(
            self.scope.actor_host.loopback.outgoing, self.id, self.label, location.window, location.at_once
        )

    async def locate(self, after: int) -> Location | Cause:
        actor = self.scope.find_running_actor(self.id)
        # The actor may be cleaning up, and its record learns of the death only after that.
        dying = actor is not None and actor.mailbox.refusing
        return await self._record.locate(self._record.incarnation if dying else after)

    async def wait_dead(self, incarnation: int | None) -> Cause:
        return await self._record.wait_dead(incarnation)

    async def stop(self, wait: bool) -> None:
        await self._record.stop(wait)

    async def kill(self, incarnation: int | None) -> Cause:
        return await self._record.kill(incarnation)

    def describe(self, class_name: str, scope: CallScope) -> Description:
        if self.fork_depth != forks.depth and not getattr(scope, "is_inherited", False):
            # The actor is in the parent of this forked child, so only the parent's endpoint can find it.
            return self.in_this_process().describe(class_name, scope)
        host = self.scope.actor_host
        # Keep the record, so that the ref can be restored even if the actor died long ago.
        if self.id not in host.records and self.fork_depth == forks.depth:
            host.retired.put(self.id, self._record)
        home = None if scope is host else cast(HostEndpoint, scope).registry
        return Description("actor", self.id, self.label, class_name, home)
