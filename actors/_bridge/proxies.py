"""Proxies for objects whose methods are written for Trio, such as supervisors and clusters."""

import functools
import inspect
import typing
from abc import abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from trio.lowlevel import in_trio_task

from actors._base.errors import ActorError
from actors._base.meters import is_framework_code
from actors._base.tracebacks import hide_own_frames
from actors._bridge.caller import Caller


class ProxyCaller(Caller):
    """Wraps coroutines, blocks and iterators in the forms that asyncio or synchronous code expects."""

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
        if inspect.isasyncgen(value):
            return self.items(value)
        if not _has_async_methods(type(value)):  # type: ignore[arg-type]
            return value
        return self.items(value) if isinstance(value, AsyncIterator) else Proxy(self, value)

    def invoke(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if in_trio_task() and self.actor_host.portal.is_here:
            return method(*args, **kwargs)
        lazy = _lazy_inputs(method.__func__)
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


class Proxy:
    def __init__(self, caller: ProxyCaller, subject: object) -> None:
        self._proxy_caller = caller
        self._proxy_subject = subject

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        caller, member = self._proxy_caller, getattr(self._proxy_subject, name)
        if not inspect.ismethod(member):
            return caller.present(member)

        @functools.wraps(member)
        def method(*args: Any, **kwargs: Any) -> Any:
            try:
                return caller.invoke(member, *args, **kwargs)
            except (ActorError, KeyboardInterrupt) as error:
                hide_own_frames(error)
                raise

        return method

    def __dir__(self) -> list[str]:
        return [name for name in {*dir(self._proxy_subject), *dir(type(self))} if not name.startswith("_")]

    def __repr__(self) -> str:
        return repr(self._proxy_subject)


@functools.lru_cache(maxsize=1024)
def _has_async_methods(cls: type) -> bool:
    """Whether instances need a proxy. Only our classes do: a user's value is just data to us."""
    return is_framework_code(cls) and any(
        inspect.iscoroutinefunction(member) for base in cls.__mro__ for member in vars(base).values()
    )


@functools.cache
def _lazy_inputs(function: Callable[..., Any]) -> frozenset[int]:
    """The positions, after `self`, of the parameters that take an iterable and read it lazily."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return frozenset(
        index
        for index, parameter in enumerate(parameters)
        if any(typing.get_origin(member) is AsyncIterable for member in typing.get_args(parameter.annotation))
    )
