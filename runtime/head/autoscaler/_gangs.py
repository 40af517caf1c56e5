"""Which nodes to launch for a gang, and whether one could ever fit. No I/O, no clock and no memory."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from runtime.head.scheduling._arrangement import arrange
from runtime.head.scheduling._capacity import Room
from runtime.model._gangs import GangShape
from runtime.model._needs import Grant
from runtime.model._providers import NodeType, labels_of


@dataclass(frozen=True)
class Fit:
    grants: list[Grant]
    new_nodes: dict[str, NodeType]
    """The nodes to launch, by the ids that stand for them in `grants`."""

    @property
    def cost(self) -> tuple[float, float, int]:
        totals = Counter[str]()
        for each in self.new_nodes.values():
            totals.update(each.resources)
        return totals["GPU"], totals["CPU"], len(self.new_nodes)


def fit_gang(
    gang: GangShape, rooms: Mapping[str, Room], offers: list[tuple[NodeType, int]], most: int | None
) -> Fit | None:
    """Fit a gang on `rooms`, and on the smallest new nodes that will do. Return None if it does not fit.

    `offers` says how many nodes of each type may be launched, and `most` how many in all.
    """
    if (grants := arrange(gang, rooms, in_order=True)) is not None:
        return Fit(grants, {})
    largest_first = sorted(
        offers, key=lambda each: ("GPU" in each[0].resources, -each[0].resources.get("CPU", 0))
    )
    fits = []
    for favourite in largest_first:
        new = {
            f"new {node_type.name} {number}": node_type
            for node_type, count in (favourite, *(each for each in largest_first if each is not favourite))
            for number in range(min(count, len(gang.slots)))
        }
        empty = {each.name: room_of(each) for each, _ in offers}
        grants = arrange(gang, {**rooms, **{id: empty[each.name] for id, each in new.items()}}, in_order=True)
        if grants is not None:
            used = {each.node: new[each.node] for each in grants if each.node in new}
            if most is None or len(used) <= most:
                fits.append(Fit(grants, used))
    return min(fits, key=lambda each: each.cost, default=None)


def room_of(node_type: NodeType) -> Room:
    return Room.of(node_type.resources, labels_of(node_type))
