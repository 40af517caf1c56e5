"""Which node each piece of work goes to. No I/O and no clock."""

import bisect
import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from runtime.base._resources import Resources
from runtime.head.scheduling._capacity import Capacity, Holding, units_of
from runtime.model._needs import Grant, Labels, Needs, ResourceShape


@dataclass(frozen=True)
class _Request:
    key: str
    needs: Needs
    group: str | None
    is_lease: bool
    age: int


class Placement:
    """Places requests oldest first, in a time that does not grow with the number of requests.

    Nodes are tried emptiest first, so work that is spread out usually needs to look at only a few.

    Methods that can make room return the keys that have just been placed.
    """

    def __init__(self) -> None:
        self.nodes: dict[str, Capacity] = {}
        self.grants: dict[str, Grant] = {}
        self.waiting: dict[ResourceShape, OrderedDict[str, _Request]] = {}
        self.nodes_making_room: dict[ResourceShape, str] = {}
        """For each waiting shape that is blocked only by tasks, the node that should make room for it."""
        self._expecting: frozenset[ResourceShape] = frozenset()
        self._shapes: dict[str, ResourceShape] = {}
        self._ages = itertools.count()
        self._node_ages: dict[str, int] = {}
        self._emptiest_first: list[tuple[int, int, str]] = []

    def open_node(self, id: str, resources: Resources, labels: Labels) -> list[str]:
        with self._changing(id) as node:
            node.describe(resources, labels)
            node.open = True
        return self._place_waiting()

    def close_node(self, id: str) -> list[str]:
        if id in self.nodes:
            with self._changing(id) as node:
                node.open = False
        return self._place_waiting()

    def set_suspect(self, id: str, suspect: bool) -> list[str]:
        if id in self.nodes:
            self.nodes[id].suspect = suspect
        return self._place_waiting()

    def request(self, key: str, needs: Needs, group: str | None, *, is_lease: bool = False) -> list[str]:
        """Queue a request. Members of a group go to different nodes if possible, unless they ask to pack."""
        self._shapes[key] = shape = needs.shape
        queue = self.waiting.setdefault(shape, OrderedDict())
        queue[key] = _Request(key, needs, group, is_lease, next(self._ages))
        return self._place_waiting() if len(queue) == 1 else []

    def claim(self, key: str, resources: Resources, group: str | None, grant: Grant) -> None:
        """Count work that is already on a node, which need not have reported yet."""
        self.grants[key] = grant
        holding = Holding(units_of(resources.items()), grant.gpus, group, is_lease=False)
        with self._changing(grant.node) as node:
            node.hold(key, holding)

    def release(self, key: str) -> list[str]:
        if key in self._shapes:
            was_first = next(iter(self.waiting[self._shapes[key]])) == key
            self._stop_waiting(key)
            return self._place_waiting() if was_first else []
        if (grant := self.grants.pop(key, None)) is None:
            return []
        with self._changing(grant.node) as node:
            node.release(key)
        return self._place_waiting()

    def set_lending(self, key: str, lending: bool) -> list[str]:
        if key in self.grants:
            self.nodes[self.grants[key].node].set_lending(key, lending)
        return self._place_waiting()

    def expect_nodes(self, shapes: frozenset[ResourceShape]) -> list[str]:
        changed, self._expecting = shapes != self._expecting, shapes
        return self._place_waiting() if changed else []

    def _place_waiting(self) -> list[str]:
        placed = []
        self.nodes_making_room = {}
        held_back: dict[str, set[str]] = {}
        firsts = [(self._first(shape).age, shape) for shape in self.waiting]
        heapq.heapify(firsts)
        while firsts:
            _, shape = heapq.heappop(firsts)
            request, units = self._first(shape), units_of(shape.resources)
            barred = {id for id, names in held_back.items() if not names.isdisjoint(units)}
            if self._place(request, shape, units, barred):
                placed.append(request.key)
                if shape in self.waiting:
                    heapq.heappush(firsts, (self._first(shape).age, shape))
            elif shape not in self._expecting and (id := self._nearest_to_room(shape, units)):
                self.nodes_making_room[shape] = id
                # A task that lends its CPU is waiting for younger work, so that work must not be held back.
                if not self.nodes[id].lenders:
                    held_back.setdefault(id, set()).update(units)
        return placed

    def _place(
        self, request: _Request, shape: ResourceShape, units: dict[str, int], barred: set[str]
    ) -> bool:
        best: tuple[tuple[bool, int], str, tuple[int, ...]] | None = None
        for count, _, id in self._emptiest_first:
            node = self.nodes[id]
            wastes_gpus = "GPU" in node.resources and "GPU" not in units
            group_size = node.groups[request.group] if request.group else 0
            drawbacks = wastes_gpus, -count if request.needs.pack else group_size
            if id in barred or (best is not None and drawbacks >= best[0]):
                continue
            if (gpus := node.find_room(shape, units)) is not None:
                best = drawbacks, id, gpus
                if not (request.needs.pack or any(drawbacks)):
                    break
        if best is None:
            return False
        _, id, gpus = best
        self._stop_waiting(request.key)
        self.grants[request.key] = Grant(id, gpus, request.needs.resources.get("CPU", 0.0))
        with self._changing(id) as node:
            node.hold(request.key, Holding(units, gpus, request.group, request.is_lease))
        return True

    def _nearest_to_room(self, shape: ResourceShape, units: dict[str, int]) -> str | None:
        """Pick the node that is closest to having room, among those where only tasks are in the way."""
        candidates = [id for id, node in self.nodes.items() if node.could_make_room(shape, units)]
        return min(candidates, key=lambda id: self.nodes[id].shortfall(units), default=None)

    def _first(self, shape: ResourceShape) -> _Request:
        return next(iter(self.waiting[shape].values()))

    def _stop_waiting(self, key: str) -> None:
        shape = self._shapes.pop(key)
        del self.waiting[shape][key]
        if not self.waiting[shape]:
            del self.waiting[shape]

    @contextmanager
    def _changing(self, id: str) -> Iterator[Capacity]:
        """Yield a node to change, adding it if needed. Then re-sort it, or drop it if closed and empty."""
        order = self._emptiest_first
        if id in self.nodes:
            del order[bisect.bisect_left(order, (len(self.nodes[id].holdings), self._node_ages[id], id))]
        else:
            self.nodes[id], self._node_ages[id] = Capacity(), next(self._ages)
        yield (node := self.nodes[id])
        if node.open or node.holdings:
            bisect.insort(order, (len(node.holdings), self._node_ages[id], id))
        else:
            del self.nodes[id], self._node_ages[id]
