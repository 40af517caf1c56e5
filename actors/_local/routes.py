"""Reaching one actor wherever its current incarnation is."""

from abc import abstractmethod

import trio

from actors._base.addresses import Location
from actors._base.causes import Cause
from actors._base.errors import ActorDied, ActorUnreachable, CallCycle
from actors._calls.calling import CallAttempts, CallTarget
from actors._calls.chains import is_in_lifespan_of, show_chain
from actors._calls.outgoing import CallChannel
from actors._local.host import HostScope


class Route(CallTarget):
    """The target for one actor. A subclass knows how to ask its `ActorRecord`, which may be remote."""

    scope: HostScope

    def __init__(self, scope: HostScope, id: str, label: str) -> None:
        super().__init__(scope, id, label)
        self.location: Location | None = None
        self._early_channel: CallChannel | None = None
        self._last_dead = 0

    @abstractmethod
    async def locate(self, after: int) -> Location | Cause: ...
    @abstractmethod
    async def wait_dead(self, incarnation: int | None) -> Cause: ...
    @abstractmethod
    async def stop(self, wait: bool) -> None: ...
    @abstractmethod
    async def kill(self, incarnation: int | None) -> Cause: ...
    @abstractmethod
    def open_channel(self, location: Location) -> CallChannel: ...

    async def choose(self, attempts: CallAttempts) -> CallChannel:
        return self.ready() or self._reach_early(attempts) or self.move_to(await self.find(attempts))

    async def find(self, attempts: CallAttempts) -> Location:
        """Ask where the actor runs, waiting a bounded time for a restart."""
        if self.location is not None and self._channel is not None and self._channel.dead:
            self._last_dead = max(self._last_dead, self.location.incarnation)
        if is_in_lifespan_of(self.id, attempts.chain):
            raise CallCycle(
                f"{show_chain(attempts.chain, self.label)}: an actor takes no calls while it starts or "
                "stops. Call the method on `self`, or make the call from a background task."
            )
        seconds = self.scope.limits.restart_timeout
        may_have_run = attempts.may_have_run > 0
        with trio.move_on_after(seconds):
            try:
                found = await self.locate(self._last_dead)
            except ActorUnreachable as error:
                raise ActorUnreachable(self.label, may_have_run, error.reason) from None
            if isinstance(found, Location):
                return found
            raise ActorDied(self.label, may_have_run, found)
        raise attempts.error or ActorUnreachable(self.label, may_have_run, f"not running after {seconds:g} s")

    def move_to(self, location: Location) -> CallChannel:
        """Use `location`, unless a later one is known. Calls share one channel, to keep their order."""
        channel = self.ready()
        if channel is None or self.location is None or location.incarnation > self.location.incarnation:
            self.location = location
            self._channel = channel = self.open_channel(location)
        return channel

    def _reach_early(self, attempts: CallAttempts) -> CallChannel | None:
        """Let an actor send a tell to itself while it starts. A tell does not wait, so it cannot deadlock."""
        if not (attempts.one_way and is_in_lifespan_of(self.id, attempts.chain)):
            return None
        actor = self.scope.find_running_actor(self.id)
        if actor is None or actor.mailbox.refusing:
            return None
        if self._early_channel is None or not self._early_channel.usable:
            self._early_channel = self.open_channel(actor.location(0))
        return self._early_channel
