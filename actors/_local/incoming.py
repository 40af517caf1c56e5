"""The callee's half of a conversation with one process: the requests that await answers."""

from collections import deque
from collections.abc import Callable
from dataclasses import field
from itertools import product
from time import perf_counter
from types import NoneType
from typing import TYPE_CHECKING, Any

from trio import CancelScope
from trio.lowlevel import Task

from actors._base.causes import Stopped
from actors._base.errors import ActorDied, ActorError, EncodingError
from actors._base.quick_dataclass import dataclass
from actors._calls.chains import CallChain
from actors._calls.interface import CalleeMethod
from actors._calls.trace import RequestTrace, Span, tracing
from actors._transport import messages
from actors._transport.kept_replies import SMALL_REPLY_BYTES, ReplyKeeper
from actors._transport.messages import Carrier, ProtocolError, WireMessage
from actors._transport.started_calls import StartedCalls, link_key
from actors._values.payloads import MultipartPayload, check_message_size, large_size_of
from actors._values.remote_errors import encode_error
from actors._values.shared import NotFetched, fetch_named

if TYPE_CHECKING:
    from actors._local.host import HostScope
    from actors._local.mailbox import Mailbox

_KEYED_LENGTH = 8
_REQUEST_TYPES = set(product([int], [int], [list], [int, str], [bytes, NoneType], [bytes, MultipartPayload]))
"""The types that a request's kind, id, chain, trace, key and payload may have."""
_NOTABLE_WAIT_SECONDS = 0.002
"""A shorter wait is not reported, so that quick calls need no second message."""


@dataclass(slots=True, eq=False, repr=False)
class Request:
    """A call, tell or stream that has arrived. It is answered once; later answers are ignored."""

    _incoming: "Incoming"
    kind: int
    id: int
    actor_id: str
    chain: CallChain
    trace: RequestTrace
    payload: bytes
    arrived: float
    key: bytes | None = None
    span: Span | None = None
    started: bool = False
    cancelled: bool = False
    stalled: bool = False
    answered: bool = False
    credit: int = messages.STREAM_CREDIT
    on_cancel: "Callable[[Request], None] | None" = None
    on_credit: Callable[[], None] | None = None
    """Called when credit or input arrives."""
    inbox: deque[bytes] | None = None
    """The input of a duplex call that its handler has not taken yet."""
    mailbox: "Mailbox | None" = None
    runs_alone: bool = False
    """Whether this is the last attempt of a call that has been lost in crashes."""
    _items_sent: int = 0
    _take_back: Callable[[], None] | None = None
    method: CalleeMethod = field(init=False)
    task: Task = field(init=False)
    """The task of its handler, once that has started."""

    @property
    def caller(self) -> "Incoming":
        return self._incoming

    @property
    def caller_is_lost(self) -> bool:
        return self._incoming.is_closed

    @property
    def unique_id(self) -> str | None:
        """Tells this attempt from every other in the cluster. It is None if the caller is in this process."""
        return f"{self._incoming.link_name}/{self.id}" if self._incoming.link_name else None

    def set_aside(self) -> None:
        """Record that later calls may start before this one. That lasts until it starts or is answered."""
        table = self._incoming.started_calls
        if table is not None and self._take_back is None and not self.answered:
            self._take_back = table.set_aside(self._incoming.link_name, self.actor_id, self.id)

    def start(self, task: Task, may_wait: bool = True) -> tuple[Any, dict[str, Any]] | None:
        """Decode the arguments and mark the request as started; or refuse it and return None.

        It also returns None if the arguments name a shared value that is not here. See `fetch_and_start`.
        """
        incoming = self._incoming
        if incoming.reply_keeper is not None and incoming.reply_keeper.put_off:
            incoming.reply_keeper.catch_up()
        payload, self.payload = self.payload, b""
        try:
            arguments = self.method.codec.decode_arguments(payload, incoming.scope)
        except NotFetched as error:
            if may_wait:
                self.payload = payload
            else:
                self.fail(error)
            return None
        except EncodingError as error:
            self.fail(error)
            return None
        self.started = True
        self.task = task
        if self.method.reports_wait:
            self._report_wait()
        if tracing.tracer is not None:
            assert self.mailbox is not None
            actor, is_tell = self.mailbox.actor, self.kind == messages.TELL_REQUEST
            self.span = tracing.tracer.begin_handling(
                actor.interface.cls, actor.label, self.method, self.trace, self.arrived, is_tell
            )
        if incoming.started_calls is not None:
            if self._take_back is not None:
                self._end_set_aside(self._take_back)
            incoming.started_calls.started(incoming.link_name, self.actor_id, self.id, incoming.newest_id)
        return arguments

    async def fetch_and_start(self, task: Task) -> tuple[Any, dict[str, Any]] | None:
        """Call this if `start` returned None. The request keeps its turn, so that none overtakes it."""
        if self.answered:
            return None
        self.set_aside()
        drop = self.on_cancel

        def cancel(request: Request) -> None:
            fetching.cancel()
            if drop is not None:
                drop(request)

        self.on_cancel = cancel
        try:
            with CancelScope() as fetching:
                await fetch_named(self._incoming.scope, self.payload)
        except ActorError as error:
            self.fail(error)
        return None if self.answered else self.start(task, may_wait=False)

    def send_item(self, value: Any, cost_of: Callable[[bytes], int] = messages.credit_for) -> None:
        """Send one item of a stream. Raises EncodingError if `value` cannot be encoded."""
        if not self.cancelled and not self.answered:
            payload = self._encode(value)
            self.credit -= cost_of(payload)
            self._incoming.reply(self, messages.ITEM, 0, payload)
            self._items_sent += 1

    def send_notice(self, kind: int, number: int) -> None:
        """Send one of the messages that have a number in place of a payload."""
        if self.mailbox is not None and not self.answered:
            self._incoming.send_ahead((kind, self.id, self.mailbox.load, number))

    def park(self) -> None:
        """Stop counting against `max_ongoing`, here and in the router. Lower `mailbox.parked` at the end."""
        assert self.mailbox is not None
        self.mailbox.parked += 1
        self.mailbox.answers.notify()
        self.send_notice(messages.PARKED, 0)

    def flush(self) -> None:
        self._incoming.flush()

    def succeed(self, value: Any) -> None:
        if self.cancelled or self.kind == messages.TELL_REQUEST:
            self.finish()
            return
        try:
            self._answer(messages.RESULT, self._encode(value), "ok")
        except EncodingError as error:
            self.fail(error)

    def finish(self) -> None:
        self._answer(messages.RESULT, b"", "cancelled" if self.cancelled else "ok")

    def raised(self, error: BaseException) -> None:
        """Answer with the error that the handler raised, or log it if the caller has left."""
        assert self.mailbox is not None
        error = self.mailbox.actor.explain(error)
        scope = self._incoming.scope
        if self.cancelled or self.answered:
            scope.actor_host.report_unclaimed(self.method.label, error)
            self.finish()
        else:
            self._note_error(error)
            self._answer(messages.RAISED, encode_error(error, scope), "error", error)

    def fail(self, error: ActorError) -> None:
        """Answer with an error from this library, as opposed to one that the handler raised."""
        outcome = "error" if self.started else "refused"
        if self.started and isinstance(error, EncodingError):
            self._note_error(error)
        self._answer(messages.FAILED, encode_error(error, self._incoming.scope), outcome, error)

    def cancel(self) -> None:
        if not self.cancelled:
            self.cancelled = True
            if not self.started and self.mailbox is not None and self.method.reports_wait:
                self._report_wait()
            if self.on_cancel is not None:
                self.on_cancel(self)

    def _end_set_aside(self, take_back: Callable[[], None]) -> None:
        self._take_back = None
        take_back()

    def _report_wait(self) -> None:
        if (seconds := perf_counter() - self.arrived) >= _NOTABLE_WAIT_SECONDS:
            self.send_notice(messages.WAITED, int(seconds * 1e6))

    def _note_error(self, error: BaseException) -> None:
        if (listener := self._incoming.scope.actor_host.on_handler_error) is not None:
            listener(self.actor_id, self.method.label, self.trace, error)

    def _encode(self, value: Any) -> bytes:
        scope = self._incoming.scope
        payload = self.method.codec.encode_result(value, scope)
        label = f"the caller of {self.method.label}"
        return check_message_size(payload, scope.limits.max_message_size, label)

    def _answer(self, kind: int, payload: bytes, outcome: str, error: BaseException | None = None) -> None:
        if self.answered:
            return
        self.answered = True
        self.on_cancel = self.on_credit = None
        load = 0 if self.mailbox is None else self.mailbox.note_answered(self, outcome)
        if self.span is not None:
            self.span.end(outcome, error)
        del self._incoming.requests[self.id]
        self._incoming.reply(self, kind, load, payload)
        if self._take_back is not None:
            self._end_set_aside(self._take_back)


def _is_step(step: Any) -> bool:
    """Check one step of a chain. The handler's own calls pass it on, so a bad one would break other links."""
    return type(step) in (list, tuple) and tuple(map(type, step)) == (str, int, str)


class Incoming:
    def __init__(
        self,
        carrier: Carrier,
        scope: "HostScope",
        started_calls: StartedCalls | None = None,
        reply_keeper: ReplyKeeper | None = None,
    ) -> None:
        self.scope = scope
        self.started_calls = started_calls
        self.reply_keeper = reply_keeper
        self.link_name = ""
        self._link_key = 0
        self._to_run_alone: set[int] = set()
        self.newest_id = 0
        self.requests: dict[int, Request] = {}
        self._carrier: Carrier | None = carrier

    @property
    def is_closed(self) -> bool:
        return self._carrier is None

    def name_link(self, name: str) -> None:
        self.link_name, self._link_key = name, link_key(name)

    def reply(self, request: Request, kind: int, load: int, payload: bytes) -> None:
        """Send an item or an answer, and keep a copy in case this process dies before it arrives."""
        if (carrier := self._carrier) is None:
            return
        id, number, keeper = request.id, request._items_sent, self.reply_keeper
        carrier.send((kind, id, load, payload), id)
        is_small = len(payload) <= SMALL_REPLY_BYTES and type(payload) is not MultipartPayload
        if not is_small and kind != messages.ITEM and request.mailbox and (size := large_size_of(payload)):
            carrier.when_delivered(request.mailbox.count_reply(self, size), id)
        if keeper is None:
            return
        if is_small and not (number and carrier.is_waiting(id)):
            keeper.keep_small(carrier, self._link_key, id, number, kind, payload)
        else:
            keeper.keep_large(carrier, self._link_key, id, number, kind, payload)
            if request.mailbox is not None and request.mailbox.unanswered:
                keeper.catch_up()

    def send_ahead(self, message: WireMessage) -> None:
        """Send a message that may overtake large ones."""
        if self._carrier is not None:
            self._carrier.send(message, None)

    def flush(self) -> None:
        if self._carrier is not None:
            self._carrier.flush()

    def receive_request(self, message: WireMessage, is_trusted: bool) -> None:
        key = None
        if len(message) == _KEYED_LENGTH:
            kind, id, actor_id, method, chain, trace, key, payload = message
        else:
            kind, id, actor_id, method, chain, trace, payload = message
        # Refuse a malformed request now. Otherwise it would fail in the actor's turn, and crash it.
        if not is_trusted and (
            (type(kind), type(id), type(chain), type(trace), type(key), type(payload)) not in _REQUEST_TYPES
            or (kind | id) < 0
            or id in self.requests
            or (chain and not all(map(_is_step, chain)))
        ):
            raise ProtocolError("a request is malformed")
        if self._carrier is None:
            return
        if id > self.newest_id:
            self.newest_id = id
        arrived = Request(self, kind, id, actor_id, chain, trace, payload, perf_counter(), key)
        self.requests[id] = arrived
        if id in self._to_run_alone:
            self._to_run_alone.remove(id)
            arrived.runs_alone = True
        actor = self.scope.find_running_actor(actor_id)
        if actor is None:
            # The cause is a guess. The caller asks the actor's registry next, and learns the real one.
            arrived.fail(ActorDied(actor_id, False, Stopped("supervisor")))
        else:
            actor.mailbox.submit(arrived, method)

    def receive(self, message: WireMessage) -> None:
        """Take a message about a request."""
        if self._carrier is None:
            return
        kind = message[0]
        if kind == messages.ALONE:
            self._to_run_alone.add(message[1])
        elif (request := self.requests.get(message[1])) is None:
            pass  # The request was answered while this message was on its way.
        elif kind == messages.CANCEL:
            request.cancel()
        else:
            if kind == messages.CREDIT:
                request.credit += message[2]
            elif request.inbox is None:
                request.inbox = deque([message[2]])
            else:
                request.inbox.append(message[2])
            if request.on_credit is not None:
                request.on_credit()

    def close(self) -> None:
        """Cancel the requests of a caller that has gone. Its tells still run."""
        self._carrier = None
        for request in list(self.requests.values()):
            if request.kind != messages.TELL_REQUEST:
                request.cancel()
