"""What the methods of a keyed actor can do in a turn. A deployment's replica carries it out."""

import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, Protocol

from actors._calls.refs import BoundMessage

P = ParamSpec("P")

_MAX_TIMER_NAME = 256
_MAX_TIMER_SECONDS = 100 * 365 * 24 * 3600
MAX_IDEMPOTENCY_KEY = 256


class Commits(Protocol):
    def __aiter__(self) -> AsyncIterator[None]: ...
    def __iter__(self) -> Iterator[None]: ...


class KeyedTurn(Protocol):
    def set_timer(
        self, name: str, seconds: float, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None: ...
    def cancel_timer(self, name: str) -> None: ...
    def post(self, method: BoundMessage, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...
    def commits(self) -> Commits: ...
    def own_ref(self) -> Any: ...


current_turn: ContextVar[KeyedTurn | None] = ContextVar("current_turn", default=None)
idempotency_key: ContextVar[str | None] = ContextVar("idempotency_key", default=None)


def set_timer(
    name: str, seconds: float, method: Callable[P, Awaitable[Any]], /, *args: P.args, **kwargs: P.kwargs
) -> None:
    """Have one of this keyed actor's methods called after `seconds`, if this turn commits.

    It replaces the key's timer of that name. The timer is never early, and it survives any crash:

        actors.set_timer("idle", 3600, self.expire)
    """
    turn = _turn("set_timer")
    _check_name(name)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"a timer's delay is a number of seconds, not {seconds!r}")
    if math.isnan(seconds) or seconds > _MAX_TIMER_SECONDS:
        raise ValueError(f"a timer's delay can be at most 100 years, in seconds, and this is {seconds!r}")
    if inspect.iscoroutine(method):
        method.close()
    turn.set_timer(name, max(0.0, float(seconds)), method, args, kwargs)


def cancel_timer(name: str) -> None:
    """Remove this key's timer of that name if this turn commits, as in `actors.cancel_timer("idle")`.

    It does nothing if there is no such timer.
    """
    turn = _turn("cancel_timer")
    _check_name(name)
    turn.cancel_timer(name)


def post(method: Callable[P, Awaitable[Any]], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Send a call from a keyed actor if this turn commits, and do not wait for it.

    A keyed receiver commits it exactly once, after this key's earlier posts to it. Any other receiver gets it
    at least once:

        actors.post(runtime.with_key(accounts, "bob").deposit, 5)
    """
    turn = _turn("post")
    if not isinstance(method, BoundMessage):
        if inspect.iscoroutine(method):
            method.close()
        raise TypeError(
            f"expected a ref's method, as in `post(ref.add, 1)`, not {method!r}; "
            "for this actor itself, the ref is actors.current(self)"
        )
    if method.message.stream:
        raise TypeError(f"{method.message.name} is a stream, and cannot be posted")
    turn.post(method, args, kwargs)


def commits() -> Commits:
    """Wake a keyed actor's read-only method at once, and then after its key's state has changed.

    `self.state` is the latest committed state at each step. A slow reader skips to the latest:

        async for _ in actors.commits():
            yield len(self.state.lines)
    """
    return _turn("commits").commits()


@contextmanager
def use_idempotency_key(key: str) -> Iterator[None]:
    """Make a call to a keyed actor safe to repeat. For 24 hours, a repeat gets the first call's result.

    Using the key again at the same actor with another method or other arguments is an error:

        with actors.use_idempotency_key("order-17"):
            await cart.check_out()
    """
    if not isinstance(key, str) or not 0 < len(key) <= MAX_IDEMPOTENCY_KEY:
        raise ValueError(f"an idempotency key is a string of 1 to {MAX_IDEMPOTENCY_KEY} characters")
    token = idempotency_key.set(key)
    try:
        yield
    finally:
        idempotency_key.reset(token)


def _turn(function: str) -> KeyedTurn:
    if (turn := current_turn.get()) is None:
        raise RuntimeError(f"actors.{function}() works only in a method of a deployed class with keyed=True")
    return turn


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_TIMER_NAME or not name.isprintable():
        raise ValueError(f"a timer's name is 1 to {_MAX_TIMER_NAME} printable characters, not {name!r:.300}")
