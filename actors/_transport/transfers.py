"""Splitting large messages into chunks and reassembling them, so that they do not delay small ones."""

import io
import itertools
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import field
from typing import Any

from actors._base.quick_dataclass import dataclass
from actors._transport import messages
from actors._transport.messages import ProtocolError, WireMessage
from actors._transport.ring import RingReader, RingWriter
from actors._values.buffers import BufferPool, allocate, keep_buffers
from actors._values.payloads import MultipartPayload

CHUNK_SIZE = 256 * 1024
_SHARED_CHUNK_SIZE = 2 * 1024**2
_WORTH_SHARING_BYTES = 16 * 1024
_MAX_TRANSFERS = 4
_BEATS_UNTIL_IDLE = 3


def is_large(payload: bytes) -> bool:
    return len(payload) > CHUNK_SIZE or type(payload) is MultipartPayload


@dataclass(slots=True)
class _Lane:
    """A large message, and the later messages that must not overtake it."""

    messages: deque[WireMessage] = field(default_factory=deque)
    transfer: int = 0
    """The first message's transfer id. It is zero until its first chunk has been sent."""
    part: int = 0
    offset: int = 0


class OutgoingTransfers:
    """Splits large messages into small chunk messages, which it passes to `emit`."""

    def __init__(self, emit: Callable[[WireMessage], None]) -> None:
        self.lanes: dict[Hashable, _Lane] = {}
        self.may_share = False
        """Whether the peer seems to be on this machine."""
        self.ring: RingWriter | None = None
        self._emit = emit
        self._transfer_ids = itertools.count(1)
        self._turns = 0
        self._offered = False
        self._idle_beats = 0
        self._buffers: BufferPool | None = None

    @property
    def has_room(self) -> bool:
        return self.ring is None or self.ring.has_room

    @property
    def may_hold_pages(self) -> bool:
        return (self.ring is not None or self._buffers is not None) and self._idle_beats < _BEATS_UNTIL_IDLE

    def put(self, message: WireMessage, lane: Hashable) -> None:
        self.lanes.setdefault(lane, _Lane()).messages.append(message)

    def withdraw(self, call_id: int, key: Hashable) -> bool:
        lane = self.lanes.get(key)
        if lane is None:
            return False
        for position, message in enumerate(lane.messages):
            if message[0] < messages.CANCEL and message[1] == call_id:
                del lane.messages[position]
                if position == 0:
                    if lane.transfer:
                        self._emit((messages.CHUNKS_DROPPED, lane.transfer))
                    self._move_up(key, lane)
                return True
        return False

    def note_answer(self, accepted: bool) -> None:
        if self.ring is None:
            raise ProtocolError("no memory was offered")
        self.ring.note_answer(accepted)
        if not accepted:
            self.close()

    def note_heartbeat(self) -> None:
        self._idle_beats += 1
        if self._idle_beats >= _BEATS_UNTIL_IDLE:
            self._buffers = None
            if self.ring is not None:
                self.ring.give_back_pages()

    def note_array(self) -> None:
        """A writable buffer is passing, in either direction. More may follow, until the link is idle."""
        self._idle_beats, self._buffers = 0, self._buffers or keep_buffers()

    def emit_chunks(self) -> None:
        """Emit one frame's worth of chunks from one message. The lanes take turns."""
        # The offer waits until now because `put` may run before it is known whether the peer is local.
        if self.may_share and not self._offered:
            self._offer_ring()
        # Only the oldest few lanes take turns, which bounds how many partial messages the peer holds.
        oldest = list(itertools.islice(self.lanes.items(), _MAX_TRANSFERS))
        key, lane = oldest[self._turns % len(oldest)]
        self._turns += 1
        self._idle_beats = 0
        *head, payload = lane.messages[0]
        buffers = payload.buffers if type(payload) is MultipartPayload else ()
        lane.transfer = lane.transfer or next(self._transfer_ids)
        ring = self.ring if self.ring is not None and self.ring.accepted else None
        inline_room, shared_room = CHUNK_SIZE, _SHARED_CHUNK_SIZE
        while lane.part <= len(buffers):
            if inline_room <= 0 or shared_room <= 0 or not self.has_room:
                return
            part = buffers[lane.part - 1] if lane.part else payload
            rest = memoryview(part)[lane.offset :]
            chunk: object
            if ring is not None and len(rest) >= _WORTH_SHARING_BYTES:
                chunk = _, length = ring.write(rest[:_SHARED_CHUNK_SIZE])
                shared_room -= length
            else:
                chunk = rest[:CHUNK_SIZE]
                inline_room -= (length := len(chunk))
            is_writable = [True] if isinstance(part, memoryview) else []
            if is_writable:
                self.note_array()
            self._emit((messages.CHUNK, lane.transfer, len(part), chunk, *is_writable))
            lane.offset += length
            if lane.offset == len(part):
                lane.part, lane.offset = lane.part + 1, 0
        self._emit((messages.CHUNKS_END, lane.transfer, head))
        lane.messages.popleft()
        self._move_up(key, lane)

    def close(self) -> None:
        self._buffers = None
        if self.ring is not None:
            self.ring.close()
            self.ring = None

    def _offer_ring(self) -> None:
        self._offered = True
        self.ring = RingWriter.create()
        if self.ring is not None:
            self._emit((messages.RING_OFFER, *self.ring.offer))

    def _move_up(self, key: Hashable, lane: _Lane) -> None:
        """After the lane's first message has gone, release the small ones that waited behind it."""
        lane.transfer = lane.part = lane.offset = 0
        while lane.messages and not is_large(lane.messages[0][-1]):
            self._emit(lane.messages.popleft())
        # Move the lane to the back, so that one which never empties cannot starve the others.
        del self.lanes[key]
        if lane.messages:
            self.lanes[key] = lane


@dataclass(slots=True)
class _Arrival:
    parts: list[Any] = field(default_factory=list)
    size: int = 0
    unfinished: io.BytesIO | memoryview | None = None
    missing: int = 0


class IncomingTransfers:
    def __init__(self, emit: Callable[[WireMessage], None], note_array: Callable[[], None]) -> None:
        self._note_array = note_array
        self.shared_bytes = 0
        """Bytes read from the ring. They count towards the next acknowledgement, as a frame's bytes do."""
        self._emit = emit
        self._arriving: dict[int, _Arrival] = {}
        self._ring: RingReader | None = None

    def receive(self, message: list[Any], max_size: int) -> list[Any] | None:
        """Take in part of a large message, and return the message once it is whole."""
        kind, transfer = message[:2]
        if kind == messages.CHUNK:
            self._add_chunk(transfer, message[2], message[3], len(message) > 4, max_size)
        elif kind == messages.CHUNKS_END:
            arrival = self._arriving.pop(transfer)
            if arrival.missing:
                raise ProtocolError("a large message is cut short")
            head, *buffers = arrival.parts
            return [*message[2], MultipartPayload(head, buffers) if buffers else head]
        else:
            del self._arriving[transfer]
        return None

    def consider_offer(self, offer: list[Any], may_share: bool) -> None:
        self.close()
        self._ring = RingReader.open(*offer) if may_share else None
        self._emit((messages.RING_ANSWER, self._ring is not None))

    def close(self) -> None:
        if self._ring is not None:
            self._ring.close()
            self._ring = None

    def _add_chunk(self, transfer: int, part_size: int, chunk: Any, is_writable: bool, max_size: int) -> None:
        arrival = self._arriving.setdefault(transfer, _Arrival())
        if not arrival.missing:
            arrival.size += part_size
            arrival.missing = part_size
        if arrival.size > max_size or len(self._arriving) > _MAX_TRANSFERS:
            raise ProtocolError(f"a message is over the limit of {max_size:,} bytes")
        is_shared = type(chunk) is list and self._ring is not None
        with self._ring.view(*chunk) if self._ring and is_shared else memoryview(chunk) as data:
            if not 0 < len(data) <= arrival.missing:
                raise ProtocolError("a chunk does not fit its message")
            self.shared_bytes += len(data) * is_shared
            if (part := arrival.unfinished) is None:
                # The first part is the msgpack data. A `BytesIO` can become `bytes` with no further copy.
                if is_writable and arrival.parts:
                    self._note_array()
                    part = arrival.unfinished = allocate(part_size)
                else:
                    part = arrival.unfinished = io.BytesIO()
            if isinstance(part, memoryview):
                start = len(part) - arrival.missing
                part[start : start + len(data)] = data
            else:
                part.write(data)
            arrival.missing -= len(data)
        if not arrival.missing:
            arrival.parts.append(part if isinstance(part, memoryview) else part.getvalue())
            arrival.unfinished = None
