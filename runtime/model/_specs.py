"""What the head, the nodes and their clients tell each other about actors.

`ActorSpec` and its parts are stored, so a new field needs a default, and no field can be renamed.
"""

from dataclasses import field

from actors import Cause, Restart, SpawnFailed
from actors.basics import dataclass
from actors.wire import RELEASE, Address, CallChain, RefContext, decode_error
from runtime.base._errors import EnvSetupFailed, Infeasible
from runtime.base._resources import Resources
from runtime.model._bundle import CodePath
from runtime.model._creator import Creator
from runtime.model._env_spec import EnvSpec
from runtime.model._gangs import Slot
from runtime.model._needs import Grant, Labels, Needs
from runtime.model._registered import Registered
from runtime.model._snapshot import Snapshot

MAX_PROGRAM_BYTES = 1_000_000_000
"""The head stores a program in one row, and this is SQLite's limit for a row."""

_MOST_TEARDOWN_SECONDS = 5.0
_SET_ASIDE = "Its node is set aside, because "


@dataclass(frozen=True)
class Program:
    """An actor class and its encoded constructor arguments, ready to send to a node."""

    class_name: str
    code: CodePath
    arguments: bytes | None
    grace: float
    folder: str | None = None
    """The creator's working directory. The worker uses it if that path exists on its node."""
    start_timeout: float | None = None
    """None means that the cluster's setting applies."""
    env: EnvSpec | None = None
    snapshot: Snapshot | None = None
    registered: Registered | None = None
    stall_timeout: float | None = None
    """The class's option. None means that the cluster's setting applies."""
    creator: Creator = field(default_factory=Creator)
    digests: dict[str, str | None] | None = None
    """For a replica, digests of the code and the values above that are the same for equal values."""

    @property
    def needs_build(self) -> bool:
        return self.env is not None and self.env.packages is not None

    @property
    def bundles(self) -> list[str]:
        """The digests of all the bundles that a node must fetch from the head for this program."""
        return [*filter(None, [self.code.bundle]), *(self.env.bundles if self.env else ())]


@dataclass(frozen=True)
class ReplicaRole:
    deployment: str
    version: str
    concurrency: int
    max_ongoing: int
    elastic: bool = False
    place: int | None = None
    """See `Member.place`."""
    in_pool: bool = False


@dataclass(frozen=True)
class ActorSpec:
    id: str
    label: str
    program: Program
    needs: Needs = field(default_factory=Needs)
    name: str | None = None
    """The actor's name, which is unique in the cluster."""
    owner: str | None = None
    """The id of the client or worker whose end also ends this actor."""
    owner_client: Address | None = None
    """The owner's address if it is a client, because the head must then watch its client lease."""
    restart: Restart | None = "temporary"
    """When the head restarts the actor. None if a supervisor outside the head decides that."""
    max_restarts: int = 0
    last_incarnation: int = 0
    ancestors: tuple[str, ...] = ()
    console: Address | None = None
    """The client that shows the actor's output."""
    replica: ReplicaRole | None = None
    leased: Grant | None = None
    """The resources of a task worker. Its owner holds a task lease on them while it has tasks to run."""
    bases: tuple[str, ...] = ()
    """The names of the actor classes that a spawned actor's class inherits from."""
    slot: Slot | None = None
    """The reserved slot that the actor runs in. `needs` then has the slot's resources."""

    @property
    def teardown_grace(self) -> float:
        """A replica's time for its teardown after `drain_timeout`, which an endless stream always uses up."""
        return 0.0 if self.replica is None else min(self.program.grace / 4, _MOST_TEARDOWN_SECONDS)


@dataclass(frozen=True)
class Assignment:
    """One incarnation, for one worker process to run."""

    spec: ActorSpec
    incarnation: int
    chain: CallChain = ()
    grant: Grant | None = None
    lost_nodes: tuple[str, ...] = ()
    """The ids of lost nodes, which the worker copies into its `Location`."""

    @property
    def worker(self) -> str:
        return worker_id(self.spec.id, self.incarnation)


@dataclass(frozen=True)
class Exit:
    """How a worker ended."""

    cause: Cause
    error: bytes | None = None
    """The exception behind a failed start."""
    stderr: str = ""
    """The last lines that the worker wrote to stderr."""
    infeasible: str | None = None
    """Why no node could run the actor."""
    env_failure: str | None = None
    """Why the actor's code or environment could not be set up."""
    was_cut: bool = False
    """Whether the actor was asked to stop, and had not finished when its grace ended."""
    failed_early: bool = False
    """Whether the start failed before any of the user's code had run."""
    node_failure: str | None = None
    """If the start failed because of the node, what is wrong with that."""

    @property
    def details(self) -> str:
        return getattr(self.cause, "traceback", "") or getattr(self.cause, "stack", "") or self.stderr

    def as_spawn_error(self, label: str, context: RefContext) -> SpawnFailed:
        error = self._spawn_error(label, context)
        if self.node_failure is not None:
            error.add_note(f"{_SET_ASIDE}{self.node_failure}. `runtime status` shows it.")
        return error

    def _spawn_error(self, label: str, context: RefContext) -> SpawnFailed:
        if self.infeasible is not None:
            return Infeasible(f"{label} cannot start: {self.infeasible}")
        if self.env_failure is not None:
            return EnvSetupFailed(f"{label} cannot start: {self.env_failure}")
        error = SpawnFailed(f"{label} failed to start: {self.cause}" + f"\n\n{self.details}".rstrip())
        if self.error is not None:
            error.__cause__ = cause = decode_error(self.error, context)
            if shown := cause.remote_traceback.rstrip():
                # The message already has the traceback, and a note would print it a second time.
                cause.__notes__ = [note for note in cause.__notes__ if not note.endswith(shown)]
        return error


@dataclass(frozen=True)
class NodeInfo:
    address: Address
    pid: int
    resources: Resources
    http_url: str
    beside_head: bool
    grpc_address: str | None = None
    labels: Labels = field(default_factory=dict)
    release: str = RELEASE

    @property
    def id(self) -> str:
        return str(self.address.id)


def is_nodes_fault(error: Exception) -> bool:
    """Whether `Exit.as_spawn_error` made this error for a start that failed because of the node."""
    return any(note.startswith(_SET_ASIDE) for note in getattr(error, "__notes__", ()))


def worker_id(actor: str, incarnation: int) -> str:
    """Derive a worker's id, so that asking twice for an incarnation starts only one process."""
    return f"{actor}.{incarnation}"


def split_worker_id(worker: str) -> tuple[str, int]:
    actor, _, incarnation = worker.rpartition(".")
    return actor, int(incarnation)


def own_program(class_name: str, *, grace: float) -> Program:
    """Describe one of the runtime's own actors as "module:Class", so that only its worker imports it."""
    module, _, qualname = class_name.partition(":")
    return Program(class_name, CodePath(module, qualname, None), None, grace)
