"""The nodes that were started by hand. They are stored, so that a new head waits before it refuses work."""

import json
from collections.abc import Sequence

import trio

from actors import RemoteError
from actors.wire import ChangeNotifier
from runtime.head.autoscaler._plan import Node
from runtime.head.storage._store import Store
from runtime.model._needs import ResourceShape
from runtime.model._providers import INSTANCE_LABEL
from runtime.model._specs import NodeInfo

_FORMAT_VERSION = 1
_RETRY_SECONDS = 1.0
_FIRST_SECONDS = 1.0
"""A new head waits this long in any case, for a node that joined too late to be written down."""


class ExpectedNodes:
    def __init__(self, stored: bytes, now: float, node_timeout: float) -> None:
        self._started = now
        self._deadline = now + node_timeout
        self._absent = {node.id: node for node in _decode(stored)}
        self._nodes = dict(self._absent)
        self._saved = set(self._absent)
        self._changes = ChangeNotifier()
        self._has_own_node = False

    def update(self, living: Sequence[NodeInfo], now: float) -> None:
        by_hand = [each for each in living if INSTANCE_LABEL not in each.labels]
        present = {each.id: Node(each.id, each.resources, each.labels) for each in by_hand}
        self._has_own_node |= any(each.beside_head for each in living)
        awaited = self._absent if now < self._deadline else {}
        self._absent = {id: node for id, node in awaited.items() if id not in present}
        self._nodes = self._absent | present
        if self._nodes.keys() != self._saved:
            self._changes.notify()

    async def keep_saving(self, store: Store) -> None:
        while True:
            await self._changes.wait_until(lambda: self._nodes.keys() != self._saved)
            nodes = self._nodes
            rows = [[node.id, node.resources, node.labels] for node in nodes.values()]
            try:
                await store.put_expected_nodes(
                    json.dumps({"version": _FORMAT_VERSION, "nodes": rows}).encode()
                )
                self._saved = set(nodes)
            except RemoteError:  # The store has recorded an event with the reason.
                await trio.sleep(_RETRY_SECONDS)

    def expects_node_for(self, shape: ResourceShape, now: float) -> bool:
        if now < (self._started + _FIRST_SECONDS if self._has_own_node else self._deadline):
            return True
        return any(shape.fits(node.resources, node.labels) for node in self._absent.values())


def _decode(stored: bytes) -> list[Node]:
    """The record is only a hint, so a missing, damaged or newer one counts as empty."""
    try:
        record = json.loads(stored)
        rows = record["nodes"] if record["version"] == _FORMAT_VERSION else []
        return [Node(str(id), dict(has), dict(labels)) for id, has, labels in rows]
    except (ValueError, TypeError, KeyError):
        return []
