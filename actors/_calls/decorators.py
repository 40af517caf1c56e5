"""The decorators that change how an actor's method is called. They can be stacked in any order."""

import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, cast, overload

from actors._base.annotations import signature_of
from actors._calls.handlers import Batching, MethodHandler
from actors._calls.unawaited import marked_async, must_be_awaited

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")
Stream: TypeAlias = AbstractAsyncContextManager[AsyncIterator[T], None]
_Call: TypeAlias = Coroutine[object, None, T]
"""What calling a method returns. With `Any` in it, type checkers would lose the result of `run` or `map`."""

CONSTRUCTORS = "__init__", "__post_init__"


def idempotent(method: F) -> F:
    """Mark a method as safe to run more than once.

    If its actor dies during a call, the call is sent again, twice at most. Without this mark, a call that may
    have run raises `ActorDied`.
    """
    return cast(F, _decorate(method, idempotent=True))


def readonly(method: F) -> F:
    """Mark a keyed actor's method as one that only reads `self.state`.

    It runs at once, even during another method's turn, and sees the state that was last committed. It counts
    as idempotent:

        @actors.readonly
        async def history(self) -> list[str]:
            return self.state.lines
    """
    return cast(F, _decorate(method, readonly=True, idempotent=True))


def shielded(method: F) -> F:
    """Let a method finish once it has started, even if its caller is cancelled."""
    return cast(F, _decorate(method, shielded=True))


def stream(
    method: Callable[Concatenate[S, P], AsyncIterator[T] | Iterator[T]],
) -> Callable[Concatenate[S, P], Stream[T]]:
    """Turn a generator method into a stream. Leaving the caller's block cancels the generator.

    For example:

        @actors.stream
        async def count(self, limit: int) -> AsyncIterator[int]: ...

        async with ref.count(3) as numbers:
            async for number in numbers: ...
    """
    return cast(Any, _decorate(method, stream=True))  # type: ignore[no-any-return]


@overload
def blocking(method: Callable[P, Stream[T]]) -> Callable[P, Stream[T]]: ...  # type: ignore[overload-overlap]
@overload
def blocking(method: Callable[P, Iterator[T]]) -> Callable[P, AsyncIterator[T]]: ...  # type: ignore[overload-overlap]
@overload
def blocking(method: Callable[P, R]) -> Callable[P, _Call[R]]: ...
def blocking(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run a plain `def` method on a thread, so that it does not block the event loop.

    Callers await it like any other method, and so does the actor itself. With `concurrency=1`, every call
    runs on the same thread. A stream keeps one thread for its whole life. On `__init__`, it runs the
    constructor on the actor's thread, for state that is tied to a thread, such as an SQLite connection.
    """
    if inspect.isfunction(method) and method.__name__ in CONSTRUCTORS and not is_async(method):
        vars(method)["__actor_blocking__"] = True
        return method
    return _decorate(method, blocking=True)


class _BatchedDecorator(Protocol):
    @overload
    def __call__(
        self, method: Callable[[S, list[T]], Awaitable[Sequence[R | Exception]]], /
    ) -> Callable[[S, T], _Call[R]]: ...
    @overload
    def __call__(self, method: Callable[[S, list[T]], Sequence[R | Exception]], /) -> Callable[[S, T], R]: ...


def batched(*, max_size: int = 32, max_wait: float = 0.005) -> _BatchedDecorator:
    """Gather concurrent calls into one. Each caller passes one item and gets one result.

        @actors.batched(max_size=64)
        async def embed(self, texts: list[str]) -> list[Vector]: ...

        vector = await ref.embed("one text")

    A batch starts when it has `max_size` items, or when its first has waited `max_wait` seconds. An exception
    in the returned list is raised to that item's caller alone.
    """
    if type(max_size) is not int or max_size < 1 or not max_wait >= 0:
        raise ValueError("batched needs a whole max_size of at least 1 and a max_wait of at least 0")
    return cast(_BatchedDecorator, functools.partial(_decorate, batching=Batching(max_size, max_wait)))


def handler_of(method: Callable[..., Any]) -> MethodHandler:
    found: MethodHandler | None = getattr(method, "__actor_handler__", None)
    if found is None:
        return MethodHandler(method)
    if not found.changes_calling:
        # Some other decorator may have wrapped it since, and must not be skipped.
        return replace(found, function=method)
    if getattr(method, "__actor_wrapper__", None) is not method:
        raise TypeError(
            f"{method.__qualname__}: put other decorators below @actors.stream, "
            "@actors.blocking and @actors.batched"
        )
    return found


def is_generator(function: Callable[..., Any]) -> bool:
    function = inspect.unwrap(function)
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def is_async(function: Callable[..., Any]) -> bool:
    return any(
        inspect.iscoroutinefunction(layer) or inspect.isasyncgenfunction(layer)
        for layer in (function, inspect.unwrap(function))
    )


def _decorate(method: Callable[..., Any], **traits: Any) -> Callable[..., Any]:
    if not inspect.isfunction(method):
        raise TypeError(f"expected a method defined with def or async def, not {method!r}")
    handler = replace(handler_of(method), **traits)
    _check(handler)
    if handler.changes_calling:
        method = functools.wraps(method)(_for_direct_calls(handler))
        vars(method)["__actor_wrapper__"] = method
    vars(method)["__actor_handler__"] = handler
    return method


def _check(handler: MethodHandler) -> None:
    function = handler.function
    name = function.__qualname__
    if handler.blocking and is_async(function):
        raise TypeError(f"{name}: @actors.blocking is for a plain def; remove it or the `async`")
    if handler.stream and not is_generator(function):
        raise TypeError(f"{name}: @actors.stream is for a generator, and this method has no `yield`")
    if handler.batching and is_generator(function):
        raise TypeError(f"{name}: a generator cannot be batched")
    if handler.batching and len(signature_of(function).parameters) != 2:
        raise TypeError(f"{name}: a batched method takes `self` and one list")


def _for_direct_calls(handler: MethodHandler) -> Callable[..., Any]:
    """Make the function that `self.method(...)` runs. It is used like a ref's method, but needs no turn."""

    def open_stream(self: object, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        return aclosing(handler.iterate(self, args, kwargs))

    async def call(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return await handler.call(self, args, kwargs)

    @marked_async
    def call_blocking(self: object, /, *args: Any, **kwargs: Any) -> Any:
        remedy = "a plain method that both share, because a blocking method is async even on `self`"
        return must_be_awaited(call(self, *args, **kwargs), handler.function.__qualname__, remedy)

    async def call_with_one(self: object, item: Any, /) -> Any:
        return await handler.call_with_one(self, item)

    return open_stream if handler.stream else call_with_one if handler.batching else call_blocking
