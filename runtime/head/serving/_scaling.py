"""How many replicas the demand on a deployment calls for. No I/O and no clock."""

import math
from collections import deque

from runtime.model.serving._spec import MAX_REPLICAS, Autoscale

REPORT_LIFE_SECONDS = 3.0
"""A router's report of its queue counts for this long, so that a dead router's demand lapses."""
_AVERAGE_OVER_SECONDS = 2.0
_TOLERANCE = 0.1


class ReplicaScaler:
    """Scales up as soon as the average demand rises, and down only to the highest recent need."""

    def __init__(self, count: int, now: float) -> None:
        self._queues: dict[str, tuple[float, int]] = {}
        self._samples: deque[tuple[float, int]] = deque()
        # The needs fall from left to right, so the first is the highest in the window.
        self._needs: deque[tuple[float, int]] = deque([(now, count)])

    def report_queue(self, router: str, queued: int, now: float) -> None:
        self._queues = {id: each for id, each in self._queues.items() if now - each[0] < REPORT_LIFE_SECONDS}
        self._queues[router] = now, queued

    def queued(self, now: float) -> int:
        return sum(queued for time, queued in self._queues.values() if now - time < REPORT_LIFE_SECONDS)

    def observe(self, ongoing: int, any_served: bool, policy: Autoscale, now: float) -> None:
        """Take a sample of the demand. `any_served` covers requests too short to show in a sample."""
        demand = ongoing + self.queued(now)
        self._samples.append((now, demand))
        while now - self._samples[0][0] > _AVERAGE_OVER_SECONDS:
            self._samples.popleft()
        average = sum(each for _, each in self._samples) / len(self._samples)
        ideal = min(average / policy.target, MAX_REPLICAS)
        need = max(math.ceil(ideal - _TOLERANCE), int(any_served or demand > 0))
        while self._needs and self._needs[-1][1] <= need:
            self._needs.pop()
        self._needs.append((now, need))
        while now - self._needs[0][0] > policy.down_after:
            self._needs.popleft()

    def count(self, policy: Autoscale) -> int:
        return min(policy.max, max(policy.min, self._needs[0][1]))
