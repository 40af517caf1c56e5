"""The id of the request that the running code is working for. Every call that it makes passes the id on."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol, TypeAlias

from actors._calls.interface import CalleeMethod

if TYPE_CHECKING:
    from actors._calls.outgoing import OutgoingCall

RequestTrace: TypeAlias = int | str
"""A request id. A generated id stays a number until it is read. While spans are recorded, the id is followed
by a space and the parent span's context."""

# Few characters are allowed, because ids are repeated in logs and in replies.
REQUEST_ID_PATTERN = re.compile(r"[\w.:=+/@-]{1,128}", re.ASCII)
_MAX_JOINED_LENGTH = 1024

current_trace: ContextVar[RequestTrace | None] = ContextVar("current_trace", default=None)


class Span(Protocol):
    def end(self, outcome: str, error: BaseException | None) -> None: ...


class ServerSpan(Protocol):
    def end_serving(self, name: str, status: int) -> None: ...


class Tracer(Protocol):
    def begin_serving(self, headers: dict[bytes, bytes]) -> ServerSpan:
        """Start the span of an HTTP or gRPC request. This may change the current task's context."""

    def begin_attempt(self, sent: "OutgoingCall", trace: RequestTrace, /) -> tuple[Span | None, RequestTrace]:
        """Start the caller's span, in its task. Also return the trace to send in place of `trace`."""

    def begin_handling(
        self, cls: type, actor: str, method: CalleeMethod, sent: RequestTrace, arrived: float, is_tell: bool
    ) -> Span | None:
        """Start the callee's span, in the handler's task. This may change that task's context."""

    def rename_current(self, name: str) -> None: ...


class _Tracing:
    def __init__(self) -> None:
        self.tracer: Tracer | None = None
        self.reseed()

    def reseed(self) -> None:
        # Counting from a random start is as unique as drawing each id, and far cheaper.
        self.fresh_ids = itertools.count(int.from_bytes(os.urandom(8)) >> 1)


tracing = _Tracing()
os.register_at_fork(after_in_child=tracing.reseed)


def trace_to_send() -> RequestTrace:
    return current_trace.get() or next(tracing.fresh_ids)


def request_id_of(trace: RequestTrace) -> str:
    return trace.partition(" ")[0] if isinstance(trace, str) else f"{trace:016x}"


def join_traces(traces: Iterable[RequestTrace]) -> str:
    """Join the request ids of a batch, so that a search for any of them finds the batch's log lines."""
    joined = ",".join(dict.fromkeys(map(request_id_of, traces)))
    return joined if len(joined) <= _MAX_JOINED_LENGTH else joined[:_MAX_JOINED_LENGTH].rpartition(",")[0]


def current_request_id() -> str | None:
    """Return the id of the request that this code is working for, or None outside any request.

    In a batched method, it is the ids of the batch's requests, joined by commas.
    """
    trace = current_trace.get()
    return None if trace is None else request_id_of(trace)


@contextmanager
def use_request_id(id: str) -> Iterator[None]:
    """Give this request id to the calls made in the `with` block, and to the calls that they lead to.

    An id is 1 to 128 letters, digits and any of `_.:=+/@-`. It appears in logs and spans.
    """
    if not isinstance(id, str) or not REQUEST_ID_PATTERN.fullmatch(id):
        raise ValueError(f"a request id is 1 to 128 letters, digits and any of _.:=+/@-, not {id!r}")
    token = current_trace.set(id)
    try:
        yield
    finally:
        current_trace.reset(token)
