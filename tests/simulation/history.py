"""What happened in a cluster, as one sequence of events. It knows nothing of how the cluster was run."""

import json
import zlib
from dataclasses import asdict, dataclass, field

ABORT_CODE = 3
"""The exit code of a worker that one of its own calls has ended."""
GPU_HOLDER, GPU_TASK = "gpu holder", "gpu task"
"""The targets of the actor that has a cluster's only GPU, and of the tasks that want it."""


@dataclass(frozen=True)
class Began:
    """A caller is about to make an operation."""

    op: str
    caller: str
    """The process."""
    kind: str
    """`call`, `tell`, `stream`, `task` or `turn`; or, if it runs no handler, a name such as `deploy`."""
    target: str
    idempotent: bool = False
    lane: str | None = None
    """Operations of one lane come from one task and go to one ref, so they must start in order."""
    version: str | None = None
    """What a `deploy` asks for."""
    retries: int = 0
    """How many more attempts a job may have."""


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
class TornDown:
    """An incarnation has run the end of its lifespan."""

    worker: str


@dataclass(frozen=True)
class Launched:
    """A worker has a process. Only a simulation records this and the next six."""

    worker: str
    machine: str
    wanted: list[str] = field(default_factory=list)
    """The packages that it asked for, and next those that its environment has."""
    installed: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Exited:
    worker: str


@dataclass(frozen=True)
class Harmed:
    """A fault has struck a machine or a worker."""

    subject: str
    how: str
    """`killed`, `drained`, `cut off` from the head, or `troubled` in a way that is no reason to end it."""


@dataclass(frozen=True)
class Joined:
    """A node agent's process has joined. It does so again only if a head has declared it dead."""

    agent: str
    machine: str


@dataclass(frozen=True)
class Wrote:
    """A head's write has been taken by a store that several heads share."""

    head: str
    epoch: int
    latest: int
    """The epoch of the latest head to have taken the lease."""


@dataclass(frozen=True)
class Finished:
    """A job's command has run to its end."""

    op: str
    worker: str
    code: int


@dataclass(frozen=True)
class JobEnded:
    op: str
    state: str
    was_asked_to_stop: bool = False
    has_whole_output: bool = True
    """Whether its output ends with all that its last attempt printed, and has no line twice."""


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


@dataclass(frozen=True)
class Plan:
    """What a keyed turn does besides adding its entry to its key's log."""

    seconds: float = 0.0
    payments: list[tuple[str, int]] = field(default_factory=list)
    """Each is posted to a key, whose log gets the entry "ENTRY payment NUMBER"."""
    timers: dict[str, float | None] = field(default_factory=dict)
    """The delay of each timer to set, or None to cancel it. Firing adds the entry "ENTRY timer NAME"."""
    trouble: float = 0.0
    """For this long, the handlers of its timers and its first payment raise."""
    fails: bool = False
    hangs: bool = False


@dataclass(frozen=True)
class Asked:
    """What an operation that has just begun asks of a key. It only reads if it has no entry."""

    op: str
    key: str
    entry: str | None = None
    plan: Plan | None = None

    def __post_init__(self) -> None:
        if isinstance(self.plan, dict):  # It has been read from a file.
            object.__setattr__(self, "plan", Plan(**self.plan))


@dataclass(frozen=True)
class Saw:
    """A caller has been told of a key's state."""

    op: str
    length: int
    digest: int
    wrote: bool = False
    """Whether this acknowledges the operation's entry, as the last of that state."""


@dataclass(frozen=True)
class Early:
    """A timer's handler started before its time."""

    entry: str
    seconds: float


@dataclass(frozen=True)
class Stored:
    """A key's state in the store, once no timer or post is left."""

    key: str
    log: list[str] = field(default_factory=list)
    finished: int = 0
    balance: int = 0


def digest_of(log: list[str], finished: int) -> int:
    return zlib.crc32("\n".join(log).encode(), finished)


_KeyedEvent = Asked | Saw | Early | Stored
_SiteEvent = TornDown | Launched | Exited | Harmed | Joined | Wrote | Finished | JobEnded
Event = (
    Began | Ran | Ended | Started | Seated | Fault | Gone | GaveUp | Crash | Census | _KeyedEvent | _SiteEvent
)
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
