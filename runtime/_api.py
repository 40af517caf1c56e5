"""The public names of `runtime`."""

from runtime._cluster import Cluster, current_cluster
from runtime._connect import connect
from runtime._private_cluster import open_cluster
from runtime._remote_supervisor import ClusterSupervisor
from runtime._status import (
    Demand,
    DeploymentStatus,
    FailedNode,
    HeadStatus,
    NodeStatus,
    PendingNode,
    ReplicaStatus,
    Status,
)
from runtime.base._errors import EnvSetupFailed, Infeasible, NoCluster
from runtime.base._settings import ConfigError, Settings
from runtime.base._tls import TlsFiles
from runtime.envs._env import Env
from runtime.serve._decorators import asgi, endpoint, grpc_method
from runtime.serve._handles import with_key
from runtime.serve._request import HTTPError, Request, current_request
from runtime.serve._spec import Autoscale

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
