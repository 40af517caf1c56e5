"""A cluster's state, as `cluster.status()` returns it and `runtime status --json` prints it."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from runtime._resources import Resources

DeploymentState: TypeAlias = Literal["deploying", "ready", "updating", "degraded", "stopping"]


@dataclass(frozen=True)
class HeadStatus:
    pid: int
    address: str


@dataclass(frozen=True)
class NodeStatus:
    id: str
    state: Literal["alive", "draining", "dead"]
    pid: int
    address: str
    http_url: str
    resources: Resources
    used: Resources
    grpc_address: str | None = None


@dataclass(frozen=True)
class Demand:
    """Work of one shape that is waiting for a place."""

    resources: Resources
    count: int
    verdict: Literal["busy", "infeasible"]


@dataclass(frozen=True)
class ReplicaStatus:
    id: str
    state: Literal["starting", "running", "draining"]
    version: str
    pid: int | None
    node: str | None
    ongoing: int
    """Its running and waiting requests at its last health check."""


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


@dataclass(frozen=True)
class Status:
    head: HeadStatus
    http_url: str | None
    nodes: list[NodeStatus]
    demands: list[Demand]
    deployments: list[DeploymentStatus]
    grpc_address: str | None = None
