"""A cluster's state, as `cluster.status()` returns it and `runtime status --json` prints it."""

from dataclasses import field
from typing import Literal, TypeAlias

from actors.basics import dataclass
from runtime.base._public import public
from runtime.base._resources import Resources
from runtime.model._gangs import GangPlacement, Shape, gang_of
from runtime.model._needs import Labels, Needs

NodeState: TypeAlias = Literal["alive", "draining", "dead"]
DeploymentState: TypeAlias = Literal["deploying", "ready", "updating", "degraded", "stopping"]
ReservationState: TypeAlias = Literal["waiting", "held", "ending"]
Verdict: TypeAlias = Literal["busy", "launching", "capped", "provider_failing", "infeasible"]


@public
@dataclass(frozen=True)
class HeadStatus:
    """The head's process id, and the `address` that clients and nodes connect to."""

    pid: int
    address: str
    store: str | None = None
    """Where keyed state is, or what is wrong with that store. It is None until an SQLite one is needed."""
    store_pid: int | None = None
    """The process that has the SQLite store."""
    epoch: int = 0
    """A number that rises each time a head starts to lead."""
    standbys: list[str] = field(default_factory=list)
    """The addresses of the heads that stand by."""


@public
@dataclass(frozen=True)
class NodeStatus:
    """One node. `resources` is what it offers, and `used` is how much of that is reserved."""

    id: str
    state: NodeState
    pid: int
    address: str
    http_url: str
    resources: Resources
    used: Resources
    grpc_address: str | None = None
    labels: Labels = field(default_factory=dict)
    note: str = ""
    """What keeps the node from being idle, how long it has been idle, or why it is dead."""
    release: str = ""
    """The version of trio-actors that the node runs."""
    set_aside: str | None = None
    """Why the node gets no new work, if it cannot start workers. What it already runs goes on."""


@public
@dataclass(frozen=True)
class PendingNode:
    """An instance that the autoscaler launched `seconds_ago`, and whose node has yet to join."""

    instance: str
    node_type: str
    seconds_ago: float


@public
@dataclass(frozen=True)
class FailedNode:
    """An instance that failed `seconds_ago`: it did not launch, did not join, or ended unexpectedly."""

    instance: str
    node_type: str
    reason: str
    seconds_ago: float


@public
@dataclass(frozen=True)
class Demand:
    """`count` pieces of work that are waiting for a node, each with the same `resources` and `labels`."""

    resources: Resources
    count: int
    verdict: Verdict
    """Why the work is waiting, as docs/guides/scaling.md explains."""
    labels: Labels = field(default_factory=dict)
    note: str = field(default="", compare=False)
    """The verdict's reason, for people to read."""
    slots: list[Resources] = field(default_factory=list)
    """If the work is a reservation, each slot's resources. `resources` is then their total."""
    placement: GangPlacement | None = None
    """If the work is a reservation, its placement."""
    waiting: list[str] = field(default_factory=list, compare=False)
    """What waits: the labels of the first 100 actors, replicas, reservations and queues of tasks."""
    is_stuck: bool = field(default=False, compare=False)
    """Whether the work will go on waiting until somebody ends an actor or adds a node."""


def shape_of_demand(demand: Demand) -> Shape:
    if demand.placement is not None:
        return gang_of(demand.slots, demand.labels, demand.placement)
    return Needs(demand.resources, demand.labels).shape


@public
@dataclass(frozen=True)
class ReservationStatus:
    """One `Cluster.reserve` block. `slots`, `nodes` and `actors` each have an item for each slot."""

    id: str
    state: ReservationState
    placement: GangPlacement
    slots: list[Resources]
    nodes: list[str]
    """The id of each slot's node. The list is empty while the reservation waits."""
    actors: list[str | None]
    """The label of the actor that each slot belongs to, if any."""


@public
@dataclass(frozen=True)
class ReplicaStatus:
    """One replica of a deployment. `pid` and `node` are None until it has started."""

    id: str
    state: Literal["starting", "running", "draining"]
    version: str
    pid: int | None
    node: str | None
    ongoing: int
    """The number of requests that were running or waiting in the replica at its last health check."""
    is_answering: bool = True
    """False while its event loop has been blocked for a few seconds."""


@public
@dataclass(frozen=True)
class RequestCounts:
    """How requests have ended for their callers since the first deploy, by handle, HTTP and gRPC together.

    [deployment] = (await cluster.status()).deployments
    print(deployment.requests.server_errors, deployment.requests.p99)
    """

    ok: int = 0
    client_errors: int = 0
    """Statuses from 400 to 499, bad arguments, and callers that left before their answer."""
    server_errors: int = 0
    """Statuses from 500, handlers that raised, time-outs, overload and deaths."""
    p50: float | None = None
    """The median latency of the last minute in seconds, queues included. None if there were no requests."""
    p99: float | None = None
    """Likewise, the 99th percentile."""


@public
@dataclass(frozen=True)
class BacklogStatus:
    """A keyed deployment's timers and unhandled posts. Each count stops at 10,000."""

    timers: int = 0
    posts: int = 0
    overdue: int = 0
    """How many of them have been due for more than 5 s."""
    failing: int = 0
    """How many have a handler that has failed. The deployment's `note` describes the oldest."""


@public
@dataclass(frozen=True)
class DeploymentStatus:
    """One deployment. `version` is the one that it aims to run, and `route` is its HTTP path, if any."""

    name: str
    state: DeploymentState
    version: str
    route: str | None
    target: int
    """How many replicas the deployment should have."""
    replicas: list[ReplicaStatus]
    note: str | None = None
    """What is wrong with the deployment, or advice on its options."""
    requests: RequestCounts = field(default_factory=RequestCounts)
    requests_by_version: dict[str, RequestCounts] = field(default_factory=dict)
    """The same for each version that runs or lately ran. A request that reached no replica is in none."""
    canary_version: str | None = None
    """The version of the canary that runs beside `version`, if there is one."""
    canary_share: float | None = None
    """The canary's part of the traffic, between 0 and 1."""
    backlog: BacklogStatus | None = None
    """None unless the deployment is keyed."""


def explain_silence(name: str, replicas: list[ReplicaStatus]) -> str | None:
    """Return the note of a deployment that has a running replica which is not answering."""
    ids = [each.id[:6] for each in replicas if each.state == "running" and not each.is_answering]
    if not ids:
        return None
    who = f"{name}({ids[0]}) is" if len(ids) == 1 else f"{len(ids)} replicas are"
    return f"{who} not answering; see `runtime inspect {ids[0]}`"


@public
@dataclass(frozen=True)
class Status:
    """What `cluster.status()` returns. `http_url` and `grpc_address` are those of a living node, if any."""

    head: HeadStatus
    http_url: str | None
    nodes: list[NodeStatus]
    demands: list[Demand]
    """The work that is waiting for a node."""
    deployments: list[DeploymentStatus]
    grpc_address: str | None = None
    pending_nodes: list[PendingNode] = field(default_factory=list)
    failed_nodes: list[FailedNode] = field(default_factory=list)
    resources: Resources = field(default_factory=dict)
    """The total that the living nodes offer. `used` is how much of that is reserved."""
    used: Resources = field(default_factory=dict)
    reservations: list[ReservationStatus] = field(default_factory=list)
