"""The metrics' names, and their text for Prometheus. The head imports this at its first scrape."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.utils import floatToGoString

from actors import Cause, Stopped
from actors.wire import OUTCOMES_SUFFIX, TIMING_BUCKET_SECONDS, USER_METRIC_PREFIX, MetricSeries, MetricValues
from runtime.daemon._metric_totals import is_users
from runtime.model._status import Status


class Definition(NamedTuple):
    name: str
    type: str
    labels: str
    help: str


# Each row maps the kind of a series to the name, labels and help of its metric.
_COUNTERS = {
    f"calls{OUTCOMES_SUFFIX}": ("calls", "actor method outcome", "Calls, tells and streams that ended."),
    "retries": ("retries", "actor error", "Attempts that failed and were made again."),
    "failures": ("call_failures", "actor error", "Calls that got no answer from a handler."),
    "deaths": ("deaths", "actor cause", "Incarnations that ended unasked."),
    "restarts": ("restarts", "actor", "Incarnations after the first."),
    f"tasks{OUTCOMES_SUFFIX}": ("tasks", "function outcome", "Tasks that ended."),
    f"ingress{OUTCOMES_SUFFIX}": ("ingress_requests", "deployment protocol status", "Requests from outside."),
    f"requests{OUTCOMES_SUFFIX}": ("requests", "deployment version protocol outcome", "What callers saw."),
    f"env_builds{OUTCOMES_SUFFIX}": ("env_builds", "outcome", "Environments built."),
    "env_requests": ("env_requests", "cache", "Environments asked for."),
    "env_evictions": ("env_evictions", "", "Environments removed from a node's cache."),
}
_HISTOGRAMS = {
    "calls": ("call_seconds", "actor method", "From a call's arrival in a mailbox to its answer."),
    "tasks": ("task_seconds", "function", "How long tasks ran."),
    "ingress": ("ingress_request_seconds", "deployment protocol", "From a request to its reply's end."),
    "requests": ("request_seconds", "deployment version protocol", "Callers' latency, queues included."),
    "env_builds": ("env_build_seconds", "", "How long environments took to build."),
}
_GAUGES = {
    "waiting": ("mailbox_depth", "actor", "Calls that have arrived and not started."),
    "running": ("running_calls", "actor", "Calls that have started and not ended."),
    "queued": ("queued_requests", "deployment", "Requests that wait for a replica with room."),
    "keys": ("resident_keys", "deployment", "Keys of a keyed deployment that are in memory."),
    "replicas": ("replicas", "deployment state", "Replicas."),
    "target": ("target_replicas", "deployment", "How many replicas a deployment should have."),
    "nodes": ("nodes", "state", "Nodes."),
    "resources": ("node_resources", "node resource", "What a node offers."),
    "used": ("node_resources_used", "node resource", "What is reserved on a node."),
    "workers": ("workers", "node", "Worker processes."),
    "demands": ("demands", "verdict", "Actors and tasks that wait for a place."),
    "unanswering": ("unanswering_workers", "actor", "Workers that did not answer this scrape."),
    "unanswering nodes": ("unanswering_nodes", "node", "1 for a node that did not answer this scrape."),
    "dropped": ("dropped_series", "metric", "Series of users' own metrics that are over the limit."),
}
DEFINITIONS = {
    kind: Definition(f"actors_{name}", type, labels, help)
    for type, rows in (("counter", _COUNTERS), ("histogram", _HISTOGRAMS), ("gauge", _GAUGES))
    for kind, (name, labels, help) in rows.items()
}
_BOUNDS = [*map(floatToGoString, TIMING_BUCKET_SECONDS), "+Inf"]
_SUFFIXES = {
    "counter": ["_total"],
    "histogram": ["_bucket", "_count", "_sum"],
    "summary": ["_count", "_sum"],
    "info": ["_info"],
}

_Sample = tuple[str, dict[str, str], float]
_SampleKey = tuple[str, tuple[tuple[str, str], ...]]


def render(totals: MetricValues, levels: MetricValues, status: Status) -> str:
    families = _Families()
    everything = _zeros(levels, status) | totals | levels | _levels_of(status)
    # The runtime's metrics go first, so that they keep their names whatever users call theirs.
    for series in sorted(everything, key=lambda series: (is_users(series), series)):
        if is_users(series):
            samples = _users_samples(series, everything[series])
            families.add(series[0].removeprefix(USER_METRIC_PREFIX), series[1], series[2], samples)
        elif (definition := DEFINITIONS.get(series[0])) is not None:
            samples = _own_samples(definition, series, everything[series])
            families.add(definition.name, definition.type, definition.help, samples)
    return generate_latest(families).decode()


class _Families:
    """Merges repeated samples and drops clashing names. Either would make Prometheus refuse the scrape."""

    def __init__(self) -> None:
        self._metrics: dict[str, Metric] = {}
        self._owners: dict[str, str] = {}
        self._values: defaultdict[str, dict[_SampleKey, float]] = defaultdict(dict)
        self._dropped: defaultdict[str, int] = defaultdict(int)

    def add(self, name: str, type: str, help: str, samples: Iterable[_Sample]) -> None:
        names = [name + suffix for suffix in ("", *_SUFFIXES.get(type, ()))]
        if name not in self._metrics and not any(each in self._owners for each in names):
            self._metrics[name] = Metric(name, help, type)
            self._owners.update(dict.fromkeys(names, name))
        if name not in self._metrics or self._metrics[name].type != type:
            self._dropped[name] += 1
            return
        values = self._values[name]
        for sample, labels, value in samples:
            key = sample, tuple(sorted(labels.items()))
            values[key] = values.get(key, 0.0) + value

    def collect(self) -> Iterator[Metric]:
        dropped = DEFINITIONS["dropped"]
        for name, count in list(self._dropped.items()):
            self.add(dropped.name, dropped.type, dropped.help, [(dropped.name, {"metric": name}, count)])
        for name, metric in self._metrics.items():
            for (sample, labels), value in self._values[name].items():
                metric.add_sample(sample, dict(labels), value)
            yield metric


def _own_samples(definition: Definition, series: MetricSeries, values: list[float]) -> Iterator[_Sample]:
    name, labels = definition.name, dict(zip(definition.labels.split(), series[1:], strict=False))
    if definition.type == "histogram":
        for bound, count in zip(_BOUNDS, itertools.accumulate(values[2:]), strict=True):
            yield f"{name}_bucket", labels | {"le": bound}, count
        yield f"{name}_count", labels, values[0]
        yield f"{name}_sum", labels, values[1]
    else:
        yield f"{name}_total" if definition.type == "counter" else name, labels, values[0]


def _users_samples(series: MetricSeries, values: list[float]) -> Iterator[_Sample]:
    labels = dict(zip(series[4::2], series[5::2], strict=True))
    for line, value in zip(series[3].split("\n"), values, strict=False):
        name, _, bound = line.partition("\t")
        yield name, labels | {"le": bound} if bound else labels, value


def _zeros(levels: MetricValues, status: Status) -> MetricValues:
    """Start rare counters at zero, because Prometheus's `rate` misses the first value of a series."""
    deployments = {each.name for each in status.deployments}
    causes = [cause.__name__ for cause in get_args(Cause) if cause is not Stopped]
    others = {series[1] for series in levels if series[0] == "unanswering"} - deployments
    deaths: MetricValues = {("deaths", name, cause): [0.0] for name in deployments for cause in causes}
    return deaths | {("restarts", name): [0.0] for name in others}


def _levels_of(status: Status) -> MetricValues:
    levels: MetricValues = {}
    for state in ("alive", "draining", "dead"):
        levels["nodes", state] = [sum(node.state == state for node in status.nodes)]
    levels["nodes", "pending"] = [len(status.pending_nodes)]
    for node in status.nodes:
        for resource, amount in node.resources.items() if node.state != "dead" else ():
            levels["resources", node.id, resource] = [amount]
            levels["used", node.id, resource] = [node.used.get(resource, 0.0)]
    for verdict in {each.verdict for each in status.demands}:
        levels["demands", verdict] = [sum(each.count for each in status.demands if each.verdict == verdict)]
    for deployment in status.deployments:
        levels["target", deployment.name] = [deployment.target]
        for state in ("starting", "running", "draining"):
            levels["replicas", deployment.name, state] = [sum(r.state == state for r in deployment.replicas)]
    return levels
