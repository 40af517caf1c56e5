"""Which replica of a multiplexed deployment gets a request for a model. No I/O and no clock.

A request goes to a replica that holds its model. If none does, routers agree on one that should load it.
When requests have been waiting at the holders for as long as a load takes, another replica loads it too.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from runtime.client.serving._choice import Candidate, has_room, owner_of
from runtime.services._serving import HeldModels

_EXPECTED_SECONDS = 2.0
_SHORT_SECONDS = 0.1
"""Waiting for less than this is no reason to load a model, and a lull this short does not end the waiting."""


class ModelsView:
    """What one router knows of the models of one replica."""

    def __init__(self) -> None:
        self.held: dict[str, float | None] = {}
        self.capacity = 0
        self.last_load = 0.0
        self._expected: OrderedDict[str, float] = OrderedDict()
        """When each key that the replica has not yet reported was last sent there."""
        self._busy_since: float | None = None
        self._free_since = math.inf

    def update(self, report: HeldModels) -> None:
        held = {key.decode(errors="surrogatepass"): seconds for key, seconds in report.held.items()}
        if any(seconds is not None and self.held.get(key) is None for key, seconds in held.items()):
            self._busy_since = None  # Requests that waited for a load do not show that a key is hot.
        self.held, self.capacity, self.last_load = held, report.capacity, report.last_load
        for key in held:
            self._expected.pop(key, None)

    def has(self, key: str, now: float) -> bool:
        return key in self.held or now - self._expected.get(key, -math.inf) < _EXPECTED_SECONDS

    def expect(self, key: str, now: float) -> None:
        if key not in self.held:
            self._expected[key] = now
            self._expected.move_to_end(key)

    def count_expected(self, now: float) -> int:
        while self._expected and now - next(iter(self._expected.values())) >= _EXPECTED_SECONDS:
            self._expected.popitem(last=False)
        return len(self._expected)

    def note_free(self, now: float) -> None:
        self._free_since = min(self._free_since, now)

    def note_busy(self, now: float) -> float:
        """Note that a request found no free turn, and return for how long that has been happening."""
        if self._busy_since is None or now - self._free_since > _SHORT_SECONDS:
            self._busy_since = now
        self._free_since = math.inf
        return now - self._busy_since


class Holder(Candidate, Protocol):
    models: ModelsView

    def has_free_turn(self) -> bool:
        """Whether a request would start at once."""


H = TypeVar("H", bound=Holder)


class ModelChooser(Generic[H]):
    """Chooses among fixed replicas. `newest` are those of the latest version, so that no key goes back."""

    def __init__(self, replicas: Sequence[H], newest: Sequence[H], has_heard_all: bool) -> None:
        self._replicas = replicas
        self._newest = newest
        self._has_heard_all = has_heard_all

    def choose(self, key: str, now: float) -> H | None:
        """Return a replica with room, or None if the request has to wait."""
        holders = [each for each in self._newest if each.models.has(key, now)]
        if not holders and len(self._newest) < len(self._replicas):
            holders = [each for each in self._replicas if each.models.has(key, now)]
        if holders:
            chosen = self._among_holders(key, holders, now)
        elif self._has_heard_all:
            chosen = _best_to_load(key, [each for each in self._newest if has_room(each)], now)
        else:
            return None
        if chosen is not None:
            chosen.models.expect(key, now)
        return chosen

    def _among_holders(self, key: str, holders: list[H], now: float) -> H | None:
        holders.sort(key=lambda each: (each.models.held.get(key) is None, each.load()))
        best = holders[0]
        load_seconds = best.models.held.get(key)
        if best.has_free_turn():
            best.models.note_free(now)
        elif load_seconds is not None:
            waited = min(each.models.note_busy(now) for each in holders)
            is_loading = holders[-1].models.held.get(key) is None
            if waited >= max(load_seconds, _SHORT_SECONDS) and not is_loading:
                # If every replica is busy, more copies would only push out other models.
                free = [each for each in self._newest if each.has_free_turn()]
                if (another := _best_to_load(key, free, now)) is not None:
                    return another
        return next(filter(has_room, holders), None)


def _best_to_load(key: str, replicas: list[H], now: float) -> H | None:
    """Prefer a replica that need not drop a model, and break ties by the key's hash so that routers agree.

    Full replicas take turns, or the models in use could crowd one replica while another keeps stale ones.
    """

    def cost(replica: H) -> tuple[int, int, float]:
        models = replica.models
        expected = models.count_expected(now)
        if len(models.held) + expected < models.capacity:
            return 0, 0, 0
        return 1 if len(models.held) < models.capacity else 2, expected, models.last_load

    costs = [cost(each) for each in replicas]
    least = min(costs, default=None)
    return owner_of(key, [replica for replica, each in zip(replicas, costs, strict=True) if each == least])
