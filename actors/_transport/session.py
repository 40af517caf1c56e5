"""Ordered, resumable delivery of messages in frames. No sockets and no clock.

A frame is the msgpack array `[number, acknowledged, messages]`. Frames with messages are numbered
from 1 and kept until acknowledged, so that a new connection can send them again. Number 0 is a
bare acknowledgement, which is also the heartbeat. Number -1 is a heartbeat that a resting peer must answer.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import msgpack

from actors._transport.messages import CHUNK, GOODBYE, RING_ANSWER, RING_OFFER, ProtocolError, WireMessage
from actors._transport.transfers import CHUNK_SIZE, IncomingTransfers, OutgoingTransfers, is_large
from actors._values.packing import unpack_tree
from actors._values.payloads import size_of

MAX_FRAME_SIZE = 5 * CHUNK_SIZE
_ACKNOWLEDGE_AFTER_BYTES = 1024**2
# A cancellation waits behind whatever is queued in the sockets, so keep that amount small.
_MAX_UNACKNOWLEDGED_BYTES = 4 * 1024**2
_ASKING = -1
_RECEIPT = 255
"""The kind of a marker that waits in a lane like a message, and is never sent."""


class _Packing(threading.local):
    """A thread's links share one packer. Its buffer never shrinks, and has 512 KiB after packing a chunk."""

    def __init__(self) -> None:
        self.packer = msgpack.Packer(buf_size=1024)


_packing = _Packing()


class LinkSession:
    """One end's state of delivery. It outlives connections, and its `Link` moves the frames."""

    def __init__(self) -> None:
        self.acknowledged = 0
        """The number of the last frame of ours that the peer has received."""
        self.ready: deque[bytes] = deque()
        """The messages for the next frame, packed."""
        self.is_resting = False
        """Whether this end sends heartbeats only when it is asked to."""
        self._pack = _packing.packer.pack
        self._pack_array_header = _packing.packer.pack_array_header
        self._outgoing_transfers = OutgoingTransfers(self._emit)
        self._lanes = self._outgoing_transfers.lanes
        self._incoming_transfers = IncomingTransfers(self._emit, self._outgoing_transfers.note_array)
        self._unacknowledged: deque[tuple[bytes, int, int]] = deque()
        """The frames that may need resending, each with the ring's `written` and our `_framed` after it."""
        self._framed = 0
        """How many messages have been put in frames."""
        self._receipts: deque[tuple[int, Callable[[], None]]] = deque()
        """What to call once the peer has acknowledged so many messages."""
        self._unacknowledged_bytes = 0
        self._to_resend: deque[bytes] = deque()
        self._received = 0
        self._bytes_to_acknowledge = 0
        self._heartbeat_due = False

    @property
    def has_large_messages(self) -> bool:
        return bool(self._lanes)

    @property
    def delivered(self) -> bool:
        return not (self.ready or self._lanes or self._unacknowledged)

    @property
    def is_idle(self) -> bool:
        return self.delivered and not self._outgoing_transfers.may_hold_pages

    @property
    def has_frame(self) -> bool:
        return bool(
            self.ready or self._to_resend or self._heartbeat_due or (self._lanes and self._may_send_chunk())
        )

    def put(self, message: WireMessage, lane: Hashable | None) -> None:
        if lane is not None and (is_large(message[-1]) or lane in self._lanes):
            self._outgoing_transfers.put(message, lane)
        else:
            self.ready.append(self._pack(message))

    def is_waiting(self, lane: Hashable) -> bool:
        return lane in self._lanes

    def when_delivered(self, callback: Callable[[], None], lane: Hashable | None) -> None:
        if lane in self._lanes:
            self._outgoing_transfers.put((_RECEIPT, 0, callback, b""), lane)
        elif self.ready or self._unacknowledged:
            self._receipts.append((self._framed + len(self.ready), callback))
        else:
            callback()

    def withdraw(self, call_id: int, lane: Hashable) -> bool:
        return self._outgoing_transfers.withdraw(call_id, lane)

    def request_heartbeat(self) -> None:
        self._heartbeat_due = True
        self._outgoing_transfers.note_heartbeat()

    def rewind(self, *, may_share: bool = False) -> None:
        """Resend unacknowledged frames on a new connection. `may_share` allows it to use shared memory."""
        self._to_resend = deque(frame for frame, *_ in self._unacknowledged)
        self._heartbeat_due = True
        self._outgoing_transfers.may_share = may_share

    def next_frame(self) -> bytes:
        if self._to_resend:
            return self._to_resend.popleft()
        parts = self._take_ready()
        if self._lanes and not self.ready and self._may_send_chunk():
            self._outgoing_transfers.emit_chunks()
            parts += self._take_ready()
        number = (
            self.acknowledged + len(self._unacknowledged) + 1 if parts else 0 if self.is_resting else _ASKING
        )
        pack = self._pack
        frame = b"".join(
            (b"\x93", pack(number), pack(self._received), self._pack_array_header(len(parts)), *parts)
        )
        self._heartbeat_due = False
        self._bytes_to_acknowledge = self._incoming_transfers.shared_bytes = 0
        if parts:
            ring = self._outgoing_transfers.ring
            # If messages are still waiting, they may refer to the ring, so this frame must free none of it.
            written = ring.written if ring and not self.ready else 0
            self._unacknowledged.append((frame, written, self._framed))
            self._unacknowledged_bytes += len(frame)
        return frame

    def receive(self, frame: bytes | bytearray, max_size: int) -> list[list[Any]]:
        """Take in a frame, and return the whole messages that it delivers. A repeated frame gives none."""
        number, acknowledged, messages = unpack_tree(frame)
        if acknowledged > self.acknowledged + len(self._unacknowledged) or number > self._received + 1:
            raise ProtocolError("a frame is out of sequence")
        while self.acknowledged < acknowledged:
            sent, written, framed = self._unacknowledged.popleft()
            self._unacknowledged_bytes -= len(sent)
            self.acknowledged += 1
            if written and (ring := self._outgoing_transfers.ring):
                ring.free_up_to(written)
            while self._receipts and self._receipts[0][0] <= framed:
                self._receipts.popleft()[1]()
        if number <= self._received:
            self._heartbeat_due |= self.is_resting and number == _ASKING
            return []
        whole = []
        for message in messages:
            if message[0] < CHUNK or message[0] == GOODBYE or message[0] > RING_ANSWER:
                whole.append(message)
            elif (assembled := self._take_in(message, max_size)) is not None:
                whole.append(assembled)
                # The sender may be waiting to hear of it, and the last chunk is often too small to count.
                self._heartbeat_due |= size_of(assembled[-1]) >= _ACKNOWLEDGE_AFTER_BYTES
        self._received = number
        self._bytes_to_acknowledge += len(frame)
        if self._bytes_to_acknowledge + self._incoming_transfers.shared_bytes >= _ACKNOWLEDGE_AFTER_BYTES:
            self._heartbeat_due = True
        return whole

    def close(self) -> None:
        markers = [each for lane in self._lanes.values() for each in lane.messages if each[0] == _RECEIPT]
        for callback in [*(each[1] for each in self._receipts), *(each[2] for each in markers)]:
            callback()
        self._outgoing_transfers.close()
        self._incoming_transfers.close()

    def _take_in(self, message: list[Any], max_size: int) -> list[Any] | None:
        if message[0] < GOODBYE:
            return self._incoming_transfers.receive(message, max_size)
        if message[0] == RING_OFFER:
            self._incoming_transfers.consider_offer(message[1:], self._outgoing_transfers.may_share)
        elif message[0] == RING_ANSWER:
            self._outgoing_transfers.note_answer(message[1] is True)
        else:
            raise ProtocolError(f"unknown kind of message {message[0]!r}")
        return None

    def _emit(self, message: WireMessage) -> None:
        if message[0] == _RECEIPT:
            self._receipts.append((self._framed + len(self.ready), message[2]))
        else:
            self.ready.append(self._pack(message))

    def _take_ready(self) -> list[bytes]:
        ready = self.ready
        parts: list[bytes] = []
        size = 0
        while ready and size < CHUNK_SIZE:
            parts.append(part := ready.popleft())
            size += len(part)
        self._framed += len(parts)
        return parts

    def _may_send_chunk(self) -> bool:
        return self._unacknowledged_bytes < _MAX_UNACKNOWLEDGED_BYTES and self._outgoing_transfers.has_room
