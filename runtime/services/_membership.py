"""What nodes tell the head about themselves."""

from abc import abstractmethod

import actors
from actors.wire import Address
from runtime.model._specs import NodeInfo
from runtime.model._status import NodeState
from runtime.services._base import SystemService


class MembershipService(SystemService):
    """Knows which nodes are in the cluster."""

    published_as = "membership"

    @actors.idempotent
    @actors.shielded
    @abstractmethod
    async def heartbeat(self, info: NodeInfo, epoch: int, draining: bool) -> tuple[int, bool]:
        """Join the cluster, or stay in it. Return the head's epoch, and whether the node is a member.

        `epoch` is that of the latest head that the node has heard from.
        """

    @actors.idempotent
    @abstractmethod
    async def brief_heartbeat(self, id: str, epoch: int) -> bool:
        """A cheaper heartbeat, for a node with no news. Return False if a full one is needed after all."""

    @actors.idempotent
    @actors.shielded
    @abstractmethod
    async def drain(self, id: str) -> None:
        """Give this node no new work."""

    @actors.idempotent
    @actors.shielded
    @abstractmethod
    async def leave(self, id: str) -> None:
        """Remove this node from the cluster."""

    @actors.idempotent
    @abstractmethod
    async def report_head_restart(self, url: str, last_exit: str) -> None:
        """Record that the standby head at `url` has been restarted."""

    @actors.idempotent
    @actors.shielded
    @abstractmethod
    async def succeed(self, id: str, earlier: list[Address], last_exit: str) -> None:
        """Declare dead those of the `earlier` agents of node `id`'s machine whose ports are closed.

        If a supervisor has restarted the node's agent, `last_exit` says how the one before it died.
        """

    @abstractmethod
    async def report_ingress_death(self, id: str, ingress: str, cause: str) -> None:
        """Record that one of a node's ingresses has died. `ingress` is its actor's id."""

    @abstractmethod
    async def report_cut(self, id: str, deployment: str, drain_timeout: float, count: int) -> None:
        """Record that a stopping node's ingress has cut requests that outlasted their `drain_timeout`."""

    @actors.idempotent
    @abstractmethod
    async def nodes(self) -> list[tuple[NodeInfo, NodeState]]:
        """List the living nodes, starting with the one beside the head, and then the latest to die."""
