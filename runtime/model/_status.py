"""A cluster's state, as `cluster.status()` returns it and `runtime status --json` prints it."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from runtime.base._public import public
from runtime.base._resources import Resources
from runtime.model._needs import Labels, Needs, ResourceShape

NodeState: TypeAlias = Literal["alive", "draining", "dead"]
DeploymentState: TypeAlias = Literal["deploying", "ready", "updating", "degraded", "stopping"]
Verdict: TypeAlias = Literal["busy", "launching", "capped", "provider_failing", "infeasible"]


@public
@dataclass(frozen=True)
class HeadStatus:
    pid: int
    address: str


@public
@dataclass(frozen=True)
class NodeStatus:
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
    """What keeps it from being idle, how long it has been idle, or why it is dead."""


@public
@dataclass(frozen=True)
class PendingNode:
    """An instance that has been launched, and whose node has yet to join."""

    instance: str
    node_type: str
    seconds_ago: float


@public
@dataclass(frozen=True)
class FailedNode:
    """An instance that did not launch, did not join, or ended unasked."""

    instance: str
    node_type: str
    reason: str
    seconds_ago: float


@public
@dataclass(frozen=True)
class Demand:
    """Work of one shape that is waiting for a place."""

    resources: Resources
    count: int
    verdict: Verdict
    labels: Labels = field(default_factory=dict)
    note: str = field(default="", compare=False)
    """The verdict's reason, for people to read."""


def shape_of_demand(demand: Demand) -> ResourceShape:
    return Needs(demand.resources, demand.labels).shape


@public
@dataclass(frozen=True)
class ReplicaStatus:
    id: str
    state: Literal["starting", "running", "draining"]
    version: str
    pid: int | None
    node: str | None
    ongoing: int
    """Its running and waiting requests at its last health check."""


@public
@dataclass(frozen=True)
class DeploymentStatus:
    name: str
    state: DeploymentState
    version: str
    route: str | None
    target: int
    """How many replicas it should have."""
    replicas: list[ReplicaStatus]
    note: str | None = None
    """What is wrong, or could be better."""


@public
@dataclass(frozen=True)
class Status:
    head: HeadStatus
    http_url: str | None
    nodes: list[NodeStatus]
    demands: list[Demand]
    deployments: list[DeploymentStatus]
    grpc_address: str | None = None
    pending_nodes: list[PendingNode] = field(default_factory=list)
    failed_nodes: list[FailedNode] = field(default_factory=list)
    resources: Resources = field(default_factory=dict)
    """The total of the nodes that are not dead."""
    used: Resources = field(default_factory=dict)
