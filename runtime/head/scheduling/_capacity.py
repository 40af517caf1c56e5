"""The resources of one node, and how much of them is in use."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from actors.basics import dataclass
from runtime.base._resources import SMALLEST_AMOUNT, Resources
from runtime.model._needs import Labels, ResourceShape

_WHOLE = round(1 / SMALLEST_AMOUNT)


@dataclass
class Holding:
    """What one piece of work holds. Amounts are in units of the smallest amount, so they add up exactly."""

    units: dict[str, int]
    gpus: tuple[int, ...]
    group: str | None
    is_lease: bool
    """Whether this is a task lease, which can be asked for back. Anything else may be held for ever."""
    age: int = -1
    """The age of the work's request, or -1 if it came before any that is now waiting."""
    lent: int = 0
    """The CPU that the holder lends out while it waits for other work."""


@dataclass(frozen=True)
class Room:
    """What is free on a node, as a value. Trying out an arrangement of a gang therefore changes no node."""

    free: dict[str, int]
    gpus: tuple[int, ...]
    """What is free of each GPU."""
    labels: Labels

    @classmethod
    def of(cls, resources: Mapping[str, float], labels: Mapping[str, str]) -> "Room":
        """Return the room on an empty node."""
        free = units_of(resources.items())
        return cls(free, (_WHOLE,) * _count_devices(free), dict(labels))

    def has_labels(self, shape: ResourceShape) -> bool:
        return shape.suits(self.labels)

    def how_many(self, units: dict[str, int], most: int) -> int:
        """Return how many such pieces of work fit, up to `most`."""
        for name, each in units.items():
            most = min(most, max(0, self.free.get(name, 0)) // each)
        if wanted := units.get("GPU", 0):
            shares = sum(max(0, free) // min(wanted, _WHOLE) for free in self.gpus)
            most = min(most, shares // max(1, wanted // _WHOLE))
        return most

    def without(self, units: dict[str, int]) -> tuple["Room", tuple[int, ...]]:
        """Return the room that is left by a piece of work that fits, and the GPUs that the work gets."""
        wanted = units.get("GPU", 0)
        chosen = _choose_gpus(self.gpus, wanted) or ()
        free = {name: each - units.get(name, 0) for name, each in self.free.items()}
        gpus = tuple(each - min(wanted, _WHOLE) * (index in chosen) for index, each in enumerate(self.gpus))
        return Room(free, gpus, self.labels), chosen


class Capacity:
    def __init__(self) -> None:
        self.resources: Resources = {}
        self.labels: Labels = {}
        self.open = False
        self.suspect = False
        """Whether the node has fallen silent. It then gets no new work, but is not yet considered lost."""
        self.holdings: dict[str, Holding] = {}
        self.groups: Counter[str | None] = Counter()
        self.lenders = 0
        self._total: dict[str, int] = {}
        self._used: Counter[str] = Counter()
        self._leased: Counter[str] = Counter()
        self._gpu_used: Counter[int] = Counter()
        self._youngest = -1
        self._rooms: dict[tuple[bool, int | None], Room] = {}
        """The answers of `room` since the last change. A waiting gang asks every node at every release."""

    def describe(self, resources: Resources, labels: Labels) -> None:
        self.resources, self.labels = resources, labels
        self._total = units_of(resources.items())
        self._rooms.clear()

    @property
    def used(self) -> Resources:
        return {name: round(units * SMALLEST_AMOUNT, 4) for name, units in self._used.items() if units}

    def find_room(self, shape: ResourceShape, units: dict[str, int]) -> tuple[int, ...] | None:
        """Return the GPUs that the work would get, or None if the work does not fit now."""
        if self.shortfall(units) or not self._is_eligible_for(shape):
            return None
        return _choose_gpus(self._free_gpus(), units["GPU"]) if "GPU" in units else ()

    def room(self, after_tasks: bool = False, younger_than: int | None = None) -> Room:
        """Return what is free now, or would be without the running tasks and the work younger than an age."""
        key = after_tasks, None if younger_than is None or younger_than >= self._youngest else younger_than
        if key not in self._rooms:
            self._rooms[key] = self._work_out_room(*key)
        return self._rooms[key]

    def could_make_room(self, shape: ResourceShape, units: dict[str, int]) -> bool:
        """Whether the work would fit once the tasks on this node have finished."""
        would_fit = all(each <= self._free(name) + self._leased[name] for name, each in units.items())
        return would_fit and any(self._leased[name] for name in units) and self._is_eligible_for(shape)

    def shortfall(self, units: dict[str, int]) -> float:
        return sum(max(0, each - self._free(name)) / each for name, each in units.items())

    def hold(self, key: str, holding: Holding) -> None:
        self.holdings[key] = holding
        self._youngest = max(self._youngest, holding.age)
        self._count(holding, 1)

    def release(self, key: str) -> None:
        self._count(self.holdings.pop(key), -1)

    def set_lending(self, key: str, lending: bool) -> None:
        """Lend CPU, or take it back. Taking it back may overfill the node, as the lender cannot wait."""
        holding = self.holdings[key]
        self._count(holding, -1)
        holding.lent = holding.units.get("CPU", 0) if lending else 0
        self._count(holding, 1)

    def _free(self, name: str) -> int:
        return self._total.get(name, 0) - self._used[name]

    def _work_out_room(self, after_tasks: bool, younger_than: int | None) -> Room:
        free, gpus = {name: self._free(name) for name in self._total}, self._free_gpus()
        for holding in self.holdings.values():
            if holding.is_lease:
                # A task that lends its CPU is waiting for other work, so it may not end by itself.
                is_left_out = after_tasks and not holding.lent
            else:
                is_left_out = younger_than is not None and holding.age > younger_than
            if is_left_out:
                for name, units in holding.units.items():
                    free[name] += units
                for index in holding.gpus:
                    gpus[index] += min(holding.units.get("GPU", 0), _WHOLE)
        return Room(free, tuple(gpus), self.labels)

    def _free_gpus(self) -> list[int]:
        return [_WHOLE - self._gpu_used[index] for index in range(_count_devices(self._total))]

    def _is_eligible_for(self, shape: ResourceShape) -> bool:
        return self.open and not self.suspect and shape.fits(self.resources, self.labels)

    def _count(self, holding: Holding, sign: int) -> None:
        self._rooms.clear()
        for name, units in holding.units.items():
            held = sign * (units - (holding.lent if name == "CPU" else 0))
            self._used[name] += held
            self._leased[name] += held * holding.is_lease
        for index in holding.gpus:
            self._gpu_used[index] += sign * min(holding.units.get("GPU", 0), _WHOLE)
        self.lenders += sign * bool(holding.lent)
        self.groups[holding.group] += sign
        if not self.groups[holding.group]:
            del self.groups[holding.group]


def _count_devices(units: Mapping[str, int]) -> int:
    return -(-units.get("GPU", 0) // _WHOLE)


def _choose_gpus(free: Sequence[int], wanted: int) -> tuple[int, ...] | None:
    """Fill the fullest GPU first, so that fractional requests leave whole GPUs free."""
    share, count = min(wanted, _WHOLE), -(-wanted // _WHOLE)
    with_room = sorted((index for index, each in enumerate(free) if each >= share), key=free.__getitem__)
    return tuple(with_room[:count]) if len(with_room) >= count else None


def units_of(amounts: Iterable[tuple[str, float]]) -> dict[str, int]:
    return {name: round(amount * _WHOLE) for name, amount in amounts}
