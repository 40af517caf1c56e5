"""Refs as they travel in messages."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from actors._base.addresses import Location, Service
from actors._base.errors import EncodingError
from actors._calls.refs import Ref
from actors._values.codec import ValueCodec

if TYPE_CHECKING:
    from actors._local.host import Site
    from actors._remote.endpoint import Endpoint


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


def restore_ref(wire: list[Any], site: "Site", endpoint: "Endpoint | None") -> Ref:
    description: Description = _codec().decode(wire[0])
    record = site.find_record(description.id)
    if record is not None:
        return record.ref
    endpoint = endpoint or site.endpoints.get(description.via or "")
    if endpoint is None or description.home is None:
        raise EncodingError(f"the ref to {description.label} is no longer valid: its scope has ended")
    make_target = endpoint.target_kinds.get(description.kind)
    if make_target is None:
        raise EncodingError(f"the ref to {description.label} can be used only within its cluster")
    return Ref(make_target(description), description.class_name)


@functools.cache
def _codec() -> ValueCodec:
    return ValueCodec(Description, "ref")
