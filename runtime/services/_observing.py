"""The services behind `runtime events`, `logs`, `inspect` and `dashboard`, and behind the metrics."""

from abc import abstractmethod
from typing import Literal, TypeAlias

import actors
from actors.basics import dataclass
from actors.wire import MetricsReading, ProcessSnapshot
from runtime.services._base import SystemService

EventKind: TypeAlias = Literal["head", "node", "actor", "deployment", "scaling", "job"]
Level: TypeAlias = Literal["info", "warning", "error"]
EVENTS_KEPT = 2000
TICKET_SECONDS = 120.0


@dataclass(frozen=True)
class Event:
    number: int
    time: float
    """Seconds since 1970, by the head's clock."""
    level: Level
    kind: EventKind
    subject: str
    text: str
    detail: str = ""
    """A traceback, or the last lines of stderr."""
    log: str = ""
    """What to give `runtime logs` to learn more: an actor's id, a deployment's name, or nothing."""


class EventLogService(SystemService):
    """In the head: what has happened in the cluster lately."""

    published_as = "events"

    @actors.idempotent
    @abstractmethod
    async def read(self, after: int, wait: bool) -> list[Event]:
        """Return the events that are numbered above `after`. With `wait`, wait until there is one."""


@dataclass(frozen=True)
class Chunk:
    file: str
    label: str
    id: str
    modified: float
    offset: int
    """Where `data` starts. It is past the requested offset if the data between was rotated away."""
    data: bytes
    end: int
    """The offset of the log's end when it was read."""


@dataclass(frozen=True)
class Excerpt:
    """The lines that a search found in one log."""

    label: str
    id: str
    modified: float
    lines: list[str]
    matches: int
    """How many lines matched. Only the last of them may be in `lines`."""
    mark: int | None = None
    """Which of `lines` begins the failure that was looked for."""


class LogKeeperService(SystemService):
    """In the head and in each node agent: reads that machine's logs."""

    published_as = "logs"

    @actors.idempotent
    @abstractmethod
    async def identify_folder(self) -> str:
        """Return a text that is the same for all the daemons that share a RUNTIME_HOME."""

    @actors.idempotent
    @abstractmethod
    async def folder(self) -> str:
        """Return the path of the logs, for a process on the same machine that writes a log itself."""

    @actors.idempotent
    @abstractmethod
    async def read(self, query: str, offsets: dict[str, int], lines: int | None, most: int) -> list[Chunk]:
        """Read from the `most` logs that match `query` and were written to last.

        Each log is read from its entry in `offsets`. One with no entry gives its last `lines`, or all of
        them.
        """

    @actors.idempotent
    @abstractmethod
    async def search(self, query: str, terms: list[str], lines: int) -> list[Excerpt]:
        """Search the whole of each log that matches `query` for the last `lines` lines with all `terms`."""

    @actors.idempotent
    @abstractmethod
    async def find_failure(self, query: str, lines: int) -> list[Excerpt]:
        """Return `lines` lines around the last traceback or death in the latest logs that have one."""


@dataclass(frozen=True)
class FoundActor:
    """One actor, in the process where it was found."""

    id: str
    label: str
    state: str
    pid: int | None
    node: str | None
    snapshot: ProcessSnapshot | None


class ObserverService(SystemService):
    """In each node agent: reads the node's workers, so that the head needs no link to any of them."""

    published_as = "observer"

    @actors.idempotent
    @abstractmethod
    async def measure(self, with_users: bool) -> MetricsReading:
        """Add up the metrics of the node agent and all its workers, the dead ones included."""

    @abstractmethod
    async def take_last(self, worker: str, reading: MetricsReading) -> None:
        """Called by a worker that is about to exit, with its final metrics."""

    @actors.idempotent
    @abstractmethod
    async def find_workers(self, query: str) -> list[FoundActor]:
        """Describe the workers that match `query`, whether or not they answer."""

    @actors.idempotent
    @abstractmethod
    async def find_inner(self, query: str) -> list[FoundActor]:
        """Describe the actors that match `query` and are supervised inside this node's processes."""

    @actors.idempotent
    @abstractmethod
    async def count_unanswered(self, ids: list[str]) -> list[int]:
        """Count the calls from this node's other workers that each of these actors has not answered."""


@dataclass(frozen=True)
class SignInLink:
    url: str
    ticket: str


class DashboardService(SystemService):
    """In the head: serves the web page."""

    published_as = "dashboard"

    @actors.idempotent
    @abstractmethod
    async def admit(self, host: str) -> SignInLink:
        """Return a link and a one-time ticket to sign in with. `host` is the caller's name for the head."""
