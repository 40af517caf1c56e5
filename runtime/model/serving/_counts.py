"""How a deployment's requests ended and how long they took, as their callers saw it."""

import itertools
import math
from bisect import bisect_left
from dataclasses import field
from typing import Literal, TypeAlias

from actors.basics import dataclass
from actors.wire import TIMING_BUCKET_SECONDS

Outcome: TypeAlias = Literal["ok", "client_error", "server_error", "lost", "abandoned"]
"""A lost request is a server error in which the replica died or could not be reached. An abandoned one is a
client error in which the caller left before any answer."""

NO_VERSION = ""
"""The version under which a request is counted if it reached no replica."""

CountedAs: TypeAlias = tuple[str, str, str]
"""A deployment's name, a version, and a protocol: "handle", "http", "grpc" or "websocket"."""

_WIDEST_BUCKET = 1.05


def _split(low: float, high: float) -> list[float]:
    parts = math.ceil(math.log(high / low, _WIDEST_BUCKET))
    return [*(low * (high / low) ** (part / parts) for part in range(1, parts)), high]


_EDGES = (1e-5, *TIMING_BUCKET_SECONDS, 86_400.0)
LATENCY_BOUNDS = [bound for pair in itertools.pairwise(_EDGES) for bound in _split(*pair)]
"""The upper bounds of the buckets of `Counts.latencies`. One more bucket takes the rest.

Each is at most 5% above the one before, and the metrics' bounds are among them. The head's store holds
positions in this list.
"""


@dataclass(frozen=True)
class Counts:
    """Some requests that have ended. Each is in exactly one of the first three fields."""

    ok: int = 0
    client_errors: int = 0
    server_errors: int = 0
    lost: int = 0
    """How many of `server_errors` were replicas that died or could not be reached."""
    seconds: float = 0.0
    latencies: dict[int, int] = field(default_factory=dict)
    """How many requests are in each bucket of `LATENCY_BOUNDS` that has any. Time in queues is included."""
    abandoned: int = 0
    """How many of `client_errors` were callers that left before any answer."""

    @property
    def total(self) -> int:
        return self.ok + self.client_errors + self.server_errors

    @property
    def buckets(self) -> list[int]:
        """The latencies in the wider buckets of the metrics, whose bounds are `TIMING_BUCKET_SECONDS`."""
        buckets = [0] * (len(TIMING_BUCKET_SECONDS) + 1)
        for bucket, count in self.latencies.items():
            buckets[bisect_left(TIMING_BUCKET_SECONDS, _upper_bound(bucket))] += count
        return buckets

    def __add__(self, other: "Counts") -> "Counts":
        return self._plus(other, 1)

    def __sub__(self, other: "Counts") -> "Counts":
        return self._plus(other, -1)

    def quantile(self, fraction: float) -> float | None:
        """Return the latency that this fraction of the requests did not exceed, to within 2.5%."""
        rank = fraction * sum(self.latencies.values())
        for bucket, count in sorted(self.latencies.items()):
            if (rank := rank - count) <= 0:
                return round(_upper_bound(bucket) / math.sqrt(_WIDEST_BUCKET), 6)
        return None

    def _plus(self, other: "Counts", sign: int) -> "Counts":
        latencies = self.latencies.copy()
        for bucket, count in other.latencies.items():
            if total := latencies.pop(bucket, 0) + sign * count:
                latencies[bucket] = total
        return Counts(
            self.ok + sign * other.ok,
            self.client_errors + sign * other.client_errors,
            self.server_errors + sign * other.server_errors,
            self.lost + sign * other.lost,
            self.seconds + sign * other.seconds,
            latencies,
            self.abandoned + sign * other.abandoned,
        )


@dataclass(frozen=True)
class Report:
    """The requests that ended in one process since its last report."""

    number: int
    counts: dict[CountedAs, Counts]
    age: float = 0.0
    """How many seconds ago the report was made. It waits in its process while the head is down."""


def _upper_bound(bucket: int) -> float:
    return LATENCY_BOUNDS[min(bucket, len(LATENCY_BOUNDS) - 1)]


def outcome_of_status(status: int) -> Outcome:
    return "ok" if status < 400 else "client_error" if status < 500 else "server_error"
