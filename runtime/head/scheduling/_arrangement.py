"""Finding a node for every slot of a gang at once. No I/O, no clock and no memory.

The scheduler and the autoscaler both decide with `arrange`, so they agree on what fits.

The answer is exact if the slots are all alike. Slots of several shapes make it a bin-packing problem, so two
quick passes are followed by a search with a limit on its steps.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from runtime.head.scheduling._capacity import Room, units_of
from runtime.model._gangs import GangShape
from runtime.model._needs import Grant, ResourceShape

_SEARCH_STEPS = 2000
_MOST_SLOTS_SEARCHED = 64

_Preference = Literal["spread", "pack", "in order", "tightest"]


def arrange(
    gang: GangShape, rooms: Mapping[str, Room], *, beside: Iterable[str] = (), in_order: bool = False
) -> list[Grant] | None:
    """Return a grant for each slot, or None if they do not all fit. `rooms` is not changed.

    Earlier rooms are preferred. With `in_order`, that matters more than spreading or packing does. `beside`
    has the node of each slot that the gang already holds.
    """
    present = Counter(beside)
    if gang.total.labels:
        rooms = {id: room for id, room in rooms.items() if room.has_labels(gang.total)}
    if present and gang.placement == "separate":
        rooms = {id: room for id, room in rooms.items() if id not in present}
    if gang.placement == "together":
        total = units_of(gang.total.resources).items()
        large = (id for id, room in rooms.items() if all(room.free.get(name, 0) >= n for name, n in total))
        found = (_fill(gang, {id: rooms[id]}, present, "in order") for id in large)
        return next(filter(None, found), None)
    if not _could_fit(gang, rooms):
        return None
    preference: _Preference = "in order" if in_order else "pack" if gang.placement == "pack" else "spread"
    return (
        _fill(gang, rooms, present, preference)
        or _fill(gang, rooms, present, "tightest")
        or _search(gang, rooms)
    )


def difficulty(shape: ResourceShape) -> tuple[object, ...]:
    """Rank a shape, so that the work with the fewest options is packed first and the rest fills the gaps."""
    amounts = dict(shape.resources)
    return amounts.get("GPU", 0), len(shape.labels), len(amounts), shape.resources, shape.labels


def _could_fit(gang: GangShape, rooms: Mapping[str, Room]) -> bool:
    """Whether there is room in total, and for the slots of each shape if the others are left out."""
    for name, units in units_of(gang.total.resources).items():
        if sum(max(0, room.free.get(name, 0)) for room in rooms.values()) < units:
            return False
    if gang.placement == "separate" and len(rooms) < len(gang.slots):
        return False
    for shape, indexes in gang.kinds.items():
        needed, most = units_of(shape.resources), 1 if gang.placement == "separate" else len(indexes)
        if sum(room.how_many(needed, most) for room in rooms.values()) < len(indexes):
            return False
    return True


def _fill(
    gang: GangShape, rooms: Mapping[str, Room], present: Counter[str], preference: _Preference
) -> list[Grant] | None:
    """Give each slot in turn the room that `preference` likes best, and never go back on a choice."""
    rooms, present, grants = dict(rooms), present.copy(), {}

    def rank(id: str, units: dict[str, int], left: int) -> tuple[int, ...]:
        wastes_gpus = bool(rooms[id].gpus) and "GPU" not in units
        if preference == "spread":
            return wastes_gpus, present[id]
        if preference == "pack":
            return not present[id], wastes_gpus, -rooms[id].how_many(units, left)
        return (
            (rooms[id].how_many(units, len(gang.slots)),) if preference == "tightest" else (not present[id],)
        )

    for shape in sorted(gang.kinds, key=difficulty, reverse=True):
        units, indexes = units_of(shape.resources), gang.kinds[shape]
        best = [(rank(id, units, len(indexes)), position, id) for position, id in enumerate(rooms)]
        heapq.heapify(best)
        for index in indexes:
            while best and not _accepts(gang, rooms[best[0][2]], units, present[best[0][2]]):
                heapq.heappop(best)
            if not best:
                return None
            _, position, id = best[0]
            rooms[id], gpus = rooms[id].without(units)
            grants[index] = _grant(shape, id, gpus)
            present[id] += 1
            heapq.heapreplace(best, (rank(id, units, len(indexes)), position, id))
    return [grants[index] for index in range(len(gang.slots))]


def _search(gang: GangShape, rooms: Mapping[str, Room]) -> list[Grant] | None:
    """Try the arrangements one by one, until one works or the steps are used up."""
    if len(gang.slots) > _MOST_SLOTS_SEARCHED:
        return None
    order = sorted(range(len(gang.slots)), key=lambda index: difficulty(gang.slots[index]), reverse=True)
    rooms, present, grants = dict(rooms), Counter[str](), {}
    steps: Iterator[int] = iter(range(_SEARCH_STEPS))

    def place_from(depth: int) -> bool:
        if depth == len(order):
            return True
        shape = gang.slots[order[depth]]
        units, tried = units_of(shape.resources), list[Room]()
        for (id, room), _ in zip(list(rooms.items()), steps, strict=False):
            if _accepts(gang, room, units, present[id]) and room not in tried:
                tried.append(room)
                rooms[id], gpus = room.without(units)
                grants[order[depth]] = _grant(shape, id, gpus)
                present[id] += 1
                if place_from(depth + 1):
                    return True
                rooms[id] = room
                present[id] -= 1
        return False

    return [grants[index] for index in range(len(order))] if place_from(0) else None


def _accepts(gang: GangShape, room: Room, units: dict[str, int], slots_there: int) -> bool:
    return not (slots_there and gang.placement == "separate") and room.how_many(units, 1) > 0


def _grant(shape: ResourceShape, node: str, gpus: tuple[int, ...]) -> Grant:
    return Grant(node, gpus, dict(shape.resources).get("CPU", 0.0))
