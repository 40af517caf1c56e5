"""Waiting for a condition on state that synchronous code changes."""

from collections.abc import Callable

import trio


class ChangeNotifier:
    """Call `notify` after each change; `wait_until` looks at its condition again each time."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: trio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Return with `condition()` true. If it already is, this does not yield."""
        await trio.lowlevel.checkpoint_if_cancelled()
        while not condition():
            if self._event is None:
                self._event = trio.Event()
            await self._event.wait()
