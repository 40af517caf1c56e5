"""Copies of a process's replies that outlive it, so that a crash fails only the calls that were running.

A reply can wait in its link for company, for the socket or for a new connection, and meanwhile the next
handler may kill the process. Writing each reply to the socket first would double the cost of calls in bulk. A
worker instead copies it to memory that it shares with its node agent, and callers ask the agent for what they
missed.

The memory holds the end of the log, a table of blocks, and the log of the latest small replies. A block is a
larger reply, or a log that filled up. It is in the file behind the memory until its callers acknowledge it.
The process may die between any two writes, so data is always written before the word that points to it.
"""

import bisect
import io
import struct
from collections.abc import Iterator, Sequence
from dataclasses import field
from functools import partial
from typing import BinaryIO, Self

from actors._base.quick_dataclass import dataclass
from actors._transport.messages import Carrier
from actors._transport.started_calls import STARTED_CALLS_BYTES
from actors._values.payloads import MultipartPayload, size_of

SMALL_REPLY_BYTES = 8 * 1024
_MAX_BLOCKS = 2048
_MAX_BLOCK_BYTES = 1024**3
"""The most that all the blocks may hold. A reply that does not fit is not kept."""
_LOG_START = STARTED_CALLS_BYTES + 8 * (1 + 2 * _MAX_BLOCKS)
WITNESSED_BYTES = _LOG_START + 64 * 1024
"""The size of the memory that a process shares with its death reporter: started calls, then kept replies."""

# The link, the call, how many items the call had sent before, the kind, which part follows, and its length.
_HEADER = struct.Struct("<QQQBBI")
_HEADER_BYTES, _write_header = _HEADER.size, _HEADER.pack_into
_PAYLOAD, _BUFFER, _WRITABLE_BUFFER = range(3)


class PrivateMemory(bytearray):
    """Stands in for a mapped file where processes are simulated."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.file: BinaryIO = io.BytesIO()


def _file_behind(memory: memoryview) -> BinaryIO:
    """The object under the view has a `file`, as `PrivateMemory` does. Without one, no block outlives us."""
    return getattr(memory.obj, "file", None) or io.BytesIO()


@dataclass(slots=True, eq=False)
class _Block:
    parts: Sequence[bytes | memoryview]
    receipts_due: int
    slot: int | None = None
    extent: tuple[int, int] = (0, 0)


class ReplyKeeper:
    """Writes the copies, in the process that replies."""

    def __init__(self, memory: memoryview) -> None:
        self.put_off: dict[_Block, None] = {}
        """Large replies that are not copied yet, because no other call has run since."""
        self._memory = memory
        self._words = memory[STARTED_CALLS_BYTES:_LOG_START].cast("Q")
        self._end = _LOG_START
        self._in_log: set[Carrier] = set()
        self._file = _file_behind(memory)
        self._file_start = self._file.seek(0, io.SEEK_END)
        self._has_grown = False
        self._extents: list[tuple[int, int]] = []
        self._free_slots: list[int] = []

    def keep_small(
        self, carrier: Carrier, link: int, id: int, number: int, kind: int, payload: bytes
    ) -> None:
        size = len(payload)
        if self._end + size > WITNESSED_BYTES - _HEADER_BYTES:
            self._empty_log()
        _write_header(self._memory, self._end, link, id, number, kind, _PAYLOAD, size)
        start = self._end + _HEADER_BYTES
        self._memory[start : start + size] = payload
        self._words[0] = self._end = start + size
        self._in_log.add(carrier)

    def keep_large(
        self, carrier: Carrier, link: int, id: int, number: int, kind: int, payload: bytes
    ) -> None:
        """Call this after sending. The copy is made by `catch_up`, unless the reply has arrived by then."""
        if size_of(payload) > _MAX_BLOCK_BYTES:
            return
        parts = [_HEADER.pack(link, id, number, kind, _PAYLOAD, len(payload)), payload]
        for buffer in payload.buffers if type(payload) is MultipartPayload else ():
            part = _WRITABLE_BUFFER if isinstance(buffer, memoryview) else _BUFFER
            parts += _HEADER.pack(link, id, number, kind, part, len(buffer)), buffer
        self.put_off[block := _Block(parts, 1)] = None
        carrier.when_delivered(partial(self._note_receipt, block), id)

    def catch_up(self) -> None:
        """Call this before running code that could end the process."""
        blocks, self.put_off = self.put_off, {}
        for block in blocks:
            self._write(block)

    def give_back_pages(self) -> None:
        if self._has_grown and not self._extents:
            self._has_grown = False
            self._file.truncate(self._file_start)

    def _empty_log(self) -> None:
        block = _Block([self._memory[_LOG_START : self._end]], len(self._in_log))
        for carrier in self._in_log:
            carrier.when_delivered(partial(self._note_receipt, block), None)
        if block.receipts_due:
            self._write(block)
        self._in_log.clear()
        self._words[0] = self._end = _LOG_START

    def _write(self, block: _Block) -> None:
        parts, block.parts = block.parts, ()
        size, start = sum(map(len, parts)), self._file_start
        for taken_start, taken_end in self._extents:
            if start + size <= taken_start:
                break
            start = taken_end
        if len(self._extents) == _MAX_BLOCKS or start + size > self._file_start + _MAX_BLOCK_BYTES:
            return
        self._has_grown = True
        try:
            self._file.seek(start)
            if sum(map(self._file.write, parts)) < size:
                return
        except OSError:
            return  # There is no memory for a copy. The reply itself is still on its way.
        block.slot = slot = self._free_slots.pop() if self._free_slots else 1 + 2 * len(self._extents)
        block.extent = start, start + size
        bisect.insort(self._extents, block.extent)
        self._words[slot] = start
        self._words[slot + 1] = size

    def _note_receipt(self, block: _Block) -> None:
        block.receipts_due -= 1
        if not block.receipts_due:
            self.put_off.pop(block, None)
            if block.slot is not None:
                self._words[block.slot + 1] = 0
                self._free_slots.append(block.slot)
                self._extents.remove(block.extent)


@dataclass(frozen=True)
class KeptReply:
    """An item or an answer. `number` is how many items its call had sent before it."""

    id: int
    number: int
    kind: int
    data: bytes
    buffers: list[tuple[bytes, bool]] = field(default_factory=list)
    """Each has whether it should be writable."""

    def payload(self) -> bytes:
        buffers = [memoryview(bytearray(each)) if writable else each for each, writable in self.buffers]
        return MultipartPayload(self.data, buffers) if buffers else self.data  # type: ignore[arg-type]


@dataclass(frozen=True)
class KeptReplies:
    """What a dead process's `ReplyKeeper` left, as its death reporter holds it."""

    blocks: Sequence[bytes] = ()

    @classmethod
    def read(cls, memory: memoryview) -> Self:
        log_end, *table = memory[STARTED_CALLS_BYTES:_LOG_START].cast("Q").tolist()
        blocks, file = [bytes(memory[_LOG_START:log_end])], _file_behind(memory)
        for start, size in zip(table[::2], table[1::2], strict=True):
            if 0 < size <= _MAX_BLOCK_BYTES and start + size <= file.seek(0, io.SEEK_END):
                file.seek(start)
                blocks.append(file.read(size))
        return cls([each for each in blocks if each])

    def missed(self, link: int, received: dict[int, int]) -> Iterator[KeptReply]:
        """Yield the replies to the calls in `received`, which says how many items each has had."""
        for block in self.blocks:
            reply, end = None, 0
            while end + _HEADER_BYTES <= len(block):
                its_link, id, number, kind, part, size = _HEADER.unpack_from(block, end)
                end += _HEADER_BYTES + size
                if its_link != link or id not in received or number < received[id]:
                    continue
                if part == _PAYLOAD:
                    if reply is not None:
                        yield reply
                    reply = KeptReply(id, number, kind, block[end - size : end])
                elif reply is not None:
                    reply.buffers.append((block[end - size : end], part == _WRITABLE_BUFFER))
            if reply is not None:
                yield reply
