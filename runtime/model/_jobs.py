"""A job's records, and the rules that take it from one state to the next.

`JobRecord` and its parts are stored, so a new field needs a default, and no field can be renamed.
"""

from dataclasses import field, replace
from typing import Literal, TypeAlias

from actors import NodeLost, ProcessExited
from actors.basics import dataclass
from actors.wire import Address
from runtime.base._resources import Resources
from runtime.model._needs import Needs
from runtime.model._specs import Exit, Program

ATTEMPT_VARIABLE = "RUNTIME_JOB_ATTEMPT"
"""The variable that holds the runner's id in a job's command. The ids of the job's clients start with it."""

MAX_OUTPUT_BYTES = 16 * 1024**2
"""How much of the end of each job's output is kept."""
CHUNK_BYTES = 256 * 1024

JobState: TypeAlias = Literal["pending", "running", "succeeded", "failed", "stopped"]


@dataclass(frozen=True)
class JobStatus:
    """A job, as `runtime job status --json` prints it. Times are seconds since the epoch."""

    id: str
    command: list[str]
    submitted_at: float
    state: JobState = "pending"
    exit_code: int | None = None
    """The exit code, or 128 plus the number of the fatal signal. None until the command has exited."""
    note: str = ""
    """Why the latest attempt failed."""
    attempt: int = 1
    retries: int = 0
    resources: Resources = field(default_factory=dict)
    env_vars: list[str] = field(default_factory=list)
    """The names of the job's environment variables, without their values."""
    node: str | None = None
    pid: int | None = None
    started_at: float | None = None
    ended_at: float | None = None

    @property
    def has_ended(self) -> bool:
        return self.state not in ("pending", "running")


@dataclass(frozen=True)
class JobRecord:
    status: JobStatus
    runner: Program | None
    """The actor that runs each attempt. It holds the environment's secrets, so it is dropped at the end."""
    needs: Needs = field(default_factory=Needs)
    console: Address | None = None
    """The submitter, who is shown the progress of scaling and of the environment's build."""
    launch: int = 1
    """Like `status.attempt`, but it also counts the runners that lost their node before they could begin."""
    output_start: int = 0
    """Where this attempt's output begins in the job's."""
    stopping: bool = False

    @property
    def actor(self) -> str:
        """The runner's id. It is derived so that a restarted head finds the runner that is already there."""
        return f"{self.status.id}-{self.launch}"

    def with_status(self, **changes: object) -> "JobRecord":
        return replace(self, status=replace(self.status, **changes))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Output:
    """A piece of a job's output. It starts after the requested offset if the earlier part was discarded."""

    offset: int
    data: bytes


def job_of(id: str) -> str:
    """Return the id of the job that a runner, or a client in a job's command, belongs to."""
    return id.partition("-")[0]


def attempt_of(client: str) -> str:
    """Return the id of the runner whose command holds this client, or "" for a client outside any job."""
    return client.rpartition("-")[0]


def note_exit(record: JobRecord, returncode: int) -> JobRecord:
    """Record how the command exited. `returncode` is negative for a signal, as in `subprocess`."""
    if returncode < 0:
        return record.with_status(exit_code=128 - returncode, note=str(ProcessExited(signal=-returncode)))
    return record.with_status(exit_code=returncode, note=str(ProcessExited(returncode)) if returncode else "")


def after_attempt(record: JobRecord, exit: Exit, now: float) -> JobRecord:
    """Return the job's record after its runner has ended. The job has either ended or is pending again."""
    status = record.status
    lost_node = isinstance(exit.cause, NodeLost)
    note, state = status.note, status.state
    if status.exit_code is None or (lost_node and status.exit_code):
        note = exit.infeasible or exit.env_failure or str(exit.cause)
    # The job has had a node, so a retry waits for another instead of failing as infeasible.
    again = replace(record, launch=record.launch + 1, needs=replace(record.needs, wait_for_node=True))

    if record.stopping:
        state, note = "stopped", ""
    elif status.exit_code == 0:
        state = "succeeded"
    elif lost_node and status.state == "pending":
        return again
    elif exit.infeasible is None and status.attempt <= status.retries:
        return again.with_status(
            state="pending", attempt=status.attempt + 1, exit_code=None, note=note, node=None, pid=None
        )
    else:
        state = "failed"
    return replace(record, runner=None, console=None).with_status(state=state, note=note, ended_at=now)
