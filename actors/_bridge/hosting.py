"""The asyncio loop of one incarnation of an actor, from its start to its last task."""

import asyncio
import gc
import inspect
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager
from types import FrameType
from typing import Any

import trio

from actors._base.changes import ChangeNotifier
from actors._base.nurseries import open_shielded_nursery, open_trio_background
from actors._base.tracebacks import users_frames
from actors._bridge.asyncio_callee import AsyncioCallee
from actors._bridge.loop import HostedLoop
from actors._calls.portal import Portal

_LEAST_GRACE_SECONDS = 1.0


class _ActorLoop(AsyncioCallee):
    def __init__(self, nursery: trio.Nursery, report: Callable[[BaseException], None]) -> None:
        self._exits: list[BaseException] = []
        self._changes = ChangeNotifier()
        self._nursery = nursery
        self._report = report
        portal = Portal(nursery)
        self.hosted = HostedLoop(portal, self._note_exit)
        self.hosted.set_exception_handler(self._handle_exception)
        super().__init__(self.hosted, portal)

    def format_stacks(self) -> str:
        return "".join(
            f"In the asyncio task {task.get_name()}:\n"
            + "".join(users_frames(traceback.StackSummary.extract(_frames(task.get_coro()))).format())
            for task in asyncio.all_tasks(self.loop)
        )

    def await_frames(self, task: trio.lowlevel.Task) -> Iterator[tuple[FrameType, int]]:
        """Where the work that `task` handed to this loop is waiting."""
        return _frames(self.serving[task].get_coro() if task in self.serving else None)

    def is_running(self, task: trio.lowlevel.Task) -> bool:
        return task in self.serving and self.serving[task] is asyncio.current_task(self.loop)

    async def watch(self, grace: float) -> None:
        """Crash the actor if its loop gets `SystemExit`. When the actor ends, start `_keep_cancelling`."""
        try:
            await self._changes.wait_until(lambda: self._exits)
            raise self._exits[0]
        finally:
            self._nursery.start_soon(self._keep_cancelling, max(grace, _LEAST_GRACE_SECONDS))

    async def wind_up(self) -> None:
        await self._end_tasks()
        await self.run(self.loop.shutdown_asyncgens)
        await self._end_tasks()

    async def _end_tasks(self) -> None:
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda _: self._changes.notify())
            await self._changes.wait_until(lambda: all(task.done() for task in tasks))

    async def _keep_cancelling(self, seconds: float) -> None:
        """Cancel the tasks again and again. After asyncio's one cancellation, a clean-up could hang."""
        while True:
            await trio.sleep(seconds)
            for task in asyncio.all_tasks(self.loop):
                task.cancel()

    def _note_exit(self, error: BaseException) -> None:
        self._exits.append(error)
        self._changes.notify()

    def _handle_exception(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if (error := context.get("exception")) is None:
            loop.default_exception_handler(context)
        elif error not in self._exits:
            self._report(error)


@asynccontextmanager
async def open_actor_loop(grace: float, report: Callable[[BaseException], None]) -> AsyncIterator[_ActorLoop]:
    """Run an asyncio loop for one actor. `report` gets the errors of tasks that nobody awaits."""
    with ExitStack() as after_last_task:
        async with open_shielded_nursery() as nursery:
            loop = _ActorLoop(nursery, report)
            after_last_task.callback(loop.hosted.close)
            nursery.start_soon(loop.hosted.drive)
            try:
                async with open_trio_background() as watching:
                    watching.start_soon(loop.watch, grace)
                    yield loop
            finally:
                with trio.CancelScope(shield=True):  # `_keep_cancelling` is its deadline
                    await loop.wind_up()


def _frames(awaitable: Any) -> Iterator[tuple[FrameType, int]]:
    """Yield all the frames of a waiting coroutine. `Task.get_stack` gives only the outermost."""
    while awaitable is not None:
        frame = getattr(awaitable, "cr_frame", None) or getattr(awaitable, "ag_frame", None)
        if frame is not None:
            yield frame, frame.f_lineno
            awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "ag_await", None)
        elif type(awaitable).__name__ in ("async_generator_asend", "async_generator_athrow"):
            awaitable = next((each for each in gc.get_referents(awaitable) if inspect.isasyncgen(each)), None)
        else:
            return
