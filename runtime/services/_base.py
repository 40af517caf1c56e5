"""The base class of every service."""

from abc import ABC
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, Self, TypeVar, TypeVarTuple, cast

import actors
from actors.wire import Address, Endpoint, Service, interface_of

S = TypeVar("S", bound="SystemService")
Args = TypeVarTuple("Args")


class SystemService(actors.Actor, ABC):
    """What one of the runtime's own actors can be asked by other processes.

    Callers import a subclass that has only abstract methods, and the actor itself subclasses that in turn.
    `@actors.idempotent` and `@actors.shielded` go on the abstract method, because the caller reads them.
    The method that implements it inherits both.
    """

    published_as: ClassVar[str]
    """The name under which the actor's process publishes it."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in cls.__bases__:
            for name in vars(cls).keys() & getattr(base, "__abstractmethods__", ()):
                declared = interface_of(base).handlers[name]
                if declared.idempotent:
                    setattr(cls, name, actors.idempotent(vars(cls)[name]))
                if declared.shielded:
                    setattr(cls, name, actors.shielded(vars(cls)[name]))

    @classmethod
    def at(cls, endpoint: Endpoint, process: Address) -> Self:
        """A ref to this service in `process`. It keeps working when the actor is restarted."""
        return endpoint.service(cls, Service(process, cls.published_as))


async def start_service(
    supervisor: actors.Supervisor, endpoint: Endpoint, cls: Callable[[*Args], S], *args: *Args
) -> S:
    """Spawn a service under its `published_as` name, and publish it to other processes at once."""
    name = cast(type[S], cls).published_as
    service = await supervisor.spawn(cls, *args, name=name)
    endpoint.publish(name, service)
    return service


def open_unlimited_supervisor() -> AbstractAsyncContextManager[actors.Supervisor]:
    """Open a supervisor that never gives up, because backoff keeps restarts well within this limit."""
    return actors.open_supervisor(max_restarts=1000, within=1.0)
