"""Applying an async function to many items: lazily, a bounded number at a time."""

import reprlib
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

import trio

import actors
from actors.basics import dataclass
from actors.wire import BurstTimer, ChangeNotifier, hiding_own_frames
from runtime.client.sharing._common import CommonValues

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


def _describe(item: object) -> str:
    try:
        return _SHORT.repr(item)
    except Exception:  # Python 3.11 refuses to print a very long integer.
        return f"<{type(item).__name__}>"


@dataclass(slots=True)
class Item:
    index: int
    value: Any
    """The item, and once it is `done`, its result."""
    done: bool = False
    error: Exception | None = None


class Map:
    """An iterator of results. At most `limit` items are taken ahead of the results that were read.

    It runs each item in a Trio task. A subclass may run them in another way, by overriding `_start`.
    """

    def __init__(
        self,
        apply: Callable[[Any], Awaitable[Any]],
        limit: int,
        ordered: bool,
        return_errors: bool,
        common: CommonValues | None = None,
    ) -> None:
        self._apply = apply
        self._limit = limit
        self._ordered = ordered
        self._return_errors = return_errors
        self._common = common
        self._outcomes: deque[Item] = deque()
        self._unstarted: deque[Item] = deque()
        self._taken = 0
        self._unread = 0
        self._handed_over = 0
        self._exhausted = False
        self._closed = False
        self._input_error: Exception | None = None
        self._room = ChangeNotifier()
        self._progress = ChangeNotifier()

    @asynccontextmanager
    async def open(self, items: Iterable[Any] | AsyncIterable[Any]) -> AsyncIterator[AsyncIterator[Any]]:
        source = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        try:
            async with actors.open_background() as self._nursery:
                self._begin()
                self._nursery.start_soon(self._feed, source)
                try:
                    yield self
                finally:
                    self._end()
        finally:
            self._closed = True
            self._progress.notify()

    def _is_ready(self) -> bool:
        if self._outcomes:
            return self._outcomes[0].done
        return self._exhausted and self._unread == self._handed_over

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

    async def __read_ready__(self) -> list[Any]:
        """Return the next result and those that are ready behind it, for a reader that is not on Trio.

        That makes a synchronous map of quick tasks five times as fast. The results after the first count as
        unread until the next call, so they fill at most half of the limit.
        """
        self._unread -= self._handed_over
        self._handed_over = 0
        self._room.notify()
        results, outcomes, most = [await anext(self)], self._outcomes, self._limit // 2
        while outcomes and outcomes[0].done and outcomes[0].error is None and self._handed_over < most:
            results.append(outcomes.popleft().value)
            self._handed_over += 1
        return results

    async def _feed(self, source: Any) -> None:
        is_async = isinstance(source, AsyncIterator)
        try:
            while True:
                await self._wait_for_room()
                burst = BurstTimer()
                for _ in range(self._limit - self._unread):
                    if is_async:
                        value = await anext(source)
                        await trio.lowlevel.checkpoint_if_cancelled()
                        self._note_pause()
                    else:
                        value = next(source)
                    await self._take(value)
                    if burst.due():
                        await burst.let_others_run()
                        await trio.lowlevel.checkpoint_if_cancelled()
                        self._note_pause()
        except (StopIteration, StopAsyncIteration):
            self._exhausted = True
        except Exception as error:
            self._exhausted, self._input_error = True, error
        finally:
            self._progress.notify()
            if hasattr(source, "aclose"):
                await trio.aclose_forcefully(source)

    async def _wait_for_room(self) -> None:
        await self._room.wait_until(lambda: self._unread < self._limit)
        if self._common is not None:
            # The program has read results, and may have changed a shared value. A check for that is slow, so
            # while there is enough work in hand, wait for more room and make one check for more items.
            if self._unread > self._limit // 2 and (deadline := self._common.next_check):
                with trio.move_on_at(deadline):
                    await self._room.wait_until(lambda: self._unread <= self._limit // 2)
            self._common.expect_changes()
        await trio.lowlevel.checkpoint_if_cancelled()
        self._note_pause()

    async def _take(self, value: Any) -> None:
        item = Item(self._taken, value)
        self._taken += 1
        self._unread += 1
        if self._ordered:
            self._outcomes.append(item)
        try:
            await self._start(item)
        except Exception as error:
            self._finish(item, None, error)

    def _begin(self) -> None:
        """Called as the block begins."""

    def _end(self) -> None:
        """Called as the block ends, before its tasks are cancelled."""

    def _note_pause(self) -> None:
        """Called before an item, if the program's other tasks may have run since the item before."""

    async def _start(self, item: Item) -> None:
        """Arrange for `_finish` to be called."""
        self._unstarted.append(item)
        self._nursery.start_soon(self._run_next)

    async def _run_next(self) -> None:
        # Trio starts tasks in any order, and the first item should not wait behind the last.
        item = self._unstarted.popleft()
        try:
            result = await self._apply(item.value)
        except Exception as error:
            self._finish(item, None, error)
        else:
            self._finish(item, result, None)

    def _finish(self, item: Item, result: Any, error: Exception | None) -> None:
        if error is not None:
            error.add_note(f"This was the map's item at index {item.index}: {_describe(item.value)}")
        item.value, item.error, item.done = result, error, True
        if not self._ordered:
            self._outcomes.append(item)
        self._progress.notify()
