"""A dictionary with a size limit, and the table of incarnation numbers that is built on it."""

from collections import OrderedDict
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(Generic[K, V]):
    """Keeps only the `limit` most recently stored keys."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[K, V] = OrderedDict()

    def put(self, key: K, value: V) -> V | None:
        """Store `value`, and return the value that was forgotten to make room, if any."""
        self._entries[key] = value
        self._entries.move_to_end(key)
        return self._entries.popitem(last=False)[1] if len(self._entries) > self._limit else None

    def get(self, key: K) -> V | None:
        return self._entries.get(key)

    def discard(self, key: K) -> None:
        self._entries.pop(key, None)

    def values(self) -> list[V]:
        return list(self._entries.values())


class IncarnationsByName:
    """The last incarnation number under each name, so that the numbers keep rising when a name is reused."""

    def __init__(self) -> None:
        self._last: BoundedDict[str, int] = BoundedDict(4096)
        self._highest_forgotten = 0

    def last(self, name: str | None) -> int:
        return 0 if name is None else self._last.get(name) or self._highest_forgotten

    def note(self, name: str | None, incarnation: int) -> None:
        if name is not None:
            self.raise_floor(self._last.put(name, incarnation) or 0)

    def raise_floor(self, incarnation: int) -> None:
        """Note that a name which is not known here may have reached this number."""
        self._highest_forgotten = max(self._highest_forgotten, incarnation)
