"""This process's counts and timings. They are plain numbers, which a runtime reads when it is scraped."""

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
"""Stands for every label of the series that come after the first `MAX_SERIES`."""

MetricSeries: TypeAlias = tuple[str, ...]
"""What is measured, then the values of its labels."""


class Timing:
    """How long some kind of work took, and how each piece of it ended."""

    __slots__ = ("buckets", "outcomes", "seconds")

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
        """`read` gives a level, for as long as the caller keeps what this returns."""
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
    """Actors of one class that have no name share their series, since ids come and go without end."""
    return label.removesuffix(f"({id[:6]})")


def is_framework_code(definition: object) -> bool:
    """Whether a class or function is ours. Their heartbeats and long polls would drown the user's calls."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] in ("actors", "runtime")
