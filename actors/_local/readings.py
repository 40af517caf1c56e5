"""A process's metrics at one moment: ours, and the user's own from prometheus_client."""

import itertools
import logging
import os
import sys
from collections import defaultdict
from dataclasses import field
from typing import Any, TypeAlias

from actors._base.class_names import printable
from actors._base.meters import MAX_SERIES, MetricSeries, metered_name, meters
from actors._base.quick_dataclass import dataclass
from actors._base.tracebacks import is_framework_code
from actors._local.host import ActorHost

logger = logging.getLogger("actors")

MetricValues: TypeAlias = dict[MetricSeries, list[float]]

USER_METRIC_PREFIX = "user "
"""Marks a series as one of the user's own. Such a series is: this prefix and the name, the type, the help
text, its samples' names on separate lines, and then each label's name and value."""
OUTCOMES_SUFFIX = " outcomes"
"""Follows a timing's name in the series that counts one outcome. The outcome is the last label."""

_ADDITIVE_TYPES = ("counter", "histogram", "summary")
_ORIGIN = os.urandom(8).hex()
_numbers = itertools.count(1)


@dataclass(frozen=True)
class MetricsReading:
    totals: MetricValues = field(default_factory=dict)
    """Totals since the process began. A timing's values are its count, its seconds and its buckets."""
    levels: MetricValues = field(default_factory=dict)
    has_users: bool = False
    process: str = field(default_factory=lambda: f"{_ORIGIN}-{os.getpid()}")
    number: int = field(default_factory=lambda: next(_numbers))
    """Rises with each reading that the process takes."""


def read_metrics(host: ActorHost, owner: tuple[str, str] | None) -> MetricsReading:
    """Read this process's metrics. The user's own are included only with an `owner`: a name and an id."""
    reading = MetricsReading(has_users=owner is not None)
    totals, levels = reading.totals, reading.levels
    for (name, *labels), timing in list(meters.timings.items()):
        totals[(name, *labels)] = [float(sum(timing.buckets)), timing.seconds, *map(float, timing.buckets)]
        # Export the usual outcomes from zero, or Prometheus's `rate` would miss the first error.
        usual: dict[str | int, int] = {500: 0, 503: 0} if name == "ingress" else {"ok": 0, "error": 0}
        for outcome, count in (usual | timing.outcomes).items():
            totals[(name + OUTCOMES_SUFFIX, *labels, str(outcome))] = [float(count)]
    totals.update((series, [float(count)]) for series, count in list(meters.counts.items()))
    for read, series in list(meters.gauges.items()):
        add_metric_values(levels, series, [float(read())])
    for actor in host.running_actors.values():
        if not is_framework_code(actor.interface.cls):
            name = metered_name(actor.label, actor.id)
            running = sum(request.started for request in actor.mailbox.unanswered)
            add_metric_values(levels, ("running", name), [float(running)])
            add_metric_values(levels, ("waiting", name), [float(len(actor.mailbox.unanswered) - running)])
    # If the user has not imported the library, they have no metrics.
    if owner is not None and hasattr(library := sys.modules.get("prometheus_client"), "REGISTRY"):
        try:
            _read_users(library, reading, *owner)
        except Exception:
            logger.exception("a metrics collector failed, so it and those after it are left out")
    return reading


def add_metric_values(values: MetricValues, series: MetricSeries, more: list[float]) -> None:
    known = values.get(series)
    values[series] = more if known is None else [a + b for a, b in zip(known, more, strict=True)]


def _read_users(library: Any, reading: MetricsReading, owner: str, id: str) -> None:
    built_in = (library.PROCESS_COLLECTOR, library.PLATFORM_COLLECTOR, library.GC_COLLECTOR)
    unwanted = {family.name for collector in built_in for family in collector.collect()}
    for family in library.REGISTRY.collect():
        if family.name in unwanted:
            continue
        # Counts can be summed over replicas and restarts. Gauges cannot, so each keeps its actor's id.
        is_additive = family.type in _ADDITIVE_TYPES
        own_labels = {"actor": owner} if is_additive else {"actor": owner, "actor_id": id[:6]}
        values = reading.totals if is_additive else reading.levels
        groups = _group_samples(family, own_labels)
        for labels, samples in itertools.islice(groups.items(), MAX_SERIES):
            names = sorted(samples, key=lambda name: not name.endswith("_count"))
            head = USER_METRIC_PREFIX + family.name, family.type, family.documentation, "\n".join(names)
            values[tuple(map(printable, (*head, *labels)))] = [samples[name] for name in names]
        if len(groups) > MAX_SERIES:
            reading.levels["dropped", printable(family.name)] = [float(len(groups) - MAX_SERIES)]


def _group_samples(family: Any, own_labels: dict[str, str]) -> dict[MetricSeries, dict[str, float]]:
    """Group samples by their labels, so that a histogram's buckets are kept or dropped together."""
    groups: defaultdict[MetricSeries, dict[str, float]] = defaultdict(dict)
    for sample in family.samples:
        if sample.name == f"{family.name}_created":
            continue
        labels = {
            f"exported_{name}" if name in own_labels else name: str(value)
            for name, value in sample.labels.items()
        }
        bound = labels.pop("le", None) if family.type == "histogram" else None
        key = tuple(itertools.chain.from_iterable(sorted((labels | own_labels).items())))
        groups[key][sample.name if bound is None else f"{sample.name}\t{bound}"] = float(sample.value)
    return groups
