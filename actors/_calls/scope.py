"""What a call needs from the layers above this one, as protocols that those layers implement."""

from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from actors._base.limits import Limits
from actors._values.references import FetchingContext

if TYPE_CHECKING:
    from actors._calls.portal import Portal


class CallHost(Protocol):
    """The process's `ActorHost`, as calls and the bridge use it."""

    portal: "Portal"
    unclaimed_errors: int

    def report_unclaimed(self, label: str, error: BaseException) -> None: ...


class CallScope(FetchingContext, Protocol):
    """What a message passes through: the `ActorHost` within one process, or an `Endpoint` between two."""

    limits: Limits

    @property
    def actor_host(self) -> CallHost: ...


class Callee(Protocol):
    """A `RunningActor`, as its own handlers and their calls use it."""

    id: str

    @property
    def actor_host(self) -> CallHost: ...
    async def run_blocking(self, function: Callable[[], Any], thread: Executor | None = None) -> Any: ...

    def gathers_own_calls(self, instance: object) -> bool:
        """Whether other calls may be running, whose calls to a batched method on `self` can share a batch."""

    async def batch_own_call(self, handler: Any, item: Any) -> Any:
        """Return what the `MethodHandler` gave for `item` in such a batch, even if that is an exception."""


current_actor: ContextVar[Callee | None] = ContextVar("current_actor", default=None)
"""The actor that the running code belongs to."""
