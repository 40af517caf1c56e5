"""Waiting for a condition on state that synchronous code changes."""

from collections.abc import Callable

import trio


class ChangeNotifier:
    """A condition variable without a lock. Call `notify` after each change, and waiters check again."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: trio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Return once `condition()` is true. If it is true already, other tasks do not get to run."""
        await trio.lowlevel.checkpoint_if_cancelled()
        while not condition():
            if self._event is None:
                self._event = trio.Event()
            await self._event.wait()
