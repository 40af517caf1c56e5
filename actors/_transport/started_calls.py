"""A table of which calls have started. After a process dies, it proves which calls never ran there."""

import functools
import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Self

from actors._base.causes import Cause
from actors._base.quick_dataclass import dataclass

_SLOTS = 2048
_SET_ASIDE_START = 1 + 2 * _SLOTS
_SET_ASIDE_SLOTS = 2048
STARTED_CALLS_BYTES = 8 * (_SET_ASIDE_START + 2 * _SET_ASIDE_SLOTS)


@functools.lru_cache(maxsize=256)
def started_calls_key(link: str, actor_id: str) -> int:
    """The non-zero key for one link's calls to one actor. Both ends of the link compute the same one."""
    return int.from_bytes(hashlib.blake2b(f"{link}/{actor_id}".encode(), digest_size=7).digest()) + 1


def link_key(link: str) -> int:
    return started_calls_key(link, "")


class StartedCalls:
    """For each link and actor, the highest call id that has started.

    The table is an overflow flag followed by pairs of key and id. More such pairs then list the calls that
    have not started although later ones may have. A worker keeps the table in memory that it shares with its
    node agent, which reads it after the worker has died.
    """

    def __init__(self, memory: memoryview | None = None) -> None:
        memory = memoryview(bytearray(STARTED_CALLS_BYTES)) if memory is None else memory
        self.memory = memory[:STARTED_CALLS_BYTES]
        self._words = self.memory.cast("Q")
        self._slots: OrderedDict[tuple[str, str], int] = OrderedDict()
        self._set_aside_end = _SET_ASIDE_START
        self._free: list[int] = []

    def set_aside(self, link: str, actor_id: str, call_id: int) -> Callable[[], None] | None:
        """List a call as not started, and return what takes it off the list. Return None if that is full."""
        if self._free:
            slot = self._free.pop()
        elif (slot := self._set_aside_end) < len(self._words):
            self._set_aside_end += 2
        else:
            return None
        self._words[slot + 1] = call_id
        self._words[slot] = started_calls_key(link, actor_id)
        return functools.partial(self._take_back, slot)

    def _take_back(self, slot: int) -> None:
        self._words[slot] = 0
        self._free.append(slot)

    def started(self, link: str, actor_id: str, call_id: int, newest_received: int) -> None:
        words = self._words
        slot = self._slots.get((link, actor_id))
        if slot is None:
            slot = self._claim(link, actor_id, newest_received)
        if words[slot] < call_id:
            words[slot] = call_id

    def _claim(self, link: str, actor_id: str, newest_received: int) -> int:
        words = self._words
        if len(self._slots) < _SLOTS:
            slot = 2 + 2 * len(self._slots)
        else:
            words[0] = 1
            _, slot = self._slots.popitem(last=False)
            # The process may be killed between any two writes. Clear the key first, so that the table never
            # claims that a started call did not start.
            words[slot - 1] = 0
            # This key may itself have been evicted earlier, so assume that every call so far has started.
            words[slot] = newest_received
        words[slot - 1] = started_calls_key(link, actor_id)
        self._slots[link, actor_id] = slot
        return slot


@dataclass(frozen=True)
class StartedCallsSnapshot:
    """A copy of a `StartedCalls` table. Unless it is `complete`, a missing key proves nothing."""

    highest: dict[int, int]
    complete: bool = False
    set_aside: frozenset[tuple[int, int]] = frozenset()

    @classmethod
    def read(cls, memory: memoryview) -> Self:
        words = memoryview(bytes(memory[:STARTED_CALLS_BYTES])).cast("Q").tolist()
        highest = dict(zip(words[1:_SET_ASIDE_START:2], words[2:_SET_ASIDE_START:2], strict=True))
        highest.pop(0, None)
        keys, ids = words[_SET_ASIDE_START::2], words[_SET_ASIDE_START + 1 :: 2]
        return cls(highest, not words[0], frozenset(itertools.compress(zip(keys, ids, strict=True), keys)))

    def may_include(self, key: int, call_id: int) -> bool:
        if (key, call_id) in self.set_aside:
            return False
        return call_id <= self.highest[key] if key in self.highest else not self.complete


@dataclass(frozen=True)
class DeathNotice:
    """The news that a process is dead. If `started` is None, any call that was sent to it may have run."""

    cause: Cause
    started: StartedCallsSnapshot | None = None
