"""Starting work in a Trio run from outside its tasks: from a thread, or from an asyncio task."""

import types
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import field
from typing import Any

import trio
from trio.lowlevel import current_trio_token, in_trio_run

from actors._base.quick_dataclass import dataclass
from actors._calls.chains import CallChain, chains

_RUN_IS_OVER = "the Trio program that this actor or cluster belonged to has ended"


class Portal:
    """An entry to the Trio run in which it was made. Jobs run in `nursery`, or else as system tasks."""

    def __init__(self, nursery: trio.Nursery | None = None) -> None:
        self.token = current_trio_token()
        self._spawn = trio.lowlevel.spawn_system_task if nursery is None else nursery.start_soon
        self._unstarted: deque[Job] = deque()

    @property
    def is_here(self) -> bool:
        """Whether this is the run's own thread."""
        return in_trio_run() and current_trio_token() is self.token

    def notify(self, function: Callable[[], object]) -> None:
        """Call `function` on the run's thread, unless the run is over."""
        with suppress(trio.RunFinishedError):
            self._soon(function)

    def start(self, job: "Job") -> None:
        """Start `job`, unless it has started already."""

        def spawn() -> None:
            if job.spawned:
                return
            job.spawned = True
            try:
                self._spawn(self._run_next)
            except RuntimeError:
                job.end(RuntimeError(_RUN_IS_OVER))
            else:
                self._unstarted.append(job)

        try:
            self._soon(spawn)
        except trio.RunFinishedError:
            job.end(RuntimeError(_RUN_IS_OVER))

    def _soon(self, function: Callable[[], object]) -> None:
        if self.is_here:
            function()
        else:
            self.token.run_sync_soon(function)

    async def _run_next(self) -> None:
        # Take the oldest job, because Trio starts tasks in any order and asyncio's users rely on theirs.
        await self._run(self._unstarted.popleft())

    async def _run(self, job: "Job") -> None:
        await job.run()


@dataclass(eq=False, repr=False)
class Job:
    """An async function that runs on Trio for a caller outside it, in a copy of the caller's context."""

    _portal: Portal
    _function: Callable[[], Awaitable[Any]]
    _chain: CallChain
    _on_end: Callable[[], None]
    spawned: bool = False
    done: bool = False
    cancelled: bool = False
    result: Any = None
    error: BaseException | None = None
    _context: Context = field(default_factory=copy_context)
    _scope: trio.CancelScope = field(default_factory=trio.CancelScope)

    def start(self) -> None:
        self._portal.start(self)

    def cancel(self) -> None:
        if not self.spawned:
            # Ctrl-C may have cut `start` short at any point, and this job must still come to an end.
            self.start()
        self._portal.notify(self._scope.cancel)

    def unwrap(self) -> Any:
        if self.error is None:
            return self.result
        try:
            raise self.error
        finally:
            self.error = None  # or its traceback would keep a cycle alive

    def end(self, error: BaseException | None) -> None:
        self.error, self.done = error, True
        self._on_end()

    async def run(self) -> None:
        task = trio.lowlevel.current_task()
        chains[task] = self._chain
        try:
            await in_context(self._context, self._call())
        except trio.Cancelled:
            self.end(RuntimeError(_RUN_IS_OVER))
            raise
        except BaseException as error:
            self.end(error)
        else:
            self.end(None)
        finally:
            del chains[task]
            del self._function  # A job may be in a cycle, which must not keep large arguments alive.

    async def _call(self) -> None:
        with self._scope:
            self.result = await self._function()
        self.cancelled = self._scope.cancelled_caught


@types.coroutine
def in_context(context: Context, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Await `coroutine` with `context` in place of the current task's."""
    resume: Callable[[Any], Any] = coroutine.send
    value = None
    while True:
        try:
            request = context.run(resume, value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = coroutine.send, (yield request)
        except BaseException as error:
            resume, value = coroutine.throw, error
