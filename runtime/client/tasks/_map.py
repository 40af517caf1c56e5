"""Applying an async function to many items: lazily, a bounded number at a time."""

import reprlib
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

import trio

import actors
from actors.basics import dataclass
from actors.wire import ChangeNotifier, hiding_own_frames

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


def _describe(item: object) -> str:
    try:
        return _SHORT.repr(item)
    except Exception:  # Python 3.11 refuses to print a very long integer.
        return f"<{type(item).__name__}>"


@dataclass(slots=True)
class _Outcome:
    done: bool = False
    value: Any = None
    error: Exception | None = None


class Map:
    """An iterator of results. At most `limit` items are taken ahead of the results that were read."""

    def __init__(
        self, apply: Callable[[Any], Awaitable[Any]], limit: int, ordered: bool, return_errors: bool
    ) -> None:
        self._apply = apply
        self._limit = limit
        self._ordered = ordered
        self._return_errors = return_errors
        self._outcomes: deque[_Outcome] = deque()
        self._unstarted: deque[tuple[Any, _Outcome]] = deque()
        self._started = 0
        self._unread = 0
        self._exhausted = False
        self._closed = False
        self._input_error: Exception | None = None
        self._room = ChangeNotifier()
        self._progress = ChangeNotifier()

    @asynccontextmanager
    async def open(self, items: Iterable[Any] | AsyncIterable[Any]) -> AsyncIterator[AsyncIterator[Any]]:
        source = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        try:
            async with actors.open_background() as nursery:
                nursery.start_soon(self._feed, source, nursery)
                yield self
        finally:
            self._closed = True
            self._progress.notify()

    def _is_ready(self) -> bool:
        return self._outcomes[0].done if self._outcomes else self._exhausted and not self._unread

    def __aiter__(self) -> "Map":
        return self

    @hiding_own_frames
    async def __anext__(self) -> Any:
        outcomes = self._outcomes
        await self._progress.wait_until(lambda: self._closed or self._is_ready())
        if self._closed and not self._is_ready():
            raise RuntimeError(
                "the map's block has ended, which cancelled the rest of its work; "
                "read the results inside the `with` block"
            )
        if not outcomes:
            # An error from the input is raised after all earlier results, as with the built-in `map`.
            error, self._input_error = self._input_error, None
            raise error or StopAsyncIteration
        outcome = outcomes.popleft()
        self._unread -= 1
        self._room.notify()
        if outcome.error is not None and not self._return_errors:
            raise outcome.error
        return outcome.value if outcome.error is None else outcome.error

    async def _feed(self, source: Any, nursery: trio.Nursery) -> None:
        is_async = isinstance(source, AsyncIterator)
        try:
            while True:
                await self._room.wait_until(lambda: self._unread < self._limit)
                item = await anext(source) if is_async else next(source)
                self._unread += 1
                outcome = _Outcome()
                if self._ordered:
                    self._outcomes.append(outcome)
                self._unstarted.append((item, outcome))
                nursery.start_soon(self._run_next)
        except (StopIteration, StopAsyncIteration):
            self._exhausted = True
        except Exception as error:
            self._exhausted, self._input_error = True, error
        finally:
            self._progress.notify()
            if hasattr(source, "aclose"):
                await trio.aclose_forcefully(source)

    async def _run_next(self) -> None:
        # Trio starts tasks in any order, and the first item should not wait behind the last.
        item, outcome = self._unstarted.popleft()
        index, self._started = self._started, self._started + 1
        try:
            outcome.value = await self._apply(item)
        except Exception as error:
            error.add_note(f"This was the map's item at index {index}: {_describe(item)}")
            outcome.error = error
        outcome.done = True
        if not self._ordered:
            self._outcomes.append(outcome)
        self._progress.notify()
