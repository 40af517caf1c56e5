"""What the codec needs to know about refs, without knowing about actors."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol


class ActorBase:
    """The base of `Actor`. In an annotation, a subclass stands for a ref to such an actor."""

    __slots__ = ()


class RefBase:
    """The base of refs. Its methods have dunder names, because any plain name may be an actor's method."""

    __slots__ = ()

    def __describe__(self, context: "RefContext") -> list[Any]:
        """Describe this ref as plain data, from which `RefContext.restore` can rebuild it."""
        raise NotImplementedError

    def __as_type__(self, annotation: type) -> "RefBase":
        """Return this as a ref to the class `annotation`, or raise TypeError if it is not one."""
        raise NotImplementedError


class RefContext(Protocol):
    """The process, or the network endpoint, through which a value that holds refs is sent or received."""

    def restore(self, description: list[Any]) -> RefBase: ...


class FetchingContext(RefContext, Protocol):
    @property
    def fetch_shared(self) -> Callable[[list[bytes]], Awaitable[None]] | None:
        """Fetches the shared values that have these tickets. It is None outside a cluster."""
