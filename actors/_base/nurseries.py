"""Nurseries that raise a single exception as it is, without wrapping it in an exception group."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NoReturn

import trio


def raise_as_is(error: BaseException) -> NoReturn:
    """Raise `error` without making the exception that is being handled its context."""
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context


def lone_member(error: BaseException) -> BaseException:
    """The only exception in `error`, however deeply grouped; or `error` if there are several."""
    member = error
    while isinstance(member, BaseExceptionGroup) and len(member.exceptions) == 1:
        member = member.exceptions[0]
    return member


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_cancellation, error.exceptions))
    return isinstance(error, trio.Cancelled)


def _first_member(error: BaseException) -> BaseException:
    return _first_member(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def raise_ungrouped(group: BaseExceptionGroup[BaseException]) -> NoReturn:
    """Raise a nursery's one failure, or else its cancellation. Only several failures stay a group."""
    # A failure takes priority over cancellation, as it does in a `finally` block. The cancelled scope
    # stays cancelled, and raises again at its next checkpoint.
    failures = [error for error in group.exceptions if not _is_cancellation(error)]
    try:
        raise_as_is(group if len(failures) > 1 else failures.pop() if failures else _first_member(group))
    finally:
        del group, failures  # The traceback holds this frame, so they would make a cycle of garbage.


class _NurseryBlock:
    """Written as a class because a generator would add 500 bytes, or 5%, to an idle actor."""

    __slots__ = ("_block",)

    def __init__(self) -> None:
        self._block = trio.open_nursery(strict_exception_groups=True)

    async def __aenter__(self) -> trio.Nursery:
        return await self._block.__aenter__()

    async def __aexit__(self, *outcome: Any) -> bool | None:
        try:
            return await self._block.__aexit__(*outcome)
        except BaseExceptionGroup as group:
            del outcome  # As in `raise_ungrouped`.
            raise_ungrouped(group)


def open_nursery() -> AbstractAsyncContextManager[trio.Nursery]:
    """Like `trio.open_nursery`, but only simultaneous failures raise a group."""
    return _NurseryBlock()


@asynccontextmanager
async def open_trio_background() -> AsyncIterator[trio.Nursery]:
    """A nursery that cancels its tasks when its block ends."""
    async with open_nursery() as nursery:
        try:
            yield nursery
        finally:
            # Trio would cancel after an error too, but in a way that leaves a large cycle of garbage.
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def open_shielded_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery whose tasks are shielded from outer cancellation, and are cancelled when its block ends.

    Use it for tasks that the block's own clean-up relies on, such as the ones that carry messages.
    """
    until_block_ends = trio.CancelScope(shield=True)
    opened = trio.Event()
    inner: trio.Nursery

    async def hold() -> None:
        nonlocal inner
        with until_block_ends:
            async with open_nursery() as inner:
                opened.set()
                await trio.sleep_forever()

    async with open_nursery() as outer:
        outer.start_soon(hold)
        try:
            await opened.wait()
            yield inner
        finally:
            until_block_ends.cancel()
