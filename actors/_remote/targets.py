"""The targets that are reached through an endpoint: other processes' actors, and services."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import trio

from actors._base.addresses import Location, Service
from actors._base.causes import Cause
from actors._base.errors import ActorDied, ActorError, ActorUnreachable
from actors._calls.calling import CallAttempts, CallTarget
from actors._calls.descriptions import Description
from actors._calls.interface import CallerMethod
from actors._calls.outgoing import CallChannel
from actors._calls.scope import CallScope
from actors._local.routes import Route
from actors._remote.registry import ActorRegistry, unwrap_actor_errors
from actors._transport.messages import CALL_REQUEST
from actors._values.stored import StoredContext

if TYPE_CHECKING:
    from actors._remote.endpoint import Endpoint

R = TypeVar("R")

ENDPOINT_CLOSED = "this process has closed its connection; use refs inside the block that opened it"

_SERVICE_WINDOW = 1_000_000

# No actor has this method, so it is refused on arrival, after everything sent before it.
_BARRIER = CallerMethod("", cast(Any, None))


class RemoteRoute(Route):
    """The route to an actor whose record is kept by the `ActorRegistry` at `home`."""

    def __init__(self, endpoint: "Endpoint", id: str, label: str, home: Service) -> None:
        super().__init__(endpoint, id, label)
        self.hint: Location | None = None
        """Where the ref's sender last saw the actor. It saves a lookup, and works with the registry down."""
        self._endpoint = endpoint
        self._home = home
        self._registry = endpoint.service(ActorRegistry, home)

    async def choose(self, attempts: CallAttempts) -> CallChannel:
        # If the hint is stale, a call is retried, but a tell would be lost. So tells do not use it.
        if self.hint is not None and self.location is None and not attempts.one_way:
            hint, self.hint = self.hint, None
            return self.move_to(hint)
        if self.location is not None and self._was_only_cut_off() and not attempts.one_way:
            return self.move_to(self.location)
        return await super().choose(attempts)

    def take_hint(self, hint: Location) -> None:
        self._endpoint.block_nodes(hint.lost_nodes)
        known = self.location or self.hint
        if known is None or (hint.incarnation > known.incarnation and self.ready() is None):
            self.forget_location()
            self.hint = hint

    def open_channel(self, location: Location) -> CallChannel:
        return self._endpoint.open_channel(self.id, self.label, location)

    def forget_location(self) -> None:
        """Ask again before the next message, since a tell to a dead incarnation would be lost."""
        self.location = self.hint = self._channel = None

    async def locate(self, after: int) -> Location | Cause:
        return await self._ask(self._registry.locate, after)

    async def wait_dead(self, incarnation: int | None) -> Cause:
        # Fix the number first. Otherwise a wait that is retried could wait for a later incarnation.
        found = await self._ask(self._registry.latest_incarnation) if incarnation is None else incarnation
        cause = await self._ask(self._registry.wait_dead, found) if isinstance(found, int) else found
        self.forget_location()
        return cause

    async def stop(self, wait: bool) -> None:
        await self.flush()
        await self._ask(self._registry.stop, wait)
        self.forget_location()

    async def kill(self, incarnation: int | None) -> Cause:
        cause = await self._ask(self._registry.kill, incarnation)
        self.forget_location()
        return cause

    async def flush(self) -> None:
        """Wait for our tells to arrive. A stop goes through the registry, and could overtake them."""
        channel = self.ready()
        if channel is not None and channel.busy:
            barrier = channel.send(CALL_REQUEST, _BARRIER, (), b"")
            try:
                with trio.move_on_after(self._endpoint.limits.flush_timeout):
                    await barrier.wait()
            finally:
                barrier.abandon()

    def describe(self, class_name: str, scope: CallScope) -> Description:
        # A stored value would seem to change whenever the actor moved.
        hint = None if isinstance(scope, StoredContext) else self.location if self.ready() else self.hint
        via = self._endpoint.via_for(self, scope)
        return Description("actor", self.id, self.label, class_name, self._home, hint, via)

    def _was_only_cut_off(self) -> bool:
        """Whether the link broke with no news of a death. Redialling then works without the registry."""
        address, channel = self.location and self.location.address, self._channel
        was_cut_off = channel is not None and isinstance(channel.outgoing.close_reason, str)
        return bool(was_cut_off and address and address.witness)

    async def _ask(self, question: Callable[..., Awaitable[R]], *arguments: Any) -> R | Cause:
        while True:
            try:
                with unwrap_actor_errors():
                    return await question(self.id, *arguments)
            except ActorUnreachable as error:
                raise ActorUnreachable(self.label, False, f"cannot ask where it is: {error.reason}") from None
            except ActorDied as error:
                # If `home` names one process, that process supervised the actor, which died with it.
                if self._home.address.id is not None:
                    return error.cause


class ServiceTarget(CallTarget):
    """The actor that is published under a name. A call waits a bounded time for one to be there."""

    is_metered = False  # Services are internal, and their labels change with each process.

    def __init__(self, endpoint: "Endpoint", service: Service) -> None:
        label = f"the {service.name} at {service.address.url}"
        super().__init__(endpoint, f"{service.name}@{service.address.id or service.address.url}", label)
        self._endpoint = endpoint
        self._service = service

    async def choose(self, attempts: CallAttempts) -> CallChannel:
        endpoint, address = self._endpoint, self._service.address
        patience = endpoint.service_timeout
        attempts.deadline = attempts.deadline or trio.current_time() + patience
        reason = "it is not running"
        with trio.move_on_at(attempts.deadline):
            await trio.sleep(min(0.5, 0.01 * attempts.count))
            while address.id is None:
                if endpoint.closed:
                    raise ActorUnreachable(self.label, attempts.may_have_run > 0, ENDPOINT_CLOSED)
                try:
                    address = await endpoint.identify(address.url)
                except ActorUnreachable as error:
                    reason = error.reason
                    await trio.sleep(0.1)
            if (channel := self.ready()) is None:
                outgoing = endpoint.outgoing_to(address)
                channel = CallChannel(outgoing, self._service.name, self.label, _SERVICE_WINDOW)
                self._channel = channel
            return channel
        raise ActorUnreachable(self.label, attempts.may_have_run > 0, f"{reason}, after {patience:g} s")

    def failed(self, channel: CallChannel, error: ActorError) -> bool:
        if channel.outgoing.close_reason is None:
            return isinstance(error, ActorDied)
        return self._service.address.id is None and not self._endpoint.closed

    def describe(self, class_name: str, scope: CallScope) -> Description:
        via = self._endpoint.via_for(self, scope)
        return Description("service", self.id, self.label, class_name, self._service, via=via)
