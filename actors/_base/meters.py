"""This process's counters and timings. They are plain numbers, which `read_metrics` collects on demand."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias
from weakref import WeakKeyDictionary

TIMING_BUCKET_SECONDS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0),
)
"""The upper bounds of a timing's buckets. One more bucket takes the rest."""
MAX_SERIES = 500
OTHER = "(other)"
"""Once there are `MAX_SERIES` series, new ones are merged into one that has this for every label."""

MetricSeries: TypeAlias = tuple[str, ...]
"""The name of what is measured, followed by the values of its labels."""


class Timing:
    """A histogram of how long some kind of work took, with a count of each outcome."""

    def __init__(self) -> None:
        self.buckets = [0] * (len(TIMING_BUCKET_SECONDS) + 1)
        self.outcomes: defaultdict[str | int, int] = defaultdict(int)
        self.seconds = 0.0

    def add(self, seconds: float, outcome: str | int) -> None:
        self.buckets[bisect_left(TIMING_BUCKET_SECONDS, seconds)] += 1
        self.outcomes[outcome] += 1
        self.seconds += seconds


class Meters:
    def __init__(self) -> None:
        self.timings: dict[MetricSeries, Timing] = {}
        self.counts: dict[MetricSeries, int] = {}
        self.gauges: WeakKeyDictionary[Callable[[], float], MetricSeries] = WeakKeyDictionary()

    def gauge(self, read: Callable[[], float], *series: str) -> object:
        """Report `read()` as a gauge, for as long as the caller keeps a reference to the returned object."""
        self.gauges[read] = series
        return read

    def timing(self, *series: str) -> Timing:
        found = self.timings.get(series)
        if found is None:
            key = series if len(self.timings) < MAX_SERIES else overflow_series(series)
            found = self.timings.setdefault(key, Timing())
        return found

    def count(self, *series: str) -> None:
        key = series if series in self.counts or len(self.counts) < MAX_SERIES else overflow_series(series)
        self.counts[key] = self.counts.get(key, 0) + 1


meters = Meters()


def overflow_series(series: MetricSeries) -> MetricSeries:
    return (series[0], *[OTHER] * (len(series) - 1))


def metered_name(label: str, id: str) -> str:
    """An actor's label for metrics. An unnamed actor's id is dropped, to bound the number of series."""
    return label.removesuffix(f"({id[:6]})")
