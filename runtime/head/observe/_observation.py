"""What the dashboard shows beyond the cluster's status. No I/O and no clock."""

from dataclasses import field

from actors.basics import dataclass
from actors.wire import MetricValues
from runtime.head.observe._history import Point
from runtime.head.observe._ledger import RequestLedger
from runtime.model.serving._counts import Counts


@dataclass(frozen=True)
class Requests:
    """Some requests that have ended, as their callers saw them."""

    ok: int = 0
    client_errors: int = 0
    server_errors: int = 0
    abandoned: int = 0
    """How many of `client_errors` were callers that left before any answer."""
    p50: float | None = None
    p99: float | None = None

    @property
    def total(self) -> int:
        return self.ok + self.client_errors + self.server_errors


@dataclass(frozen=True)
class Traffic:
    last_minute: Requests = Requests()
    last_minute_by_version: dict[str, Requests] = field(default_factory=dict)
    by_protocol: dict[str, Requests] = field(default_factory=dict)
    """Every request since the first deploy."""


@dataclass
class Load:
    """What a deployment has in hand."""

    queued: int = 0
    """The requests that wait in callers' processes for a replica with room."""
    ongoing: int = 0
    has_waiting: bool = False
    """Whether any request has yet to start, in a caller's queue or in a replica's mailbox."""
    waiting_seconds: float = 0.0
    """For how long every sample has found such requests."""
    keys: int = 0
    """The keys that are in its replicas' memory."""


@dataclass
class SharedValue:
    id: str
    size: int
    owner: str
    """The id of the process that shared it."""
    owner_node: str
    """That process's node. It is empty for a script."""
    nodes: list[str]
    """The nodes that have a copy."""


@dataclass(frozen=True)
class Sample:
    """What the cluster's processes said of themselves at one moment."""

    loads: dict[str, Load] = field(default_factory=dict)
    shared: list[SharedValue] = field(default_factory=list)
    silent_actors: dict[str, str] = field(default_factory=dict)
    """The label of each actor whose worker did not answer, by the actor's id."""
    silent_nodes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Observation:
    traffic: dict[str, Traffic]
    points: dict[str, list[Point]]
    sample: Sample | None
    """None until the processes have answered, since an old sample could hide a problem."""


def traffic_of(ledger: RequestLedger, name: str, now: float) -> Traffic:
    recent = ledger.last_minute(name, now)
    return Traffic(
        _describe(sum(recent.values(), Counts())),
        {version: _describe(each) for version, each in recent.items()},
        {protocol: _describe(each) for protocol, each in sorted(ledger.by_protocol(name).items())},
    )


def read_sample(levels: MetricValues, deployments: list[str], before: Sample, seconds: float) -> Sample:
    """`before` is the last sample, which was taken `seconds` ago."""
    loads = {name: Load() for name in deployments}
    shared: dict[str, SharedValue] = {}
    silent_actors, silent_nodes = {}, []
    for series, values in levels.items():
        amount = int(values[0])
        match series:
            case "queued", name if name in loads and amount:
                loads[name].queued += amount
                loads[name].has_waiting = True
            case "running" | "waiting" as kind, name if name in loads and amount:
                loads[name].ongoing += amount
                loads[name].has_waiting |= kind == "waiting"
            case "keys", name if name in loads:
                loads[name].keys += amount
            case "shared", id, owner, owner_node, node:
                value = shared.setdefault(id, SharedValue(id, amount, owner, owner_node, []))
                value.nodes += [node] if node else []
            case "silent", id, label:
                silent_actors[id] = label
            case "unanswering nodes", node if amount:
                silent_nodes.append(node)
    for name, load in loads.items():
        earlier = before.loads.get(name, Load())
        if load.has_waiting and earlier.has_waiting:
            load.waiting_seconds = earlier.waiting_seconds + seconds
    largest_first = sorted(shared.values(), key=lambda each: (-each.size, each.id))
    return Sample(loads, largest_first, silent_actors, silent_nodes)


def _describe(counts: Counts) -> Requests:
    outcomes = counts.ok, counts.client_errors, counts.server_errors, counts.abandoned
    return Requests(*outcomes, counts.quantile(0.5), counts.quantile(0.99))
