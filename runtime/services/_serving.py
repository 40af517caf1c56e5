"""The services behind deployments: one in the head, one in each replica and one on each node."""

from abc import abstractmethod

import actors
from actors.basics import dataclass
from runtime.model._specs import Exit
from runtime.model._status import DeploymentStatus
from runtime.model.serving._exposure import Exposure
from runtime.model.serving._spec import Routes, Table, UserConfig
from runtime.model.serving._versions import Deploy, Failure, Outcome, Versions
from runtime.services._base import SystemService

CHECK_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class Health:
    """What a replica's latest health check found."""

    ongoing: int = 0
    arrivals: int = 0
    """How many requests have ever reached the replica."""
    served_lately: bool = False
    """Whether a request has arrived since the check before."""
    stall: actors.Stalled | None = None
    """It is set once a handler has stalled. The replica still serves, but has to be replaced."""
    parked: int = 0
    """How many of `ongoing`, such as open WebSockets, wait for their clients and not for a turn."""
    queues_while_idle: bool = False
    """Whether requests queue at the replica although it uses little CPU."""
    failures: int = 0
    """How many times in a row the actor's own `check_health` has failed. `failure` is the latest."""
    failure: actors.Crashed | None = None
    is_blocked: bool = False
    """The node sets this while the replica's loop is blocked. The other fields are then from before that."""


UNKNOWN_CONFIG = ""
"""In place of a digest: `reconfigure` may have stopped half-way."""


@dataclass(frozen=True)
class Configured:
    held: str | None
    """The digest of the replica's configuration, or None if it has had none."""
    refusal: Exit | None


@dataclass(frozen=True)
class HeldModels:
    """What a multiplexed replica has loaded."""

    stamp: int
    held: dict[bytes, float | None]
    """For each key in UTF-8, how many seconds its model took to load, or None while it is loading."""
    capacity: int
    last_load: float
    """The time of day at which the latest load began."""


class ControllerService(SystemService):
    """In the head: knows which deployments exist, and where their replicas are."""

    published_as = "controller"

    @actors.idempotent
    @abstractmethod
    async def deploy(self, deploy: Deploy) -> Outcome:
        """Wait until a version is serving, or has failed and been rolled back."""

    @actors.idempotent
    @abstractmethod
    async def promote(self, name: str, id: str) -> Outcome:
        """Roll out a deployment's canary. `id` names this request, as `Deploy.id` does."""

    @actors.idempotent
    @abstractmethod
    async def rollback(self, name: str, id: str) -> Outcome:
        """End the rollout or the canary if there is one, and otherwise go back to the version before."""

    @actors.idempotent
    @actors.shielded
    @abstractmethod
    async def restore(self, name: str, undone: str, versions: Versions | None) -> Failure | bool:
        """Go back to `versions`, or for None remove the deployment.

        Return False, and do nothing, unless the request `undone` was the last to take effect.
        """

    @actors.idempotent
    @abstractmethod
    async def versions(self, name: str) -> Versions | None:
        """Return what is stored of a deployment."""

    @actors.idempotent
    @actors.shielded
    @abstractmethod
    async def undeploy(self, name: str, missing_ok: bool) -> None:
        """Drain a deployment's replicas, and remove it."""

    @actors.idempotent
    @actors.shielded
    @abstractmethod
    async def abort(self, name: str) -> None:
        """Remove a deployment without draining its replicas."""

    @actors.idempotent
    @abstractmethod
    async def status(self) -> list[DeploymentStatus]:
        """Describe every deployment."""

    @actors.idempotent
    @abstractmethod
    async def watch(self, name: str, seen: str | None) -> Table | None:
        """Wait for a table whose stamp is not `seen`. Return None if there is no such deployment."""

    @actors.idempotent
    @abstractmethod
    async def report_queue(self, name: str, router: str, queued: int) -> None:
        """Say how many requests wait in one router, for autoscaling."""

    @actors.idempotent
    @abstractmethod
    async def watch_routes(self, seen: str | None, ingress: str) -> Routes:
        """Wait until the routes have a stamp other than `seen`, which is the one in force at that ingress."""

    @actors.idempotent
    @abstractmethod
    async def wait_until_needed(self, ingress: str) -> None:
        """Wait until a deployment has a route or is about to, so that an ingress has to be started."""

    @actors.idempotent
    @abstractmethod
    async def exposures(self) -> dict[str, Exposure]:
        """Return what each deployment serves over HTTP and gRPC."""

    @actors.idempotent
    @abstractmethod
    async def routes_stamp(self) -> str:
        """Return the stamp of the latest routes."""


class ReplicaService(SystemService):
    """In each replica's process: answers routers and the node about the user's actor."""

    published_as = "replica"

    @abstractmethod
    async def probe(self, wait_for_room: bool) -> int | actors.Cause:
        """Return how many requests the replica has, or why it takes no more."""

    @abstractmethod
    async def watch_models(self, seen: int | None) -> HeldModels | None:
        """Wait for a report whose stamp is not `seen`. Return None if the actor has no multiplexed method."""

    @abstractmethod
    async def check(self, last: Health, waits: bool) -> Health | actors.Stalled:
        """Check the replica once or, if `waits`, keep checking until the result differs from `last`.

        Return `Stalled` if the actor's own `check_health` hangs.
        """

    @actors.idempotent
    @abstractmethod
    async def configure(self, config: UserConfig | None) -> Configured:
        """Pass `config` to the actor's `reconfigure`, unless it is None or the actor has it already."""


class ReplicaWatchService(SystemService):
    """In each node agent: stands between the head and the node's replicas. `id` names a worker."""

    published_as = "replicas"

    @actors.idempotent
    @abstractmethod
    async def check(self, id: str, last: Health, waits: bool) -> Health | actors.Stalled | None:
        """Like `ReplicaService.check`. Return `Stalled` if its loop stays blocked, and None if dead."""

    @actors.idempotent
    @abstractmethod
    async def configure(self, id: str, config: UserConfig | None) -> Configured | None:
        """Like `ReplicaService.configure`. Return None if the replica is dead."""

    @actors.idempotent
    @abstractmethod
    async def wait_until_not_idle(self, id: str) -> bool:
        """Wait until a replica has requests, is dead or has missed a pulse. Return true for the last."""


class IngressKeeperService(SystemService):
    """In each node agent: keeps a copy of the routes, for an ingress that restarts while the head is down."""

    published_as = "ingress"

    @actors.idempotent
    @abstractmethod
    async def place_of(self, worker: str) -> int:
        """Return which of the node's ingresses this worker is, counting from zero."""

    @actors.idempotent
    @abstractmethod
    async def keep_routes(self, routes: bytes) -> None:
        """Replace the copy."""

    @actors.idempotent
    @abstractmethod
    async def kept_routes(self) -> bytes | None:
        """Return the copy, if there is one."""
