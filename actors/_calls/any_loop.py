"""What makes a function that is written for Trio work from asyncio and synchronous code too."""

import functools
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from trio.lowlevel import in_trio_task

from actors._base.errors import ActorError
from actors._base.tracebacks import hide_own_frames

if TYPE_CHECKING:
    from actors._bridge.asyncio_caller import AsyncioCaller
    from actors._local.host import Site

P = ParamSpec("P")
T = TypeVar("T")


def asyncio_caller(site: "Site | None" = None) -> "AsyncioCaller":
    from actors._bridge.asyncio_caller import AsyncioCaller

    return AsyncioCaller(site)


async def on_trio(site: "Site | None", function: Callable[..., Awaitable[T]], /, *args: Any) -> T:
    """Await `function(*args)` in the Trio run of `site`, from Trio or from asyncio."""
    if in_trio_task():
        return await function(*args)
    try:
        return cast(T, await asyncio_caller(site).run(functools.partial(function, *args)))
    except ActorError as error:
        hide_own_frames(error)
        raise


def from_any_loop(
    function: Callable[P, AbstractAsyncContextManager[T]],
) -> Callable[P, AbstractAsyncContextManager[T]]:
    """The block that `function` opens can be entered from asyncio too."""

    @functools.wraps(function)
    def open_block(*args: P.args, **kwargs: P.kwargs) -> AbstractAsyncContextManager[T]:
        if in_trio_task():
            return function(*args, **kwargs)
        return asyncio_caller().block(functools.partial(function, *args, **kwargs))

    return open_block


def for_any_loop(site: "Site", subject: T) -> T:
    """`subject`, whose methods are written for Trio, as the current loop can use it."""
    return subject if in_trio_task() else cast(T, asyncio_caller(site).present(subject))


def open_sync(make: Callable[[], AbstractAsyncContextManager[Any]]) -> AbstractContextManager[Any]:
    """A block of Trio's, for synchronous code."""
    from actors._bridge.sync_caller import SyncCaller

    return SyncCaller(None).block(make)


def sync_view(site: "Site", subject: object) -> Any:
    """`subject`, whose methods are written for Trio, for synchronous code."""
    from actors._bridge.sync_caller import SyncCaller

    return SyncCaller(site).present(subject)
