"""The thread on which a worker runs plain functions, one after another.

Tasks do not use the threads of actors' blocking methods, which make a round trip through Trio for each call.
On those threads, a small task costs more than twice the CPU time.
"""

import contextlib
import contextvars
import os
import select
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import outcome
import trio

import actors
from actors.wire import run_watched, with_thread_settings

GRACE_SECONDS = 1.0
_QUICK_MILLISECONDS = 1
"""The event loop blocks this long for a result, which is about what it costs to be woken through Trio."""


class _Job:
    __slots__ = ("context", "function", "outcome", "woken")

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.context = contextvars.copy_context()
        self.outcome: outcome.Outcome[Any] | None = None
        self.woken: trio.Event | None = None


class _Bell:
    """Wakes another thread through a pipe, which makes a small task a fifth cheaper than a lock does.

    A lock is released while its owner holds the GIL, so the thread that it wakes must go to sleep again.
    """

    def __init__(self) -> None:
        self._heard, self._rung = ends = os.pipe()
        for fd in ends:
            weakref.finalize(self, os.close, fd).atexit = False
        self._poll = select.poll()
        self._poll.register(self._heard, select.POLLIN)

    def ring(self) -> None:
        os.write(self._rung, b".")

    def wait(self, milliseconds: int | None = None) -> bool:
        """Return whether it has rung since the last wait."""
        if milliseconds is not None and not self._poll.poll(milliseconds):
            return False
        return bool(os.read(self._heard, 64))


class TaskThread:
    """Trio starts the thread, so functions can use `trio.from_thread`. It ends when a task is cancelled."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self.scope = trio.CancelScope()
        self._jobs: deque[_Job] = deque()
        self._is_closed = False
        self._work, self._done = _Bell(), _Bell()
        self._token = trio.lowlevel.current_trio_token()
        nursery.start_soon(self._hold)

    async def run(self, function: Callable[[], Any]) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._jobs.append(job := _Job(with_thread_settings(function)))
        self._work.ring()
        while self._done.wait(_QUICK_MILLISECONDS) and job.outcome is None:
            pass  # That was for an earlier job, which was slow.
        if job.outcome is None:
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
        with contextlib.suppress(IndexError):
            self._jobs.pop()
            return
        with trio.move_on_after(GRACE_SECONDS, shield=True):
            await _wait_for(job)
            return
        actors.exit()

    async def _hold(self) -> None:
        try:
            with self.scope:
                await trio.to_thread.run_sync(self._serve, abandon_on_cancel=True)
        finally:
            self._is_closed = True
            self._work.ring()

    def _serve(self) -> None:
        pid = os.getpid()
        while self._work.wait() and not self._is_closed:
            try:
                job = self._jobs.pop()
            except IndexError:
                continue  # It was cancelled.
            job.outcome = outcome.capture(job.context.run, run_watched, job.function, is_task=True)
            if os.getpid() != pid:
                return  # The function forked, and this is the child. The pipes are its parent's.
            self._done.ring()
            if job.woken is not None:
                with contextlib.suppress(trio.RunFinishedError):
                    self._token.run_sync_soon(job.woken.set)
            del job  # Do not keep its arguments and result alive while waiting for the next job.


async def _wait_for(job: _Job) -> None:
    # No wake-up is lost: the thread sets `outcome` and then reads `woken`, and we use the opposite order.
    if job.outcome is None and job.woken is not None:
        await job.woken.wait()
