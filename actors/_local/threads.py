"""The threads on which an actor's blocking methods run."""

import contextvars
import math
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar

import trio

from actors._base.library_settings import with_thread_settings
from actors._base.trio_internals import private_of_trio

R = TypeVar("R")


class Threads:
    """Runs functions outside Trio's shared thread limit; if `pinned`, always on the same thread."""

    def __init__(self, label: str, *, pinned: bool) -> None:
        # The actor's turns already bound how many calls are here.
        self._limiter = trio.CapacityLimiter(math.inf)
        self._pinned = ThreadPoolExecutor(1, thread_name_prefix=label) if pinned else None
        self._busy: set[int] = set()
        self._tasks_on_pinned: set[trio.lowlevel.Task] = set()

    async def run(self, function: Callable[[], R], thread: Executor | None = None) -> R:
        """`thread` is a stream's own, which is used unless the actor has a pinned one."""
        function = partial(self._noting_thread, with_thread_settings(function))
        if self._pinned is None and thread is not None:
            return await trio.to_thread.run_sync(_hand_over, thread, function, limiter=self._limiter)
        task = trio.lowlevel.current_task()
        # If this task came from the pinned thread through `trio.from_thread.run`, that thread is waiting for
        # it, and using the thread again would deadlock.
        if self._pinned is None or task in self._tasks_on_pinned:
            return await trio.to_thread.run_sync(function, limiter=self._limiter)
        self._tasks_on_pinned.add(task)
        try:
            return await trio.to_thread.run_sync(_hand_over, self._pinned, function, limiter=self._limiter)
        finally:
            self._tasks_on_pinned.remove(task)

    def is_pinned_waiting(self) -> bool:
        """Whether the pinned thread is waiting for the current task, through `trio.from_thread.run`."""
        return trio.lowlevel.current_task() in self._tasks_on_pinned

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


@cache
def _task_data() -> Any:
    """Trio's thread-local through which `from_thread` finds its task. We copy it to the pinned thread."""
    return private_of_trio("trio._threads", "PARENT_TASK_DATA", "a blocking method with concurrency=1")


def _hand_over(pinned: Executor, function: Callable[[], R]) -> R:
    context = contextvars.copy_context()
    return pinned.submit(context.run, _run_with_task_data, dict(vars(_task_data())), function).result()


def _run_with_task_data(task_data: dict[str, Any], function: Callable[[], R]) -> R:
    vars(_task_data()).update(task_data)
    try:
        return function()
    finally:
        vars(_task_data()).clear()
