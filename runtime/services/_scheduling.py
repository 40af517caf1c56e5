"""What clients ask of the head in order to get resources."""

from abc import abstractmethod
from collections.abc import AsyncIterator

import actors
from actors.basics import dataclass
from actors.wire import Address
from runtime.model._needs import Grant, Needs, ResourceShape
from runtime.services._base import SystemService


@dataclass(frozen=True)
class PlacementRequest:
    """Describes work that needs resources on a node."""

    label: str
    needs: Needs
    group: str | None = None
    console: Address | None = None
    """The client to tell about the request's progress."""
    runs_tasks: bool = False
    """Whether the work is a worker for tasks, which gives its resources back once it has none to run."""


@dataclass(frozen=True)
class Refusal:
    """Why the work can never run: the autoscaler's verdict, or a slot that it cannot have."""

    reason: str


class SchedulerService(SystemService):
    """Gives out the nodes' resources."""

    published_as = "scheduler"

    @actors.stream
    @abstractmethod
    async def lease(
        self, key: str, request: PlacementRequest, backlog: int
    ) -> AsyncIterator[Grant | Refusal | None]:
        """Reserve resources to run tasks with, until the caller leaves the stream or dies.

        The first item is the answer. A second item, None, asks the caller to give the resources back.
        """
        yield None

    @actors.idempotent
    @abstractmethod
    async def set_backlog(self, key: str, backlog: int) -> None:
        """Say how many tasks wait behind a request for a task lease, so that the autoscaler counts them."""

    @abstractmethod
    async def lend(self, key: str) -> None:
        """Let other work use the CPU of a task lease until this call is cancelled."""


class AutoscalerService(SystemService):
    """Launches and terminates nodes."""

    published_as = "autoscaler"

    @actors.idempotent
    @abstractmethod
    async def check_feasible(self, shape: ResourceShape) -> str | None:
        """Return why no node could ever hold work of this shape, or None if one could."""

    @actors.idempotent
    @abstractmethod
    async def hold_capacity(self, shape: ResourceShape, count: int, console: Address | None) -> None:
        """Keep nodes for `count` pieces of this work, until the call is cancelled or its caller dies."""
