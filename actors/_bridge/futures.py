"""Running work on Trio for synchronous code that does not wait for it, and gets a future instead."""

import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from actors._base.tracebacks import hide_own_frames
from actors._bridge.send_order import in_order
from actors._bridge.sync_caller import POLL_SECONDS, SyncCaller, finish
from actors._calls.portal import Job
from actors._calls.scope import CallScope

Prepare = Callable[[Callable[..., Any]], Callable[..., Awaitable[Any]]]
"""Checks the function that was submitted, and returns the async function that runs it. It runs on Trio."""


class _Callbacks:
    """Calls futures' callbacks one at a time, on a thread that lasts only while there are some.

    On Trio's thread a slow callback would hold up every call, and none could make a synchronous call.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[Callable[[], object]] = deque()
        self._thread: threading.Thread | None = None

    def add(self, callback: Callable[[], object]) -> None:
        with self._lock:
            self._waiting.append(callback)
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="trio-actors-callbacks", daemon=False)
                thread.start()
                self._thread = thread

    def wait(self) -> None:
        if (thread := self._thread) is not None and thread is not threading.current_thread():
            thread.join()

    def _run(self) -> None:
        while callback := self._take():
            try:
                callback()
            except BaseException:
                logging.getLogger("concurrent.futures").exception("a future's callback raised")

    def _take(self) -> Callable[[], object] | None:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            self._thread = None
            return None


class _CallFuture(Future[Any]):
    """The future of submitted work. It never says that it is running, as it could then not be cancelled."""

    def __init__(self, scope: CallScope) -> None:
        super().__init__()
        self.scope = scope
        self._caller = SyncCaller(scope.actor_host)

    def start(self, prepare: Prepare, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Return once the work has encoded its arguments, so that the caller may then change them."""
        waker, has_begun = self._caller.new_waker(), False
        refusals: list[Exception] = []

        def note_begun() -> None:
            nonlocal has_begun
            has_begun = True
            waker.wake()

        async def work() -> Any:
            # Trio calls this when the task first waits, and a call encodes its arguments before that.
            trio.lowlevel.current_trio_token().run_sync_soon(note_begun)
            try:
                run = prepare(in_order(function))
            except Exception as error:
                refusals.append(error)
                return None
            return self._caller.present(await run(*args))

        def end() -> None:
            self._take_outcome(job)
            note_begun()

        # The call has no chain of waiting calls, because the caller does not wait for it.
        job = Job(self._caller.portal(), work, (), end)
        self._job: Job | None = job
        super().add_done_callback(_CallFuture._pass_on_cancellation)  # type: ignore[arg-type]
        _unfinished[self] = None
        try:
            job.start()
            finish(waker.wait_until(lambda: has_begun))
        except BaseException:
            self.cancel()
            raise
        if refusals:
            raise refusals.pop()

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        def call(future: Future[Any]) -> None:
            if self._caller.actor_host.portal.is_here:
                _callbacks.add(partial(fn, future))
            else:
                fn(future)

        super().add_done_callback(call)

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        if not self.done() and timeout != 0:
            self._caller.new_waker()  # This raises on the thread that has to do the work.
        while (seconds := deadline - time.monotonic()) > POLL_SECONDS:
            with suppress(TimeoutError):
                return super().exception(POLL_SECONDS)
            try:
                # The thread of a blocking method or a task is cancelled along with it.
                with suppress(RuntimeError):
                    trio.from_thread.check_cancelled()
            except trio.Cancelled:
                self.cancel()
                raise
        return super().exception(max(seconds, 0))

    def _pass_on_cancellation(self) -> None:
        if self.cancelled():
            self.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.
            if (job := self._job) is not None:
                job.cancel()

    def _take_outcome(self, job: Job) -> None:
        self._job = None
        with suppress(InvalidStateError):  # It was cancelled.
            if job.error is not None:
                hide_own_frames(job.error)
                self.set_exception(job.error)
            else:
                self.set_result(job.result)
        _unfinished.pop(self, None)


_callbacks = _Callbacks()
_unfinished: dict[_CallFuture, None] = {}


def submit(
    scope: CallScope, prepare: Prepare, function: Callable[..., Any], args: tuple[Any, ...]
) -> Future[Any]:
    """Start `prepare(function)(*args)` in the Trio run of `scope`. An error from `prepare` is raised here."""
    if any(isinstance(each, Future) for each in args):
        raise TypeError("a future cannot be an argument; pass future.result() instead")
    future = _CallFuture(scope)
    future.start(prepare, function, args)
    return future


def cancel_futures(scope: CallScope) -> int:
    """Cancel the unfinished futures of `scope`, wait for all callbacks, and return how many it cancelled."""
    # Newest first, so that cancelling a call does not make room for one that is about to be cancelled.
    pending = [each for each in reversed(_unfinished.copy()) if each.scope is scope and not each.done()]
    count = sum(each.cancel() for each in pending)
    _callbacks.wait()
    return count


def _forget_parent() -> None:
    global _callbacks
    _callbacks = _Callbacks()
    _unfinished.clear()


os.register_at_fork(after_in_child=_forget_parent)
