"""The functions of `actors` for synchronous code. Each blocks until it is done, and Ctrl-C cancels it."""

from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any, ParamSpec, Protocol, TypeVar, TypeVarTuple, cast

import actors._api
from actors._bridge import futures
from actors._bridge.send_order import after_submitted
from actors._bridge.sync_caller import SyncCaller, sync_ref
from actors._calls.refs import BoundMessage, Ref, target_of

__all__ = ["Supervisor", "info", "kill", "open_supervisor", "ref", "stop", "submit", "tell", "wait_dead"]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")


class _Tell(Protocol):
    def __call__(
        self, method: Callable[_P, Awaitable[Any]], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> None: ...


class Supervisor(Protocol):
    """The synchronous form of `actors.Supervisor`. Get one from `open_supervisor`."""

    def spawn(
        self,
        cls: Callable[[*_Args], actors.Actor],
        /,
        *args: *_Args,
        name: str | None = None,
        restart: actors.Restart = "permanent",
    ) -> Any:
        """Start `cls(*args)`, and return a ref whose methods block and return their results."""

    def children(self) -> list[actors.ChildInfo]:
        """List the children that are running or will be restarted, in the order of their first start."""

    def events(self) -> AbstractContextManager[Iterator[actors.SupervisorEvent]]:
        """Open a `with` block that gives an iterator of each start, death and restart from now on."""


def open_supervisor(
    strategy: actors.Strategy = "one_for_one", *, max_restarts: int = 3, within: float = 5.0
) -> AbstractContextManager[Supervisor]:
    """The synchronous form of `actors.open_supervisor`.

    If the supervisor gives up, `TooManyRestarts` is raised when the block ends.

        with actors.sync.open_supervisor() as supervisor:
            total = supervisor.spawn(Counter).add(1)
    """
    make = partial(actors.open_supervisor, strategy, max_restarts=max_restarts, within=within)
    return SyncCaller(None).block(make)


def ref(ref: actors.Actor) -> Any:
    """Return a copy of a ref or handle whose methods block. Use it in a blocking method or a plain task."""
    target_of(ref)
    return sync_ref(cast(Ref, ref))


def submit(method: Callable[_P, Awaitable[_T]], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
    """Start a call to a method of a ref or handle, and return a `concurrent.futures.Future` of its result.

    Calls to one actor start in the order in which they were submitted. Cancelling the future cancels the
    call, even once it runs.

        futures = [actors.sync.submit(counter.add, 1) for counter in counters]
        totals = [future.result(timeout=10) for future in futures]
    """
    if not isinstance(method, BoundMessage):
        raise TypeError(
            f"expected a ref's method, as in `submit(ref.add, 1)`, not {method!r}; "
            "for a function, use cluster.submit"
        )
    if method.message.stream:
        raise TypeError(f"{method!r} is a stream, and has no one result")
    return futures.submit(method.target.scope, lambda ordered: partial(ordered, **kwargs), method, args)


def _synchronous(verb: Callable[_P, Coroutine[Any, Any, _T]], *, waits: bool = False) -> Callable[_P, _T]:
    """If the verb `waits`, it does not overtake the calls that were submitted to its actor."""

    @wraps(verb, updated=())  # The verb's attributes would mark this function as async.
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        subject = args[0] if args else kwargs.get("ref")
        target = subject._target if isinstance(subject, Ref) else None
        target = subject.target if isinstance(subject, BoundMessage) else target
        # If the argument is neither a ref nor a ref's method, `verb` raises the error.
        host = None if target is None else target.scope.actor_host
        bound = partial(verb, *args, **kwargs)
        return cast(_T, SyncCaller(host).call(partial(after_submitted, target, bound) if waits else bound))

    call.__module__ = __name__  # so that a pickle names this function, and does not copy its code
    return call


tell = cast(_Tell, _synchronous(actors.tell, waits=True))
"""Send a call without waiting for it to run, as in `tell(counter.add, 1)`. See `actors.tell`."""
stop = _synchronous(actors.stop, waits=True)
"""Stop the actor gracefully, with no restart, and block until it has ended. See `actors.stop`."""
kill = _synchronous(actors.kill)
"""Cancel the actor at once, and return the cause of its death. See `actors.kill`."""
wait_dead = _synchronous(actors.wait_dead)
"""Block until one incarnation dies, and return the cause. See `actors.wait_dead`."""
info = _synchronous(actors.info)
"""Describe the actor's running incarnation. See `actors.info`."""
