"""An asyncio loop that is one Trio task, so that it follows the mock clock and stops with its process."""

import asyncio
import heapq
import itertools
import math
from collections import deque

import trio


class LoopOnTrio(asyncio.BaseEventLoop):
    """It has callbacks, timers and tasks, and no I/O. As under a guest Trio, each side may call the other."""

    def __init__(self) -> None:
        super().__init__()
        self._due = deque()
        self._timers = []
        self._order = itertools.count()
        self._sleep = trio.CancelScope()

    def time(self) -> float:
        return trio.current_time()

    def call_soon(self, callback, *args, context=None):
        self._due.append(handle := asyncio.Handle(callback, args, self, context))
        self._sleep.cancel()
        return handle

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self._order), handle))
        self._sleep.deadline = min(self._sleep.deadline, when)
        return handle

    def __del__(self) -> None:
        """It holds nothing that has to be closed."""

    async def run(self) -> None:
        while True:
            while self._timers and self._timers[0][0] <= self.time():
                self._due.append(heapq.heappop(self._timers)[2])
            self._run_due()
            next_timer = self._timers[0][0] if self._timers else math.inf
            with trio.move_on_at(-math.inf if self._due else next_timer) as self._sleep:
                await trio.sleep_forever()

    def drop_tasks(self) -> None:
        """End the coroutines now. The garbage collector would run their clean-up in some later test."""
        while tasks := asyncio.all_tasks(self):
            for task in sorted(tasks, key=asyncio.Task.get_name):
                task.cancel()
            self._run_due()

    def _run_due(self) -> None:
        asyncio._set_running_loop(self)
        try:
            for _ in range(len(self._due)):
                if not (handle := self._due.popleft()).cancelled():
                    handle._run()
        finally:
            asyncio._set_running_loop(None)
