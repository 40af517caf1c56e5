"""The actor around `Placement`. It places work, and leaves it to the autoscaler to say why work waits."""

import itertools
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import field, replace

import trio

import actors
from actors.basics import dataclass
from actors.wire import Address, ChangeNotifier, tick
from runtime.base._resources import Resources
from runtime.head.scheduling._capacity import Capacity, Room
from runtime.head.scheduling._placement import Placement, slot_key
from runtime.model._gangs import GangShape, Shape
from runtime.model._needs import Grant, Labels, Needs
from runtime.services._scheduling import PlacementRequest, Refusal, SchedulerService

TIME_SLICE_SECONDS = 0.5
"""A task lease is asked for back only after it has lasted this long, and other work has waited as long."""
FIRST_TURN_SECONDS = 2.0
"""How long new work is first held back for a gang that has been overtaken. Each later turn is twice as long.

The turn must end, because the work in the gang's way may be waiting for the work that is held back. It must
grow, so that it outlasts that work in the end.
"""
_WAITERS_LISTED = 100
_HOLDERS_LISTED = 32


@dataclass(frozen=True)
class Holder:
    label: str
    resources: Resources
    is_task: bool


@dataclass(frozen=True)
class NodeLoad:
    id: str
    open: bool
    resources: Resources
    labels: Labels
    used: Resources
    has_tasks: bool
    holders: list[Holder]
    """The first few holders. The list is empty only if nothing at all is placed on the node."""
    has_actors: bool = False
    is_set_aside: bool = False


@dataclass(frozen=True)
class Waiting:
    shape: Shape
    count: int
    """The count includes the tasks that are queued behind each request for a task lease."""
    impatient: bool
    """Whether any of this work should fail, and not wait, if no node can ever hold it."""
    consoles: list[Address]
    labels: list[str] = field(default_factory=list)


@dataclass
class _Work:
    request: PlacementRequest
    since: float
    count: int = 1
    refusal: Refusal | None = None
    wanted_back: bool = False
    slots: int = 0
    """How many slots a gang has. `turn_seconds` is the length of its next turn."""
    turn_seconds: float = FIRST_TURN_SECONDS
    changes: ChangeNotifier = field(default_factory=ChangeNotifier)


class Scheduler(SchedulerService, concurrency=1_000_000, grace=0):
    def __init__(self) -> None:
        self._placement = Placement()
        self._work: dict[str, _Work] = {}
        self._loans: Counter[str] = Counter()
        self._turn_ends: dict[str, float] = {}
        self._change_count = 0
        self._changes = ChangeNotifier()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._share_time)
            yield

    async def open_node(self, id: str, resources: Resources, labels: Labels) -> None:
        self._wake(self._placement.open_node(id, resources, labels))

    async def close_node(self, id: str) -> None:
        self._wake(self._placement.close_node(id))
        self._want_all_back(id)

    async def set_suspect(self, id: str, suspect: bool) -> None:
        self._wake(self._placement.set_suspect(id, suspect))
        if suspect:
            self._want_all_back(id)

    async def set_aside(self, id: str, is_set_aside: bool) -> None:
        self._wake(self._placement.set_aside(id, is_set_aside))

    async def allow_last_resorts(self, shapes: frozenset[Shape]) -> None:
        """Let work of these shapes try the nodes that are set aside, as no other node can ever hold it."""
        if shapes != self._placement.last_resorts:
            self._wake(self._placement.allow_last_resorts(shapes))

    async def next_node_for(self, needs: Needs, group: str) -> str | None:
        return self._placement.next_node_for(needs, group)

    async def wait_for_change(self, seen: int | None) -> int:
        """Wait until `next_node_for` may answer differently than it did when this returned `seen`."""
        await self._changes.wait_until(lambda: self._change_count != seen)
        return self._change_count

    async def close_if_empty(self, id: str) -> bool:
        """Close the node if it is empty. This is one call, so that no work can arrive after the check."""
        node = self._placement.nodes.get(id)
        if node is not None and node.holdings:
            return False
        await self.close_node(id)
        return True

    async def reserve(
        self, key: str, request: PlacementRequest, *, is_lease: bool = False, count: int = 1
    ) -> Grant | Refusal:
        """Wait for a node with room. The caller must then call `release`, even if this is cancelled."""
        self._work[key] = work = _Work(request, trio.current_time(), count)
        self._wake(self._placement.request(key, request.needs, request.group, is_lease=is_lease))
        await work.changes.wait_until(lambda: work.refusal or key in self._placement.grants)
        work.since = trio.current_time()
        return work.refusal or self._placement.grants[key]

    async def claim(self, key: str, request: PlacementRequest, grant: Grant) -> None:
        """Count work that is already on a node. The caller must call `release` later."""
        self._work[key] = _Work(request, trio.current_time())
        self._placement.claim(key, request.needs.resources, request.group, grant)

    async def claim_all(self, claims: list[tuple[str, PlacementRequest, Grant]]) -> None:
        """One call for each would be slow while every node is trying to reach a head that recovers."""
        for claim in claims:
            await self.claim(*claim)

    async def reserve_gang(
        self, key: str, request: PlacementRequest, gang: GangShape
    ) -> list[Grant] | Refusal:
        """Like `reserve`, for all the slots of a gang at once."""
        work = self._add_gang(key, request, gang)
        self._wake(self._placement.request_gang(key, gang))
        await work.changes.wait_until(lambda: work.refusal or key in self._placement.gangs)
        return work.refusal or self._placement.grants_of(key)

    async def claim_gang(
        self, key: str, request: PlacementRequest, gang: GangShape, grants: list[Grant]
    ) -> None:
        """Like `claim`, for a gang."""
        self._add_gang(key, request, gang)
        self._placement.claim_gang(key, gang, grants)

    async def move_slots(self, key: str, lost: list[str]) -> list[Grant] | None:
        """Move a gang's slots off these nodes, and return all its grants. Return None if there is no room."""
        return self._placement.grants_of(key) if self._placement.move_slots(key, lost) else None

    async def release(self, key: str) -> None:
        self._release(key)

    @actors.stream
    async def lease(
        self, key: str, request: PlacementRequest, backlog: int
    ) -> AsyncIterator[Grant | Refusal | None]:
        try:
            yield await self.reserve(key, request, is_lease=True, count=backlog)
            work = self._work[key]
            await work.changes.wait_until(lambda: work.wanted_back)
            yield None
            await trio.sleep_forever()
        finally:
            self._release(key)

    async def set_backlog(self, key: str, backlog: int) -> None:
        if key in self._work:
            self._work[key].count = backlog

    async def lend(self, key: str) -> None:
        # Loans are counted, because the next call can arrive before the cancellation of this one.
        self._loans[key] += 1
        try:
            self._wake(self._placement.set_lending(key, True))
            await trio.sleep_forever()
        finally:
            self._loans[key] -= 1
            if not self._loans[key]:
                del self._loans[key]
                self._wake(self._placement.set_lending(key, False))

    async def expect_nodes(self, shapes: frozenset[Shape]) -> None:
        """Note that nodes are launching for these shapes, so that no room is held back for them."""
        if shapes != self._placement.expecting:
            self._wake(self._placement.expect_nodes(shapes))

    async def refuse(self, shape: Shape, reason: str) -> None:
        """Refuse the waiting requests of this shape, except for those with `wait_for_node`."""
        for key in list(self._placement.waiting.get(shape, ())):
            work = self._work[key]
            if not work.request.needs.wait_for_node and key in self._placement.waiting.get(shape, ()):
                work.refusal = Refusal(reason)
                self._wake([key, *self._placement.release(key)])

    async def loads(self) -> list[NodeLoad]:
        """Describe the open nodes, and the closed ones that still hold something."""
        return [self._load_of(id, node) for id, node in self._placement.nodes.items()]

    async def rooms(self, after_tasks: bool) -> dict[str, Room]:
        """Return what is free on each open node, now or once its tasks have ended."""
        return {id: node.room(after_tasks) for id, node in self._placement.nodes.items() if node.open}

    async def waiting(self) -> list[Waiting]:
        found = []
        for shape, keys in self._placement.waiting.items():
            queue = [self._work[key] for key in keys]
            impatient = any(not each.request.needs.wait_for_node for each in queue)
            consoles = {each.request.console: None for each in queue if each.request.console}
            labels = [each.request.label for each in queue[:_WAITERS_LISTED]]
            found.append(Waiting(shape, sum(each.count for each in queue), impatient, list(consoles), labels))
        return found

    def _load_of(self, id: str, node: Capacity) -> NodeLoad:
        holdings = sorted(node.holdings.items(), key=lambda item: not item[1].units)
        work = [(self._work[key].request, holding.is_lease) for key, holding in holdings]
        listed = work[:_HOLDERS_LISTED]
        holders = [Holder(each.label, each.needs.resources, is_lease) for each, is_lease in listed]
        has_tasks = any(is_lease for _, is_lease in work)
        has_actors = any(not (is_lease or each.runs_tasks) for each, is_lease in work)
        load = NodeLoad(id, node.open, node.resources, node.labels, node.used, has_tasks, holders, has_actors)
        return replace(load, is_set_aside=True) if id in self._placement.nodes_set_aside else load

    def _add_gang(self, key: str, request: PlacementRequest, gang: GangShape) -> _Work:
        self._work[key] = work = _Work(request, trio.current_time(), slots=len(gang.slots))
        for index, shape in enumerate(gang.slots):
            slot = replace(request, label=f"a slot of {request.label}", needs=Needs(dict(shape.resources)))
            self._work[slot_key(key, index)] = _Work(slot, work.since)
        return work

    def _release(self, key: str) -> None:
        work = self._work.pop(key, None)
        for index in range(work.slots if work else 0):
            del self._work[slot_key(key, index)]
        self._wake(self._placement.release(key))

    def _wake(self, keys: list[str]) -> None:
        """Call this after each change to the placement, with the work that it has decided."""
        self._change_count += 1
        self._changes.notify()
        for key in keys:
            self._work[key].changes.notify()

    def _want_all_back(self, node: str) -> None:
        for key in self._placement.nodes[node].holdings if node in self._placement.nodes else ():
            self._want_back(key)

    def _want_back(self, key: str) -> None:
        self._work[key].wanted_back = True
        self._work[key].changes.notify()

    def _end_turns(self) -> None:
        now = trio.current_time()
        self._turn_ends = {
            key: self._turn_ends.get(key, now + self._work[key].turn_seconds)
            for key in self._placement.overtaken_gangs
        }
        for key, end in list(self._turn_ends.items()):
            if end <= now and key in self._placement.overtaken_gangs:
                del self._turn_ends[key]
                self._work[key].turn_seconds *= 2
                self._wake(self._placement.let_others_pass(key))

    async def _share_time(self) -> None:
        """Ask for task leases back when they block other work, so that a long queue starves nobody."""
        while True:
            await self._changes.wait_until(lambda: self._placement.waiting or self._turn_ends)
            await tick(TIME_SLICE_SECONDS / 2)
            long_ago = trio.current_time() - TIME_SLICE_SECONDS
            self._end_turns()
            making_room: list[tuple[Shape, str]] = list(self._placement.nodes_making_room.items())
            making_room += [
                (gang, id) for gang, ids in self._placement.nodes_clearing_tasks.items() for id in ids
            ]
            for shape, id in making_room:
                # A queue of tasks has only one request waiting, so the first two cannot both be its own.
                first_two = itertools.islice(self._placement.waiting[shape], 2)
                waiters = [self._work[key] for key in first_two]
                groups = {each.request.group for each in waiters if each.since <= long_ago}
                for key, holding in self._placement.nodes[id].holdings.items():
                    blocks_others = holding.is_lease and groups - {holding.group}
                    if blocks_others and self._work[key].since <= long_ago:
                        self._want_back(key)
