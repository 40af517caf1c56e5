"""A link: the conversation between two processes, over whichever connection is up."""

import logging
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import trio
import trio_websocket

from actors._changes import Changes
from actors._nurseries import open_background
from actors.wire._addresses import Address
from actors.wire._codec import ValueCodec
from actors.wire._incoming import Incoming
from actors.wire._marks import DeathNotice
from actors.wire._messages import CANCEL, CHUNK, GOODBYE, ITEM, ProtocolError, WireMessage
from actors.wire._outgoing import Outgoing
from actors.wire._session import Session
from actors.wire._websocket import WebSocket

if TYPE_CHECKING:
    from actors.wire._endpoint import Endpoint

logger = logging.getLogger("actors")

_NOTICE = ValueCodec(DeathNotice, "goodbye")


class Link:
    def __init__(self, endpoint: "Endpoint", peer: Address, session: int) -> None:
        self.peer = peer
        self.session = session
        self.peer_session: int | None = None
        self.outgoing = Outgoing(self, endpoint, f"{endpoint.address.id}/{session}")
        self.outgoing.set_connected(False)
        self.changes = Changes()
        """Notified when a connection comes or goes, and when the link closes."""
        self.websocket: WebSocket | None = None
        self.heard = False
        """Set whenever a whole frame arrives."""
        self.we_dialled = True
        self._endpoint = endpoint
        self._incoming = Incoming(self, endpoint, endpoint.marks)
        self._session = Session()
        self._idle_writer: trio.lowlevel.Task | None = None

    @property
    def closed(self) -> bool:
        return self.outgoing.verdict is not None

    def send(self, message: WireMessage, lane: Hashable | None) -> None:
        self._session.put(message, lane)
        self._wake_writer()

    def withdraw(self, call_id: int, lane: Hashable) -> bool:
        withdrawn = self._session.withdraw(call_id, lane)
        self._wake_writer()
        return withdrawn

    def send_heartbeat(self) -> None:
        self._session.request_heartbeat()
        self._wake_writer()

    def pair_with(self, peer_session: int) -> None:
        self.peer_session = peer_session
        self._incoming.link_name = f"{self.peer.id}/{peer_session}"

    async def carry(self, websocket: WebSocket, *, we_dialled: bool) -> None:
        """Make `websocket` the link's connection, until it breaks or a better one comes."""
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
        self._session.rewind()
        self.outgoing.set_connected(True)
        self.changes.notify()
        try:
            async with open_background() as nursery:
                nursery.start_soon(self._write, websocket)
                await self._read(websocket)
        finally:
            if self.websocket is websocket:
                self.websocket = None
                self.outgoing.set_connected(False)
                self.changes.notify()

    def close(self, verdict: DeathNotice | str) -> None:
        """Fail our calls with `verdict`, and cancel the peer's."""
        if self.closed:
            return
        self._endpoint.forget(self, verdict)
        self._incoming.close()
        self.outgoing.close(verdict)
        self._session = Session()
        if self.websocket is not None:
            self.websocket.scope.cancel()
        self.changes.notify()

    def stop_listening(self) -> None:
        self._incoming.close()

    async def say_goodbye(self, notice: DeathNotice) -> None:
        """Deliver what is queued and then `notice`, for as long as the peer keeps reading."""
        session = self._session
        if self.websocket is None and session.delivered:
            return
        said = False
        acknowledged = -1
        while not self.closed and session.acknowledged > acknowledged:
            acknowledged = session.acknowledged
            with trio.move_on_after(self._endpoint.limits.flush_timeout):
                await self.changes.wait_until(lambda: self.closed or not session.has_large_messages)
                if not said:
                    self.send((GOODBYE, 0, _NOTICE.encode(notice)), None)
                    said = True
                    await self.changes.wait_until(lambda: self.closed or self.websocket is not None)
                # The peer answers by hanging up.
                await self.changes.wait_until(lambda: self.closed or self.websocket is None)
                return

    async def _read(self, websocket: WebSocket) -> None:
        while self.websocket is websocket and not self.closed:
            frame = await websocket.receive_frame()
            if self.closed:
                return
            self.heard = True
            try:
                for message in self._session.receive(frame):
                    self._dispatch(message)
            except Exception as error:
                # Resuming would only bring the same frame again.
                logger.error("closing the link to %s after a bad frame", self.peer.url, exc_info=error)
                self.close(f"it sent a bad frame ({error!r})")
            if self._session.has_frame:
                self._wake_writer()

    def _dispatch(self, message: list[Any]) -> None:
        kind = message[0]
        if kind < ITEM:
            if kind < CANCEL:
                self._incoming.check_request(message)
            self._incoming.receive(message)
        elif kind < CHUNK:
            if not self.closed:
                self.outgoing.receive(message)
        elif kind < GOODBYE:
            whole = self._session.assemble(message, self._endpoint.limits.max_message_size)
            if whole is not None:
                self._dispatch(whole)
        elif kind == GOODBYE:
            self.close(_NOTICE.decode(message[2]))
        else:
            raise ProtocolError(f"unknown kind of message {kind!r}")

    async def _write(self, websocket: WebSocket) -> None:
        """The only task that sends, because a cancelled send would corrupt the stream."""
        while self.websocket is websocket:
            session = self._session
            if not session.has_frame:
                self._wake_writer()
                self._idle_writer = trio.lowlevel.current_task()
                await trio.lowlevel.wait_task_rescheduled(self._stop_idling)
                continue
            had_large_messages = session.has_large_messages
            try:
                await websocket.connection.send_message(session.next_frame())
            except trio_websocket.ConnectionClosed:
                return  # The reader may still have the peer's last words to deliver.
            if had_large_messages and not session.has_large_messages:
                self.changes.notify()

    def _wake_writer(self) -> None:
        if self._idle_writer is not None:
            trio.lowlevel.reschedule(self._idle_writer)
            self._idle_writer = None

    def _stop_idling(self, _: object) -> trio.lowlevel.Abort:
        self._idle_writer = None
        return trio.lowlevel.Abort.SUCCEEDED
