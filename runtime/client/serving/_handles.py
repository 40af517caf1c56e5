"""Handles: refs whose calls go to any replica of a deployment."""

import weakref
from collections import deque
from collections.abc import Awaitable
from time import perf_counter
from typing import Any, TypeVar

import trio

import actors
from actors import wire
from runtime.base._public import public
from runtime.base._waiting import Event
from runtime.client.serving._counting import RequestReporter, outcome_of_error
from runtime.client.serving._router import Router
from runtime.client.serving._routing import Routing
from runtime.model.keyed._envelope import Envelope
from runtime.model.serving._counts import NO_VERSION
from runtime.services._serving import ControllerService

A = TypeVar("A", bound=actors.Actor)

_KIND = "deployment"
LONGEST_KEY_BYTES = 64 * 1024
"""A key travels in the header of each call, which has to fit in one frame."""


class PassThrough:
    """The codec of a call whose one argument, and whose result, are already bytes."""

    def encode_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], context: object) -> bytes:
        payload: bytes = args[0]
        return payload

    def decode_result(self, data: bytes, context: object) -> bytes:
        return data


class Routers:
    """Keeps one router for each deployment that this process calls, and starts it at the first call."""

    def __init__(self, endpoint: wire.Endpoint, controller: wire.Service) -> None:
        self.endpoint = endpoint
        self.controller = controller
        self.reporter = RequestReporter(endpoint, controller.address)
        self._routings = weakref.WeakValueDictionary[str, Routing]()
        self._to_start: deque[Routing] = deque()
        self._changes = wire.ChangeNotifier()
        endpoint.target_kinds[_KIND] = lambda description: self.target(description.label, description.key)

    def target(self, name: str, key: str | None = None) -> "Handle":
        routing = self._routings.get(name)
        if routing is None:
            routing = self._routings[name] = Routing(self.endpoint, name)
        return Handle(self, routing, key)

    def ensure_router(self, routing: Routing) -> None:
        if not routing.has_router:
            routing.has_router = True
            self._to_start.append(routing)
            self._changes.notify()

    async def run(self) -> None:
        controller = ControllerService.at(self.endpoint, self.controller.address)
        try:
            async with actors.open_supervisor() as supervisor:
                while True:
                    await self._changes.wait_until(lambda: self._to_start)
                    routing = self._to_start.popleft()
                    await supervisor.spawn(Router, self.endpoint, controller, routing, restart="transient")
        finally:
            for routing in self._routings.values():
                routing.queue.fail(lambda: actors.ActorUnreachable(routing.name, False, wire.ENDPOINT_CLOSED))  # noqa: B023


class Handle(wire.CallTarget):
    notes_outcomes = True

    def __init__(self, routers: Routers, routing: Routing, key: str | None) -> None:
        super().__init__(routers.endpoint, f"{_KIND} {routing.name}", routing.name)
        self._routers = routers
        self.routing = routing
        self.key = key
        self.sent_key = None if key is None else key.encode(errors="surrogatepass")

    def with_key(self, key: str | None) -> "Handle":
        return type(self)(self._routers, self.routing, key)

    def start_router(self) -> None:
        self._routers.ensure_router(self.routing)

    async def learn_replicas(self) -> None:
        """Fetch the list of replicas now, because the head may be down by the time of the first call."""
        self.start_router()
        with trio.move_on_after(self._routers.endpoint.limits.silence_timeout):
            await self.routing.changes.wait_until(lambda: self.routing.table or not self.routing.has_router)

    def ready(self) -> wire.CallChannel | None:
        return self.routing.pick(self.key)

    async def choose(self, attempts: wire.CallAttempts) -> wire.CallChannel:
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self.wait_for_place(attempts, trio.Event())

    def wait_for_place(self, attempts: wire.CallAttempts, woken: Event) -> Awaitable[wire.CallChannel]:
        if self._routers.endpoint.closed:
            raise actors.ActorUnreachable(self.label, attempts.may_have_run > 0, wire.ENDPOINT_CLOSED)
        self.start_router()
        return self.routing.wait_for_place(self.key, attempts, woken)

    def failed(self, channel: wire.CallChannel, error: actors.ActorError) -> bool:
        if isinstance(error, actors.ActorDied):
            progress = "was running" if error.may_have_run else "had not started"
            self.routing.mark_dead(channel.actor_id, error, f"a request that it {progress}")
        return True

    def note_outcome(
        self,
        began: float,
        sent: wire.OutgoingCall | None,
        attempts: wire.CallAttempts | None,
        error: BaseException | None,
    ) -> None:
        outcome = "ok" if error is None else outcome_of_error(error, sent is not None)
        # A replica that had no room for a request is not the reason for what became of it.
        if sent is None or type(sent.error) is actors.Overloaded:
            version = NO_VERSION if attempts is None else attempts.queued_for
        else:
            version = sent.channel.version
        self._routers.reporter.count((self.label, version, "handle"), perf_counter() - began, outcome)

    def key_for(self, attempts: wire.CallAttempts | None) -> bytes | None:
        idempotency_key, lost = wire.idempotency_key.get(), attempts.lost if attempts else ()
        if self.sent_key is None or not ((idempotency_key or lost) and self.commits_calls()):
            return self.sent_key
        return Envelope(self.sent_key, idempotency_key, lost).pack()

    def commits_calls(self) -> bool:
        return self.routing.table is not None and self.routing.table.keyed

    def may_rerun(self, attempts: wire.CallAttempts) -> bool:
        return self.routing.may_rerun(attempts)

    def describe(self, class_name: str, scope: wire.CallScope) -> wire.Description:
        home, via = self._routers.controller, self._routers.endpoint.via_for(self, scope)
        return wire.Description(_KIND, self.id, self.label, class_name, home, via=via, key=self.key)


@public
def with_key(handle: A, key: str) -> A:
    """Return a handle that sends every call to the replica that `key` belongs to, for as long as it lives.

    Use it for sticky sessions. A call waits if that replica is full. Raises `TypeError` if `handle` is a ref
    to a single actor.

        reply = await runtime.with_key(chat, user_id).say("hello")
    """
    target = wire.target_of(handle)
    if not isinstance(target, Handle):
        raise TypeError(f"with_key() needs a handle to a deployment, and {target.label} is a single actor")
    if not isinstance(key, str):
        raise TypeError(f"a routing key must be a string, not {key!r}")
    keyed = target.with_key(key)
    if len(keyed.sent_key or b"") > LONGEST_KEY_BYTES:
        raise ValueError("a routing key can be at most 64 KiB; use a hash of a longer one")
    return wire.retarget(handle, keyed)
