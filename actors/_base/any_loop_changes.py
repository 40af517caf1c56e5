"""Waiting for a condition from a Trio task or from an asyncio task, where both loops share one thread."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import trio
from trio.lowlevel import in_trio_task

if TYPE_CHECKING:
    import asyncio


class AnyLoopNotifier:
    """Like `ChangeNotifier`, for waiters on either loop. It costs far less than crossing the bridge."""

    __slots__ = ("_event", "_futures")

    def __init__(self) -> None:
        self._event: trio.Event | None = None
        self._futures: list[asyncio.Future[None]] = []

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None
        while self._futures:
            if not (future := self._futures.pop(0)).done():
                future.set_result(None)

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Return once `condition()` is true. If it is true already, this does not check for cancellation."""
        while not condition():
            await self.wait()

    async def wait(self, seconds: float = math.inf) -> None:
        """Wait for the next notification, but for no longer than `seconds`."""
        if not in_trio_task():
            await self._wait_on_asyncio(seconds)
            return
        if (event := self._event) is None:
            self._event = event = trio.Event()
        if seconds == math.inf:
            await event.wait()
        else:
            with trio.move_on_after(seconds):
                await event.wait()

    async def _wait_on_asyncio(self, seconds: float) -> None:
        import asyncio  # A program that uses only Trio never pays for this import.

        loop = asyncio.get_running_loop()
        self._futures.append(future := loop.create_future())
        timer = None if seconds == math.inf else loop.call_later(seconds, self.notify)
        try:
            await future
        except BaseException:
            if future in self._futures:
                self._futures.remove(future)
            raise
        finally:
            if timer is not None:
                timer.cancel()
