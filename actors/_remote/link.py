"""A link carries the calls between two processes. It outlives any one connection between them."""

import logging
import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

import trio

from actors._base.addresses import Address
from actors._base.changes import ChangeNotifier
from actors._base.nurseries import open_trio_background
from actors._calls.outgoing import Outgoing
from actors._local.incoming import Incoming
from actors._remote.targets import ENDPOINT_CLOSED
from actors._transport import messages
from actors._transport.frames import Frames
from actors._transport.messages import ProtocolError, WireMessage
from actors._transport.session import LinkSession
from actors._transport.started_calls import DeathNotice
from actors._transport.websocket import WebSocket
from actors._values.codec import ValueCodec

if TYPE_CHECKING:
    from actors._remote.endpoint import Endpoint

logger = logging.getLogger("actors")

GAVE_UP = "it gave up on this process, which was out of reach for too long"

_NOTICE = ValueCodec(DeathNotice, "goodbye")
_MEMBERS = ValueCodec(list[str], "members")
_WORTH_A_FRAME = 32
"""Send a frame as soon as it has this many messages, so that the peer can work while we make more."""


class Link:
    def __init__(self, endpoint: "Endpoint", peer: Address, session: int) -> None:
        self.peer = peer
        self.session = session
        self.peer_session: int | None = None
        self.outgoing = Outgoing(self, endpoint, f"{endpoint.address.id}/{session}")
        self.outgoing.set_connected(False)
        self.changes = ChangeNotifier()
        """Notified when a connection comes or goes, and when the link wakes, falls silent or closes."""
        self.websocket: WebSocket | None = None
        self.heard = False
        """Set whenever a whole frame arrives."""
        self.we_dialled = True
        self._endpoint = endpoint
        self.incoming = Incoming(self, endpoint, endpoint.started_calls, endpoint.reply_keeper)
        self._session = LinkSession()
        self._is_leaving = False
        self._idle_writer: trio.lowlevel.Task | None = None
        self._flush_is_due = False

    @property
    def closed(self) -> bool:
        return self.outgoing.close_reason is not None

    @trio.lowlevel.enable_ki_protection  # Ctrl-C must not come between taking a frame and writing it.
    def send(self, message: WireMessage, lane: Hashable | None) -> None:
        session = self._session
        session.put(message, lane)
        if session.is_resting:
            self.wake()
        kind = message[0]
        # Holding a message back pays only if others are likely to join it.
        if kind == messages.CALL_REQUEST:
            is_alone = len(self.outgoing.pending) == 1
        else:
            is_alone = kind == messages.RESULT and not self.incoming.requests
        if is_alone or len(session.ready) == _WORTH_A_FRAME:
            self.flush()
        elif not self._flush_is_due:
            self._flush_soon()

    def flush(self) -> None:
        """Write a frame right now, if the socket takes it. The writer task sends whatever is left."""
        self._flush_is_due = False
        if self.websocket is not None:
            frames = self.websocket.frames
            if frames.fd is not None and not frames.is_backed_up and self._session.has_frame:
                self._put_frame(frames)
            if frames.unsent or self._session.has_frame:
                self._wake_writer()

    def is_waiting(self, lane: Hashable) -> bool:
        return self._session.is_waiting(lane)

    def when_delivered(self, callback: Callable[[], None], lane: Hashable | None) -> None:
        if self.closed:
            callback()
        else:
            self._session.when_delivered(callback, lane)

    def withdraw(self, call_id: int, lane: Hashable) -> bool:
        withdrawn = self._session.withdraw(call_id, lane)
        self._wake_writer()
        if withdrawn:
            self.changes.notify()
        return withdrawn

    @property
    def is_idle(self) -> bool:
        return self._session.is_idle

    @property
    def is_resting(self) -> bool:
        return self._session.is_resting

    def rest(self) -> None:
        """Send a last heartbeat. Until a message passes, send more only when the peer asks for them."""
        self._session.is_resting = True
        self.send_heartbeat()

    def wake(self) -> None:
        self._session.is_resting = False
        self.changes.notify()

    def send_heartbeat(self) -> None:
        if self._endpoint.reply_keeper is not None:
            self._endpoint.reply_keeper.give_back_pages()
        self._session.request_heartbeat()
        self._wake_writer()

    def send_members(self, members: list[str]) -> None:
        self.send((messages.MEMBERS, 0, _MEMBERS.encode(members)), None)

    def pair_with(self, peer_session: int) -> None:
        self.peer_session = peer_session
        self.incoming.name_link(f"{self.peer.id}/{peer_session}")

    async def carry(self, websocket: WebSocket, *, we_dialled: bool) -> None:
        """Use `websocket` as the link's connection, until it breaks or another replaces it."""
        if self.closed:
            return
        if self.websocket is not None:
            # When both ends dial at once, both keep the connection that the lower id made.
            lower_dialled = we_dialled == (str(self._endpoint.address.id) < str(self.peer.id))
            if we_dialled != self.we_dialled and not lower_dialled:
                return
            self.websocket.scope.cancel()
        websocket.scope.deadline = math.inf
        self.websocket, self.we_dialled = websocket, we_dialled
        # Let the previous connection's writer exit, so that it is not taken for the new one.
        self._wake_writer()
        self._session.rewind(may_share=websocket.is_local and self._endpoint.limits.shared_memory)
        self.outgoing.set_connected(True)
        self.changes.notify()
        try:
            async with open_trio_background() as nursery:
                nursery.start_soon(self._write, websocket)
                await websocket.frames.pump(partial(self._deliver, websocket), self._endpoint.host_loop)
        finally:
            if self.websocket is websocket:
                self.websocket = None
                self.outgoing.set_connected(False)
                self.changes.notify()

    def close(self, close_reason: DeathNotice | str) -> None:
        """Fail our calls with `close_reason`, and cancel the peer's."""
        if self.closed:
            return
        self._endpoint.forget(self, close_reason)
        self.incoming.close()
        self.outgoing.close(close_reason)
        self._session.close()
        self._session = LinkSession()
        if self.websocket is not None:
            self.websocket.scope.cancel()
        self.changes.notify()

    async def say_goodbye(self, notice: DeathNotice) -> None:
        """Deliver what is queued and then `notice`, for as long as the peer keeps reading."""
        session = self._session
        if self.websocket is None and session.delivered:
            return
        said, self._is_leaving = False, True
        acknowledged = -1
        while not self.closed and session.acknowledged > acknowledged:
            acknowledged = session.acknowledged
            with trio.move_on_after(self._endpoint.limits.flush_timeout):
                await self.changes.wait_until(lambda: self.closed or not session.has_large_messages)
                if not said:
                    self.send((messages.GOODBYE, 0, _NOTICE.encode(notice)), None)
                    said = True
                    await self.changes.wait_until(lambda: self.closed or self.websocket is not None)
                # The peer answers by hanging up.
                await self.changes.wait_until(lambda: self.closed or self.websocket is None)
                self.close(ENDPOINT_CLOSED)  # It would otherwise be dialled again while other links finish.
                return

    def _deliver(self, websocket: WebSocket) -> None:
        frames, session = websocket.frames, self._session
        max_size = self._endpoint.limits.max_message_size
        while frames.messages and self.websocket is websocket and self.outgoing.close_reason is None:
            self.heard = True
            try:
                received = session.receive(frames.messages.popleft(), max_size)
                if session.is_resting and received:
                    self.wake()
                self._dispatch(received)
            except Exception as error:
                # Resuming would only bring the same frame again.
                logger.error("closing the link to %s after a bad frame", self.peer.url, exc_info=error)
                self.close(f"it sent a bad frame ({error!r})")
        if session.has_frame or frames.unsent:
            self.flush()

    def _dispatch(self, received: list[list[Any]]) -> None:
        incoming, outgoing = self.incoming, self.outgoing
        for message in received:
            kind = message[0]
            if kind < messages.CANCEL:
                incoming.receive_request(message, is_trusted=False)
            elif messages.ITEM <= kind < messages.CHUNK:
                if not isinstance(message[3], bytes):
                    raise ProtocolError("a reply is malformed")  # It would fail later, in the caller's task.
                if outgoing.close_reason is None:
                    outgoing.receive(message)
            else:
                self._dispatch_other(kind, message)

    def _dispatch_other(self, kind: int, message: list[Any]) -> None:
        if kind < messages.ITEM:
            self.incoming.receive(message)
        elif kind == messages.GOODBYE:
            self.close(_NOTICE.decode(message[2]))
        elif (kind == messages.INPUT and isinstance(message[2], bytes)) or kind == messages.ALONE:
            self.incoming.receive(message)
        elif kind in (messages.INPUT_CREDIT, messages.PARKED, messages.WAITED) and type(message[3]) is int:
            if self.outgoing.close_reason is None:
                self.outgoing.receive(message)
        elif kind == messages.MEMBERS:
            self._endpoint.leaders.hear_members(self.peer, _MEMBERS.decode(message[2]))
        else:
            raise ProtocolError(f"unknown kind of message {kind!r}")

    def _flush_soon(self) -> None:
        """Send after the other tasks of this scheduler round have added their messages."""
        self._flush_is_due = True
        if (host_loop := self._endpoint.host_loop) is None:
            self._wake_writer()
        else:
            host_loop.call_soon(self.flush)

    def _put_frame(self, frames: Frames) -> None:
        session = self._session
        had_large_messages = self._is_leaving and session.has_large_messages
        frames.put(session.next_frame())
        if had_large_messages and not session.has_large_messages:
            self.changes.notify()

    async def _write(self, websocket: WebSocket) -> None:
        """The writer task. No other task waits to send, because a cancelled send would corrupt the stream."""
        frames = websocket.frames
        while self.websocket is websocket:
            if not frames.unsent and self._session.has_frame:
                self._put_frame(frames)
            if frames.unsent:
                try:
                    await frames.drain()
                except (trio.BrokenResourceError, trio.ClosedResourceError):
                    return  # The reader may still have messages from the peer to deliver.
            elif self._session.has_frame:
                await trio.lowlevel.checkpoint()
            else:
                self._idle_writer, self._flush_is_due = trio.lowlevel.current_task(), False
                await trio.lowlevel.wait_task_rescheduled(self._stop_idling)

    def _wake_writer(self) -> None:
        if self._idle_writer is not None:
            trio.lowlevel.reschedule(self._idle_writer)
            self._idle_writer = None

    def _stop_idling(self, _: object) -> trio.lowlevel.Abort:
        self._idle_writer = None
        return trio.lowlevel.Abort.SUCCEEDED
