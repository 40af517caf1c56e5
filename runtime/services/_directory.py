"""What the head's directory can be asked about cluster actors."""

from abc import abstractmethod
from collections.abc import AsyncIterator

import actors
from actors import Cause
from actors.basics import dataclass
from actors.wire import ActorSummary, CallChain, Location
from runtime.model._gangs import ReservationSpec, Slot
from runtime.model._needs import Grant
from runtime.model._specs import ActorSpec, Exit, ReplicaRole
from runtime.services._base import SystemService
from runtime.services._scheduling import Refusal


@dataclass(frozen=True)
class Listing:
    """The actor or deployment that a name refers to. For a deployment, `id` is None."""

    id: str | None
    label: str
    class_name: str
    location: Location | None = None


@dataclass(frozen=True)
class Overview:
    summary: ActorSummary
    owner: str | None
    replica: ReplicaRole | None


class DirectoryService(SystemService):
    """Starts, names and ends the actors that run in workers, and the reservations that they can run in.

    `restart`, `watch`, `halt` and `abort` are for a `ClusterSupervisor`, which decides on restarts itself.
    """

    published_as = "directory"

    @actors.idempotent
    @abstractmethod
    async def create(self, spec: ActorSpec, chain: CallChain, get_existing: bool) -> Listing | Exit:
        """Start an actor and wait for its first start. A caller that gives up must `retire` it."""

    @actors.idempotent
    @abstractmethod
    async def lookup(self, name: str) -> Listing:
        """Return the actor or deployment with this name, or raise `ActorNotFound`."""

    @actors.idempotent
    @abstractmethod
    async def list_running(self, class_name: str, script: str | None) -> list[Listing]:
        """List the running actors of this class or a subclass, except replicas, the oldest first.

        `script` names the caller's script, which is what `__main__` means in `class_name`.
        """

    @actors.idempotent
    @abstractmethod
    async def overview(self) -> list[Overview]:
        """Describe every cluster actor that has not ended."""

    @actors.idempotent
    @abstractmethod
    async def request_end(self, id: str, cause: Cause) -> None:
        """Begin to end an actor for good, if it exists. The end is graceful only if `cause` is `Stopped`."""

    @actors.idempotent
    @abstractmethod
    async def retire(self, id: str) -> None:
        """Kill an actor for good, if it exists, and wait until nothing of it is left."""

    @actors.idempotent
    @abstractmethod
    async def withdraw(self, id: str) -> None:
        """Retire an actor only if it has never started. Once it has, other callers may be sharing it."""

    @actors.idempotent
    @actors.shielded
    @abstractmethod
    async def release(self, owner: str, gracefully: bool) -> None:
        """End what `owner` has: gracefully one at a time, newest first, or else all at once."""

    @actors.idempotent
    @abstractmethod
    async def restart(self, id: str, after: int) -> tuple[int, Location | Cause]:
        """Start an incarnation later than `after`. Return its number, and its location or why it died."""

    @actors.idempotent
    @abstractmethod
    async def watch(self, id: str, incarnation: int | None) -> Cause:
        """Wait for an incarnation's cause of death. It is `Stopped` if the actor had been asked to stop."""

    @actors.idempotent
    @abstractmethod
    async def halt(self, id: str, incarnation: int, final: bool) -> None:
        """Stop one incarnation gracefully, and wait until it is dead. With `final`, no other follows it."""

    @actors.idempotent
    @abstractmethod
    async def abort(self, id: str, up_to: int) -> None:
        """Cancel a start, and kill the incarnation if it is already running."""

    @actors.idempotent
    @abstractmethod
    async def reserve(self, spec: ReservationSpec) -> Refusal | None:
        """Wait until all the slots are held. Whatever the outcome, the caller must `end_reservation`."""

    @actors.idempotent
    @abstractmethod
    async def end_reservation(self, id: str, gracefully: bool) -> None:
        """End the actors in a reservation's slots, and wait until its resources are free."""

    @actors.stream
    @abstractmethod
    async def lease_slot(self, slot: Slot, queue: str) -> AsyncIterator[Grant | Refusal | None]:
        """Like `SchedulerService.lease`, for a queue of tasks that run in a slot.

        A `Refusal` that follows the request to give the slot back means that the running task must be killed.
        """
        yield None

    @actors.idempotent
    @abstractmethod
    async def find_strays(self, node: str, workers: list[str]) -> tuple[int, list[str]]:
        """Return the head's epoch, and those of a node's workers that the head no longer wants."""
