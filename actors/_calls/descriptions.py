"""Refs as they travel in messages."""

import functools
from dataclasses import dataclass
from typing import Any, Self

from actors._base.addresses import Location, Service
from actors._values.codec import ValueCodec


@dataclass(frozen=True)
class Description:
    kind: str
    """Which of an endpoint's `target_kinds` makes the target again."""
    id: str
    label: str
    class_name: str
    home: Service | None = None
    """Who to ask where it is. None for an actor of this site in a message that stays here."""
    hint: Location | None = None
    via: str | None = None
    """The endpoint that reaches `home`, for a message that stays at this site."""

    key: str | None = None
    """What a handle routes by."""

    def to_wire(self) -> list[Any]:
        return [_codec().encode(self)]

    @classmethod
    def from_wire(cls, wire: list[Any]) -> Self:
        description: Self = _codec().decode(wire[0])
        return description


@functools.cache
def _codec() -> ValueCodec:
    return ValueCodec(Description, "ref")
