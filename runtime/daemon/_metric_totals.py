"""Adding up the counts of processes that come and go, into totals that never fall. No I/O and no clock."""

from collections import Counter
from collections.abc import Container, Iterable

from actors import wire
from actors.basics import dataclass

MAX_SERIES_PER_METRIC = 2000
_SERIES_KEPT_SECONDS = 900.0
"""How long a series outlives the last process that had it."""
_SOURCE_KEPT_SECONDS = 60.0
"""How long an ended process is remembered, in case one of its readings is still on its way."""


@dataclass
class _Source:
    number: int
    totals: wire.MetricValues
    seen: float


class MetricTotals:
    def __init__(self) -> None:
        self.totals: wire.MetricValues = {}
        self._sources: dict[str, _Source] = {}
        self._seen: dict[wire.MetricSeries, float] = {}
        self._sizes: Counter[str] = Counter()
        self._swept = 0.0

    def absorb(self, source: str, reading: wire.MetricsReading, now: float) -> None:
        """Add what is new since the last reading from `source`."""
        before = self._sources.get(source) or _Source(0, {}, now)
        if reading.number <= before.number:
            return
        for series, values in reading.totals.items():
            last = before.totals.get(series)
            if last is None or values[0] < last[0]:
                self._add(series, values, now)
            elif values != last:
                self._add(series, [new - old for new, old in zip(values, last, strict=True)], now)
        unread = {} if reading.has_users else {s: v for s, v in before.totals.items() if is_users(s)}
        self._sources[source] = _Source(reading.number, unread | reading.totals, now)

    def sweep(self, living: Container[str], now: float) -> None:
        """Forget old processes and series, so that only series in use count against the limit."""
        if now < self._swept + _SOURCE_KEPT_SECONDS:
            return
        self._swept = now
        for name, source in list(self._sources.items()):
            if name in living:
                source.seen = now
            for series in source.totals:
                key = series if series in self._seen else _overflow(series)
                if key in self._seen:
                    self._seen[key] = max(self._seen[key], source.seen)
            if now > source.seen + _SOURCE_KEPT_SECONDS:
                del self._sources[name]
        for series in [series for series, seen in self._seen.items() if now > seen + _SERIES_KEPT_SECONDS]:
            del self.totals[series], self._seen[series]
            self._sizes[series[0]] -= 1

    def _add(self, series: wire.MetricSeries, values: list[float], now: float) -> None:
        self._seen[_add_within_limit(self.totals, self._sizes, series, values)] = now


def is_users(series: wire.MetricSeries) -> bool:
    return series[0].startswith(wire.USER_METRIC_PREFIX)


def add_up_levels(readings: Iterable[wire.MetricsReading]) -> wire.MetricValues:
    levels: wire.MetricValues = {}
    sizes: Counter[str] = Counter()
    for reading in readings:
        for series, values in reading.levels.items():
            _add_within_limit(levels, sizes, series, values)
    return levels


def _add_within_limit(
    into: wire.MetricValues, sizes: Counter[str], series: wire.MetricSeries, values: list[float]
) -> wire.MetricSeries:
    """Add `values` to `series`, or to the overflow series if the metric is full. Return the one used."""
    if series not in into and sizes[series[0]] >= MAX_SERIES_PER_METRIC:
        series = _overflow(series)
    sizes[series[0]] += series not in into
    wire.add_metric_values(into, series, values)
    return series


def _overflow(series: wire.MetricSeries) -> wire.MetricSeries:
    other = wire.overflow_series(series)
    if not is_users(series):
        return other
    # Replace only the values of a user's labels, and keep their names and the metric's description.
    return tuple(other[i] if i > 4 and i % 2 else part for i, part in enumerate(series))
