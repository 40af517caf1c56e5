"""Cheaper stand-ins for three things that a run spends much of its time on, and that decide nothing."""

import heapq
import itertools
import math

import trio
from trio.lowlevel import Abort

from actors._base.release import RELEASE
from actors._transport.frames import Frames
from actors._transport.websocket import WebSocket
from actors.testing._pipes import Pipe


class JumpingClock(trio.abc.Clock):
    """A mock clock that keeps sleepers itself, which saves a cancel scope and an exception for each."""

    def __init__(self) -> None:
        self._now = 0.0
        self._sleepers = []
        self._order = itertools.count()

    def start_clock(self) -> None:
        """It moves only by jumps."""

    def current_time(self) -> float:
        return self._now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        """Trio asks this only when no task can run."""
        sleepers = self._sleepers
        next_time = min(deadline, sleepers[0][0] if sleepers else math.inf)
        if next_time < math.inf:
            self._now = max(self._now, next_time)
        while sleepers and sleepers[0][0] <= self._now:
            for task in heapq.heappop(sleepers)[2]:
                trio.lowlevel.reschedule(task)
        return 0

    async def sleep(self, seconds: float) -> None:
        await self.sleep_until(self._now + seconds)

    async def sleep_until(self, deadline: float) -> None:
        if deadline <= self._now:
            await trio.lowlevel.checkpoint()
            return
        sleeper = [trio.lowlevel.current_task()]

        def abort(_):
            sleeper.clear()
            return Abort.SUCCEEDED

        if deadline < math.inf:
            heapq.heappush(self._sleepers, (deadline, next(self._order), sleeper))
        await trio.lowlevel.wait_task_rescheduled(abort)


async def _skip_upgrade(websocket, url, tls):
    websocket.upgraded = True
    websocket.client_release = RELEASE.encode()
    websocket.frames = Frames(websocket._stream, we_dialled=url is not None)


async def _write_at_once(pipe, data):
    """As a link writes to a socket that has room."""
    if pipe.broken:
        raise trio.BrokenResourceError("the connection was cut")
    if data:
        pipe.put(data)


def shortcuts(clock: JumpingClock):
    """Each as an owner, the name of its attribute, and the stand-in."""
    return [
        (trio, "sleep", clock.sleep),
        (trio, "sleep_until", clock.sleep_until),
        (WebSocket, "upgrade", _skip_upgrade),
        (Pipe, "write", _write_at_once),
    ]
