"""The verbs of `actors` for synchronous code. Each blocks until it is done, and Ctrl-C cancels it."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any, ParamSpec, Protocol, TypeVar, TypeVarTuple, cast

import actors
from actors._bridge.sync_caller import SyncCaller, sync_ref
from actors._calls.refs import BoundMessage, Ref, target_of

__all__ = ["Supervisor", "info", "kill", "open_supervisor", "ref", "stop", "tell", "wait_dead"]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")


class Supervisor(Protocol):
    """The type of what `open_supervisor` gives."""

    def spawn(
        self,
        cls: Callable[[*_Args], actors.Actor],
        /,
        *args: *_Args,
        name: str | None = None,
        restart: actors.Restart = "permanent",
    ) -> Any: ...
    def children(self) -> list[actors.ChildInfo]: ...
    def events(self) -> AbstractContextManager[Iterator[actors.SupervisorEvent]]: ...


def open_supervisor(
    strategy: actors.Strategy = "one_for_one", *, max_restarts: int = 3, within: float = 5.0
) -> AbstractContextManager[Supervisor]:
    """As `actors.open_supervisor`. `TooManyRestarts` is raised when the block is left."""
    return SyncCaller(None).block(
        partial(actors.open_supervisor, strategy, max_restarts=max_restarts, within=within)
    )


def ref(ref: actors.Actor) -> Any:
    """The same ref or handle, with methods that return their results. For a blocking method or a task."""
    target_of(ref)
    return sync_ref(cast(Ref, ref))


def _synchronous(verb: Callable[_P, Coroutine[Any, Any, _T]]) -> Callable[_P, _T]:
    @wraps(verb)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        subject = args[0] if args else kwargs.get("ref")
        target = subject._target if isinstance(subject, Ref) else None
        target = subject.target if isinstance(subject, BoundMessage) else target
        # With neither, the verb itself says what is wrong.
        host = None if target is None else target.scope.actor_host
        return cast(_T, SyncCaller(host).call(partial(verb, *args, **kwargs)))

    return call


tell = cast(Callable[..., None], _synchronous(actors.tell))
stop = _synchronous(actors.stop)
kill = _synchronous(actors.kill)
wait_dead = _synchronous(actors.wait_dead)
info = _synchronous(actors.info)
