"""Segments: files in memory that each hold one encoded value, and the private mappings made of them.

A segment has the value's large buffers, each at the start of a page, then the rest of its msgpack data, then
a list of where those parts are. It never changes while anything can read it. Each decoding maps it copy-on-
write, so all the arrays that come from it use the same memory until they are written to.
"""

import bisect
import ctypes
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from dataclasses import field
from typing import Any

from actors._base.quick_dataclass import dataclass
from actors._values.huge_pages import map_over, round_to_huge_pages, suits_huge_pages
from actors._values.packing import pack_tree, unpack_tree
from actors._values.payloads import MultipartPayload

_PAGE = mmap.PAGESIZE
_LENGTH_BYTES = 8
_PAGEMAP = "/proc/self/pagemap"

# The top byte of an entry in /proc/self/pagemap says whether its page is present (0x80), swapped out (0x40)
# and part of a file (0x20). A page that was written to is present or swapped out, and is not the file's.
_TOP_BYTE = 7 if sys.byteorder == "little" else 0
_UNWRITTEN_PAGE_FLAGS = bytes(flags for flags in range(256) if flags & 0x20 or not flags & 0xC0)

Piece = tuple[int, bytes | memoryview]
"""Data, and the offset in a segment at which it belongs."""


def lay_out(head: bytes, buffers: Sequence[bytes | memoryview]) -> tuple[list[Piece], int]:
    """Return the pieces of a segment, and its size. A buffer that is a view is also decoded as one."""
    pieces: list[Piece] = []
    end = 0
    for part in *buffers, head:
        start = end + -end % _PAGE
        pieces.append((start, part))
        end = start + len(part)
    contents = pack_tree([[start, len(part), type(part) is memoryview] for start, part in pieces])
    contents += len(contents).to_bytes(_LENGTH_BYTES)
    return [*pieces, (end, contents)], end + len(contents)


@dataclass(eq=False)
class Segment:
    """This process's access to one shared value. Whoever makes it also closes its descriptor."""

    id: bytes
    fd: int
    size: int
    ticket: bytes
    """Tells a receiver where to fetch the value. It travels with the name."""
    contexts: tuple[object, ...] = ()
    """Messages that go through one of these carry the value's name. All others carry a copy."""
    was_named: bool = False
    """Set whenever the name is put in a message, whose receiver may soon come for the value."""
    names_held: int = 0
    """Counts instead the names whose sender waits for the answer."""
    was_mapped: bool = False
    """Set at each decoding."""
    is_closed: bool = False
    fingerprint: bytes | None = None
    mappings: "weakref.WeakSet[PrivateMapping]" = field(default_factory=weakref.WeakSet)
    _latest: "PrivateMapping | None" = None
    """Kept for the next decoding, because filling a new mapping's page tables costs as much as reading it."""

    @property
    def is_in_use(self) -> bool:
        return self.names_held > 0 or len(self.mappings) > self._is_latest_unused()

    def close(self) -> None:
        """Stop naming the value. The mappings that are in use stay valid."""
        self.contexts, self.is_closed, self._latest = (), True, None

    def _is_latest_unused(self) -> bool:
        # The two references are the attribute, and the argument of `getrefcount`. Each view adds one.
        return self._latest is not None and sys.getrefcount(self._latest) <= 2

    def _map_whole(self) -> "PrivateMapping":
        mapping = self._latest if self._is_latest_unused() else None
        if mapping is None or not mapping.is_unwritten(mapping.address, self.size):
            mapping = PrivateMapping.of(self, 0, self.size)
        self._latest = None if self.is_closed else mapping
        return mapping

    def unpack(self) -> tuple[Any, "PrivateMapping"]:
        """Return the value's tree, and the mapping that its buffers are views of, which nothing else uses."""
        mapping = self._map_whole()
        self.was_mapped = True
        view = memoryview(mapping)[: self.size]
        length = int.from_bytes(view[-_LENGTH_BYTES:])
        *buffers, head = (
            view[start : start + size] if is_view else mapping[start : start + size]
            for start, size, is_view in unpack_tree(bytes(view[-_LENGTH_BYTES - length : -_LENGTH_BYTES]))
        )
        return unpack_tree(MultipartPayload(head, buffers)), mapping  # type: ignore[arg-type]

    def view(self, start: int, length: int) -> memoryview:
        """A view of a new mapping of part of the segment."""
        skipped = start % _PAGE
        mapping = PrivateMapping.of(self, start - skipped, skipped + length)
        return memoryview(mapping)[skipped : skipped + length]


class PrivateMapping(mmap.mmap):
    segment: Segment
    offset: int
    address: int

    @classmethod
    def of(cls, segment: Segment, offset: int, length: int) -> "PrivateMapping":
        if offset or not suits_huge_pages(length):
            self = cls(segment.fd, length, access=mmap.ACCESS_COPY, offset=offset)
        else:
            self = cls(-1, round_to_huge_pages(length), mmap.MAP_PRIVATE)
            map_over(address_of(self), length, segment.fd, mmap.PROT_READ | mmap.PROT_WRITE)
        self.segment, self.offset = segment, offset
        self.address = address_of(self)
        segment.mappings.add(self)
        with _lock:
            if len(mapped_addresses) > 2 * len(_mappings):
                mapped_addresses[:] = sorted(_mappings)
            _mappings[self.address] = self
            bisect.insort(mapped_addresses, self.address)
        return self

    def is_unwritten(self, address: int, length: int) -> bool:
        """Whether this part of the mapping still has the segment's data."""
        first, last = address // _PAGE, (address + length - 1) // _PAGE
        try:
            with open(_PAGEMAP, "rb", buffering=0) as pages:
                entries = os.pread(pages.fileno(), 8 * (last - first + 1), 8 * first)
        except OSError:
            # Without the kernel's list of pages, the only way to know is to read all the data.
            start = address - self.address
            original = self.segment.view(self.offset + start, length)
            return same_bytes(original, memoryview(self)[start : start + length])
        return not entries[_TOP_BYTE::8].translate(None, _UNWRITTEN_PAGE_FLAGS)


_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_mappings = weakref.WeakValueDictionary[int, PrivateMapping]()
mapped_addresses: list[int] = []
"""Where each mapping starts, in order. Those that have gone are removed in bulk."""


def mapping_that_holds(address: int, length: int) -> PrivateMapping | None:
    with _lock:
        for index in reversed(range(bisect.bisect_right(mapped_addresses, address))):
            if (mapping := _mappings.get(mapped_addresses[index])) is not None:
                return mapping if address + length <= mapping.address + len(mapping) else None
    return None


_BufferInfo = ctypes.c_size_t * 16
"""Room for a `Py_buffer`, whose first field is the address."""


def address_of(buffer: memoryview | mmap.mmap) -> int:
    """Return where a contiguous buffer starts. `ctypes.addressof` would refuse one that is read-only."""
    info = _BufferInfo()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), info, 0)
    address: int = info[0]
    ctypes.pythonapi.PyBuffer_Release(info)
    return address


def same_bytes(one: bytes | memoryview, other: bytes | memoryview) -> bool:
    # Views compare item by item, which is ten times slower than copying small parts and comparing those.
    step = 256 * 1024
    return len(one) == len(other) and all(
        bytes(one[start : start + step]) == bytes(other[start : start + step])
        for start in range(0, len(one), step)
    )
