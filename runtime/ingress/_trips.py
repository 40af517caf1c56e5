"""Where each request went: the ingress's handles note the replica that they chose for it, and when."""

import math
from contextvars import ContextVar
from time import perf_counter
from typing import Self

import actors
from actors import wire
from runtime.base._waiting import Event
from runtime.client.serving._counting import RequestReporter
from runtime.client.serving._handles import Handle, Routers
from runtime.model.serving._counts import NO_VERSION, Outcome, outcome_of_status


class Trip:
    """One request's way to a replica. Create it in the request's task; tasks that it starts share it."""

    __slots__ = ("arrived", "channel", "is_lost", "seconds_queued")

    def __init__(self) -> None:
        self.arrived = perf_counter()
        self.channel: wire.CallChannel | None = None
        """The channel to the replica that had the request last."""
        self.is_lost = False
        self.seconds_queued = 0.0
        """How long after its arrival the request started in that replica. It is infinite while it waits."""
        _current.set(self)

    @property
    def version(self) -> str:
        return NO_VERSION if self.channel is None else self.channel.version

    def go_to(self, channel: wire.CallChannel | None) -> None:
        self.channel, self.is_lost = channel, False
        self.seconds_queued = math.inf if channel is None else perf_counter() - self.arrived

    def outcome(self, status: int) -> Outcome:
        return "lost" if self.is_lost and status >= 500 else outcome_of_status(status)


_current: ContextVar[Trip] = ContextVar("current_trip")


class IngressHandle(Handle):
    """The ingress counts a request itself, by the status that its client got."""

    notes_outcomes = False

    @classmethod
    def of(cls, routers: Routers, name: str) -> Self:
        return cls(routers, routers.target(name).routing, None)

    @property
    def reporter(self) -> RequestReporter:
        return self._routers.reporter

    def ready(self) -> wire.CallChannel | None:
        _current.get().go_to(channel := super().ready())
        return channel

    async def wait_for_place(self, attempts: wire.CallAttempts, woken: Event) -> wire.CallChannel:
        channel = await super().wait_for_place(attempts, woken)
        _current.get().go_to(channel)
        return channel

    def failed(self, channel: wire.CallChannel, error: actors.ActorError) -> bool:
        trip = _current.get()
        if isinstance(error, actors.Overloaded):
            trip.go_to(None)
        else:
            trip.is_lost = True
        return super().failed(channel, error)
