"""A timer that is cheap to set again."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic


class Alarm:
    """Calls one function at one time, and each `set` replaces the last.

    A connection sets its alarm twice for each request, and it almost never rings. So the loop's timer, which
    costs a tenth of a request to make and cancel, is left running for as long as it is not too late.
    """

    __slots__ = ("_due", "_ring", "_timer", "_timer_due")

    def __init__(self) -> None:
        self._due = self._timer_due = math.inf
        self._ring: Callable[[], object] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def set(self, seconds: float, ring: Callable[[], object]) -> None:
        self._due, self._ring = monotonic() + seconds, ring
        if self._due < self._timer_due:
            self._start_timer()

    def clear(self) -> None:
        self._ring = None

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._ring, self._timer, self._timer_due = None, None, math.inf

    def _start_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_due = self._due
        self._timer = asyncio.get_running_loop().call_later(self._due - monotonic(), self._look)

    def _look(self) -> None:
        if self._ring is not None and self._due > self._timer_due:
            self._start_timer()
            return
        ring = self._ring
        self.close()
        if ring is not None:
            ring()
