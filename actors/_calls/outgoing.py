"""The caller's half of a conversation with one process: the calls that await replies."""

from collections import deque
from collections.abc import Callable

import trio
from trio.lowlevel import Abort, Task, checkpoint_if_cancelled, current_task, reschedule

from actors._base.errors import ActorDied, ActorError, ActorUnreachable, Overloaded, RemoteError
from actors._calls.chains import Chain
from actors._calls.interface import Message
from actors._calls.scope import Scope
from actors._calls.trace import Span, Trace, tracing
from actors._transport.messages import (
    CANCEL,
    CREDIT,
    FAILED,
    ITEM,
    RAISED,
    STREAM,
    STREAM_CREDIT,
    TELL,
    Carrier,
    WireMessage,
)
from actors._transport.started_calls import DeathNotice, mark_key
from actors._values.remote_errors import decode_error, decode_own_error

MAX_STREAMS = 10_000


class Exchange:
    """One attempt at a call, a tell or a stream."""

    __slots__ = (
        "_items",
        "_task",
        "_to_credit",
        "channel",
        "error",
        "id",
        "kind",
        "message",
        "on_end",
        "result",
        "span",
        "wanted",
    )

    def __init__(self, channel: "Channel", id: int, kind: int, message: Message) -> None:
        self.channel = channel
        self.id = id
        self.kind = kind
        self.message = message
        self.result: bytes | None = None
        self.error: ActorError | None = None
        self.wanted = kind != TELL
        self.span: Span | None = None
        self.on_end: Callable[[], None] | None = None
        """For a caller that is not a Trio task."""
        self._task: Task | None = None
        self._items: deque[bytes] | None = deque() if kind == STREAM else None
        self._to_credit = 0

    async def wait(self) -> None:
        """Wait for the next thing from the callee: an item, a `result` or an `error`."""
        if self._items or self.result is not None or self.error is not None:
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
        if not self._items:
            return None
        self._to_credit += 1
        if self._to_credit == STREAM_CREDIT // 2:
            self.channel.outgoing.grant(self, self._to_credit)
            self._to_credit = 0
        return self._items.popleft()

    def abandon(self) -> None:
        """Nobody is waiting any more. The callee still answers, once its clean-up is over."""
        if self.wanted:
            self.wanted = False
            self.channel.outgoing.cancel(self)

    def add_item(self, payload: bytes) -> None:
        if self._items is not None and self.wanted:
            self._items.append(payload)
            self.wake()

    def wake(self) -> None:
        if self._task is not None:
            reschedule(self._task)
            self._task = None

    def _abort(self, _: object) -> Abort:
        self._task = None
        return Abort.SUCCEEDED


class Channel:
    """This process's calls to one actor. Its window is what bounds the actor's mailbox."""

    __slots__ = (
        "_room",
        "_streams",
        "_window",
        "actor",
        "busy",
        "dead",
        "label",
        "load",
        "on_end",
        "outgoing",
    )

    def __init__(self, outgoing: "Outgoing", actor: str, label: str, window: int) -> None:
        self.outgoing = outgoing
        self.actor = actor
        self.label = label
        self.busy = 0
        """Our unfinished calls, tells and streams."""
        self.load = 0
        """Everyone else's, as of the latest reply."""
        self.dead = False
        self.on_end: Callable[[Exchange], None] | None = None
        self._window = window
        self._streams = 0
        self._room: trio.lowlevel.ParkingLot | None = None

    @property
    def usable(self) -> bool:
        return not self.dead and self.outgoing.verdict is None

    @property
    def full(self) -> bool:
        return self.busy - self._streams >= self._window

    async def wait_for_room(self) -> None:
        if self._room is None:
            self._room = trio.lowlevel.ParkingLot()
        while self.full and self.usable:
            await self._room.park()
        try:
            await checkpoint_if_cancelled()
        except BaseException:
            self._room.unpark()
            raise

    def send(self, kind: int, message: Message, chain: Chain, payload: bytes, trace: Trace = 0) -> Exchange:
        if kind == STREAM:
            if self._streams >= MAX_STREAMS:
                raise Overloaded(f"{MAX_STREAMS} streams from {self.label} are open here; close some")
            self._streams += 1
        self.busy += 1
        return self.outgoing.send(self, kind, message, chain, payload, trace)

    def end(self, exchange: Exchange) -> None:
        self.busy -= 1
        if exchange.kind == STREAM:
            self._streams -= 1
        if exchange.error is not None and type(exchange.error) is ActorDied:
            self.dead = True
        if exchange.span is not None:
            is_cancelled = not exchange.wanted and exchange.kind != TELL
            exchange.span.end(
                "cancelled" if is_cancelled else "error" if exchange.error else "ok", exchange.error
            )
        exchange.wake()
        if exchange.on_end is not None:
            exchange.on_end()
        if self._room:
            self._room.unpark(count=1 if self.usable else len(self._room))
        if self.on_end is not None:
            self.on_end(exchange)


class Outgoing:
    def __init__(self, carrier: Carrier, scope: Scope, link_name: str = "") -> None:
        self.verdict: DeathNotice | str | None = None
        """Once the link is over: the peer's death, or why it is unreachable."""
        self.connected = True
        self._carrier = carrier
        self._scope = scope
        self._link_name = link_name
        self.exchanges: dict[int, Exchange] = {}
        self._last_id = 0
        self._last_id_that_may_have_left = 0

    def send(
        self, channel: Channel, kind: int, message: Message, chain: Chain, payload: bytes, trace: Trace
    ) -> Exchange:
        self._last_id = id = self._last_id + 1
        exchange = Exchange(channel, id, kind, message)
        if tracing.tracer is not None:
            exchange.span, trace = tracing.tracer.begin_attempt(exchange, trace)
        if self.verdict is None:
            self.exchanges[id] = exchange
            self._carrier.send((kind, id, channel.actor, message.name, chain, trace, payload), channel.actor)
        else:
            self._fail(exchange, self.verdict)
        return exchange

    def grant(self, exchange: Exchange, items: int) -> None:
        if exchange.id in self.exchanges:
            self._carrier.send((CREDIT, exchange.id, items), None)

    def cancel(self, exchange: Exchange) -> None:
        if exchange.id not in self.exchanges:
            if exchange.error is not None:
                self._report_unwanted(exchange, raised=isinstance(exchange.error, RemoteError))
        elif self._carrier.withdraw(exchange.id, exchange.channel.actor):
            del self.exchanges[exchange.id]
            exchange.channel.end(exchange)
        else:
            self._carrier.send((CANCEL, exchange.id), None)

    def receive(self, message: WireMessage) -> None:
        kind, id, load, payload = message
        exchange = self.exchanges[id]
        channel = exchange.channel
        if kind == ITEM:
            exchange.add_item(payload)
            return
        # Replies keep their order, so the count is exact but for what is on its way there.
        channel.load = max(0, load - channel.busy + 1)
        del self.exchanges[id]
        if kind == FAILED:
            exchange.error = decode_own_error(payload, self._scope)
        elif kind == RAISED:
            exchange.error = decode_error(payload, self._scope)
        else:
            exchange.result = payload
        if exchange.error is not None and not exchange.wanted:
            self._report_unwanted(exchange, raised=kind == RAISED)
        channel.end(exchange)

    def set_connected(self, connected: bool) -> None:
        if self.connected:
            self._last_id_that_may_have_left = self._last_id
        self.connected = connected

    def count_unanswered(self, actor: str) -> int:
        return sum(each.channel.actor == actor for each in self.exchanges.values())

    def abandoned(self) -> list[tuple[int, int]]:
        """The mark key and id of each cancelled call whose handler should have ended by now."""
        return [
            (mark_key(self._link_name, each.channel.actor), each.id)
            for each in self.exchanges.values()
            if not each.wanted and each.kind != TELL and not each.message.shielded
        ]

    def close(self, verdict: DeathNotice | str) -> None:
        self.set_connected(False)
        self.verdict = verdict
        exchanges, self.exchanges = self.exchanges, {}
        for exchange in exchanges.values():
            self._fail(exchange, verdict)

    def _fail(self, exchange: Exchange, verdict: DeathNotice | str) -> None:
        channel = exchange.channel
        may_have_run = exchange.id <= self._last_id_that_may_have_left
        if isinstance(verdict, str):
            exchange.error = ActorUnreachable(channel.label, may_have_run, verdict)
        else:
            if may_have_run and verdict.started is not None:
                key = mark_key(self._link_name, channel.actor)
                may_have_run = verdict.started.may_include(key, exchange.id)
            exchange.error = ActorDied(channel.label, may_have_run, verdict.cause)
        channel.end(exchange)

    def _report_unwanted(self, exchange: Exchange, *, raised: bool) -> None:
        label = f"{exchange.channel.label}.{exchange.message.name}"
        assert exchange.error is not None
        if raised or (exchange.kind == TELL and not isinstance(exchange.error, ActorDied)):
            self._scope.site.report_unclaimed(label, exchange.error)
