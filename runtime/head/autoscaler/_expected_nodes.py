"""A file of the nodes that were started by hand, so that a new head waits for them before refusing work."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from runtime.head.autoscaler._plan import Node
from runtime.model._needs import ResourceShape
from runtime.model._providers import INSTANCE_LABEL
from runtime.model._specs import NodeInfo

logger = logging.getLogger("runtime")

_FORMAT_VERSION = 1
_FIRST_SECONDS = 1.0
"""A new head waits this long in any case, for a node that joined too late to be written down."""


class ExpectedNodes:
    def __init__(self, file: Path, now: float, node_timeout: float) -> None:
        self._file = file
        self._started = now
        self._deadline = now + node_timeout
        self._absent = {node.id: node for node in _read(file)}
        self._written = set(self._absent)
        self._has_own_node = False

    def update(self, living: Sequence[NodeInfo], now: float) -> None:
        by_hand = [each for each in living if INSTANCE_LABEL not in each.labels]
        present = {each.id: Node(each.id, each.resources, each.labels) for each in by_hand}
        self._has_own_node |= any(each.beside_head for each in living)
        awaited = self._absent if now < self._deadline else {}
        self._absent = {id: node for id, node in awaited.items() if id not in present}
        nodes = self._absent | present
        if nodes.keys() != self._written:
            self._written = set(nodes)
            rows = [[node.id, node.resources, node.labels] for node in nodes.values()]
            draft = self._file.with_suffix(".draft")
            try:
                draft.write_text(json.dumps({"version": _FORMAT_VERSION, "nodes": rows}))
                draft.replace(self._file)
            except OSError as error:
                logger.warning("cannot write %s: %s", self._file, error)

    def expects_node_for(self, shape: ResourceShape, now: float) -> bool:
        if now < (self._started + _FIRST_SECONDS if self._has_own_node else self._deadline):
            return True
        return any(shape.fits(node.resources, node.labels) for node in self._absent.values())


def _read(file: Path) -> list[Node]:
    """Read the file. It is only a hint, so a missing, damaged or newer file counts as empty."""
    try:
        record = json.loads(file.read_bytes())
        rows = record["nodes"] if record["version"] == _FORMAT_VERSION else []
        return [Node(str(id), dict(has), dict(labels)) for id, has, labels in rows]
    except (OSError, ValueError, TypeError, KeyError):
        return []
