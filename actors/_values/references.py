"""What the codec needs to know about refs, without knowing about actors."""

from typing import Any, Protocol


class ActorBase:
    """The base of actor classes. In an annotation, a subclass stands for a ref to such an actor."""

    __slots__ = ()


class RefBase:
    """The base of refs. Its hooks have special names because every plain name may be a message."""

    __slots__ = ()

    def __describe__(self, context: "RefContext") -> list[Any]:
        """Plain lists, strings, numbers and None from which `RefContext.restore` makes this ref again."""
        raise NotImplementedError

    def __as_type__(self, annotation: type) -> "RefBase":
        """This ref, known to be for an `annotation`. Raises TypeError if it is for something else."""
        raise NotImplementedError


class RefContext(Protocol):
    """The process, or the network endpoint, through which a value is leaving or arriving."""

    def restore(self, description: list[Any]) -> RefBase: ...
