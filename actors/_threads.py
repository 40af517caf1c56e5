"""The threads on which an actor's blocking methods run."""

import contextvars
import math
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import trio

# Private, but Trio cannot pin work to a thread, and its `from_thread` functions find their task
# through this thread-local.
from trio._threads import PARENT_TASK_DATA

R = TypeVar("R")


class Threads:
    """Runs functions outside Trio's shared thread limit; if `pinned`, always on the same thread."""

    def __init__(self, label: str, *, pinned: bool) -> None:
        # The actor's turns already bound how many calls are here.
        self._limiter = trio.CapacityLimiter(math.inf)
        self._pinned = ThreadPoolExecutor(1, thread_name_prefix=label) if pinned else None
        self._busy: set[int] = set()
        self._tasks_on_pinned: set[trio.lowlevel.Task] = set()

    async def run(self, function: Callable[[], R]) -> R:
        function = partial(self._noting_thread, function)
        task = trio.lowlevel.current_task()
        # A task that has come back through `trio.from_thread.run` is what the pinned thread waits for.
        if self._pinned is None or task in self._tasks_on_pinned:
            return await trio.to_thread.run_sync(function, limiter=self._limiter)
        self._tasks_on_pinned.add(task)
        try:
            return await trio.to_thread.run_sync(_hand_over, self._pinned, function, limiter=self._limiter)
        finally:
            self._tasks_on_pinned.remove(task)

    def format_stacks(self) -> str:
        frames = sys._current_frames()
        return "".join(
            f"On a thread:\n{''.join(traceback.format_stack(frames[thread]))}"
            for thread in self._busy & frames.keys()
        )

    def _noting_thread(self, function: Callable[[], R]) -> R:
        self._busy.add(thread := threading.get_ident())
        try:
            return function()
        finally:
            self._busy.discard(thread)

    def close(self) -> None:
        if self._pinned is not None:
            self._pinned.shutdown(wait=False)


def _hand_over(pinned: ThreadPoolExecutor, function: Callable[[], R]) -> R:
    context = contextvars.copy_context()
    return pinned.submit(context.run, _stand_in, dict(vars(PARENT_TASK_DATA)), function).result()


def _stand_in(task_data: dict[str, Any], function: Callable[[], R]) -> R:
    vars(PARENT_TASK_DATA).update(task_data)
    try:
        return function()
    finally:
        vars(PARENT_TASK_DATA).clear()
