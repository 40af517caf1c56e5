"""The public names of `runtime`, except for `open_cluster`, which is in a higher layer.

Every name without an underscore is exported. The form `name as name` tells type checkers so.
"""

from runtime.base._errors import EnvSetupFailed as EnvSetupFailed
from runtime.base._errors import Infeasible as Infeasible
from runtime.base._errors import NoCluster as NoCluster
from runtime.base._errors import SharedValueUnavailable as SharedValueUnavailable
from runtime.base._errors import StoreUnavailable as StoreUnavailable
from runtime.base._settings import ConfigError as ConfigError
from runtime.base._settings import Settings as Settings
from runtime.base._tls import TlsFiles as TlsFiles
from runtime.client._cluster import Cluster as Cluster
from runtime.client._cluster import current_cluster as current_cluster
from runtime.client._connect import connect as connect
from runtime.client._supervisor import ClusterSupervisor as ClusterSupervisor
from runtime.client.serving._handles import with_key as with_key
from runtime.client.serving._multiplexed import multiplexed as multiplexed
from runtime.model import _providers  # noqa: F401  # Messages can hold only classes that have been imported.
from runtime.model._env import Env as Env
from runtime.model._gangs import Slot as Slot
from runtime.model._status import BacklogStatus as BacklogStatus
from runtime.model._status import Demand as Demand
from runtime.model._status import DeploymentStatus as DeploymentStatus
from runtime.model._status import FailedNode as FailedNode
from runtime.model._status import HeadStatus as HeadStatus
from runtime.model._status import NodeStatus as NodeStatus
from runtime.model._status import PendingNode as PendingNode
from runtime.model._status import ReplicaStatus as ReplicaStatus
from runtime.model._status import RequestCounts as RequestCounts
from runtime.model._status import ReservationStatus as ReservationStatus
from runtime.model._status import Status as Status
from runtime.model.serving._decorators import asgi as asgi
from runtime.model.serving._decorators import endpoint as endpoint
from runtime.model.serving._decorators import grpc_method as grpc_method
from runtime.model.serving._request import HTTPError as HTTPError
from runtime.model.serving._request import Request as Request
from runtime.model.serving._request import current_request as current_request
from runtime.model.serving._spec import Autoscale as Autoscale
