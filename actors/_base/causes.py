"""Why an incarnation of an actor ended."""

import signal as signals
import traceback as tracebacks
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

from actors._base.class_names import printable
from actors._base.tracebacks import format_error


@dataclass(frozen=True, slots=True)
class Crashed:
    """An exception escaped from the constructor, `lifespan`, a task under it, or a `tell`."""

    type_name: str
    message: str
    traceback: str = ""

    @classmethod
    def from_error(cls, error: BaseException) -> Self:
        report = tracebacks.TracebackException.from_exception(error)
        return cls(type(error).__name__, printable(str(report)), printable(format_error(error)))

    def __str__(self) -> str:
        return f"crashed with {self.type_name}: {self.message}"


@dataclass(frozen=True, slots=True)
class Killed:
    """`actors.kill` was called, or the actor's scope was cancelled."""

    def __str__(self) -> str:
        return "killed"


@dataclass(frozen=True, slots=True)
class Stopped:
    """An orderly end: by `actors.stop`, by its supervisor, or by `actors.exit()`."""

    by: Literal["request", "supervisor", "itself"] = "request"

    def __str__(self) -> str:
        return f"stopped by {'its supervisor' if self.by == 'supervisor' else self.by}"


@dataclass(frozen=True, slots=True)
class ProcessExited:
    """The actor's process ended. Both fields are None if nobody saw how."""

    code: int | None = None
    signal: int | None = None

    def __str__(self) -> str:
        if self.signal is not None:
            return f"process ended by signal {self.signal} ({signals.strsignal(self.signal)})"
        return "process exited" if self.code is None else f"process exited with code {self.code}"


@dataclass(frozen=True, slots=True)
class OutOfMemory:
    """The actor's process was killed for lack of memory."""

    detail: str = ""
    """The figures, if its node agent did it and not the kernel."""

    def __str__(self) -> str:
        return f"out of memory ({self.detail})" if self.detail else "out of memory"


@dataclass(frozen=True, slots=True)
class Stalled:
    """A cancelled handler outlasted the stall limit, so its process was ended."""

    stack: str = ""

    def __str__(self) -> str:
        return "stalled"


@dataclass(frozen=True, slots=True)
class NodeLost:
    """The actor's node left the cluster or was declared dead."""

    node: str

    def __str__(self) -> str:
        return f"node {self.node} was lost"


Cause: TypeAlias = Crashed | Killed | Stopped | ProcessExited | OutOfMemory | Stalled | NodeLost
