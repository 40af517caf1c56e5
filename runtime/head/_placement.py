"""Which node each piece of work goes to. No I/O and no clock."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TypeAlias

from runtime._resources import SMALLEST_AMOUNT, Resources

# In whole multiples of the smallest amount, so that fractions add up exactly.
Shape: TypeAlias = tuple[tuple[str, int], ...]


@dataclass
class _Node:
    total: Counter[str] = field(default_factory=Counter)
    used: Counter[str] = field(default_factory=Counter)
    groups: Counter[str | None] = field(default_factory=Counter)
    open: bool = False

    def has_room(self, shape: Shape) -> bool:
        return self.open and all(self.used[name] + amount <= self.total[name] for name, amount in shape)


@dataclass(frozen=True)
class _Request:
    shape: Shape
    group: str | None


class Placement:
    """Methods that can make room return the keys that have just been placed."""

    def __init__(self) -> None:
        self.placed: dict[str, str] = {}
        """The node of each key that has one."""
        self._nodes: dict[str, _Node] = {}
        self._requests: dict[str, _Request] = {}
        self._waiting: dict[Shape, dict[str, None]] = {}

    def open_node(self, id: str, resources: Resources) -> list[str]:
        node = self._nodes.setdefault(id, _Node())
        node.total, node.open = Counter(dict(_shape_of(resources))), True
        return self._place_waiting()

    def close_node(self, id: str) -> None:
        if id in self._nodes:
            self._nodes[id].open = False
            self._forget_if_unused(id)

    def request(self, key: str, resources: Resources, group: str | None) -> list[str]:
        """Members of a group are spread over the nodes; so is everything else, as a second concern."""
        self._requests[key] = request = _Request(_shape_of(resources), group)
        self._waiting.setdefault(request.shape, {})[key] = None
        return self._place_waiting()

    def claim(self, key: str, resources: Resources, group: str | None, node: str) -> None:
        """Count work that is already on a node, which need not have reported yet."""
        self._requests[key] = _Request(_shape_of(resources), group)
        self._nodes.setdefault(node, _Node())
        self._put(key, node)

    def release(self, key: str) -> list[str]:
        request = self._requests.pop(key, None)
        if request is None:
            return []
        id = self.placed.pop(key, None)
        if id is None:
            self._stop_waiting(key, request.shape)
            return []
        self._nodes[id].used -= Counter(dict(request.shape))
        self._nodes[id].groups -= Counter([request.group])
        self._forget_if_unused(id)
        return self._place_waiting()

    def totals(self) -> list[Resources]:
        return [_resources_of(tuple(node.total.items())) for node in self._nodes.values() if node.open]

    def usage(self) -> dict[str, Resources]:
        return {id: _resources_of(tuple(node.used.items())) for id, node in self._nodes.items()}

    def demands(self) -> list[tuple[Resources, int]]:
        return [(_resources_of(shape), len(keys)) for shape, keys in self._waiting.items()]

    def _place_waiting(self) -> list[str]:
        placed = []
        for shape in list(self._waiting):
            while shape in self._waiting and (key := self._place_first(shape)) is not None:
                placed.append(key)
        return placed

    def _place_first(self, shape: Shape) -> str | None:
        key = next(iter(self._waiting[shape]))
        group = self._requests[key].group
        crowding = {
            id: (node.groups[group] if group else 0, node.groups.total())
            for id, node in self._nodes.items()
            if node.has_room(shape)
        }
        if not crowding:
            return None
        self._stop_waiting(key, shape)
        self._put(key, min(crowding, key=crowding.__getitem__))
        return key

    def _put(self, key: str, id: str) -> None:
        request = self._requests[key]
        self.placed[key] = id
        self._nodes[id].used.update(dict(request.shape))
        self._nodes[id].groups[request.group] += 1

    def _stop_waiting(self, key: str, shape: Shape) -> None:
        del self._waiting[shape][key]
        if not self._waiting[shape]:
            del self._waiting[shape]

    def _forget_if_unused(self, id: str) -> None:
        if not self._nodes[id].open and not self._nodes[id].groups:
            del self._nodes[id]


def _shape_of(resources: Resources) -> Shape:
    return tuple(sorted((name, round(amount / SMALLEST_AMOUNT)) for name, amount in resources.items()))


def _resources_of(shape: Shape) -> Resources:
    return {name: round(amount * SMALLEST_AMOUNT, 4) for name, amount in shape}
