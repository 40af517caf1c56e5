"""Using a ref in a process that did not make it: one that inherited it through `fork`, or unpickled it.

At the ref's first use, the process opens an endpoint of its own on the background Trio thread, and keeps it
until it exits. The ref is then restored there, as if it had arrived in a message.
"""

import atexit
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar, cast

from actors._base.errors import ActorUnreachable, Unauthorized
from actors._bridge.background import BACKGROUND_HOST
from actors._bridge.sync_caller import SyncCaller
from actors._calls.calling import CallAttempts, CallTarget
from actors._calls.descriptions import Description
from actors._calls.scope import CallScope
from actors._local.host import enclosing_host
from actors._remote.endpoint import Endpoint, open_endpoints
from actors._remote.tickets import Opener, Ticket, fingerprint_of, ticket_of

T = TypeVar("T")

_NO_ENDPOINT = (
    "it runs inside a process that accepts no connections, so no other process can call it. "
    "Start it with cluster.spawn"
)


class _State:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.endpoints: dict[str | None, Endpoint] = {}
        """Our own endpoints, by the id of the other process's endpoint that each stands in for."""
        self.targets = weakref.WeakKeyDictionary[CallTarget, CallTarget]()


_state = _State()
os.register_at_fork(after_in_child=_state.reset)


class PickledTarget(CallTarget):
    """The target of an unpickled ref. It is never called, because `reconnect` replaces it first."""

    def __init__(self, ticket: Ticket, description: Description) -> None:
        super().__init__(cast(CallScope, None), description.id, description.label)
        self.fork_depth = -1
        self.ticket = ticket
        self.description = description

    async def choose(self, attempts: CallAttempts) -> NoReturn:
        raise AssertionError("an unpickled ref was used before it had connected")

    def describe(self, class_name: str, scope: CallScope) -> Description:
        return replace(self.description, class_name=class_name)


def reduce_target(target: CallTarget) -> tuple[Any, ...]:
    if isinstance(target, PickledTarget):
        return PickledTarget, (target.ticket, target.description)
    if (endpoint := _endpoint_of(target)) is None:
        raise TypeError(f"cannot pickle the ref to {target.label}: {_NO_ENDPOINT}")
    return PickledTarget, (ticket_of(endpoint), target.describe("", endpoint))


def reconnect(target: CallTarget) -> CallTarget:
    """Return this process's own target in place of one that it inherited or unpickled."""
    if (own := _state.targets.get(target)) is not None:
        return own
    if isinstance(target, PickledTarget):
        endpoint, description = _redeem(target.ticket, target.label), target.description
    elif (inherited := _endpoint_of(target)) is not None:
        endpoint, description = reconnect_endpoint(inherited), target.describe("", inherited)
    else:
        raise ActorUnreachable(target.label, False, _NO_ENDPOINT)
    restore = partial(endpoint.actor_host.restore_target, description, endpoint)
    return _state.targets.setdefault(target, _call_on_loop_of(endpoint, restore))


def reconnect_endpoint(inherited: Endpoint) -> Endpoint:
    """Return this process's own endpoint in place of one that it inherited."""
    return _open_once(inherited.address.id, inherited.reopen, inherited.token)


def _endpoint_of(target: CallTarget) -> Endpoint | None:
    """The endpoint through which a ref to `target` would be sent to another process."""
    if isinstance(target.scope, Endpoint):
        return target.scope
    return next(
        (
            each
            for each in list(open_endpoints)
            if each.actor_host is target.scope and each.fork_depth == target.fork_depth
        ),
        None,
    )


def _redeem(ticket: Ticket, label: str) -> Endpoint:
    known = [each for each in list(open_endpoints) if fingerprint_of(each.token) == ticket.fingerprint]
    if usable := [each for each in known if not each.is_inherited and not each.closed]:
        host = enclosing_host()
        return max(usable, key=lambda each: (each.actor_host is host, each.address.id == ticket.issuer))
    if (token := known[0].token if known else ticket.unseal()) is None:
        raise Unauthorized(
            f"the ref to {label} was pickled by another program, and holds no token that this one can read; "
            "connect to its cluster before you use it"
        )
    return _open_once(ticket.issuer, ticket.open, token)


def _open_once(original: str | None, opener: Opener, token: str) -> Endpoint:
    if (endpoint := _state.endpoints.get(original)) is not None:
        return endpoint
    if BACKGROUND_HOST.portal.is_here:
        raise RuntimeError(
            "a ref from another process has to connect before an actor of this process can use it; "
            "make one call through it first, or pass it to actors.sync.ref"
        )
    with _state.lock:
        if original not in _state.endpoints:
            block = SyncCaller(BACKGROUND_HOST).block(partial(_hold, original, opener, token))
            Context().run(block.__enter__)  # The caller's context may name the parent's actor or session.
            # The children of `multiprocessing` may skip `atexit`. A finalizer runs once, whichever calls it.
            atexit.register(multiprocessing.util.Finalize(None, block.__exit__, [None] * 3, exitpriority=0))
        return _state.endpoints[original]


@asynccontextmanager
async def _hold(original: str | None, opener: Opener, token: str) -> AsyncIterator[None]:
    async with opener(token) as endpoint:
        _state.endpoints[original] = endpoint
        yield
        await endpoint.flush()


def _call_on_loop_of(endpoint: Endpoint, function: Callable[[], T]) -> T:
    host = endpoint.actor_host
    return function() if host.portal.is_here else cast(T, SyncCaller(host).call_plain(function))
