"""What happened in a cluster, as one sequence of events. It knows nothing of how the cluster was run."""

import json
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class Began:
    """A caller is about to make an operation."""

    op: str
    caller: str
    """The process."""
    kind: str
    """`call`, `tell`, `stream` or `task`; or for one that runs no handler, its name, such as `deploy`."""
    target: str
    idempotent: bool = False
    lane: str | None = None
    """Operations of one lane come from one task and go to one ref, so they must start in order."""
    version: str | None = None
    """What a `deploy` asks for."""


@dataclass(frozen=True)
class Ran:
    """An operation's handler has started."""

    op: str
    worker: str
    """The actor's id, a dot, and the incarnation."""


@dataclass(frozen=True)
class Ended:
    op: str
    outcome: str
    """`ok`, `cancelled`, `error` for a typed one, or `untyped`."""
    may_have_run: bool = True
    workers: list[str] = field(default_factory=list)
    """Who gave the result, or each of a stream's items."""
    items: list[int] = field(default_factory=list)
    """A stream's, which count from 0."""
    detail: str = ""


@dataclass(frozen=True)
class Started:
    """An incarnation's constructor has run."""

    worker: str
    target: str
    node: str
    pid: int
    cpus: float
    version: str | None = None


@dataclass(frozen=True)
class Seated:
    """What one status said of the reservations. Each slot takes one seat."""

    gangs: list[tuple[str, int, list[str]]]
    """Each reservation's placement, its number of slots, and their nodes."""
    seats: dict[str, float]
    """How many seats each node offers."""


@dataclass(frozen=True)
class Fault:
    kind: str
    subject: str


@dataclass(frozen=True)
class Gone:
    """A caller's process was killed, which excuses its unfinished operations."""

    caller: str


@dataclass(frozen=True)
class GaveUp:
    """Something still did not work, long after the last fault."""

    what: str


@dataclass(frozen=True)
class Crash:
    """An exception ended one of the runtime's own actors or processes."""

    what: str


@dataclass(frozen=True)
class Census:
    """The head's account beside the truth, once faults have stopped and the workload's clients have left."""

    nodes_up: int
    running: list[str]
    """The workers that have a process."""
    nodes_alive: int
    """This and the rest are the head's."""
    listed: dict[str, str | None]
    """Each current worker's owner."""
    used: dict[str, float]
    """Each node's reserved CPUs."""
    waiting: int
    deployments: dict[str, str]
    """Each one's state."""
    reservations: int = 0


Event = Began | Ran | Ended | Started | Seated | Fault | Gone | GaveUp | Crash | Census
_KINDS = {kind.__name__: kind for kind in Event.__args__}

MEMORY = ":memory:"
_in_memory: list[Event] = []


def record(journal: str, event: Event) -> None:
    """`journal` is `MEMORY`, or a file. One append is atomic, so a file orders all processes' events."""
    if journal == MEMORY:
        _in_memory.append(event)
    else:
        with open(journal, "ab", buffering=0) as file:
            file.write(json.dumps([type(event).__name__, asdict(event)]).encode() + b"\n")


def read(journal: str) -> list[Event]:
    if journal == MEMORY:
        return list(_in_memory)
    with open(journal) as file:
        return [_KINDS[kind](**fields) for kind, fields in map(json.loads, file)]


def clear_memory() -> None:
    _in_memory.clear()
