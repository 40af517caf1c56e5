"""The public names of `runtime`, except for `open_cluster`, which is in a higher layer."""

from runtime.base._errors import EnvSetupFailed, Infeasible, NoCluster
from runtime.base._settings import ConfigError, Settings
from runtime.base._tls import TlsFiles
from runtime.client._cluster import Cluster, current_cluster
from runtime.client._connect import connect
from runtime.client._supervisor import ClusterSupervisor
from runtime.client.serving._handles import with_key
from runtime.model._env import Env
from runtime.model._status import (
    Demand,
    DeploymentStatus,
    FailedNode,
    HeadStatus,
    NodeStatus,
    PendingNode,
    ReplicaStatus,
    Status,
)
from runtime.model.serving._decorators import asgi, endpoint, grpc_method
from runtime.model.serving._request import HTTPError, Request, current_request
from runtime.model.serving._spec import Autoscale

__all__ = [
    "Autoscale",
    "Cluster",
    "ClusterSupervisor",
    "ConfigError",
    "Demand",
    "DeploymentStatus",
    "Env",
    "EnvSetupFailed",
    "FailedNode",
    "HTTPError",
    "HeadStatus",
    "Infeasible",
    "NoCluster",
    "NodeStatus",
    "PendingNode",
    "ReplicaStatus",
    "Request",
    "Settings",
    "Status",
    "TlsFiles",
    "asgi",
    "connect",
    "current_cluster",
    "current_request",
    "endpoint",
    "grpc_method",
    "with_key",
]
