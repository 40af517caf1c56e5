"""What clients and job runners ask of the head about jobs."""

from abc import abstractmethod

import actors
from runtime.model._env_spec import EnvSpec
from runtime.model._jobs import JobRecord, JobStatus, Output
from runtime.model._specs import own_program
from runtime.services._base import SystemService

TERMINATE_SECONDS = 10.0
"""How long a command has between SIGTERM and SIGKILL."""

JOB_RUNNER = own_program("runtime.worker.jobs._runner:JobRunner", grace=TERMINATE_SECONDS + 5)


class JobsService(SystemService):
    """Keeps the jobs' records and output.

    An `id` may be any prefix that matches only one job. A `runner` is the id of the actor that runs one
    attempt.
    """

    published_as = "jobs"

    @actors.idempotent
    @actors.shielded
    @abstractmethod
    async def submit(self, record: JobRecord) -> None:
        """Store a job, and begin to run it."""

    @actors.idempotent
    @abstractmethod
    async def listing(self) -> list[JobStatus]:
        """List the jobs, oldest first."""

    @actors.idempotent
    @abstractmethod
    async def status(self, id: str) -> JobStatus:
        """Describe one job."""

    @actors.idempotent
    @abstractmethod
    async def wait_begun(self, id: str) -> None:
        """Wait until the job's command has started, or the job has ended without it."""

    @actors.idempotent
    @abstractmethod
    async def wait_ended(self, id: str) -> JobStatus:
        """Wait until the job has ended."""

    @actors.idempotent
    @actors.shielded
    @abstractmethod
    async def request_stop(self, id: str) -> None:
        """Begin to stop the job."""

    @actors.idempotent
    @abstractmethod
    async def read_output(self, id: str, offset: int, wait: bool) -> Output:
        """Return output from `offset` on. With `wait`, it is empty only if the job has ended."""

    @actors.idempotent
    @abstractmethod
    async def read_tail(self, id: str) -> bytes:
        """Return the end of the job's output."""

    @actors.idempotent
    @abstractmethod
    async def env_of(self, runner: str) -> EnvSpec | None:
        """Return the job's environment, which a client in its command inherits."""

    @actors.idempotent
    @actors.shielded
    @abstractmethod
    async def begin(self, runner: str, node: str) -> JobStatus | None:
        """Mark the job as running, before its command starts. Return None if the command must not start."""

    @actors.idempotent
    @actors.shielded
    @abstractmethod
    async def report_pid(self, runner: str, pid: int) -> None:
        """Record the command's process id."""

    @actors.idempotent
    @actors.shielded
    @abstractmethod
    async def report_output(self, runner: str, output: Output) -> None:
        """Store some output. Its offset counts from the start of this attempt's output."""

    @actors.idempotent
    @actors.shielded
    @abstractmethod
    async def report_exit(self, runner: str, returncode: int) -> None:
        """Record how the command ended."""
