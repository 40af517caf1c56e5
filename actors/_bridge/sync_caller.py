"""Calling into Trio from synchronous code."""

import contextlib
import copy
import dataclasses
import functools
import threading
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, NoReturn, Self, TypeVar

import attrs
import trio

from actors._base.errors import ActorError
from actors._base.simulation import waiting_for_loop
from actors._base.tracebacks import hide_own_frames
from actors._bridge.caller import Block, Caller, Items
from actors._bridge.send_order import after_submitted
from actors._calls.chains import CallChain, current_chain
from actors._calls.portal import Job
from actors._calls.refs import BoundMessage, Ref
from actors._calls.scope import current_actor
from actors._values.packing import PLAIN_TYPES

T = TypeVar("T")

POLL_SECONDS = 0.05
_EXHAUSTED = object()
_NOT_OPEN = "this is a block, so open it first, as in `with ... as items:`, and use `items` inside it"


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that blocks and never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a synchronous call was suspended")


class _ThreadWaker:
    def __init__(self) -> None:
        self._woken = threading.Event()
        self.wake = self._woken.set

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if not self._wait():
                # The thread of a blocking method or a task is cancelled along with it.
                with contextlib.suppress(RuntimeError):
                    trio.from_thread.check_cancelled()

    async def wait_for_cleanup(self, job: Job) -> None:
        """Wait for `job` to end. After a second Ctrl-C, its clean-up goes on in the background."""
        while not job.done:
            self._wait()

    def _wait(self) -> bool:
        # Wait in short slices, because a signal that reaches another thread does not interrupt this one.
        with waiting_for_loop(self._woken):
            woken = self._woken.wait(POLL_SECONDS)
        if woken:
            self._woken.clear()
        return woken


class SyncCaller(Caller):
    def new_waker(self) -> _ThreadWaker:
        if self.actor_host.portal.is_here:
            raise RuntimeError(
                "a synchronous call here would block the loop that has to carry it out; await the same "
                "function of `actors` or `runtime`, or make the call from an @actors.blocking method"
            )
        return _ThreadWaker()

    def chain(self) -> CallChain:
        if current_actor.get() is not None:
            with contextlib.suppress(RuntimeError, trio.Cancelled):  # Trio did not start this thread
                return trio.from_thread.run_sync(current_chain)
        return ()

    def present(self, value: Any) -> Any:
        return super().present(_with_sync_refs(value))

    def call(self, function: Callable[[], Awaitable[Any]]) -> Any:
        return self.present(finish(self.run(function)))

    def call_plain(self, function: Callable[[], Any]) -> Any:
        async def call() -> Any:
            return function()

        return finish(self.run(call))

    def block(self, make: Callable[[], AbstractAsyncContextManager[Any]]) -> "SyncBlock":
        return SyncBlock(self, make)

    def items(self, source: AsyncIterator[Any]) -> "_SyncItems":
        return _SyncItems(Items(self, source))

    def to_trio_iterable(self, items: Any) -> Any:
        return items if isinstance(items, AsyncIterable) else read_on_thread(iter(items))


class SyncBlock(Block):
    def __enter__(self) -> Any:
        return finish(self.enter())

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return finish(self.leave(error, traceback))

    def __iter__(self) -> NoReturn:
        raise TypeError(_NOT_OPEN)

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError(_NOT_OPEN)


class _SyncItems:
    def __init__(self, items: Items) -> None:
        self._items = items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return _with_sync_refs(finish(self._items.__anext__()))
        except StopAsyncIteration:
            raise StopIteration from None
        except (ActorError, KeyboardInterrupt) as error:
            hide_own_frames(error)
            raise


class _SyncMessage(BoundMessage):
    __slots__ = ()

    def _ref_type(self) -> type[Ref]:
        return SyncRef

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        host = self.target.scope.actor_host
        bound: Any = functools.partial(super().__call__, *args, **kwargs)
        if host.portal.is_here:
            # We are on Trio: this ref was passed to `map`, or to the constructor of an actor in this process.
            return bound()
        try:
            if self.message.stream:
                return SyncCaller(host).block(bound)
            return SyncCaller(host).call(functools.partial(after_submitted, self.target, bound))
        except (ActorError, KeyboardInterrupt) as error:
            hide_own_frames(error)
            raise


class SyncRef(Ref):
    """A ref whose methods return their results."""

    def __getattr__(self, name: str) -> BoundMessage:
        plain = super().__getattr__(name)
        vars(self)[name] = bound = _SyncMessage(self._given, plain.message, self._class_name)
        return bound


def sync_ref(ref: Ref) -> SyncRef:
    return SyncRef(ref._target, ref._class or ref._class_name)


async def read_on_thread(items: Iterator[Any]) -> AsyncIterator[Any]:
    read = functools.partial(next, items, _EXHAUSTED)
    while (item := await trio.to_thread.run_sync(read, abandon_on_cancel=True)) is not _EXHAUSTED:
        yield item


def _with_sync_refs(value: Any) -> Any:
    """Return a copy of `value` whose refs are synchronous, or `value` itself if it holds no ref."""
    cls = type(value)
    if cls in PLAIN_TYPES:
        return value
    if cls is Ref:
        return sync_ref(value)
    if isinstance(value, dict):
        keys, values = _converted_or_none(value), _converted_or_none(value.values())
        if keys is None and values is None:
            return value
        rebuilt = copy.copy(value)
        rebuilt.clear()
        for key, each in zip(keys or value, values or value.values(), strict=True):
            rebuilt[key] = each
        return rebuilt
    if isinstance(value, list | tuple | set | frozenset | deque):
        members = _converted_or_none(value)
        return value if members is None else getattr(cls, "_make", cls)(members)
    if dataclasses.is_dataclass(cls) or attrs.has(cls):
        fields: Any = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else attrs.fields(cls)
        names = [field.name for field in fields if hasattr(value, field.name)]
        if (members := _converted_or_none([getattr(value, name) for name in names])) is not None:
            value = copy.copy(value)
            for name, member in zip(names, members, strict=True):
                object.__setattr__(value, name, member)
    return value


def _converted_or_none(members: Any) -> list[Any] | None:
    if PLAIN_TYPES.issuperset(map(type, members)):
        return None
    converted = [_with_sync_refs(member) for member in members]
    return converted if any(new is not old for new, old in zip(converted, members, strict=True)) else None
