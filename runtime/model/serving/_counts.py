"""How a deployment's requests ended and how long they took, as their callers saw it."""

import operator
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


@dataclass(frozen=True)
class Counts:
    """Some requests that have ended. Each is in exactly one of the first three fields."""

    ok: int = 0
    client_errors: int = 0
    server_errors: int = 0
    lost: int = 0
    """How many of `server_errors` were replicas that died or could not be reached."""
    seconds: float = 0.0
    buckets: tuple[int, ...] = (0,) * (len(TIMING_BUCKET_SECONDS) + 1)
    """A histogram of latency, queues included. `TIMING_BUCKET_SECONDS` has the buckets' upper bounds."""
    abandoned: int = 0
    """How many of `client_errors` were callers that left before any answer."""

    @property
    def total(self) -> int:
        return self.ok + self.client_errors + self.server_errors

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.ok + other.ok,
            self.client_errors + other.client_errors,
            self.server_errors + other.server_errors,
            self.lost + other.lost,
            self.seconds + other.seconds,
            tuple(map(operator.add, self.buckets, other.buckets)),
            self.abandoned + other.abandoned,
        )

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(
            self.ok - other.ok,
            self.client_errors - other.client_errors,
            self.server_errors - other.server_errors,
            self.lost - other.lost,
            self.seconds - other.seconds,
            tuple(map(operator.sub, self.buckets, other.buckets)),
            self.abandoned - other.abandoned,
        )

    def quantile(self, fraction: float) -> float | None:
        """Estimate a quantile of latency, assuming that each bucket's requests are spread evenly over it."""
        rank = fraction * sum(self.buckets)
        lows = (0.0, *TIMING_BUCKET_SECONDS)
        for count, low, high in zip(self.buckets, lows, TIMING_BUCKET_SECONDS, strict=False):
            if 0 < rank <= count:
                return round(low + (high - low) * rank / count, 6)
            rank -= count
        return TIMING_BUCKET_SECONDS[-1] if rank > 0 else None


def outcome_of_status(status: int) -> Outcome:
    return "ok" if status < 400 else "client_error" if status < 500 else "server_error"
