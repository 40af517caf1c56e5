"""Each deployment's traffic over the last half hour, for the charts. No I/O and no clock."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from actors.wire import TIMING_BUCKET_SECONDS
from runtime.head.observe._collector import Traffic

_SECONDS_KEPT = 30 * 60


@dataclass(frozen=True, slots=True)
class Point:
    time: float
    rate: float
    error_rate: float
    p50: float | None
    p99: float | None
    queued: int
    ongoing: int


def quantile(buckets: Sequence[int], fraction: float) -> float | None:
    """Estimate a quantile, assuming that the calls in each bucket are spread evenly over it."""
    rank = fraction * sum(buckets)
    for count, low, high in zip(buckets, (0.0, *TIMING_BUCKET_SECONDS), TIMING_BUCKET_SECONDS, strict=False):
        if 0 < rank <= count:
            return round(low + (high - low) * rank / count, 6)
        rank -= count
    return TIMING_BUCKET_SECONDS[-1] if rank > 0 else None


class History:
    def __init__(self) -> None:
        self.points: dict[str, deque[Point]] = {}
        self._totals: Mapping[str, Traffic] = {}
        self._time = 0.0

    def add(self, totals: Mapping[str, Traffic], time: float) -> None:
        self.points = {name: self.points.get(name) or deque() for name in totals}
        seconds = time - self._time
        for name, new in totals.items():
            old = self._totals.get(name)
            # The totals restart from zero when the collector restarts, and the clock may be set back.
            if old is not None and old.requests <= new.requests and seconds > 0:
                buckets = [max(0, now - before) for now, before in zip(new.buckets, old.buckets, strict=True)]
                point = Point(
                    time=round(time, 1),
                    rate=round((new.requests - old.requests) / seconds, 2),
                    error_rate=round(max(0, new.errors - old.errors) / seconds, 2),
                    p50=quantile(buckets, 0.5),
                    p99=quantile(buckets, 0.99),
                    queued=new.queued,
                    ongoing=new.ongoing,
                )
                (points := self.points[name]).append(point)
                while not 0 <= point.time - points[0].time <= _SECONDS_KEPT:
                    points.popleft()
        self._totals, self._time = totals, time
