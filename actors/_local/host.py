"""The `ActorHost` holds all the actors of one process, or of one host in a simulated network."""

import logging
import os
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import field
from random import Random
from typing import TYPE_CHECKING, Any, Protocol, cast

import trio

from actors._base.addresses import Service
from actors._base.bounded_dict import BoundedDict
from actors._base.causes import Stalled
from actors._base.changes import ChangeNotifier
from actors._base.errors import EncodingError
from actors._base.failures import announce_failure, failure_listeners
from actors._base.limits import Limits
from actors._base.quick_dataclass import dataclass
from actors._base.simulation import new_random
from actors._base.tracebacks import format_error
from actors._calls.any_loop import load_bridge
from actors._calls.calling import CallTarget
from actors._calls.descriptions import DESCRIPTION_CODEC, Description
from actors._calls.outgoing import Outgoing
from actors._calls.portal import Portal
from actors._calls.refs import Ref, target_of
from actors._calls.scope import CallScope, current_actor
from actors._calls.trace import RequestTrace
from actors._local.idle_runners import IdleRunners
from actors._local.incoming import Incoming
from actors._transport.messages import ALONE, CANCEL, CREDIT, INPUT, WireMessage

if TYPE_CHECKING:
    from actors._local.child import LocalRecord
    from actors._local.running_actor import RunningActor

logger = logging.getLogger("actors")


class HostScope(CallScope, Protocol):
    """A `CallScope` as the callee's side uses it: it also finds the actor that a message is for."""

    @property
    def actor_host(self) -> "ActorHost": ...
    @property
    def find_running_actor(self) -> Callable[[str], "RunningActor | None"]: ...


class HostEndpoint(Protocol):
    """An `Endpoint`, as its `ActorHost` uses it to send and restore refs."""

    target_kinds: dict[str, Callable[[Description], CallTarget]]
    fetch_shared: Callable[[list[bytes]], Awaitable[None]] | None

    @property
    def registry(self) -> Service: ...


_TO_CALLEE = frozenset({CANCEL, CREDIT, INPUT, ALONE})


class Loopback:
    """Carries calls within one process. They take the same path as any other call, but skip the link."""

    def __init__(self, scope: HostScope) -> None:
        self.outgoing = Outgoing(self, scope)
        self._incoming = Incoming(self, scope)

    def send(self, message: WireMessage, lane: Hashable | None) -> None:
        if message[0] < CANCEL:
            self._incoming.receive_request(message, is_trusted=True)
        else:
            (self._incoming if message[0] in _TO_CALLEE else self.outgoing).receive(message)

    def flush(self) -> None:
        pass

    def is_waiting(self, lane: Hashable) -> bool:
        return False

    def when_delivered(self, callback: Callable[[], None], lane: Hashable | None) -> None:
        callback()

    def withdraw(self, call_id: int, lane: Hashable) -> bool:
        return False


@dataclass(eq=False, repr=False, kw_only=True)
class ActorHost:
    node: str | None = None
    limits: Limits = field(default_factory=Limits)
    random: Random = field(default_factory=new_random)
    on_stall: Callable[[Stalled], None] | None = None
    on_handler_error: Callable[[str, str, RequestTrace, BaseException], None] | None = None
    """Given the actor's id, the method's label, the trace and each error that a handler's caller is sent."""
    threads: bool = True
    """If false, blocking methods run on the loop, so that a mock clock cannot jump while they do."""
    portal: Portal = field(default_factory=Portal)

    def __post_init__(self) -> None:
        self.actor_host = self
        self.running_actors: dict[str, RunningActor] = {}
        self.find_running_actor: Callable[[str], RunningActor | None] = self.running_actors.get
        self.records: dict[str, LocalRecord] = {}
        self.retired: BoundedDict[str, LocalRecord] = BoundedDict(1024)
        self.endpoints: dict[str, HostEndpoint] = {}
        self.idle_runners = IdleRunners()
        self.unclaimed_errors = 0
        self.children_stop_by: float | None = None
        """When the graces end of the children that this process's actors are waiting for."""
        self.children_stopping = ChangeNotifier()
        self.loopback = Loopback(self)

    # Stored notebook code from 0.1.0 has copies of `actors.sync` that use this name.
    site = property(lambda self: self)

    @property
    def fetch_shared(self) -> Callable[[list[bytes]], Awaitable[None]] | None:
        return next((each.fetch_shared for each in self.endpoints.values() if each.fetch_shared), None)

    def new_id(self) -> str:
        return f"{self.random.getrandbits(64):016x}"

    def find_record(self, actor_id: str) -> "LocalRecord | None":
        return self.records.get(actor_id) or self.retired.get(actor_id)

    def restore(self, description: list[Any], endpoint: HostEndpoint | None = None) -> Ref:
        """Rebuild a ref that arrived in a message: through `endpoint`, or else from this process."""
        found: Description = DESCRIPTION_CODEC.decode(description[0])
        record = self.find_record(found.id)
        return Ref(self.restore_target(found, endpoint), found.class_name) if record is None else record.ref

    def restore_target(self, found: Description, endpoint: HostEndpoint | None) -> CallTarget:
        if (record := self.find_record(found.id)) is not None:
            return target_of(record.ref)
        endpoint = endpoint or self.endpoints.get(found.via or "")
        if endpoint is None or found.home is None:
            raise EncodingError(f"the ref to {found.label} is no longer valid: its scope has ended")
        make_target = endpoint.target_kinds.get(found.kind)
        if make_target is None:
            raise EncodingError(f"the ref to {found.label} can be used only within its cluster")
        return make_target(found)

    def note_stopping_child(self, seconds: float) -> None:
        """Record that an actor may wait this long for a child, so its process must not be killed yet."""
        deadline = trio.current_time() + seconds
        self.children_stop_by = max(self.children_stop_by or deadline, deadline)
        self.children_stopping.notify()

    def report_unclaimed(self, label: str, error: BaseException) -> None:
        self.unclaimed_errors += 1
        if failure_listeners:
            announce_failure(f"{label} failed with no caller waiting for it", format_error(error))
        logger.error("%s failed with no caller waiting for it", label, exc_info=error)


_chosen_host: ContextVar[ActorHost | None] = ContextVar("chosen_host", default=None)
_default_host: trio.lowlevel.RunVar[ActorHost | None] = trio.lowlevel.RunVar("default_host", default=None)


def _leave_parents_actor() -> None:
    _chosen_host.set(None)
    current_actor.set(None)


os.register_at_fork(after_in_child=_leave_parents_actor)


def current_actor_host() -> ActorHost:
    host = _chosen_host.get() or _default_host.get()
    if host is None:
        set_default_host(host := ActorHost())
    return host


def set_default_host(host: ActorHost) -> None:
    _default_host.set(host)


def enclosing_actor() -> "RunningActor | None":
    """The actor that the running code belongs to."""
    return cast("RunningActor | None", current_actor.get())


def enclosing_host() -> ActorHost | None:
    """The host of the actor or worker that this code belongs to. It works on any thread or loop."""
    actor = enclosing_actor()
    return _chosen_host.get() if actor is None else actor.actor_host


@contextmanager
def use_actor_host(host: ActorHost) -> Iterator[ActorHost]:
    """Actors and endpoints opened in this block, and in tasks started from it, belong to `host`."""
    token = _chosen_host.set(host)
    try:
        yield host
    finally:
        _chosen_host.reset(token)


def count_unclaimed_errors() -> int:
    """Return how many errors of handlers this process has logged because their caller had left.

    A test can check that this has not risen, to be sure that no exception went unnoticed.
    """
    if trio.lowlevel.in_trio_run():
        return current_actor_host().unclaimed_errors
    return (enclosing_host() or load_bridge().background_host).unclaimed_errors
