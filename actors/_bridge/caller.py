"""Using Trio's functions, `async with` blocks and iterators from outside Trio.

The logic is written once, as coroutines. For a synchronous caller, they block instead of suspending.
"""

import functools
import inspect
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context, Token, copy_context
from types import TracebackType
from typing import Any, Protocol, Self

import trio

from actors._base.errors import RemoteError
from actors._base.forks import forks
from actors._bridge.background import BACKGROUND_HOST
from actors._bridge.proxies import Proxy, has_async_methods, lazy_inputs
from actors._calls.chains import CallChain, chains
from actors._calls.portal import Job, Portal
from actors._calls.scope import CallHost
from actors._local.host import enclosing_host


class Waker(Protocol):
    """How Trio wakes one caller."""

    def wake(self) -> None: ...
    async def wait_until(self, condition: Callable[[], object]) -> None: ...
    async def wait_for_cleanup(self, job: Job) -> None:
        """Wait for a cancelled job to clean up, even though the caller is being cancelled itself."""


class Caller(ABC):
    """Calls from asyncio or synchronous code into the Trio run of `host`, or else into the nearest one."""

    def __init__(self, host: CallHost | None) -> None:
        self.actor_host = host or enclosing_host() or BACKGROUND_HOST
        self._fork_depth = forks.depth

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy, whose blocks, streams and objects belong to the parent."""
        return self._fork_depth != forks.depth

    def refuse_if_inherited(self) -> None:
        if self.is_inherited:
            raise RuntimeError(
                "this was opened before the process was forked, and belongs to the parent; open it again in "
                "the child. Refs, handles and the cluster work in both"
            )

    def portal(self) -> Portal:
        return self.actor_host.portal

    @abstractmethod
    def new_waker(self) -> Waker: ...
    @abstractmethod
    def chain(self) -> CallChain:
        """The calls that are waiting for the code that is running now."""

    @abstractmethod
    def call(self, function: Callable[[], Awaitable[Any]]) -> Any: ...
    @abstractmethod
    def call_plain(self, function: Callable[[], Any]) -> Any: ...
    @abstractmethod
    def block(self, make: Callable[[], AbstractAsyncContextManager[Any]]) -> Any: ...
    @abstractmethod
    def items(self, source: AsyncIterator[Any]) -> Any: ...
    @abstractmethod
    def to_trio_iterable(self, items: Any) -> Any:
        """Wrap the caller's iterable, so that Trio can read it without running the caller's code itself."""

    def present(self, value: Any) -> Any:
        """Wrap a value from Trio, if need be, so that this kind of caller can use it."""
        if inspect.isasyncgen(value):
            return self.items(value)
        if not has_async_methods(type(value)):  # type: ignore[arg-type]
            return value
        return self.items(value) if isinstance(value, AsyncIterator) else Proxy(self, value)

    def invoke(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if trio.lowlevel.in_trio_task() and self.actor_host.portal.is_here:
            return method(*args, **kwargs)
        lazy = lazy_inputs(method.__func__)
        arguments = [
            self.to_trio_iterable(each) if index in lazy and type(each) not in (list, tuple, range) else each
            for index, each in enumerate(args)
        ]
        bound = functools.partial(method, *arguments, **kwargs)
        if inspect.iscoroutinefunction(method):
            return self.call(bound)
        result = self.call_plain(bound)
        if isinstance(result, AbstractAsyncContextManager):
            return self.block(lambda: result)
        return self.present(result)

    async def run(
        self, function: Callable[[], Awaitable[Any]], keep: Callable[[Job], None] | None = None
    ) -> Any:
        """Run `function` on Trio. If it finishes although the caller was cancelled, `keep` gets its job."""
        self.refuse_if_inherited()
        waker = self.new_waker()
        job = Job(self.portal(), function, self.chain(), waker.wake)
        try:
            job.start()
            await waker.wait_until(lambda: job.done)
        except BaseException as interruption:
            await abandon(job, waker, interruption)
            if job.done and not job.cancelled:
                (keep or self._report_unclaimed)(job)
            raise
        return job.unwrap()

    def _report_unclaimed(self, job: Job) -> None:
        if isinstance(job.error, RemoteError):
            self.actor_host.report_unclaimed("a cancelled call", job.error)


async def abandon(job: Job, waker: Waker, interruption: BaseException) -> None:
    job.cancel()
    # A coroutine that is being closed cannot await anything.
    if not isinstance(interruption, GeneratorExit):
        await waker.wait_for_cleanup(job)


class Items:
    """Reads a Trio async iterator from outside Trio. A cancelled read loses no item.

    Each trip to Trio and back is slow, so an iterator may have `__read_ready__`, which returns several items.
    """

    def __init__(self, caller: Caller, source: AsyncIterator[Any]) -> None:
        self._caller = caller
        self._source = source
        self._unread: list[Job] = []
        self._ready: deque[Any] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        with suppress(IndexError):  # Testing first would race with another thread that reads.
            return self._ready.popleft()
        if self._unread:
            first, *others = self._unread.pop(0).unwrap()
        else:
            first, *others = await self._caller.run(self._read, self._unread.append)
        self._ready += others
        return first

    async def _read(self) -> Any:
        source = self._source
        return await source.__read_ready__() if hasattr(source, "__read_ready__") else [await anext(source)]


class Block:
    """A Trio `async with` block, which one job holds open until the outside caller leaves it."""

    def __init__(self, caller: Caller, make: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self._caller = caller
        self._make = make
        self._job: Job | None = None
        self._entered: tuple[Any, Context] | None = None
        self._leaving: tuple[BaseException | None, CallChain] | None = None
        self._may_leave = trio.Event()

    async def enter(self) -> Any:
        if self._job is not None:
            raise RuntimeError("this block can be entered only once; call the function again")
        caller = self._caller
        caller.refuse_if_inherited()
        self._waker, self._portal = caller.new_waker(), caller.portal()
        self._job = job = Job(self._portal, self._hold, caller.chain(), self._waker.wake)
        try:
            job.start()
            await self._waker.wait_until(lambda: self._entered or job.done)
        except BaseException as interruption:
            await abandon(job, self._waker, interruption)
            raise
        if self._entered is None:
            return job.unwrap()
        # This block and its job refer to each other, so they would keep a large value until a collection.
        (value, context), self._entered = self._entered, None
        self._tokens = adopt(context)
        return caller.present(value)

    async def leave(self, error: BaseException | None, traceback: TracebackType | None) -> bool:
        """Exit, and return whether the block swallowed `error`. A non-`Exception` cancels the block."""
        if self._caller.is_inherited:
            return False  # A forked child is exiting, and the parent is still in the block.
        job = self._job
        assert job is not None
        self._leaving = error, self._caller.chain()
        try:
            if error is None or isinstance(error, Exception):
                self._portal.notify(self._may_leave.set)
                await self._waker.wait_until(lambda: job.done)
            else:
                job.cancel()
                await self._waker.wait_for_cleanup(job)
        except BaseException as interruption:
            await abandon(job, self._waker, interruption)
            if job.error is None:
                raise
        finally:
            for token in self._tokens:
                with suppress(ValueError):  # it was entered in another task, or a notebook's other cell
                    token.var.reset(token)
        if error is not None and job.error is error:
            error.__traceback__ = traceback
            return False
        return bool(job.unwrap())

    async def _hold(self) -> bool:
        error = None
        async with self._make() as value:
            self._entered = value, copy_context()
            self._waker.wake()
            await self._may_leave.wait()
            assert self._leaving is not None
            error, chains[trio.lowlevel.current_task()] = self._leaving
            if error is not None:
                raise error
        return error is not None


def adopt(context: Context) -> list[Token[Any]]:
    """Copy here the context variables that a block set in its own task, as if it had been entered here."""
    current = copy_context()
    return [
        variable.set(value)
        for variable, value in context.items()
        if variable not in current or current[variable] is not value
    ]
