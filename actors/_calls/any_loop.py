"""Making a function that is written for Trio work from asyncio too.

The work is done in `actors._bridge`, which is a higher layer and imports asyncio. `load_bridge` imports it
on first use, so a program that uses only Trio never pays for it. It is the only import that goes upwards.
"""

import functools
import importlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, Protocol, TypeVar, cast

import trio
from trio.lowlevel import current_trio_token, in_trio_task

from actors._base.errors import ActorError
from actors._base.nurseries import open_trio_background
from actors._base.tracebacks import hide_own_frames
from actors._calls.scope import CallHost

if TYPE_CHECKING:
    from actors._calls.calling import CallTarget

P = ParamSpec("P")
T = TypeVar("T")


class AsyncioToTrio(Protocol):
    """Lets an asyncio task, or a task of another Trio run, use a run's functions, blocks and objects."""

    async def run(self, function: Callable[[], Awaitable[Any]]) -> Any: ...
    def block(self, make: Callable[[], AbstractAsyncContextManager[T]]) -> AbstractAsyncContextManager[T]: ...
    def present(self, value: Any) -> Any: ...


class ActorLoop(Protocol):
    """The asyncio loop of one actor. Trio's tasks use it to run and inspect the actor's code."""

    async def run(self, function: Callable[[], Awaitable[Any]]) -> Any: ...
    def iterate(self, generator: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]: ...
    def enter(
        self, make: Callable[[], AbstractAsyncContextManager[Any]]
    ) -> AbstractAsyncContextManager[None]: ...
    def format_stacks(self) -> str: ...
    def await_frames(self, task: trio.lowlevel.Task) -> Iterator[tuple[FrameType, int]]: ...
    def is_running(self, task: trio.lowlevel.Task) -> bool: ...


class Bridge(NamedTuple):
    """All that the lower layers use of `actors._bridge`."""

    asyncio_caller: Callable[[CallHost | None], AsyncioToTrio]
    open_actor_loop: Callable[
        [float, Callable[[BaseException], None]], AbstractAsyncContextManager[ActorLoop]
    ]
    open_background: Callable[[], AbstractAsyncContextManager[Any]]
    background_host: CallHost
    reconnect: Callable[["CallTarget"], "CallTarget"]
    reduce_target: Callable[["CallTarget"], tuple[Any, ...]]


@functools.cache
def load_bridge() -> Bridge:
    importlib.import_module("actors._api")  # A process that has only unpickled a ref may be sent its classes.
    return cast(Bridge, importlib.import_module("actors._bridge.backend").BRIDGE)


def is_task_of(host: CallHost | None) -> bool:
    """Whether the caller is a task of the Trio run of `host`. With no host, any Trio run will do."""
    return in_trio_task() and (host is None or host.portal.token is current_trio_token())


async def on_trio(host: CallHost | None, function: Callable[..., Awaitable[T]], /, *args: Any) -> T:
    """Await `function(*args)` in the Trio run of `host`. The caller may be on Trio or on asyncio."""
    if is_task_of(host):
        return await function(*args)
    try:
        return cast(T, await load_bridge().asyncio_caller(host).run(functools.partial(function, *args)))
    except ActorError as error:
        hide_own_frames(error)
        raise


def from_any_loop(
    function: Callable[P, AbstractAsyncContextManager[T]],
) -> Callable[P, AbstractAsyncContextManager[T]]:
    """Decorate a function that returns a Trio `async with` block, so that asyncio can enter it too."""

    @functools.wraps(function)
    def open_block(*args: P.args, **kwargs: P.kwargs) -> AbstractAsyncContextManager[T]:
        if in_trio_task():
            return function(*args, **kwargs)
        return load_bridge().asyncio_caller(None).block(functools.partial(function, *args, **kwargs))

    return open_block


def for_any_loop(host: CallHost, subject: T) -> T:
    """Return `subject`, whose methods are written for Trio, or a proxy for it if this is asyncio."""
    return subject if is_task_of(host) else cast(T, load_bridge().asyncio_caller(host).present(subject))


def open_background() -> AbstractAsyncContextManager[trio.Nursery]:
    """Open a nursery that cancels its tasks when its block ends. On asyncio it has only `start_soon`.

    Use it in `lifespan` for work that lasts as long as the actor:

        async with actors.open_background() as nursery:
            nursery.start_soon(self._refresh_forever)
            yield
    """
    return open_trio_background() if in_trio_task() else load_bridge().open_background()
