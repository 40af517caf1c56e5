"""Calling into Trio from another Trio run, such as a `trio.run` in a plain task or in a child process."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from types import TracebackType
from typing import Any

import trio

from actors._base.changes import ChangeNotifier
from actors._bridge.caller import Block, Caller, Items
from actors._bridge.sync_caller import SyncCaller, read_on_thread
from actors._calls.chains import CallChain
from actors._calls.portal import Job


class _TrioWaker:
    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._changes = ChangeNotifier()

    def wake(self) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._changes.notify)

    async def wait_until(self, condition: Callable[[], object]) -> None:
        await self._changes.wait_until(condition)

    async def wait_for_cleanup(self, job: Job) -> None:
        with trio.CancelScope(shield=True):  # The job is cancelled, and its own shields have deadlines.
            await self.wait_until(lambda: job.done)


class TrioCaller(Caller):
    def new_waker(self) -> _TrioWaker:
        return _TrioWaker()

    def chain(self) -> CallChain:
        return ()

    async def call(self, function: Callable[[], Awaitable[Any]]) -> Any:
        return self.present(await self.run(function))

    def call_plain(self, function: Callable[[], Any]) -> Any:
        return SyncCaller(self.actor_host).call_plain(function)

    def block(self, make: Callable[[], AbstractAsyncContextManager[Any]]) -> AbstractAsyncContextManager[Any]:
        return _TrioBlock(self, make)

    def items(self, source: AsyncIterator[Any]) -> Items:
        return Items(self, source)

    def to_trio_iterable(self, items: Any) -> AsyncIterator[Any]:
        if not hasattr(items, "__aiter__"):
            return read_on_thread(iter(items))
        source, token = aiter(items), trio.lowlevel.current_trio_token()

        def read() -> Any:
            with suppress(StopAsyncIteration):
                return trio.from_thread.run(source.__anext__, trio_token=token)
            return source

        return read_on_thread(iter(read, source))


class _TrioBlock(Block):
    async def __aenter__(self) -> Any:
        return await self.enter()

    async def __aexit__(self, _: Any, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return await self.leave(error, traceback)
