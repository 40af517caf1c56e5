"""What the head and a node's workers ask of the node agent."""

from abc import abstractmethod

import actors
from actors import Cause
from actors.wire import Location
from runtime.model._specs import Assignment, Exit
from runtime.services._base import SystemService


class Superseded(Exception):
    """A command came from a head older than one that the node has heard from."""


class AgentService(SystemService):
    """Starts and ends one node's workers. `id` names a worker, and `epoch` is the calling head's."""

    published_as = "agent"

    @actors.idempotent
    @abstractmethod
    async def launch(self, assignment: Assignment, epoch: int) -> Location | Exit:
        """Start an incarnation unless it has been started already, and wait until it is ready or dead."""

    @actors.idempotent
    @abstractmethod
    async def probe(self) -> str | None:
        """Try to start a worker, and return what is wrong with the node if that fails."""

    @actors.idempotent
    @abstractmethod
    async def wait_exit(self, id: str) -> Exit:
        """Wait until a worker has ended, and say how."""

    @actors.idempotent
    @abstractmethod
    async def halt(self, id: str, cause: Cause, epoch: int | None = None) -> None:
        """Begin to end a worker. There is no `epoch` if the node itself has decided to."""

    @actors.idempotent
    @abstractmethod
    async def list_own_workers(self) -> list[tuple[str, Location]]:
        """Return the label and location of each worker that the node runs for itself, such as the ingress."""

    @actors.idempotent
    @abstractmethod
    async def report_started(self, id: str, location: Location) -> None:
        """Called by a worker once its actor is ready."""

    @actors.idempotent
    @abstractmethod
    async def report_stopping_children(self, id: str, seconds: float) -> None:
        """Called by a worker whose actor may wait this long for its children, on top of its own grace."""

    @actors.idempotent
    @abstractmethod
    async def report_ended(self, id: str, exit: Exit) -> None:
        """Called by a worker once its actor has ended."""
