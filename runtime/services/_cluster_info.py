"""The first thing that a client or a node asks of the head: the settings, and the state of the cluster."""

from abc import abstractmethod

import actors
from actors.basics import dataclass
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
    """The id of the node whose ingress is at those two addresses."""


class ClusterInfoService(SystemService):
    """Describes the cluster as a whole."""

    published_as = "head"

    @actors.idempotent
    @abstractmethod
    async def introduce(self, client: Address | None) -> Introduction:
        """Return the settings and an ingress to use. A caller that gives its address gets a client lease."""

    @actors.idempotent
    @abstractmethod
    async def reintroduce(self, node: str | None) -> Introduction:
        """Wait until the ingress of `node` should no longer be used, and return a new introduction."""

    @actors.idempotent
    @abstractmethod
    async def status(self) -> Status:
        """Describe the cluster, for `Cluster.status`."""

    @actors.idempotent
    @abstractmethod
    async def clients(self) -> list[Address]:
        """Return the address of every client that holds a client lease."""
