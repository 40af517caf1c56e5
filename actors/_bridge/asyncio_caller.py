"""Calling into Trio from asyncio, whether in an actor or in a program of its own."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from types import TracebackType
from typing import Any, NoReturn

from trio.lowlevel import in_trio_task

from actors._bridge.ancestry import asyncio_chain
from actors._bridge.asyncio_callee import AsyncioCallee
from actors._bridge.caller import Block, Caller, Items
from actors._bridge.loop import HostedLoop
from actors._bridge.sync_caller import SyncCaller
from actors._calls.any_loop import on_trio
from actors._calls.chains import CallChain
from actors._calls.portal import Job, Portal
from actors._calls.unawaited import must_be_awaited

_USAGE = "open it with `async with ... as value`"


class _AsyncioWaker:
    def __init__(self, portal: Portal) -> None:
        self.listener: Callable[[], None] | None = None
        self._loop = asyncio.get_running_loop()
        self._shares_thread = isinstance(self._loop, HostedLoop) and portal.is_here
        self._waiter: asyncio.Future[None] | None = None

    def wake(self) -> None:
        with suppress(RuntimeError):  # the loop is closed, and nobody is waiting
            if self._shares_thread:
                self._wake_now()
            else:
                self._loop.call_soon_threadsafe(self._wake_now)

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._waiter = self._loop.create_future()
            await self._waiter

    async def wait_for_cleanup(self, job: Job) -> None:
        while not job.done:
            # Whoever called this is already raising a cancellation.
            with suppress(asyncio.CancelledError):
                await self.wait_until(lambda: job.done)

    def _wake_now(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
        if self.listener is not None:
            self.listener()


class AsyncioCaller(Caller):
    def portal(self) -> Portal:
        loop = asyncio.get_running_loop()
        portal = self.actor_host.portal
        return loop.portal if isinstance(loop, HostedLoop) and portal.is_here else portal

    def new_waker(self) -> _AsyncioWaker:
        return _AsyncioWaker(self.actor_host.portal)

    def chain(self) -> CallChain:
        if isinstance(asyncio.get_running_loop(), HostedLoop):
            return asyncio_chain()
        # This loop is not an actor's own. It may come from `asyncio.run` in a blocking method.
        return () if self.actor_host.portal.is_here else SyncCaller(self.actor_host).chain()

    def call(self, function: Callable[[], Awaitable[Any]]) -> Any:
        name = getattr(getattr(function, "func", function), "__qualname__", "a method")
        return must_be_awaited(self._call(function), name, "runtime.sync or actors.sync")

    async def _call(self, function: Callable[[], Awaitable[Any]]) -> Any:
        return self.present(await on_trio(self.actor_host, function))

    def call_plain(self, function: Callable[[], Any]) -> Any:
        host = self.actor_host
        return function() if host.portal.is_here else SyncCaller(host).call_plain(function)

    def block(self, make: Callable[[], AbstractAsyncContextManager[Any]]) -> AbstractAsyncContextManager[Any]:
        return _AsyncioBlock(self, make)

    def items(self, source: AsyncIterator[Any]) -> Items:
        return Items(self, source)

    def to_trio_iterable(self, items: Any) -> AsyncIterator[Any]:
        source = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        return AsyncioCallee(asyncio.get_running_loop(), self.actor_host.portal).iterate(_read(source))


class _AsyncioBlock(Block):
    """A Trio block for asyncio. As in a task group, a failure cancels the body and is raised on exit."""

    _waker: _AsyncioWaker
    _direct: AbstractAsyncContextManager[Any] | None = None
    _interrupted: asyncio.Task[Any] | None = None

    async def __aenter__(self) -> Any:
        if in_trio_task():
            # The block was created before any loop ran, and turns out to be on Trio.
            self._direct = self._make()
            return await self._direct.__aenter__()
        value = await self.enter()
        task = asyncio.current_task()
        assert task is not None
        loop = task.get_loop()

        def check_soon() -> None:
            loop.call_soon(self._interrupt_if_failed, task)

        self._waker.listener = check_soon
        check_soon()
        return value

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> Any:
        if self._direct is not None:
            return await self._direct.__aexit__(kind, error, traceback)
        if self._interrupted is not None:
            self._interrupted.uncancel()
        return await self.leave(error, traceback)

    def __await__(self) -> NoReturn:
        raise TypeError(f"this cannot be awaited: {_USAGE}")

    def __aiter__(self) -> NoReturn:
        raise TypeError(f"this cannot be looped over: {_USAGE}, and loop over that")

    def __enter__(self) -> NoReturn:
        raise TypeError(f"{_USAGE}; synchronous code has runtime.sync and actors.sync")

    def __exit__(self, *_: object) -> None:
        """`with` requires this method to exist before it calls `__enter__`, which gives the advice."""

    def _interrupt_if_failed(self, task: asyncio.Task[Any]) -> None:
        if self._job is not None and self._job.done and self._leaving is None and self._interrupted is None:
            self._interrupted = task
            task.cancel()


async def _read(source: Any) -> AsyncGenerator[Any, None]:
    if not hasattr(source, "__anext__"):
        for item in source:
            yield item
        return
    try:
        async for item in source:
            yield item
    finally:
        if hasattr(source, "aclose"):
            await source.aclose()
