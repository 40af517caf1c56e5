"""Keeping a mock clock from jumping while a blocking method or a plain task runs on its thread."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event
from typing import Any, cast

import trio
from trio.lowlevel import Task

_TURN_SECONDS = 1.0
_POLL_SECONDS = 0.0001
_WAIT_FOR_THREAD = "to_thread_run_sync.<locals>.abort"


class Lockstep(trio.abc.Instrument):
    """The loop stands still while a thread runs, so a thread takes no simulated time and keeps a run's order.

    A thread may be waiting for something that only the loop will do. So after `_TURN_SECONDS` the loop goes
    on beside it, with the clock at the speed of real time.
    """

    def __init__(self) -> None:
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

    def task_scheduled(self, task: Task) -> None:
        if self._since:
            self._since.pop(task, None)

    def after_task_step(self, task: Task) -> None:
        if task._abort_func is not None and task._abort_func.__qualname__ == _WAIT_FOR_THREAD:
            self._since[task] = time.monotonic()
        if self._since:
            self._wait_for_threads(max(self._since.values()) + _TURN_SECONDS)

    def before_io_wait(self, timeout: float) -> None:
        if self._since and not (now := trio.lowlevel.current_statistics()).tasks_runnable:
            self._wait_for_threads(time.monotonic() + min(now.seconds_to_next_deadline, _TURN_SECONDS), 1)

    def _wait_for_threads(self, deadline: float, enough: float = float("inf")) -> None:
        """A thread has stopped once it has sent the loop its result or a request, or is parked."""
        while time.monotonic() < deadline:
            running = len(self._since) - sum(not each.is_set() for each in self._parked.copy())
            if len(self._inbox.queue) >= min(running, enough):
                # The sender holds this until it has woken the loop.
                with self._inbox.lock:
                    return
            time.sleep(_POLL_SECONDS)
