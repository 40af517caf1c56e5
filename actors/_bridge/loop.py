"""An asyncio loop that runs in short steps on Trio's thread.

Because it shares the thread, nothing needs a lock, a blocked loop is detected in the usual way, and asyncio's
timers follow Trio's clock, even a mock one.
"""

import asyncio
import math
import selectors
import time
from collections.abc import Callable
from typing import Any

import sniffio
import trio

from actors._base.simulation import current_simulation
from actors._base.trio_internals import private_of_trio, unsupported_trio
from actors._calls.portal import Portal

_ROUNDS_PER_STEP = 8


class _Selector(selectors.DefaultSelector):
    """A selector that never blocks. When the loop would wait, it ends the step and notes when to resume."""

    def __init__(self, stop: Callable[[], None]) -> None:
        super().__init__()
        self.rounds_left = 0
        self.poll = False
        self.next_step = math.inf
        self._stop = stop

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        events = super().select(0) if self.poll else []
        self.poll = False
        self.rounds_left -= 1
        busy = bool(events) or timeout == 0
        if not busy or not self.rounds_left:
            self.next_step = -math.inf if busy else trio.current_time() + (timeout or math.inf)
            self._stop()
        return events


def _find_run_context() -> Any:
    """Get Trio's private run state. It is the only way to hide the current Trio task from asyncio code."""
    feature = 'loop="asyncio"'
    context = private_of_trio("trio._core._run", "GLOBAL_RUN_CONTEXT", feature)
    if getattr(context, "task", None) is not trio.lowlevel.current_task():
        raise unsupported_trio(feature)
    return context


class HostedLoop(asyncio.SelectorEventLoop):
    def __init__(self, portal: Portal, on_exit: Callable[[BaseException], None]) -> None:
        """`on_exit` gets a `SystemExit` or `KeyboardInterrupt` that would have ended an ordinary loop."""
        self.portal = portal
        self._on_exit = on_exit
        self._trio_time = trio.lowlevel.current_clock().current_time
        self._clock_offset = time.monotonic() - self._trio_time()
        self._stepping = False
        self._alarm = trio.CancelScope()
        self._steps = _Selector(self.stop)
        super().__init__(self._steps)
        try:
            self._run_context = _find_run_context()
        except RuntimeError:
            self.close()
            raise

    def time(self) -> float:
        return self._trio_time() + self._clock_offset

    def call_soon(self, *args: Any, **kwargs: Any) -> asyncio.Handle:  # type: ignore[override]
        if not self._stepping:
            self._wake()
        return super().call_soon(*args, **kwargs)

    def call_at(self, *args: Any, **kwargs: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        if not self._stepping:
            self._wake()
        return super().call_at(*args, **kwargs)

    def run_in_executor(self, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        future = super().run_in_executor(*args)
        if (simulation := current_simulation.get()) is not None:
            simulation.note_executor_job(future.done, self._steps.fileno())
        return future

    def call_now(self, callback: Callable[[], object]) -> None:
        """Run `callback` and what it schedules, from a Trio task. A handler that never waits ends here."""
        self._stepping = True  # What it schedules is about to run, and needs no wake-up.
        try:
            callback()
        finally:
            self._step(poll=False)

    async def drive(self) -> None:
        while True:
            self._step(poll=True)
            with trio.CancelScope(deadline=self._steps.next_step) as self._alarm:
                await trio.lowlevel.wait_readable(self._steps.fileno())

    def _wake(self) -> None:
        # Go through the portal, because the garbage collector can finalize a transport on any thread.
        self.portal.notify(lambda: self._alarm.cancel())

    def _step(self, *, poll: bool) -> None:
        steps = self._steps
        steps.poll, steps.rounds_left, steps.next_step = poll, _ROUNDS_PER_STEP, -math.inf
        # Trio may itself be the guest of another asyncio loop.
        host = asyncio._get_running_loop()
        # Or a task of that loop called `trio.run`, as a notebook's cell does. From Python 3.14, a thread has
        # only one current task, whatever its loop.
        host_task = host and asyncio.current_task(host)
        if host and host_task:
            asyncio._leave_task(host, host_task)
        run_context = self._run_context
        task, library = run_context.task, sniffio.thread_local.name
        try:
            self._stepping = True
            del run_context.task
            sniffio.thread_local.name = "asyncio"
            asyncio._set_running_loop(None)
            self.run_forever()
        except (SystemExit, KeyboardInterrupt) as error:
            self._on_exit(error)
        finally:
            run_context.task, sniffio.thread_local.name = task, library
            asyncio._set_running_loop(host)
            if host and host_task:
                asyncio._enter_task(host, host_task)
            self._stepping = False
        if steps.next_step == -math.inf:
            self._alarm.cancel()
        elif steps.next_step < self._alarm.deadline:
            self._alarm.deadline = steps.next_step
