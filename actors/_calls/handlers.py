"""Running the function behind an actor's method, whether it is async, blocking, batched or a stream."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from contextvars import Context, copy_context
from dataclasses import replace
from functools import partial, wraps
from typing import Any, cast

import trio

from actors._base.quick_dataclass import dataclass
from actors._calls.any_loop import is_task_of, on_trio
from actors._calls.scope import Callee
from actors._calls.unawaited import run_watched

_EXHAUSTED = object()


@dataclass(frozen=True, slots=True)
class Batching:
    max_size: int
    max_wait: float


@dataclass(frozen=True, slots=True, eq=False)
class MethodHandler:
    """A method's function as the user wrote it, and what its decorators said about it.

    Stored notebook code holds these. Keep the order of the fields, and the methods `call`, `call_batch`,
    `call_with_one` and `iterate`.
    """

    function: Callable[..., Any]
    idempotent: bool = False
    shielded: bool = False
    stream: bool = False
    blocking: bool = False
    batching: Batching | None = None
    readonly: bool = False

    def __setstate__(self, fields: list[Any]) -> None:
        """An earlier release stored fewer fields, and the later ones get their defaults."""
        MethodHandler.__init__(self, *fields)

    @property
    def changes_calling(self) -> bool:
        return self.stream or self.blocking or self.batching is not None

    def call(self, instance: object, args: Sequence[Any], kwargs: dict[str, Any]) -> Awaitable[Any]:
        if self.blocking:
            return _on_thread(
                instance, partial(run_watched, partial(self.function, instance, *args, **kwargs))
            )
        awaitable: Awaitable[Any] = self.function(instance, *args, **kwargs)
        return awaitable

    async def call_batch(self, instance: object, items: list[Any]) -> list[Any]:
        size = len(items)
        results = await self.call(instance, (items,), {})
        name = self.function.__qualname__
        if isinstance(results, str | bytes | dict | set) or not hasattr(results, "__len__"):
            raise TypeError(f"{name} must return a list, not {type(results).__name__}")
        if len(results) != size:
            raise ValueError(f"{name} returned {len(results)} results for a batch of {size}")
        return list(results)

    async def call_with_one(self, instance: object, item: Any) -> Any:
        """Run a call on `self` to a batched method."""
        actor: Callee | None = getattr(instance, "__running_actor__", None)
        if actor is not None and actor.gathers_own_calls(instance):
            result = await on_trio(actor.actor_host, actor.batch_own_call, self, item)
        else:
            [result] = await self.call_batch(instance, [item])
        if isinstance(result, Exception):
            raise result
        return result

    def iterate(
        self, instance: object, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        generator = self.function(instance, *args, **kwargs)
        if inspect.isasyncgen(generator):
            return cast("AsyncGenerator[Any, None]", generator)
        return _iterate_on_thread(instance, generator) if self.blocking else _iterate_here(generator)

    def on_asyncio(self) -> "MethodHandler":
        """Return a handler that Trio can call, and that runs this one on its actor's asyncio loop."""

        def call(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            return instance.__running_actor__.asyncio.run(partial(self.function, instance, *args, **kwargs))

        def iterate(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            return instance.__running_actor__.asyncio.iterate(self.iterate(instance, args, kwargs))

        if self.blocking:
            return self
        return replace(self, function=wraps(self.function)(iterate if self.stream else call))


async def _on_thread(instance: object, function: Callable[[], Any], thread: Executor | None = None) -> Any:
    actor: Callee | None = getattr(instance, "__running_actor__", None)
    if not is_task_of(host := None if actor is None else actor.actor_host):
        return await on_trio(host, _on_thread, instance, function, thread)
    return await (
        trio.to_thread.run_sync(function) if actor is None else actor.run_blocking(function, thread)
    )


async def _iterate_here(generator: Generator[Any, None, None]) -> AsyncGenerator[Any, None]:
    with closing(generator):
        for item in generator:
            yield item


async def _iterate_on_thread(
    instance: object, generator: Generator[Any, None, None]
) -> AsyncGenerator[Any, None]:
    """Run every step on one thread and in one context, since the generator may hold state in either."""
    thread = ThreadPoolExecutor(1, thread_name_prefix="stream")  # It starts at its first use.
    context: Context | None = None

    def step(function: Callable[..., Any], *args: Any) -> Any:
        nonlocal context
        context = copy_context() if context is None else context
        return context.run(run_watched, partial(function, *args))

    try:
        advance = partial(step, next, generator, _EXHAUSTED)
        while (item := await _on_thread(instance, advance, thread)) is not _EXHAUSTED:
            yield item
    finally:
        try:
            await on_trio(None, _close_on_thread, instance, partial(step, generator.close), thread)
        finally:
            thread.shutdown(wait=False)


async def _close_on_thread(instance: object, close: Callable[[], None], thread: Executor) -> None:
    # The generator's clean-up must run on its thread. Without the shield, a cancelled task would skip it.
    with trio.move_on_after(5, shield=True):
        await _on_thread(instance, close, thread)
