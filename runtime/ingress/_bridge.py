"""Calls from asyncio's tasks, where the servers run, into Trio's, where the routers do.

Trio is a guest on the same thread, so each side may call the other's synchronous functions. Using
that here, and not the general bridge of `actors`, doubles the HTTP requests that a node serves each second.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, TypeVar, TypeVarTuple

import trio

from actors import ActorError, wire
from runtime.client.serving._choice import has_room
from runtime.client.serving._handles import Handle

R = TypeVar("R")
Args = TypeVarTuple("Args")

_ITEMS_AHEAD = 8
_LARGE_ITEM_BYTES = 512 * 1024
"""Nothing is read ahead of such an item, which would hold too much for a client that does not read."""


class Bridge:
    """Runs Trio's functions for asyncio's tasks. Cancelling such a task cancels its function."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._loop = asyncio.get_running_loop()

    async def run(self, function: Callable[[*Args], Awaitable[R]], *args: *Args) -> R:
        future, scope = self._start(function, args)
        try:
            result: R = await future
        except asyncio.CancelledError:
            scope.cancel()
            raise
        return result

    async def call(self, handle: Handle, message: wire.CallerMethod, payload: bytes) -> bytes:
        """Call a replica. The first attempt runs in the asyncio task, and only retries need a Trio task.

        So does a call that has to wait because the replica holds too many bytes.
        """
        try:
            wire.check_message_size(payload, handle.scope.limits.max_message_size, handle.label)
            channel = handle.ready() or await handle.wait_for_place(wire.CallAttempts(()), asyncio.Event())
        except ActorError as error:
            wire.note_call_failure(handle, error)
            raise
        if channel.is_heavy:
            channel.waiting += 1  # The router must not give the place away before the Trio task has begun.
            return await self.run(_call_once_there_is_room, handle, message, payload, channel)
        exchange = channel.send(
            wire.CALL_REQUEST,
            message,
            (),
            payload,
            wire.trace_to_send(),
            handle.sent_key and handle.key_for(None),
        )
        try:
            if exchange.error is None:
                ended = self._loop.create_future()
                exchange.on_end = partial(_finish, ended)
                await ended
            if exchange.result is not None:
                return exchange.result
            result: bytes = await self.run(wire.call_target, handle, message, (payload,), {}, exchange)
        except asyncio.CancelledError:
            exchange.abandon()  # If it has ended, this reports the handler's error as unclaimed.
            raise
        return result

    @contextmanager
    def open_stream(
        self, target: wire.CallTarget, message: wire.CallerMethod, payload: bytes
    ) -> Iterator["Items"]:
        items = Items()
        _, scope = self._start(items.fill, (target, message, payload))
        try:
            yield items
        finally:
            scope.cancel()

    def _start(
        self, function: Callable[..., Awaitable[Any]], args: tuple[Any, ...]
    ) -> tuple[asyncio.Future[Any], trio.CancelScope]:
        future, scope = self._loop.create_future(), trio.CancelScope()
        self._nursery.start_soon(_settle, future, scope, function, args)
        return future, scope


async def _call_once_there_is_room(
    handle: Handle, message: wire.CallerMethod, payload: bytes, channel: wire.CallChannel
) -> bytes:
    channel.waiting -= 1
    result: bytes = await wire.call_target(handle, message, (payload,), {}, chosen=channel)
    return result


def open_duplex(
    handle: Handle, message: wire.CallerMethod, payload: bytes, *, lasting: bool = False
) -> wire.DuplexCall:
    """Prepare a duplex call to a replica. All of it runs in asyncio's tasks, retries included.

    Calls that are `lasting` are spread evenly. They soon park, so the router does not see them as load.
    """

    async def choose(attempts: wire.CallAttempts) -> wire.CallChannel:
        channel = None if attempts.count else handle.ready()
        channel = channel or await handle.wait_for_place(attempts, asyncio.Event())
        return _least_occupied(handle, channel) if lasting and handle.sent_key is None else channel

    return wire.DuplexCall(handle, message, payload, choose)


def _least_occupied(handle: Handle, chosen: wire.CallChannel) -> wire.CallChannel:
    """Look only among the replicas of the chosen one's version, so that a canary keeps its share."""
    others = (
        each.channel
        for each in handle.routing.replicas.values()
        if each.answering and each.channel.version == chosen.version and has_room(each)
    )
    best = min([chosen, *others], key=lambda each: each.parked + each.busy)
    if best is not chosen:
        best.on_send = chosen.on_send
        asyncio.get_running_loop().call_soon(handle.routing.dispatch)  # The chosen place is free again.
    return best


def _finish(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def _settle(
    future: asyncio.Future[Any],
    scope: trio.CancelScope,
    function: Callable[..., Awaitable[Any]],
    args: tuple[Any, ...],
) -> None:
    try:
        with scope:
            result = await function(*args)
            if not future.done():
                future.set_result(result)
    except Exception as error:
        if not future.done():
            future.set_exception(error)
    finally:
        future.cancel()


class Items:
    """A stream's items, filled by Trio and read by asyncio."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[bytes | Exception] = asyncio.Queue(_ITEMS_AHEAD + 1)
        self._room = trio.Semaphore(_ITEMS_AHEAD)
        self._taken = wire.ChangeNotifier()

    async def fill(self, target: wire.CallTarget, message: wire.CallerMethod, payload: bytes) -> None:
        try:
            async with wire.StreamCall(target, message, (payload,), {}) as stream:
                async for item in stream:
                    await self._room.acquire()
                    self._queue.put_nowait(item)
                    if len(item) > _LARGE_ITEM_BYTES:
                        await self._taken.wait_until(self._queue.empty)
        except Exception as error:
            self._queue.put_nowait(error)
        else:
            self._queue.put_nowait(StopAsyncIteration())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        item = await self._queue.get()
        if isinstance(item, Exception):
            raise item
        self._room.release()
        if len(item) > _LARGE_ITEM_BYTES:
            self._taken.notify()
        return item


async def run_in_asyncio(coroutine: Coroutine[Any, Any, R]) -> R:
    """Await an asyncio coroutine from a Trio task."""
    task = asyncio.get_running_loop().create_task(coroutine)
    done = trio.Event()
    task.add_done_callback(lambda _: done.set())
    try:
        await done.wait()
    finally:
        task.cancel()
    return task.result()
