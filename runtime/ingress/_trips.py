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

CLIENT_LEFT = 499
"""The status that is counted for a request whose client did not wait for one."""


class Trip:
    """One request's way to a replica. Create it in the request's task; tasks that it starts share it."""

    __slots__ = ("arrived", "attempts", "channel", "is_lost", "seconds_queued")

    def __init__(self) -> None:
        self.arrived = perf_counter()
        self.channel: wire.CallChannel | None = None
        """The channel to the replica that had the request last."""
        self.attempts: wire.CallAttempts | None = None
        self.is_lost = False
        self.seconds_queued = 0.0
        """How long after its arrival the request started in that replica. It is infinite while it waits."""
        _current.set(self)

    @property
    def version(self) -> str:
        if self.channel is not None:
            return self.channel.version
        return NO_VERSION if self.attempts is None else self.attempts.queued_for

    def note_attempt(self, sent: wire.OutgoingCall) -> None:
        self.channel, self.is_lost = sent.channel, False
        self.seconds_queued = perf_counter() - self.arrived
        sent.on_waited = self._note_wait_in_mailbox

    def outcome(self, status: int) -> Outcome:
        if status == CLIENT_LEFT:
            return "abandoned"
        return "lost" if self.is_lost and status >= 500 else outcome_of_status(status)

    def _note_wait_in_mailbox(self, seconds: float) -> None:
        self.seconds_queued += seconds


_current: ContextVar[Trip] = ContextVar("current_trip")


def _note_attempt(sent: wire.OutgoingCall) -> None:
    _current.get().note_attempt(sent)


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
        trip = _current.get()
        if (channel := super().ready()) is None:
            trip.seconds_queued = math.inf
        else:
            channel.on_send = _note_attempt
        return channel

    async def wait_for_place(self, attempts: wire.CallAttempts, woken: Event) -> wire.CallChannel:
        _current.get().attempts = attempts
        channel = await super().wait_for_place(attempts, woken)
        channel.on_send = _note_attempt
        return channel

    def failed(self, channel: wire.CallChannel, error: actors.ActorError) -> bool:
        trip = _current.get()
        if isinstance(error, actors.Overloaded):
            trip.channel, trip.seconds_queued = None, math.inf
        else:
            trip.is_lost = True
        return super().failed(channel, error)
