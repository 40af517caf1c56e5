"""What a call needs from the layers above this one, as protocols that those layers implement."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from actors._base.limits import Limits
from actors._values.references import Reference

if TYPE_CHECKING:
    from actors._calls.portal import Portal


class CallHost(Protocol):
    """The process's `Site`, as calls and the bridge use it."""

    portal: "Portal"
    unclaimed_errors: int

    def report_unclaimed(self, label: str, error: BaseException) -> None: ...


class Scope(Protocol):
    """What a message passes through: the `Site` within one process, or an `Endpoint` between two."""

    limits: Limits

    @property
    def site(self) -> CallHost: ...
    def restore(self, description: list[Any]) -> Reference: ...


class Callee(Protocol):
    """A `Cell`, as its own handlers and their calls use it."""

    id: str

    @property
    def site(self) -> CallHost: ...
    async def run_blocking(self, function: Callable[[], Any]) -> Any: ...


current_cell: ContextVar[Callee | None] = ContextVar("current_cell", default=None)
"""The actor that the running code belongs to."""
