"""The thread on which a worker runs plain functions, one after another.

Tasks do not use the threads of actors' blocking methods, which make a round trip through Trio for each call.
On those threads, a small task costs more than twice the CPU time.
"""

import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Any

import outcome
import trio

import actors
from actors.wire import run_watched, with_thread_settings

GRACE_SECONDS = 1.0
_QUICK_SECONDS = 0.0005
"""The event loop blocks this long for a result, which is about what it costs to be woken through Trio."""


class _Job:
    __slots__ = ("context", "finished", "function", "outcome", "woken")

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.context = contextvars.copy_context()
        self.outcome: outcome.Outcome[Any] | None = None
        self.woken: trio.Event | None = None
        self.finished = threading.Lock()
        self.finished.acquire()


class TaskThread:
    """Trio starts the thread, so functions can use `trio.from_thread`. It ends when a task is cancelled."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self.scope = trio.CancelScope()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._token = trio.lowlevel.current_trio_token()
        nursery.start_soon(self._hold)

    async def run(self, function: Callable[[], Any]) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._jobs.put(job := _Job(with_thread_settings(function)))
        if not job.finished.acquire(timeout=_QUICK_SECONDS):
            job.woken = trio.Event()
            try:
                await _wait_for(job)
            except trio.Cancelled:
                await self._cancel(job)
                if isinstance(job.outcome, outcome.Error) and isinstance(job.outcome.error, Exception):
                    job.outcome.unwrap()  # Raise the failure instead, or nobody would see it.
                raise
        assert job.outcome is not None
        return job.outcome.unwrap()

    async def _cancel(self, job: _Job) -> None:
        """A thread cannot be interrupted, so the worker exits if the function does not return in time."""
        self.scope.cancel()
        with contextlib.suppress(queue.Empty):
            if self._jobs.get_nowait() is job:
                return
            self._jobs.put(None)
        with trio.move_on_after(GRACE_SECONDS, shield=True):
            await _wait_for(job)
            return
        actors.exit()

    async def _hold(self) -> None:
        try:
            with self.scope:
                await trio.to_thread.run_sync(self._serve, abandon_on_cancel=True)
        finally:
            self._jobs.put(None)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            job.outcome = outcome.capture(job.context.run, run_watched, job.function, is_task=True)
            job.finished.release()
            if job.woken is not None:
                with contextlib.suppress(trio.RunFinishedError):
                    self._token.run_sync_soon(job.woken.set)
            del job  # Do not keep its arguments and result alive while waiting for the next job.


async def _wait_for(job: _Job) -> None:
    # No wake-up is lost: the thread sets `outcome` and then reads `woken`, and we use the opposite order.
    if job.outcome is None and job.woken is not None:
        await job.woken.wait()
