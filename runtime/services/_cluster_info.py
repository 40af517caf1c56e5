"""The first thing that a client or a node asks of the head: the settings, and the state of the cluster."""

from abc import abstractmethod
from dataclasses import dataclass

import actors
from actors.wire import Address
from runtime.base._settings import Settings
from runtime.model._status import Status
from runtime.services._base import SystemService


@dataclass(frozen=True)
class Introduction:
    settings: Settings
    http_url: str | None = None
    grpc_address: str | None = None
    node: str | None = None
    """Whose ingress that is."""


class ClusterInfoService(SystemService):
    """Describes the cluster as a whole."""

    published_as = "head"

    @actors.idempotent
    @abstractmethod
    async def introduce(self, client: Address | None) -> Introduction:
        """Return the settings and an ingress to use. A client that gives its address gets a lease."""

    @actors.idempotent
    @abstractmethod
    async def reintroduce(self, node: str | None) -> Introduction:
        """Wait until the ingress of `node` should no longer be used, and return a new introduction."""

    @actors.idempotent
    @abstractmethod
    async def status(self) -> Status:
        """Return what `Cluster.status` does."""

    @actors.idempotent
    @abstractmethod
    async def clients(self) -> list[Address]:
        """Return the address of every client that holds a lease."""
