"""The caller's half of a conversation with one process: the calls that await replies."""

import math
from collections import deque
from collections.abc import Callable

import trio
from trio.lowlevel import Abort, Task, checkpoint_if_cancelled, current_task, reschedule

from actors._base.causes import Crashed
from actors._base.errors import ActorDied, ActorError, ActorUnreachable, Overloaded, RemoteError
from actors._base.failures import announce_failure, failure_listeners
from actors._base.quick_dataclass import dataclass
from actors._calls.chains import CallChain
from actors._calls.interface import CallerMethod
from actors._calls.scope import CallScope
from actors._calls.trace import RequestTrace, Span, tracing
from actors._transport import messages
from actors._transport.kept_replies import KeptReply
from actors._transport.messages import Carrier, WireMessage
from actors._transport.started_calls import DeathNotice, started_calls_key
from actors._values.payloads import large_size_of
from actors._values.remote_errors import decode_error, decode_own_error

MAX_STREAMS = 10_000
_STUCK_SECONDS = 2.0
"""After this long with no answer, a sender that the actor may be waiting for gets more bytes."""


@dataclass(slots=True, eq=False, repr=False)
class OutgoingCall:
    """One attempt at a call, a tell or a stream."""

    channel: "CallChannel"
    kind: int
    message: CallerMethod
    wanted: bool
    id: int = 0
    result: bytes | None = None
    error: ActorError | None = None
    items: deque[bytes] | None = None
    """The items of a stream that have arrived and have not been taken yet."""
    span: Span | None = None
    on_end: Callable[[], None] | None = None
    """Called when the attempt ends. It is for a caller that is not a Trio task, and so cannot `wait`."""
    on_waited: Callable[[float], None] | None = None
    """Given the seconds that the request waited in the mailbox, if its method reports a notable wait."""
    places: int = 1
    """How much it adds to its channel's `busy`. A parked duplex call adds nothing."""
    items_received: int = 0
    size: int = 0
    """The bytes of a large request, for as long as it may be in the actor's mailbox."""
    _task: Task | None = None
    _to_credit: int = 0

    @property
    def unique_id(self) -> str:
        """The same as its `Request.unique_id` in the callee's process."""
        return f"{self.channel.outgoing.link_name}/{self.id}"

    async def wait(self) -> None:
        """Wait for the next thing from the callee: an item, a `result` or an `error`."""
        if self.items or self.result is not None or self.error is not None:
            await trio.lowlevel.checkpoint()
            return
        if self._task is not None:
            raise trio.BusyResourceError("another task is already reading this stream")
        self._task = current_task()
        try:
            await trio.lowlevel.wait_task_rescheduled(self._abort)
        finally:
            self._task = None

    def take_item(self) -> bytes | None:
        if not self.items:
            return None
        self._to_credit += messages.credit_for(self.items[0])
        if self._to_credit >= messages.STREAM_CREDIT // 2:
            self.channel.outgoing.grant(self, self._to_credit)
            self._to_credit = 0
        return self.items.popleft()

    def abandon(self) -> None:
        """Cancel the call, as nobody is waiting for it. The callee still answers after its clean-up."""
        if self.wanted:
            self.wanted = False
            self.channel.outgoing.cancel(self)

    def add_item(self, payload: bytes) -> None:
        if self.items is not None and self.wanted:
            self.items.append(payload)
            self.wake()

    def add_input_credit(self, size: int) -> None:
        raise messages.ProtocolError("only a duplex call has input")

    def wake(self) -> None:
        if self._task is not None:
            reschedule(self._task)
            self._task = None

    def _abort(self, _: object) -> Abort:
        self._task = None
        return Abort.SUCCEEDED


@dataclass(slots=True, eq=False, repr=False)
class CallChannel:
    """This process's calls to one actor. It allows `window` at a time, which bounds the actor's mailbox.

    It also limits the bytes of large requests, but only once there are more of them than the actor runs
    `at_once`. A call that waits here could therefore not have started anyway.
    """

    outgoing: "Outgoing"
    actor_id: str
    label: str
    window: int
    at_once: float = math.inf
    busy: int = 0
    """How many calls, tells and streams of this process are unfinished."""
    load: int = 0
    """How many calls of other processes the actor had when it sent its latest reply."""
    parked: int = 0
    """How many duplex calls of this process are unfinished, and are left out of `busy`."""
    dead: bool = False
    version: str = ""
    """If the actor is one of a group, the version of the group's code that it runs."""
    on_send: Callable[[OutgoingCall], None] | None = None
    """Called in the caller's task, with each attempt."""
    on_end: Callable[[OutgoingCall], None] | None = None
    waiting: int = 0
    """How many senders are in `wait_for_room`."""
    is_heavy: bool = False
    """Whether the limit on bytes has been reached."""
    on_give_up: Callable[[], None] | None = None
    """Called when one of the `waiting` is cancelled."""
    _large: int = 0
    _bytes: int = 0
    _extra_bytes: int = 0
    _reliefs: int = 0
    _streams: int = 0
    _room: trio.lowlevel.ParkingLot | None = None

    @property
    def usable(self) -> bool:
        return not self.dead and self.outgoing.close_reason is None

    @property
    def full(self) -> bool:
        return self.is_heavy or self.busy - self._streams >= self.window

    @property
    def has_place(self) -> bool:
        return self.busy - self._streams < self.window

    async def wait_for_room(self, *, may_be_awaited: bool = False, needs_place: bool = True) -> None:
        """`may_be_awaited` says that the actor may be waiting for the sender, which could deadlock."""
        if self._room is None:
            self._room = trio.lowlevel.ParkingLot()
        self.waiting += 1
        try:
            while (self.full if needs_place else self.is_heavy) and self.usable:
                await (self._park_or_make_room(self._room) if may_be_awaited else self._room.park())
            await checkpoint_if_cancelled()
        except BaseException:
            self.waiting -= 1
            self._wake_next()
            if self.on_give_up is not None:
                self.on_give_up()
            raise
        self.waiting -= 1
        if not needs_place:
            self._wake_next()

    async def _park_or_make_room(self, room: trio.lowlevel.ParkingLot) -> None:
        reliefs = self._reliefs
        with trio.move_on_after(_STUCK_SECONDS if self._large else math.inf) as patience:
            await room.park()
        if patience.cancelled_caught and self.is_heavy and reliefs == self._reliefs:
            self._reliefs += 1
            self._extra_bytes += messages.MAX_QUEUED_BYTES
            self._weigh()

    def _wake_next(self) -> None:
        # A sender that is woken in vain would lose its place in the line.
        if self._room and not self.usable:
            self._room.unpark_all()
        elif self._room and not self.is_heavy:
            self._room.unpark()

    def _weigh(self) -> None:
        is_over = self._bytes >= messages.MAX_QUEUED_BYTES + self._extra_bytes
        self.is_heavy = is_over and self._large > self.at_once

    def release_bytes(self, sent: OutgoingCall) -> None:
        self._large -= 1
        self._bytes -= sent.size
        self._reliefs += 1
        sent.size = self._extra_bytes = 0
        self._weigh()
        if sent.items_received:
            self._wake_next()

    def send(
        self,
        kind: int,
        message: CallerMethod,
        chain: CallChain,
        payload: bytes,
        trace: RequestTrace = 0,
        key: bytes | None = None,
    ) -> OutgoingCall:
        sent = OutgoingCall(self, kind, message, kind != messages.TELL_REQUEST)
        if kind == messages.STREAM_REQUEST:
            self.add_stream(sent)
        self.busy += 1
        if size := large_size_of(payload):
            sent.size = size
            self._large += 1
            self._bytes += size
            self._weigh()
            # The end of one large call can make room for many. Each of them wakes the next.
            if self._room and self.waiting == len(self._room) and not self.full:
                self._room.unpark()
        self.outgoing.send(sent, chain, payload, trace, key)
        return sent

    def add_stream(self, sent: OutgoingCall) -> None:
        if self._streams >= MAX_STREAMS:
            raise Overloaded(f"{MAX_STREAMS} streams from {self.label} are open here; close some")
        self._streams += 1
        sent.items = deque()

    def park(self, sent: OutgoingCall) -> None:
        self.busy -= sent.places
        self._streams -= sent.places
        self.parked += sent.places
        sent.places = 0
        if self.on_end is not None:
            self.on_end(sent)  # For a router, this frees a place just as an answer does.

    def end(self, sent: OutgoingCall) -> None:
        if sent.size:
            self.release_bytes(sent)
        self.busy -= sent.places
        if sent.kind == messages.STREAM_REQUEST:
            self._streams -= sent.places
            self.parked -= 1 - sent.places
        if sent.error is not None and type(sent.error) is ActorDied:
            self.dead = True
            # This is how a test learns of a crash in another process.
            if failure_listeners and isinstance(cause := sent.error.cause, Crashed):
                announce_failure(f"{self.label} {cause}", cause.traceback)
        if sent.span is not None:
            is_cancelled = not sent.wanted and sent.kind != messages.TELL_REQUEST
            sent.span.end("cancelled" if is_cancelled else "error" if sent.error else "ok", sent.error)
        sent.wake()
        if sent.on_end is not None:
            sent.on_end()
        if self._room:
            self._wake_next()
        if self.on_end is not None:
            self.on_end(sent)


class Outgoing:
    def __init__(self, carrier: Carrier, scope: CallScope, link_name: str = "") -> None:
        self.close_reason: DeathNotice | str | None = None
        """Set when the link has closed: the peer's death notice, or why it is unreachable."""
        self.connected = True
        self._carrier = carrier
        self._scope = scope
        self.link_name = link_name
        self.pending: dict[int, OutgoingCall] = {}
        self._last_id = 0
        self._last_id_that_may_have_left = 0

    def send(
        self, sent: OutgoingCall, chain: CallChain, payload: bytes, trace: RequestTrace, key: bytes | None
    ) -> None:
        self._last_id = sent.id = self._last_id + 1
        if sent.channel.on_send is not None:
            sent.channel.on_send(sent)
        if tracing.tracer is not None:
            sent.span, trace = tracing.tracer.begin_attempt(sent, trace)
        if self.close_reason is None:
            self.pending[sent.id] = sent
            actor_id = sent.channel.actor_id
            request = sent.kind, sent.id, actor_id, sent.message.name, chain, trace, payload
            self._carrier.send(request if key is None else (*request[:-1], key, payload), actor_id)
        else:
            self._fail(sent, self.close_reason)

    def ask_to_run_next_alone(self) -> None:
        if self.close_reason is None:
            self._carrier.send((messages.ALONE, self._last_id + 1), None)

    def grant(self, sent: OutgoingCall, items: int) -> None:
        if sent.id in self.pending:
            self._carrier.send((messages.CREDIT, sent.id, items), None)

    def send_input(self, sent: OutgoingCall, item: bytes) -> None:
        if sent.id in self.pending:
            self._carrier.send((messages.INPUT, sent.id, item), sent.channel.actor_id)

    def cancel(self, sent: OutgoingCall) -> None:
        if sent.id not in self.pending:
            if sent.error is not None:
                self._report_unwanted(sent, raised=isinstance(sent.error, RemoteError))
        elif self._carrier.withdraw(sent.id, sent.channel.actor_id):
            del self.pending[sent.id]
            sent.channel.end(sent)
        else:
            self._carrier.send((messages.CANCEL, sent.id), None)

    def receive(self, message: WireMessage) -> None:
        kind, id, load, payload = message
        sent = self.pending[id]
        channel = sent.channel
        if kind == messages.ITEM:
            sent.items_received += 1
            if sent.size:
                channel.release_bytes(sent)
            sent.add_item(payload)
            return
        if kind > messages.FAILED:
            if kind == messages.PARKED:
                channel.load = max(0, load - channel.busy + sent.places)
                channel.park(sent)
            elif kind == messages.INPUT_CREDIT:
                sent.add_input_credit(payload)
            elif sent.on_waited is not None:
                sent.on_waited(payload / 1e6)
            return
        # Subtract our own calls from the load. That is exact, except for calls that have not arrived yet.
        others = load - channel.busy + sent.places
        channel.load = others if others > 0 else 0
        del self.pending[id]
        if kind == messages.FAILED:
            sent.error = decode_own_error(payload, self._scope)
        elif kind == messages.RAISED:
            sent.error = decode_error(payload, self._scope)
        else:
            sent.result = payload
        if sent.error is not None and not sent.wanted:
            self._report_unwanted(sent, raised=kind == messages.RAISED)
        channel.end(sent)

    def set_connected(self, connected: bool) -> None:
        if self.connected:
            self._last_id_that_may_have_left = self._last_id
        self.connected = connected

    def count_unanswered(self, actor_id: str) -> int:
        return sum(each.channel.actor_id == actor_id for each in self.pending.values())

    def abandoned(self) -> list[tuple[int, int]]:
        """The `started_calls_key` and id of each cancelled call whose handler should have ended by now."""
        return [
            (started_calls_key(self.link_name, each.channel.actor_id), each.id)
            for each in self.pending.values()
            if not each.wanted and each.kind != messages.TELL_REQUEST and not each.message.shielded
        ]

    def may_have_replies(self, notice: DeathNotice) -> dict[int, int]:
        """Return the calls that a dead peer may have answered, with how many items each has had."""
        pending = self.pending.values()
        return {
            each.id: each.items_received
            for each in pending
            if each.wanted and self._may_have_run(each, notice)
        }

    def receive_kept(self, replies: list[KeptReply]) -> None:
        """Take the replies that a dead peer left. After a gap in a call's items, the rest are useless."""
        for reply in sorted(replies, key=lambda each: (each.id, each.number)):
            sent = self.pending.get(reply.id)
            if sent is not None and sent.items_received == reply.number:
                self.receive((reply.kind, reply.id, 0, reply.payload()))

    def close(self, close_reason: DeathNotice | str) -> None:
        self.set_connected(False)
        self.close_reason = close_reason
        pending, self.pending = self.pending, {}
        for sent in pending.values():
            self._fail(sent, close_reason)

    def _fail(self, sent: OutgoingCall, close_reason: DeathNotice | str) -> None:
        channel = sent.channel
        may_have_run = self._may_have_run(sent, close_reason)
        if isinstance(close_reason, str):
            sent.error = ActorUnreachable(channel.label, may_have_run, close_reason)
        else:
            sent.error = ActorDied(channel.label, may_have_run, close_reason.cause)
        channel.end(sent)

    def _may_have_run(self, sent: OutgoingCall, close_reason: DeathNotice | str) -> bool:
        if sent.id > self._last_id_that_may_have_left:
            return False
        if isinstance(close_reason, str) or close_reason.started is None:
            return True
        return close_reason.started.may_include(
            started_calls_key(self.link_name, sent.channel.actor_id), sent.id
        )

    def _report_unwanted(self, sent: OutgoingCall, *, raised: bool) -> None:
        label = f"{sent.channel.label}.{sent.message.name}"
        assert sent.error is not None
        if raised or (sent.kind == messages.TELL_REQUEST and not isinstance(sent.error, ActorDied)):
            self._scope.actor_host.report_unclaimed(label, sent.error)
