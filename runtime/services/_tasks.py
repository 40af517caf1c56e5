"""What a client asks of a worker that runs its tasks."""

from abc import abstractmethod
from collections.abc import AsyncIterator
from typing import TypeAlias

import actors
from actors.basics import dataclass
from actors.wire import MultipartPayload
from runtime.model._gangs import Slot
from runtime.model._snapshot import Snapshot
from runtime.model._specs import own_program
from runtime.services._base import SystemService

TASK_RUNNER = own_program("runtime.worker.tasks._runner:TaskRunner", grace=2.0)
"""The program of a worker for tasks. Its grace is longer than a cancelled task is given to finish."""
BATCHED_TASKS = "", "batched tasks"
"""The entry in a worker's table of started calls that has the number of its latest task from a batch."""

Nested: TypeAlias = bytes | list[memoryview]
"""A task's encoded arguments or result, as a value in a message. Its large buffers are not copied again."""


def nest(payload: bytes) -> Nested:
    if type(payload) is not MultipartPayload:
        return payload
    return [memoryview(bytes(payload)), *(memoryview(each) for each in payload.buffers)]


def unnest(nested: Nested) -> bytes:
    if isinstance(nested, bytes):
        return nested
    head, *buffers = (each.obj if type(each.obj) is bytes else each for each in nested)
    return MultipartPayload(head, buffers)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Unsendable:
    """A codec error in a task's arguments or result. If it were raised, it would look like the task's own."""

    problem: str
    path: str


@dataclass(frozen=True)
class Unfetched:
    """The task did not run, because its worker could not get a shared value."""

    id: str
    reason: str


@dataclass(frozen=True)
class Raised:
    """A task of a batch raised this encoded error."""

    error: bytes


@dataclass(frozen=True)
class Recalled:
    """The running task of a batch is slow, so the ones after it will not be started."""


class TaskRunnerService(SystemService):
    """Runs tasks one at a time. It is not published, since its owner gets a ref when it starts it."""

    @actors.idempotent
    @abstractmethod
    async def assign(self, lease: str, slot: Slot | None) -> None:
        """Tell the worker its task lease, whose CPU it lends back while a task waits for other work."""

    @abstractmethod
    async def run(
        self,
        module: str,
        name: str,
        arguments: Nested,
        seconds: float | None,
        snapshot: Snapshot | None,
        preferences: bytes | None,
    ) -> Nested | Unsendable | Unfetched:
        """Call a function with encoded arguments, for at most `seconds`, and return its encoded result.

        `preferences` are the caller's encoded `Preferences`, if they differ from the worker's first ones.
        """

    @actors.stream
    @abstractmethod
    async def run_batch(
        self,
        module: str,
        name: str,
        seconds: float | None,
        snapshot: Snapshot | None,
        preferences: bytes | None,
        first_number: int,
        needs_ids: bool,
        *arguments: Nested,
    ) -> AsyncIterator[Nested | Unsendable | Unfetched | Raised | Recalled]:
        """Do as `run` for each of `arguments` in turn. If the stream ends early, the rest have not started.

        Before a task starts, its number is recorded under `BATCHED_TASKS`, which outlives the worker. With
        `needs_ids`, each task gets a request id of its own. The stream does not wait for credit.
        """
        raise NotImplementedError
        yield
