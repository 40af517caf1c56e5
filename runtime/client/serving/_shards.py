"""Which replica owns each shard of a keyed deployment.

Routers and replicas all work this out from the same table, so the head keeps no record of it. Unlike for a
routing key, what one process believes about a replica's health plays no part.
"""

import math
from typing import NamedTuple

from runtime.client.serving._choice import owner_of, place_of
from runtime.model.keyed._keys import SHARDS
from runtime.model.serving._spec import Table


class _Owner(NamedTuple):
    id: str
    place: bytes


def shard_owners(table: Table | None) -> list[str | None]:
    """Return the id of each shard's owner. A canary gets the first shards, as many as its share."""
    members, split = (table.members, table.canary) if table else ([], None)
    canaries, others = list[_Owner](), list[_Owner]()
    for each in members:
        (canaries if split and each.version == split.version else others).append(
            _Owner(each.id, place_of(each))
        )
    boundary = math.ceil(split.share * SHARDS) if split else 0
    sides = ((canaries or others) if shard < boundary else (others or canaries) for shard in range(SHARDS))
    owners = (owner_of(str(shard), side) for shard, side in enumerate(sides))
    return [None if each is None else each.id for each in owners]
