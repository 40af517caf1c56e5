"""Ordered, resumable delivery of messages in frames. No I/O.

A frame is the msgpack array `[number, acknowledged, messages]`. Frames with messages are numbered
from 1 and kept until acknowledged, so that a new connection can send them again. Number 0 is a
bare acknowledgement, which is also the heartbeat.
"""

import itertools
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import msgpack

from actors.wire._messages import CANCEL, CHUNK, CHUNKS_DROPPED, CHUNKS_END, ProtocolError, WireMessage
from actors.wire._packing import unpack

CHUNK_SIZE = 256 * 1024
MAX_FRAME_SIZE = 5 * CHUNK_SIZE
_MAX_TRANSFERS = 4
_ACKNOWLEDGE_AFTER_BYTES = 1024**2
# Whatever is queued in sockets stands between a cancellation and its handler, so keep it short.
_MAX_UNACKNOWLEDGED_BYTES = 4 * 1024**2


@dataclass(slots=True)
class _Lane:
    """A large message, and the messages that must not overtake it."""

    messages: deque[WireMessage] = field(default_factory=deque)
    transfer: int = 0
    offset: int = 0


class Session:
    def __init__(self) -> None:
        self.acknowledged = 0
        """The last of our frames that the peer has."""
        self._pack = msgpack.Packer().pack
        self._pack_array_header = msgpack.Packer().pack_array_header
        self._ready: deque[bytes] = deque()
        self._lanes: dict[Hashable, _Lane] = {}
        self._transfer_ids = itertools.count(1)
        self._chunks_sent = 0
        self._unacknowledged: deque[bytes] = deque()
        self._unacknowledged_bytes = 0
        self._to_resend: deque[bytes] = deque()
        self._received = 0
        self._bytes_to_acknowledge = 0
        self._heartbeat_due = False
        self._arriving: dict[int, bytearray] = {}

    @property
    def has_large_messages(self) -> bool:
        return bool(self._lanes)

    @property
    def delivered(self) -> bool:
        return not (self._ready or self._lanes or self._unacknowledged)

    @property
    def has_frame(self) -> bool:
        return bool(self._ready or self._to_resend or self._heartbeat_due or self._may_send_chunk())

    def put(self, message: WireMessage, lane: Hashable | None) -> None:
        if lane is not None and (len(message[-1]) > CHUNK_SIZE or lane in self._lanes):
            self._lanes.setdefault(lane, _Lane()).messages.append(message)
        else:
            self._ready.append(self._pack(message))

    def withdraw(self, call_id: int, lane: Hashable) -> bool:
        waiting = self._lanes.get(lane)
        if waiting is None:
            return False
        for position, message in enumerate(waiting.messages):
            if message[0] < CANCEL and message[1] == call_id:
                del waiting.messages[position]
                if position == 0:
                    if waiting.offset:
                        self._ready.append(self._pack((CHUNKS_DROPPED, waiting.transfer)))
                    self._move_up(lane, waiting)
                return True
        return False

    def request_heartbeat(self) -> None:
        self._heartbeat_due = True

    def rewind(self) -> None:
        """A new connection has replaced the last."""
        self._to_resend = self._unacknowledged.copy()
        self._heartbeat_due = True

    def next_frame(self) -> bytes:
        if self._to_resend:
            return self._to_resend.popleft()
        parts = self._take_ready()
        if not self._ready and self._may_send_chunk():
            self._ready_one_chunk()
            parts += self._take_ready()
        number = self.acknowledged + len(self._unacknowledged) + 1 if parts else 0
        header = (
            b"\x93",
            self._pack(number),
            self._pack(self._received),
            self._pack_array_header(len(parts)),
        )
        frame = b"".join((*header, *parts))
        self._heartbeat_due = False
        self._bytes_to_acknowledge = 0
        if parts:
            self._unacknowledged.append(frame)
            self._unacknowledged_bytes += len(frame)
        return frame

    def receive(self, frame: bytes) -> list[list[Any]]:
        """The frame's messages, unless it is a repeat. Pass those about chunks to `assemble`."""
        number, acknowledged, messages = unpack(frame)
        if acknowledged > self.acknowledged + len(self._unacknowledged) or number > self._received + 1:
            raise ProtocolError("a frame is out of sequence")
        while self.acknowledged < acknowledged:
            self._unacknowledged_bytes -= len(self._unacknowledged.popleft())
            self.acknowledged += 1
        if number <= self._received:
            return []
        self._received = number
        self._bytes_to_acknowledge += len(frame)
        if self._bytes_to_acknowledge >= _ACKNOWLEDGE_AFTER_BYTES:
            self._heartbeat_due = True
        return list(messages)

    def assemble(self, message: list[Any], max_size: int) -> list[Any] | None:
        """Take in part of a large message, and return the message once it is whole."""
        kind, transfer = message[:2]
        if kind == CHUNKS_END:
            return [*message[2], self._arriving.pop(transfer)]
        if kind == CHUNKS_DROPPED:
            del self._arriving[transfer]
            return None
        payload = self._arriving.setdefault(transfer, bytearray())
        payload += message[2]
        if len(payload) > max_size or len(self._arriving) > _MAX_TRANSFERS:
            raise ProtocolError(f"a message is over the limit of {max_size:,} bytes")
        return None

    def _take_ready(self) -> list[bytes]:
        ready = self._ready
        parts: list[bytes] = []
        size = 0
        while ready and size < CHUNK_SIZE:
            parts.append(part := ready.popleft())
            size += len(part)
        return parts

    def _may_send_chunk(self) -> bool:
        return bool(self._lanes) and self._unacknowledged_bytes < _MAX_UNACKNOWLEDGED_BYTES

    def _ready_one_chunk(self) -> None:
        # Only the oldest few lanes take part, which bounds what the peer holds half-received.
        oldest = list(itertools.islice(self._lanes.items(), _MAX_TRANSFERS))
        key, lane = oldest[self._chunks_sent % len(oldest)]
        self._chunks_sent += 1
        *head, payload = lane.messages[0]
        if not lane.offset:
            lane.transfer = next(self._transfer_ids)
        chunk = memoryview(payload)[lane.offset : lane.offset + CHUNK_SIZE]
        self._ready.append(msgpack.packb((CHUNK, lane.transfer, chunk)))
        lane.offset += CHUNK_SIZE
        if lane.offset >= len(payload):
            self._ready.append(self._pack((CHUNKS_END, lane.transfer, head)))
            lane.messages.popleft()
            self._move_up(key, lane)

    def _move_up(self, key: Hashable, lane: _Lane) -> None:
        """The lane's first message has gone: release the small ones that were behind it."""
        lane.offset = 0
        while lane.messages and len(lane.messages[0][-1]) <= CHUNK_SIZE:
            self._ready.append(self._pack(lane.messages.popleft()))
        # To the back, so that a lane which never empties cannot keep the others out.
        del self._lanes[key]
        if lane.messages:
            self._lanes[key] = lane
