"""Why an incarnation of an actor ended. The head stores these, so keep their fields' names and order."""

import signal as signals
import traceback as tracebacks
from dataclasses import field
from typing import Literal, Self, TypeAlias

from actors._base.class_names import printable
from actors._base.quick_dataclass import dataclass
from actors._base.tracebacks import add_advice, format_error


@dataclass(frozen=True, slots=True)
class Crashed:
    """An exception escaped from the actor's constructor, its `lifespan`, a task under that, or a `tell`."""

    type_name: str
    """The name of the exception's class, such as "KeyError"."""
    message: str
    """The exception's text."""
    traceback: str = ""
    """The formatted traceback, without this library's frames."""

    @classmethod
    def from_error(cls, error: BaseException) -> Self:
        """Describe an exception as a cause of death."""
        add_advice(error)
        report = tracebacks.TracebackException.from_exception(error)
        return cls(type(error).__name__, printable(str(report)), printable(format_error(error)))

    def __str__(self) -> str:
        return f"crashed with {self.type_name}: {self.message}"


@dataclass(frozen=True, slots=True)
class Killed:
    """`actors.kill` was called, or the block of the actor's supervisor was cancelled."""

    def __str__(self) -> str:
        return "killed"


@dataclass(frozen=True, slots=True)
class Stopped:
    """The actor ended in an orderly way."""

    by: Literal["request", "supervisor", "itself"] = "request"
    """"request" for `actors.stop`, "supervisor" for its supervisor, or "itself" for `actors.exit`."""

    def __str__(self) -> str:
        return f"stopped by {'its supervisor' if self.by == 'supervisor' else self.by}"


@dataclass(frozen=True, slots=True)
class ProcessExited:
    """The actor's process ended. Both fields are None if no other process saw how it ended."""

    code: int | None = None
    """The exit code, if the process exited by itself."""
    signal: int | None = None
    """The signal's number, if a signal ended the process."""

    def __str__(self) -> str:
        if self.signal is not None:
            return f"process ended by signal {self.signal} ({signals.strsignal(self.signal)})"
        return "process exited" if self.code is None else f"process exited with code {self.code}"


@dataclass(frozen=True, slots=True)
class OutOfMemory:
    """The actor's process was killed for lack of memory."""

    detail: str = ""
    """The memory figures, if the node agent killed the process. Empty if the kernel did."""

    def __str__(self) -> str:
        return f"out of memory ({self.detail})" if self.detail else "out of memory"


@dataclass(frozen=True, slots=True)
class Stalled:
    """A cancelled handler ran on, or the loop was blocked, for `stall_timeout`, so the process was ended."""

    stack: str = ""
    """Where the handler was stuck, if that could be found out."""

    def __str__(self) -> str:
        return "stalled for longer than its stall_timeout"


@dataclass(frozen=True, slots=True)
class NodeLost:
    """The actor's node left the cluster or was declared dead."""

    node: str
    """The id of the node."""
    drained: bool = field(default=False, compare=False)
    """Whether the node was stopped on purpose, and gave the actor time to stop."""

    def __str__(self) -> str:
        return f"node {self.node} was {'stopped' if self.drained else 'lost'}"


Cause: TypeAlias = Crashed | Killed | Stopped | ProcessExited | OutOfMemory | Stalled | NodeLost
"""Any of the reasons why an incarnation ends. `str(cause)` describes it in a few words."""
