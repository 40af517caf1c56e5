"""Each deployment's traffic over the last half hour, for the charts. No I/O and no clock."""

from collections import deque
from collections.abc import Mapping

from actors.basics import dataclass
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
            # The totals restart from zero when a name is deployed anew, and the clock may be set back.
            if old is not None and old.ended.total <= new.ended.total and seconds > 0:
                ended = new.ended - old.ended
                point = Point(
                    time=round(time, 1),
                    rate=round(ended.total / seconds, 2),
                    error_rate=round(max(0, ended.server_errors) / seconds, 2),
                    p50=ended.quantile(0.5),
                    p99=ended.quantile(0.99),
                    queued=new.queued,
                    ongoing=new.ongoing,
                )
                (points := self.points[name]).append(point)
                while not 0 <= point.time - points[0].time <= _SECONDS_KEPT:
                    points.popleft()
        self._totals, self._time = totals, time
