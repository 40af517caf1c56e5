"""A client's `register_type` and `allow_pickle` calls, as they travel to the workers that it starts."""

import hashlib
from dataclasses import field
from functools import cached_property

from actors.basics import dataclass


@dataclass(frozen=True)
class RegisteredType:
    name: str
    functions: bytes = field(repr=False)
    """`to_wire` and `from_wire`, pickled as code is."""
    subclasses: bool
    replaces_another: bool


@dataclass(frozen=True)
class Registered:
    types: tuple[RegisteredType, ...] = ()
    pickled: tuple[str, ...] = ()
    """The names of the classes that `allow_pickle` was given."""
    modules: tuple[str, ...] = ()
    """The modules that all these need. The worker's bundle has those that are the project's own."""

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr(self).encode())
        for each in self.types:
            digest.update(each.functions)
        return digest.hexdigest()[:32]
