"""Proxies for objects whose methods are written for Trio, such as supervisors and clusters."""

import functools
import inspect
import typing
from collections.abc import AsyncIterable, Callable
from typing import TYPE_CHECKING, Any, cast

from actors._base.errors import ActorError
from actors._base.tracebacks import hide_own_frames, is_framework_code

if TYPE_CHECKING:
    from actors._bridge.caller import Caller


class Proxy:
    """In a forked child, it asks the subject's `__reconnect__` for a new actor host and a new subject."""

    def __init__(self, caller: "Caller", subject: object) -> None:
        self._proxy_caller = caller
        self._proxy_subject = subject

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self._proxy_caller.is_inherited:
            if not hasattr(self._proxy_subject, "__reconnect__"):
                self._proxy_caller.refuse_if_inherited()
            host, self._proxy_subject = cast(Any, self._proxy_subject).__reconnect__()
            self._proxy_caller = type(self._proxy_caller)(host)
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
def has_async_methods(cls: type) -> bool:
    """Whether instances need a proxy. Only our classes do: a user's value is just data to us."""
    return is_framework_code(cls) and any(
        inspect.iscoroutinefunction(member) for base in cls.__mro__ for member in vars(base).values()
    )


@functools.cache
def lazy_inputs(function: Callable[..., Any]) -> frozenset[int]:
    """The positions, after `self`, of the parameters that take an iterable and read it lazily."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return frozenset(
        index
        for index, parameter in enumerate(parameters)
        if any(typing.get_origin(member) is AsyncIterable for member in typing.get_args(parameter.annotation))
    )
