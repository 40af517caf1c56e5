"""The public names of `runtime`."""

from runtime._cluster import Cluster, current_cluster
from runtime._connect import connect
from runtime._private_cluster import open_cluster
from runtime._remote_supervisor import ClusterSupervisor
from runtime.base._errors import EnvSetupFailed, Infeasible, NoCluster
from runtime.base._settings import ConfigError, Settings
from runtime.base._tls import TlsFiles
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
from runtime.serve._handles import with_key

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
    "open_cluster",
    "with_key",
]
