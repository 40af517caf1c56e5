"""The services behind deployments: one in the head, one in each replica and one on each node."""

from abc import abstractmethod
from dataclasses import dataclass

import actors
from runtime.model._specs import Exit
from runtime.model._status import DeploymentStatus
from runtime.model.serving._exposure import Exposure
from runtime.model.serving._spec import DeploymentSpec, Routes, Table
from runtime.services._base import SystemService


@dataclass(frozen=True)
class Health:
    ongoing: int
    arrivals: int
    """How many requests have ever reached the replica."""
    cpu_seconds: float


class ControllerService(SystemService):
    """In the head: knows which deployments exist, and where their replicas are."""

    published_as = "controller"

    @actors.idempotent
    @abstractmethod
    async def deploy(self, spec: DeploymentSpec) -> Exit | None:
        """Wait until `spec` is serving. If it is rolled back instead, return the failure that caused that."""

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
    """In each replica's process: answers routers and the controller about the user's actor."""

    published_as = "replica"

    @abstractmethod
    async def probe(self, wait_for_room: bool) -> int | actors.Cause:
        """Return how many requests the replica has, or why it takes no more."""

    @abstractmethod
    async def check(self) -> Health:
        """Return the replica's load. Raises whatever the actor's own `check_health` raises."""


class IngressKeeperService(SystemService):
    """In each node agent: keeps a copy of the routes, for an ingress that restarts while the head is down."""

    published_as = "ingress"

    @actors.idempotent
    @abstractmethod
    async def keep_routes(self, routes: bytes) -> None:
        """Replace the copy."""

    @actors.idempotent
    @abstractmethod
    async def kept_routes(self) -> bytes | None:
        """Return the copy, if there is one."""
