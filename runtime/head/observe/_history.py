"""One deployment's requests over the last half hour, for the charts. No I/O and no clock.

Time is cut into periods of equal length, and a request is added to the period in which it ended. So a chart
is the same whether or not anybody was looking. Times are in seconds since 1970.
"""

from collections.abc import Iterator
from typing import NamedTuple

from actors.basics import dataclass
from actors.wire import ValueCodec
from runtime.model.serving._counts import Counts

PERIOD_SECONDS = 5
_PERIODS_KEPT = 360
_BY_VERSION = ValueCodec(dict[str, Counts], "period")


@dataclass(frozen=True)
class Point:
    """The `seconds` before `time`."""

    time: float
    seconds: float
    rate: float
    error_rate: float
    p50: float | None
    p99: float | None
    queued: int | None
    """The requests that waited in callers' processes. Like `ongoing`, it is None if it was not sampled."""
    ongoing: int | None


class _Summary(NamedTuple):
    requests: int = 0
    failed: int = 0
    p50: float | None = None
    p99: float | None = None


def oldest_period(now: float) -> int:
    return _period_of(now) - _PERIODS_KEPT


class History:
    def __init__(self, stored: dict[int, bytes] | None = None) -> None:
        self.unsaved: set[int] = set()
        self._periods: dict[int, dict[str, Counts] | bytes] = dict(stored or {})
        """A period that has been saved stays encoded, which takes a tenth of the memory."""
        self._summaries: dict[int, _Summary] = {}
        self._queues: dict[int, tuple[int, int]] = {}

    def add(self, version: str, counts: Counts, when: float) -> None:
        period = _period_of(when)
        self._periods[period] = by_version = self._read(period)
        by_version[version] = by_version.get(version, Counts()) + counts
        self._summaries.pop(period, None)
        self.unsaved.add(period)

    def note_queue(self, queued: int, ongoing: int, now: float) -> None:
        self._queues[_period_of(now)] = queued, ongoing
        if len(self._queues) > _PERIODS_KEPT:
            del self._queues[next(iter(self._queues))]

    def take_unsaved(self, oldest: int) -> dict[int, bytes]:
        """Return the records of the periods that have changed, and forget the periods before `oldest`."""
        for period in [each for each in self._periods if each < oldest]:
            del self._periods[period]
            self._summaries.pop(period, None)
        records = {each: _BY_VERSION.encode(self._read(each)) for each in self.unsaved if each >= oldest}
        self._periods.update(records)
        self.unsaved = set()
        return records

    def since(self, start: float) -> Iterator[tuple[float, str, Counts]]:
        """Yield each version's counts in each period that ends after `start`, with that end."""
        for period in [each for each in self._periods if each >= _period_of(start)]:
            for version, counts in self._read(period).items():
                yield (period + 1) * PERIOD_SECONDS, version, counts

    def points(self, now: float, shift: float = 0.0) -> list[Point]:
        """Return a point for each period, with `shift` added to its time."""
        last = _period_of(now)
        known = [each for each in (*self._periods, *self._queues) if each >= oldest_period(now)]
        if not known:
            return []

        def point(summary: _Summary, end: float, seconds: float, queue: tuple[int, int] | None) -> Point:
            rates = round(summary.requests / seconds, 3), round(summary.failed / seconds, 3)
            queued, ongoing = queue or (None, None)
            time = round(end + shift, 1)
            return Point(time, round(seconds, 3), *rates, summary.p50, summary.p99, queued, ongoing)

        # The chart starts from a period with no requests, so that a first burst shows as a rise.
        points = [
            point(self._summary(each), (each + 1) * PERIOD_SECONDS, PERIOD_SECONDS, self._queues.get(each))
            for each in range(min(*known, last - 1) - 1, last - 1)
        ]
        # The period that is under way may be too short to give a rate, so it is joined to the one before.
        latest = _summarize([*self._read(last - 1).values(), *self._read(last).values()])
        queue = self._queues.get(last) or self._queues.get(last - 1)
        return [*points, point(latest, now, now - (last - 1) * PERIOD_SECONDS, queue)]

    def _read(self, period: int) -> dict[str, Counts]:
        found = self._periods.get(period, {})
        by_version: dict[str, Counts] = _BY_VERSION.decode(found) if isinstance(found, bytes) else found
        return by_version

    def _summary(self, period: int) -> _Summary:
        if period in self._periods and period not in self._summaries:
            self._summaries[period] = _summarize(list(self._read(period).values()))
        return self._summaries.get(period, _Summary())


def _period_of(time: float) -> int:
    return int(time // PERIOD_SECONDS)


def _summarize(parts: list[Counts]) -> _Summary:
    counts = sum(parts, Counts())
    return _Summary(counts.total, counts.server_errors, counts.quantile(0.5), counts.quantile(0.99))
