"""Noticing a call that synchronous code makes through an ordinary ref, and never awaits.

Such a call cannot fail at once, because `asyncio.run(ref.add())` starts in the same way. So it is wrapped,
and the plain task or blocking method that drops it unstarted fails.
"""

import functools
import inspect
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from trio.lowlevel import in_trio_run

from actors._base.forks import forks

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])


class _Watch:
    """The calls that one plain task or blocking method has made and not started."""

    # These are class attributes, so that a function which makes no such call pays for none.
    made: "weakref.WeakSet[_Call] | None" = None
    dropped: str | None = None
    ended = False

    def unstarted(self) -> list["_Call"]:
        return [call for call in self.made or () if not call.started]


_watch: ContextVar[_Watch | None] = ContextVar("unawaited_watch", default=None)
_process_watches: dict[int, _Watch] = {}
"""The running task's watch, by fork depth. It covers threads that the task starts, which lose the context."""
os.register_at_fork(after_in_child=lambda: _watch.set(None))


class _Call(Coroutine[Any, Any, Any]):
    def __init__(self, coroutine: Coroutine[Any, Any, Any], name: str, remedy: str, watch: _Watch | None):
        self.started = False
        self.is_reported = False
        self.complaint = f"{name}() was never awaited, so it did nothing. In synchronous code, use {remedy}"
        self._coroutine = coroutine
        self._watch = watch

    def send(self, value: Any) -> Any:
        self.started = True
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        self.started = True
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self.started = True
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        self.started = True
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("cr_"):  # Trio and asyncio look at a task's frame.
            return getattr(self._coroutine, name)
        raise AttributeError(self.complaint)

    def __del__(self) -> None:
        if not self.started:
            self._coroutine.close()
            if self.is_reported:
                return
            if self._watch is None or self._watch.ended:
                warnings.warn(self.complaint, RuntimeWarning, stacklevel=2)
            else:
                self._watch.dropped = self._watch.dropped or self.complaint


def is_in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    return in_trio_run() or (asyncio is not None and asyncio._get_running_loop() is not None)


def must_be_awaited(coroutine: Coroutine[Any, Any, T], name: str, remedy: str) -> Coroutine[Any, Any, T]:
    """Return `coroutine`, wrapped if no event loop is running here. `remedy` is its synchronous form."""
    if is_in_event_loop():
        return coroutine
    watch = _watch.get() or _process_watches.get(forks.depth)
    call = _Call(coroutine, name, remedy, watch)
    if watch is not None and not watch.ended:
        if watch.dropped:
            raise RuntimeError(watch.dropped)  # Fail now, because this may be a loop that never returns.
        if watch.made is None:
            watch.made = weakref.WeakSet()
        watch.made.add(call)
    return call


def has_sync_form(function: F) -> F:
    """Decorate an async function of `actors` that has a twin in `actors.sync`."""
    name = function.__name__

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return must_be_awaited(function(*args, **kwargs), f"actors.{name}", f"actors.sync.{name}")

    return cast(F, marked_async(call))


def marked_async(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `inspect.iscoroutinefunction` true of a plain function that returns a coroutine."""
    if sys.version_info >= (3, 12):
        return inspect.markcoroutinefunction(function)
    # Python 3.11 has no such mark. It reads this flag only to inspect a function, and not to run it.
    function.__code__ = function.__code__.replace(co_flags=function.__code__.co_flags | inspect.CO_COROUTINE)
    return function


def run_watched(function: Callable[[], T], *, is_task: bool = False) -> T:
    """Call a plain task or a blocking method, and raise RuntimeError if it left a call unawaited."""
    token = _watch.set(watch := _Watch())
    if is_task:
        _process_watches[forks.depth] = watch
    try:
        result = function()
    except Exception as error:
        # The function has probably used the call as if it were the call's result.
        for call in watch.unstarted():
            call.is_reported = True  # It stays open, because another thread's loop may be about to start it.
            watch.dropped = watch.dropped or call.complaint
        if watch.dropped and error.args != (watch.dropped,):
            error.add_note(watch.dropped)
        raise
    finally:
        watch.ended = True
        _watch.reset(token)
    # A task's result is awaited, if it can be.
    if watch.made is not None and not (is_task and isinstance(result, _Call)):
        values: Any = result.values() if isinstance(result, dict) else result
        for each in values if isinstance(result, dict | list | tuple | set) else [result]:
            if isinstance(each, _Call) and not each.started:
                each.close()
                watch.dropped = watch.dropped or each.complaint
    if watch.dropped:
        raise RuntimeError(watch.dropped)
    return result
