"""The caller's end of a duplex call, in which both sides send items while the handler runs.

Each direction has a window of bytes, so memory is bounded however large the items are. The caller may send
nothing until the handler first asks for input. An attempt that is refused has therefore used none of the
input, and can go to another actor. The handler's end is `actors/_local/duplex.py`.
"""

from collections.abc import Awaitable, Callable
from dataclasses import field

from actors._base.any_loop_changes import AnyLoopNotifier
from actors._base.errors import ActorError, RemoteError
from actors._base.quick_dataclass import dataclass
from actors._calls.calling import (
    CallAttempts,
    CallTarget,
    note_call_failure,
    raise_loss_if_refused,
    retry_or_raise,
)
from actors._calls.interface import CallerMethod
from actors._calls.outgoing import CallChannel, OutgoingCall
from actors._calls.trace import trace_to_send
from actors._transport import messages
from actors._values.payloads import check_message_size, size_of

WINDOW_BYTES = 512 * 1024
"""How far a sender may be ahead of its reader. The item that uses up the window may be of any size."""
_ITEM_OVERHEAD_BYTES = 256


def cost_of(item: bytes) -> int:
    return size_of(item) + _ITEM_OVERHEAD_BYTES


@dataclass(slots=True, eq=False, repr=False)
class _Attempt(OutgoingCall):
    input_credit: int = 0
    changes: AnyLoopNotifier = field(init=False)

    def wake(self) -> None:
        self.changes.notify()

    def add_input_credit(self, size: int) -> None:
        self.input_credit += size
        self.changes.notify()


class DuplexCall:
    """One task calls `receive`, which also makes the attempts, and another may call `send`.

    The tasks may be Trio's, or those of an asyncio loop on the same thread. `choose` gives the channel for
    each attempt, as `target.choose` does on Trio. Finish with `cancel` or `detach`.
    """

    def __init__(
        self,
        target: CallTarget,
        message: CallerMethod,
        payload: bytes,
        choose: Callable[[CallAttempts], Awaitable[CallChannel]],
    ) -> None:
        self._target = target
        self._message = message
        self._payload = payload
        self._choose = choose
        self._attempts = CallAttempts(())
        self._changes = AnyLoopNotifier()
        self._sent: _Attempt | None = None
        self._is_repeatable = True
        self._input_ended = False
        self._to_credit = 0

    async def receive(self) -> bytes | None:
        """Return the handler's next item, or None once it has returned. Raise its error if it failed."""
        try:
            while True:
                sent = self._sent or await self._attempt()
                if (item := self.receive_nowait()) is not None:
                    return item
                if sent.result is not None:
                    return None
                if sent.error is None:
                    await self._changes.wait()
                else:
                    sent.wanted = False
                    retry_or_raise(self._target, sent, self._attempts, repeatable=self._is_repeatable)
                    self._sent = None
        except ActorError as error:
            raise_loss_if_refused(self._target, error, self._attempts)
            note_call_failure(self._target, error)
            raise

    def receive_nowait(self) -> bytes | None:
        """Return the next item if it has already arrived, and otherwise None."""
        if (sent := self._sent) is None or not sent.items:
            return None
        self._forget_request()
        self._to_credit += cost_of(item := sent.items.popleft())
        if self._to_credit >= WINDOW_BYTES // 2:
            sent.channel.outgoing.grant(sent, self._to_credit)
            self._to_credit = 0
        return item

    async def wait_until_wanted(self) -> None:
        """Wait until the handler has asked for input and has room for an item. It may never do so."""
        await self._changes.wait_until(self._is_wanted)

    async def send(self, item: bytes) -> None:
        """Wait until an item is wanted, and send this one. It must not be empty."""
        await self.wait_until_wanted()
        self.send_nowait(item)

    def send_nowait(self, item: bytes) -> None:
        """Send an item even if the window is full. It is dropped if no attempt is under way."""
        assert item, "an empty item would end the input"
        if (sent := self._sent) is not None and not self._input_ended:
            self._forget_request()
            check_message_size(item, self._target.scope.limits.max_message_size, self._target.label)
            sent.input_credit -= cost_of(item)
            sent.channel.outgoing.send_input(sent, item)

    def end_input(self) -> None:
        """Tell the handler that no more items will come. It can still send its own."""
        if not self._input_ended:
            self._input_ended = True
            if (sent := self._sent) is not None:
                sent.channel.outgoing.send_input(sent, b"")

    def cancel(self) -> None:
        """Cancel the handler, unless it has ended or is detached."""
        if self._sent is not None:
            self._sent.abandon()

    def detach(self, report: Callable[[ActorError], object]) -> None:
        """Read no more, and leave the handler running. `report` gets its error if it raises one.

        The handler must send nothing more, since nobody will give it room.
        """
        sent, self._sent = self._sent, None
        if sent is None or not sent.wanted:
            return

        def report_error() -> None:
            sent.on_end = None  # It is in a cycle.
            if isinstance(sent.error, RemoteError):
                report(sent.error)

        sent.items, sent.on_end = None, report_error
        if sent.error is not None or sent.result is not None:
            report_error()

    def _is_wanted(self) -> bool:
        sent = self._sent
        return sent is not None and sent.input_credit > 0 and sent.error is None and sent.result is None

    def _forget_request(self) -> None:
        """Once an item has passed in either direction, the call cannot be made again."""
        self._is_repeatable, self._payload = False, b""

    async def _attempt(self) -> _Attempt:
        target, attempts = self._target, self._attempts
        check_message_size(self._payload, target.scope.limits.max_message_size, target.label)
        channel = await self._choose(attempts)
        sent = _Attempt(channel, messages.STREAM_REQUEST, self._message, True)
        sent.changes = self._changes
        channel.add_stream(sent)
        channel.busy += 1
        attempts.isolate_if_last(channel)
        channel.outgoing.send(sent, (), self._payload, trace_to_send(), target.sent_key)
        self._sent = sent
        if self._input_ended:
            channel.outgoing.send_input(sent, b"")
        return sent
