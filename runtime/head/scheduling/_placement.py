"""Which node each piece of work goes to. No I/O and no clock."""

import bisect
import heapq
import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import field

from actors.basics import dataclass
from runtime.base._resources import Resources
from runtime.head.scheduling._arrangement import arrange
from runtime.head.scheduling._capacity import Capacity, Holding, Room, units_of
from runtime.model._gangs import GangShape, Shape
from runtime.model._needs import Grant, Labels, Needs, ResourceShape


@dataclass
class _Request:
    key: str
    needs: Needs
    group: str | None
    is_lease: bool
    age: int
    overtaken_since: int = 0
    """For a gang: work that was requested after this age, and has been placed, has overtaken it."""


@dataclass
class _HeldBack:
    """The resources, on each node, that older requests are waiting to have."""

    from_all: dict[str, set[str]] = field(default_factory=dict)
    from_lasting_work: dict[str, set[str]] = field(default_factory=dict)

    def nodes_barred_to(self, request: _Request, names: Collection[str]) -> set[str]:
        tables = (self.from_all,) if request.is_lease else (self.from_all, self.from_lasting_work)
        return {id for table in tables for id, held in table.items() if not held.isdisjoint(names)}


class Placement:
    """Places requests oldest first, in a time that does not grow with the number of requests.

    Nodes are tried emptiest first, so work that is spread out usually needs to look at only a few.

    A gang is one request, and gets all of its slots in one step. Each slot is then held under `slot_key`.

    Methods that can make room return the keys that have just been placed.
    """

    def __init__(self) -> None:
        self.nodes: dict[str, Capacity] = {}
        self.grants: dict[str, Grant] = {}
        self.gangs: dict[str, GangShape] = {}
        """The gangs that have been placed."""
        self.waiting: dict[Shape, OrderedDict[str, _Request]] = {}
        self.nodes_making_room: dict[ResourceShape, str] = {}
        """For each waiting shape that is blocked only by tasks, the node that should make room for it."""
        self.nodes_clearing_tasks: dict[GangShape, list[str]] = {}
        """The same for gangs, which can need room on several nodes."""
        self.overtaken_gangs: list[str] = []
        """The gangs that would fit but for work that overtook them. New actors and gangs wait for these."""
        self.nodes_set_aside: set[str] = set()
        """The nodes that cannot start workers. They get only work that has nowhere else to go."""
        self.expecting: frozenset[Shape] = frozenset()
        self.last_resorts: frozenset[Shape] = frozenset()
        self._shapes: dict[str, Shape] = {}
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

    def set_aside(self, id: str, is_set_aside: bool) -> list[str]:
        self.nodes_set_aside.discard(id)
        if is_set_aside and id in self.nodes:
            self.nodes_set_aside.add(id)
        return self._place_waiting()

    def allow_last_resorts(self, shapes: frozenset[Shape]) -> list[str]:
        """Let these shapes go to nodes that are set aside."""
        self.last_resorts = shapes
        return self._place_waiting()

    def next_node_for(self, needs: Needs, group: str) -> str | None:
        """Return where a new member of the group would go at once, unless other work is waiting for room."""
        if self.nodes_making_room or self.nodes_clearing_tasks or self.overtaken_gangs:
            return None
        request, units = _Request("", needs, group, False, 0), units_of(needs.shape.resources)
        found = self._choose(request, needs.shape, units, self.nodes_set_aside)
        return None if found is None else found[0]

    def request(self, key: str, needs: Needs, group: str | None, *, is_lease: bool = False) -> list[str]:
        """Queue a request. Members of a group go to different nodes if possible, unless they ask to pack."""
        return self._enqueue(needs.shape, _Request(key, needs, group, is_lease, next(self._ages)))

    def request_gang(self, key: str, gang: GangShape) -> list[str]:
        age = next(self._ages)
        return self._enqueue(gang, _Request(key, Needs(), None, False, age, overtaken_since=age))

    def claim_gang(self, key: str, gang: GangShape, grants: list[Grant]) -> None:
        """Count a gang that an earlier head placed."""
        self.gangs[key] = gang
        for index, grant in enumerate(grants):
            self._hold_slot(key, index, grant, age=-1)

    def grants_of(self, key: str) -> list[Grant]:
        return [self.grants[slot_key(key, index)] for index in range(len(self.gangs[key].slots))]

    def move_slots(self, key: str, lost: Collection[str]) -> bool:
        """Move a gang's slots off the nodes in `lost`, if there is room for all of them now."""
        gang, old = self.gangs[key], self.grants_of(key)
        moving = [index for index, grant in enumerate(old) if grant.node in lost]
        part = GangShape(tuple(gang.slots[index] for index in moving), gang.placement)
        staying = [grant.node for grant in old if grant.node not in lost]
        if (
            new := arrange(part, self._rooms_for(part, {*lost, *self.nodes_set_aside}), beside=staying)
        ) is None:
            return False
        for index, grant in zip(moving, new, strict=True):
            self._free(slot_key(key, index))
            self._hold_slot(key, index, grant, age=-1)
        return True

    def let_others_pass(self, key: str) -> list[str]:
        """Stop holding work back for an overtaken gang, until the work that is in its way now has ended."""
        self.waiting[self._shapes[key]][key].overtaken_since = next(self._ages)
        return self._place_waiting()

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
        if key in self.gangs:
            for index in range(len(self.gangs.pop(key).slots)):
                self._free(slot_key(key, index))
        elif key in self.grants:
            self._free(key)
        else:
            return []
        return self._place_waiting()

    def set_lending(self, key: str, lending: bool) -> list[str]:
        if key in self.grants:
            self.nodes[self.grants[key].node].set_lending(key, lending)
        return self._place_waiting()

    def expect_nodes(self, shapes: frozenset[Shape]) -> list[str]:
        self.expecting = shapes
        return self._place_waiting()

    def _enqueue(self, shape: Shape, request: _Request) -> list[str]:
        self._shapes[request.key] = shape
        queue = self.waiting.setdefault(shape, OrderedDict())
        queue[request.key] = request
        return self._place_waiting() if len(queue) == 1 else []

    def _place_waiting(self) -> list[str]:
        placed = []
        self.nodes_making_room, self.nodes_clearing_tasks, self.overtaken_gangs = {}, {}, []
        held_back = _HeldBack()
        firsts = [(self._first(shape).age, shape) for shape in self.waiting]
        heapq.heapify(firsts)
        while firsts:
            _, shape = heapq.heappop(firsts)
            request = self._first(shape)
            units = units_of((shape.total if isinstance(shape, GangShape) else shape).resources)
            unusable = set() if shape in self.last_resorts else self.nodes_set_aside
            barred = held_back.nodes_barred_to(request, units) | unusable
            if (
                self._place_gang(request, shape, barred)
                if isinstance(shape, GangShape)
                else self._place(request, shape, units, barred)
            ):
                placed.append(request.key)
                if shape in self.waiting:
                    heapq.heappush(firsts, (self._first(shape).age, shape))
            elif shape in self.expecting:
                continue
            elif isinstance(shape, GangShape):
                self._make_room_for_gang(request, shape, held_back, unusable)
            elif id := self._nearest_to_room(shape, units, unusable):
                self.nodes_making_room[shape] = id
                # A task that lends its CPU is waiting for younger work, so that work must not be held back.
                if not self.nodes[id].lenders:
                    held_back.from_all.setdefault(id, set()).update(units)
        return placed

    def _choose(
        self, request: _Request, shape: ResourceShape, units: dict[str, int], barred: set[str]
    ) -> tuple[str, tuple[int, ...]] | None:
        best: tuple[tuple[bool, bool, int], str, tuple[int, ...]] | None = None
        for count, _, id in self._emptiest_first:
            node = self.nodes[id]
            wastes_gpus = "GPU" in node.resources and "GPU" not in units
            group_size = node.groups[request.group] if request.group else 0
            drawbacks = id in self.nodes_set_aside, wastes_gpus, -count if request.needs.pack else group_size
            if id in barred or (best is not None and drawbacks >= best[0]):
                continue
            if (gpus := node.find_room(shape, units)) is not None:
                best = drawbacks, id, gpus
                if not (request.needs.pack or any(drawbacks)):
                    break
        return None if best is None else best[1:]

    def _place(
        self, request: _Request, shape: ResourceShape, units: dict[str, int], barred: set[str]
    ) -> bool:
        if (found := self._choose(request, shape, units, barred)) is None:
            return False
        id, gpus = found
        self._stop_waiting(request.key)
        self.grants[request.key] = Grant(id, gpus, request.needs.resources.get("CPU", 0.0))
        with self._changing(id) as node:
            node.hold(request.key, Holding(units, gpus, request.group, request.is_lease, request.age))
        return True

    def _place_gang(self, request: _Request, gang: GangShape, barred: set[str]) -> bool:
        if (grants := arrange(gang, self._rooms_for(gang, barred))) is None:
            return False
        self._stop_waiting(request.key)
        self.gangs[request.key] = gang
        for index, grant in enumerate(grants):
            self._hold_slot(request.key, index, grant, request.age)
        return True

    def _make_room_for_gang(
        self, request: _Request, gang: GangShape, held_back: _HeldBack, unusable: set[str]
    ) -> None:
        """Keep younger work from starving a gang. One that waits for older actors holds nothing back."""
        grants = arrange(
            gang, self._rooms_for(gang, unusable, after_tasks=True, younger_than=request.overtaken_since)
        )
        if grants is None:
            return
        if after_tasks := arrange(gang, self._rooms_for(gang, unusable, after_tasks=True)):
            grants, table = after_tasks, held_back.from_all
            self.nodes_clearing_tasks[gang] = list(dict.fromkeys(each.node for each in grants))
        else:
            table = held_back.from_lasting_work
            self.overtaken_gangs.append(request.key)
        for shape, grant in zip(gang.slots, grants, strict=True):
            table.setdefault(grant.node, set()).update(dict(shape.resources))

    def _rooms_for(
        self,
        gang: GangShape,
        barred: Collection[str],
        after_tasks: bool = False,
        younger_than: int | None = None,
    ) -> dict[str, Room]:
        """Return the room on each node that takes work, with the nodes that the gang prefers first."""
        order = reversed(self._emptiest_first) if gang.placement == "pack" else self._emptiest_first
        nodes = [(id, self.nodes[id]) for *_, id in order if id not in barred]
        nodes.sort(key=lambda each: (each[0] in self.nodes_set_aside, "GPU" in each[1].resources))
        return {
            id: node.room(after_tasks, younger_than) for id, node in nodes if node.open and not node.suspect
        }

    def _hold_slot(self, key: str, index: int, grant: Grant, age: int) -> None:
        self.grants[slot_key(key, index)] = grant
        units = units_of(self.gangs[key].slots[index].resources)
        with self._changing(grant.node) as node:
            node.hold(slot_key(key, index), Holding(units, grant.gpus, None, False, age))

    def _free(self, key: str) -> None:
        with self._changing(self.grants.pop(key).node) as node:
            node.release(key)

    def _nearest_to_room(self, shape: ResourceShape, units: dict[str, int], unusable: set[str]) -> str | None:
        """Pick the node that is closest to having room, among those where only tasks are in the way."""
        candidates = [
            id for id, node in self.nodes.items() if id not in unusable and node.could_make_room(shape, units)
        ]
        return min(candidates, key=lambda id: self.nodes[id].shortfall(units), default=None)

    def _first(self, shape: Shape) -> _Request:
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
            self.nodes_set_aside.discard(id)


def slot_key(gang: str, index: int) -> str:
    return f"{gang}/{index}"
