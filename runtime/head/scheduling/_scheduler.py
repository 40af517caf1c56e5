"""The actor around `Placement`. It places work, and leaves it to the autoscaler to say why work waits."""

import itertools
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import trio

import actors
from actors.wire import Address, ChangeNotifier
from runtime.base._resources import Resources
from runtime.head.scheduling._capacity import Capacity
from runtime.head.scheduling._placement import Placement
from runtime.model._needs import Grant, Labels, ResourceShape
from runtime.services._scheduling import PlacementRequest, Refusal, SchedulerService

TIME_SLICE_SECONDS = 0.5
"""A task lease is asked for back only after it has lasted this long, and other work has waited as long."""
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


@dataclass(frozen=True)
class Waiting:
    shape: ResourceShape
    count: int
    """The count includes the tasks that are queued behind each request for a task lease."""
    impatient: bool
    """Whether any of this work should fail, and not wait, if no node can ever hold it."""
    consoles: list[Address]


@dataclass
class _Reservation:
    request: PlacementRequest
    since: float
    count: int = 1
    refusal: Refusal | None = None
    wanted_back: bool = False
    changes: ChangeNotifier = field(default_factory=ChangeNotifier)


class Scheduler(SchedulerService, concurrency=1_000_000, grace=0):
    def __init__(self) -> None:
        self._placement = Placement()
        self._reservations: dict[str, _Reservation] = {}
        self._loans: Counter[str] = Counter()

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
        self._reservations[key] = reservation = _Reservation(request, trio.current_time(), count)
        self._wake(self._placement.request(key, request.needs, request.group, is_lease=is_lease))
        await reservation.changes.wait_until(lambda: reservation.refusal or key in self._placement.grants)
        reservation.since = trio.current_time()
        return reservation.refusal or self._placement.grants[key]

    async def claim(self, key: str, request: PlacementRequest, grant: Grant) -> None:
        """Count work that is already on a node. The caller must call `release` later."""
        self._reservations[key] = _Reservation(request, trio.current_time())
        self._placement.claim(key, request.needs.resources, request.group, grant)

    async def release(self, key: str) -> None:
        self._release(key)

    @actors.stream
    async def lease(
        self, key: str, request: PlacementRequest, backlog: int
    ) -> AsyncIterator[Grant | Refusal | None]:
        try:
            yield await self.reserve(key, request, is_lease=True, count=backlog)
            reservation = self._reservations[key]
            await reservation.changes.wait_until(lambda: reservation.wanted_back)
            yield None
            await trio.sleep_forever()
        finally:
            self._release(key)

    async def set_backlog(self, key: str, backlog: int) -> None:
        if key in self._reservations:
            self._reservations[key].count = backlog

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

    async def expect_nodes(self, shapes: frozenset[ResourceShape]) -> None:
        """Note that nodes are launching for these shapes, so that no room is held back for them."""
        self._wake(self._placement.expect_nodes(shapes))

    async def refuse(self, shape: ResourceShape, reason: str) -> None:
        """Refuse the waiting requests of this shape, except for those with `wait_for_node`."""
        for key in list(self._placement.waiting.get(shape, ())):
            reservation = self._reservations[key]
            if not reservation.request.needs.wait_for_node and key not in self._placement.grants:
                reservation.refusal = Refusal(reason)
                self._wake([key, *self._placement.release(key)])

    async def loads(self) -> list[NodeLoad]:
        """Describe the open nodes, and the closed ones that still hold something."""
        return [self._load_of(id, node) for id, node in self._placement.nodes.items()]

    async def waiting(self) -> list[Waiting]:
        found = []
        for shape, keys in self._placement.waiting.items():
            reservations = [self._reservations[key] for key in keys]
            impatient = any(not each.request.needs.wait_for_node for each in reservations)
            consoles = {each.request.console: None for each in reservations if each.request.console}
            found.append(Waiting(shape, sum(each.count for each in reservations), impatient, list(consoles)))
        return found

    def _load_of(self, id: str, node: Capacity) -> NodeLoad:
        holdings = sorted(node.holdings.items(), key=lambda item: not item[1].units)
        work = [(self._reservations[key].request, holding.is_lease) for key, holding in holdings]
        listed = work[:_HOLDERS_LISTED]
        holders = [Holder(each.label, each.needs.resources, is_lease) for each, is_lease in listed]
        has_tasks = any(is_lease for _, is_lease in work)
        has_actors = any(not (is_lease or each.runs_tasks) for each, is_lease in work)
        return NodeLoad(id, node.open, node.resources, node.labels, node.used, has_tasks, holders, has_actors)

    def _release(self, key: str) -> None:
        self._reservations.pop(key, None)
        self._wake(self._placement.release(key))

    def _wake(self, keys: list[str]) -> None:
        for key in keys:
            self._reservations[key].changes.notify()

    def _want_all_back(self, node: str) -> None:
        for key in self._placement.nodes[node].holdings if node in self._placement.nodes else ():
            self._want_back(key)

    def _want_back(self, key: str) -> None:
        self._reservations[key].wanted_back = True
        self._reservations[key].changes.notify()

    async def _share_time(self) -> None:
        """Ask for task leases back when they block other work, so that a long queue starves nobody."""
        while True:
            await trio.sleep(TIME_SLICE_SECONDS / 2)
            long_ago = trio.current_time() - TIME_SLICE_SECONDS
            for shape, id in self._placement.nodes_making_room.items():
                # A queue of tasks has only one request waiting, so the first two cannot both be its own.
                first_two = itertools.islice(self._placement.waiting[shape], 2)
                waiters = [self._reservations[key] for key in first_two]
                groups = {each.request.group for each in waiters if each.since <= long_ago}
                for key, holding in self._placement.nodes[id].holdings.items():
                    blocks_others = holding.is_lease and groups - {holding.group}
                    if blocks_others and self._reservations[key].since <= long_ago:
                        self._want_back(key)
