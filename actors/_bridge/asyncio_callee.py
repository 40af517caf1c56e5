"""Running asyncio's functions, generators and blocks for a Trio task."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from contextvars import Context, copy_context
from typing import Any

import trio

from actors._base.changes import ChangeNotifier
from actors._base.nurseries import raise_as_is
from actors._bridge.ancestry import asyncio_chains
from actors._bridge.caller import adopt
from actors._bridge.loop import HostedLoop
from actors._calls.chains import CallChain, current_chain
from actors._calls.portal import Portal


class AsyncioCallee:
    """Runs asyncio code for Trio. A Trio cancellation calls `Task.cancel` once, and waits for the task."""

    def __init__(self, loop: asyncio.AbstractEventLoop, portal: Portal) -> None:
        self.loop = loop
        self.portal = portal
        self.serving: dict[trio.lowlevel.Task, asyncio.Task[None]] = {}
        """The asyncio task to which each Trio task has handed its work."""

    def send(self, callback: Callable[[], object]) -> None:
        if isinstance(self.loop, HostedLoop) and self.loop.portal.is_here:
            self.loop.call_now(callback)
        else:
            self.loop.call_soon_threadsafe(callback)

    async def run(self, function: Callable[[], Awaitable[Any]]) -> Any:
        task = _Task(self, function)
        task.start()
        try:
            if not task.done:
                await task.changes.wait_until(lambda: task.done)
        except BaseException:
            await task.cancel()
            raise
        return task.unwrap()

    async def iterate(
        self, generator: AsyncGenerator[Any, None], on_interrupt: Callable[[], None] = lambda: None
    ) -> AsyncGenerator[Any, None]:
        """One task drives `generator`, so that it may yield inside a task group or a timeout."""
        pump = _Pump(self, generator, on_interrupt)
        task = pump.task
        try:
            while True:
                if not (pump.ready or task.done):
                    await task.changes.wait_until(lambda: pump.ready or task.done)
                if not pump.ready:
                    break
                yield pump.ready.pop()
                pump.resume()
        except BaseException:
            await task.cancel()
            raise
        task.unwrap()

    @asynccontextmanager
    async def enter(self, make: Callable[[], AbstractAsyncContextManager[Any]]) -> AsyncIterator[None]:
        """Enter an asyncio block from Trio. If its tasks fail, the body is cancelled before it unwinds."""

        async def hold() -> AsyncGenerator[Context, None]:
            async with make():
                yield copy_context()

        with trio.CancelScope() as body:
            async with aclosing(self.iterate(hold(), body.cancel)) as steps:
                adopt(await anext(steps))
                yield
                await anext(steps, None)


class _Task:
    """An asyncio task as Trio sees it."""

    def __init__(self, callee: AsyncioCallee, function: Callable[[], Awaitable[Any]]) -> None:
        self.done = False
        self.cancelling = False
        self.changes = ChangeNotifier()
        self._callee = callee
        self._function = function
        self._result: Any = None
        self._error: BaseException | None = None

    def start(self) -> None:
        context, chain = copy_context(), current_chain()
        self._owner = trio.lowlevel.current_task()

        def create() -> None:
            # Bypass the loop's task factory, which may start the task eagerly or may not take `context`.
            self._task = asyncio.Task(self._run(), loop=self._callee.loop, context=context)
            self._callee.serving[self._owner] = self._task
            self._task.add_done_callback(self._note_end)
            self.set_chain(chain)

        self._callee.send(create)

    def set_chain(self, chain: CallChain) -> None:
        if not self.done:
            asyncio_chains[self._task] = chain

    def notify(self) -> None:
        self._callee.portal.notify(self.changes.notify)

    async def cancel(self) -> None:
        """Cancel the task and wait for it. If its clean-up fails, raise that error."""
        self.cancelling = True
        if not self.done and not self._callee.loop.is_closed():
            self._callee.send(lambda: self._task.cancel())
            # This needs no deadline, because the stall timeout or the grace period ends a task that lingers.
            with trio.CancelScope(shield=True):
                await self.changes.wait_until(lambda: self.done)
        if not isinstance(self._error, asyncio.CancelledError):
            self.unwrap()

    def unwrap(self) -> Any:
        error, self._error = self._error, None
        if isinstance(error, asyncio.CancelledError):
            raise RuntimeError("asyncio cancelled it, or something that it awaited") from error
        if error is not None:
            raise_as_is(error)
        return self._result

    async def _run(self) -> None:
        try:
            self._result = await self._function()
        except BaseException as error:
            self._error = error
        # Waiting for the callback would cost a round of the loop, which is 3% of a request to an app.
        if not isinstance(self._error, GeneratorExit):
            self._task.remove_done_callback(self._note_end)
            self._note_end(self._task)

    def _note_end(self, task: asyncio.Task[None]) -> None:
        del asyncio_chains[task]
        self._callee.serving.pop(self._owner, None)
        if task.cancelled():
            self._error = self._error or asyncio.CancelledError()
        self.done = True
        self.notify()


class _Pump:
    """Takes one item from a generator each time that it is resumed."""

    def __init__(
        self, callee: AsyncioCallee, generator: AsyncGenerator[Any, None], on_interrupt: Callable[[], None]
    ) -> None:
        self.ready: list[Any] = []
        self._callee = callee
        self._generator = generator
        self._on_interrupt = on_interrupt
        self._resumed = asyncio.Event()
        self.task = _Task(callee, self._drive)
        self.task.start()

    def resume(self) -> None:
        chain = current_chain()

        def go_on() -> None:
            self.task.set_chain(chain)
            self._resumed.set()

        self._callee.send(go_on)

    async def _drive(self) -> None:
        generator = self._generator
        step = generator.asend(None)
        async with aclosing(generator):
            with suppress(StopAsyncIteration):
                while True:
                    self.ready.append(await step)
                    if self.task.cancelling:
                        return
                    self.task.notify()
                    interruption = await self._pause()
                    step = generator.athrow(interruption) if interruption else generator.asend(None)

    async def _pause(self) -> asyncio.CancelledError | None:
        """Wait to be resumed. Return any cancellation by the generator's own groups or timeouts meanwhile."""
        interruption = None
        self._resumed.clear()
        self.task.set_chain(())
        while not self._resumed.is_set():
            try:
                await self._resumed.wait()
            except asyncio.CancelledError as cancelled:
                interruption = cancelled
                if self.task.cancelling:
                    break
                self._callee.portal.notify(self._on_interrupt)
        return interruption
