"""Keeping a mock clock from jumping while a blocking method or a plain task runs on its thread."""

import selectors
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event
from typing import Any, NamedTuple, cast

import trio
from trio.lowlevel import Task

_TURN_SECONDS = 1.0
_POLL_SECONDS = 0.0001
_WAIT_FOR_THREAD = "to_thread_run_sync.<locals>.abort"


class _ExecutorJob(NamedTuple):
    is_done: Callable[[], bool]
    fd: int
    since: float


class Lockstep(trio.abc.Instrument):
    """The loop stands still while a thread runs, so a thread takes no simulated time and keeps a run's order.

    A thread may be waiting for something that only the loop will do. So after `_TURN_SECONDS` the loop goes
    on beside it, with the clock at the speed of real time.
    """

    def __init__(self, stir: Callable[[], None]) -> None:
        self._stir = stir
        self._jobs: list[_ExecutorJob] = []
        self._since: dict[Task, float] = {}
        """The tasks that wait for a thread, and the real time from which each has."""
        self._parked: set[Event] = set()
        self._inbox = cast(Any, trio.lowlevel.current_trio_token())._reentry_queue

    @contextmanager
    def waiting_for_loop(self, woken: Event) -> Iterator[None]:
        self._parked.add(woken)
        try:
            yield
        finally:
            self._parked.discard(woken)

    def note_executor_job(self, is_done: Callable[[], bool], fd: int) -> None:
        self._jobs.append(_ExecutorJob(is_done, fd, time.monotonic()))

    def task_scheduled(self, task: Task) -> None:
        if self._since:
            self._since.pop(task, None)

    def after_task_step(self, task: Task) -> None:
        if task._abort_func is not None and task._abort_func.__qualname__ == _WAIT_FOR_THREAD:
            self._since[task] = time.monotonic()
        if self._since:
            # A thread has stopped once it is parked, or has sent the loop its result or a request.
            deadline = max(self._since.values()) + _TURN_SECONDS
            self._wait(deadline, lambda: len(self._inbox.queue) >= self._count_running())

    def before_io_wait(self, timeout: float) -> None:
        """A mock clock is about to jump, unless a task can run."""
        if self._jobs:
            self._jobs = [job for job in self._jobs if not job.is_done()]
        if not (self._jobs or self._count_running()) or trio.lowlevel.current_statistics().tasks_runnable:
            return
        self._stir()  # The next deadline is then less than a heartbeat away.
        seconds = min(trio.lowlevel.current_statistics().seconds_to_next_deadline, _TURN_SECONDS)
        deadline = max([time.monotonic() + seconds, *(job.since + _TURN_SECONDS for job in self._jobs)])
        with selectors.DefaultSelector() as loops:
            for fd in {job.fd for job in self._jobs}:
                with suppress(OSError):  # Its loop has been closed.
                    loops.register(fd, selectors.EVENT_READ)
            self._wait(
                deadline,
                lambda: self._inbox.queue or loops.select(0) or not (self._jobs or self._count_running()),
            )

    def _count_running(self) -> int:
        return max(0, len(self._since) - sum(not each.is_set() for each in self._parked.copy()))

    def _wait(self, deadline: float, condition: Callable[[], object]) -> None:
        while not condition() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        with self._inbox.lock:  # A thread that writes to the loop holds this until it has also woken it.
            pass
