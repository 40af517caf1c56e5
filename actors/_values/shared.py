"""Sending a shared value as its name. `runtime` makes the segments, and moves them between processes.

An object that was decoded from a segment is known by its identity, and a large buffer by its address, so a
member or a slice of a shared value also travels by name. Whatever has changed since it was decoded travels
as a copy. A name therefore always decodes to what a copy would have decoded to.

Decoding never waits. A message that names a segment which is not here raises `NotFetched` before any of it
has been converted, and the receiver calls `fetch_named` and decodes it again.
"""

import hashlib
import os
import struct
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import msgpack

from actors._base.errors import EncodingError
from actors._values import packing
from actors._values.buffers import snapshot_of
from actors._values.packing import TAG_MARKERS, Tag, pack_tree, set_aside
from actors._values.payloads import LARGE_BUFFER_BYTES
from actors._values.references import FetchingContext
from actors._values.segments import PrivateMapping, Segment, address_of, mapped_addresses, mapping_that_holds
from actors._values.walk import Hook, walk

T = TypeVar("T")

_NAME = struct.Struct(">8sBQQ")
"""The segment's id, what is named, and a buffer's offset and length. The ticket follows."""
_VALUE, _TEXT, _BUFFER = range(3)
_TEXT_TYPES = (str, bytes)
_HOLDS_TEXT = frozenset({*_TEXT_TYPES, list, tuple, dict})
_SMALLEST_NAMED_FRACTION = 64
"""A buffer that is less than this fraction of its segment is copied, or its receiver would fetch it all."""

local_segments: dict[bytes, Segment] = {}
"""The segments that this process can decode, by id."""
shared_ids: Counter[int] = Counter()
"""The `id` of each object that may travel by name. While it is empty, the codec looks no further."""
shared_text_ids: Counter[int] = Counter()
"""Those of `shared_ids` that are strings or bytes, which the codec's hooks never see."""

_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_stand_ins: ContextVar[Mapping[tuple[int, object], Segment] | None] = ContextVar("stand_ins", default=None)


class NotFetched(EncodingError):
    """A message names a shared value that this process does not have yet."""


class BorrowedBuffers(list[Any]):
    """As `walk.buffers`, it makes the codec set buffers aside as views, without copying them."""

    may_name = True
    has_names = False


class HeldNames:
    """Keeps in use, until `release`, the segments that are named in its `with` block.

    It is for a sender that waits for the answer. Other senders keep a segment for a fixed time.
    """

    def __enter__(self) -> "HeldNames":
        self.segments: list[Segment] = []
        self._token = _held_names.set(self)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        _held_names.reset(self._token)
        if kind is not None:
            self.release()

    def release(self) -> None:
        while self.segments:
            self.segments.pop().names_held -= 1


_held_names: ContextVar[HeldNames | None] = ContextVar("held_names", default=None)


class _Decoded:
    """An object that came from a segment. Its mapping keeps the segment in use."""

    def __init__(self, value: Any, mapping: PrivateMapping, read: Hook) -> None:
        self.mapping = mapping
        self.read = read
        self.is_text = type(value) in _TEXT_TYPES
        self._weak: weakref.ref[Any] | None = None
        try:
            self._weak = weakref.ref(value)
        except TypeError:
            self._strong = value  # Lists, dicts and strings allow no weak references.

    def is_of(self, value: Any) -> bool:
        return self._weak is None or self._weak() is value

    def is_unused(self) -> bool:
        if self.mapping.segment.is_closed:
            return True
        # The two references are the attribute, and the argument of `getrefcount`.
        return sys.getrefcount(self._strong) <= 2 if self._weak is None else self._weak() is None


_decoded: dict[int, _Decoded] = {}
_decodings_since_sweep = 0


def forget_unused_values() -> None:
    """Let go of the decoded objects that nothing else refers to, and so of their mappings."""
    global _decodings_since_sweep
    with _lock:
        _decodings_since_sweep = 0
        for key in [key for key, each in _decoded.items() if each.is_unused()]:
            _forget(key)


def _forget(key: int) -> None:
    _count(key, _decoded.pop(key).is_text, -1)


def _remember(value: Any, mapping: PrivateMapping, read: Hook) -> None:
    with _lock:
        if id(value) in _decoded:
            _forget(id(value))
        if mapping.segment.contexts:
            _decoded[id(value)] = decoded = _Decoded(value, mapping, read)
            _count(id(value), decoded.is_text, 1)


def _count(key: int, is_text: bool, change: int) -> None:
    with _lock:
        for ids in (shared_ids, shared_text_ids) if is_text else (shared_ids,):
            ids[key] += change
            if not ids[key]:
                del ids[key]


@contextmanager
def sending_by_name(values: list[tuple[object, Segment]], context: object) -> Iterator[None]:
    """In this block and task, send each object through `context` as its segment's name, changed or not."""
    stand_ins = {(id(value), context): segment for value, segment in values}
    token = _stand_ins.set(stand_ins)
    for value, _ in values:
        _count(id(value), type(value) in _TEXT_TYPES, 1)
    try:
        yield
    finally:
        for value, _ in values:
            _count(id(value), type(value) in _TEXT_TYPES, -1)
        stand_ins.clear()  # A task that was started in the block has it too.
        _stand_ins.reset(token)


def is_shared(value: Any) -> bool:
    return id(value) in shared_ids and id(value) != walk.written_in_full and type(value) not in _TEXT_TYPES


def write_shared(value: Any, write: Hook) -> Any:
    """Write a value for which `is_shared` is true. `write` is the hook that would write it in full."""
    outer, walk.written_in_full = walk.written_in_full, id(value)
    try:
        segment = _segment_of(value)
        if segment is not None and (_is_stand_in(value) or _is_unchanged(value, write)):
            return [TAG_MARKERS[Tag.SHARED], _name(segment, _VALUE)]
        return write(value)
    finally:
        walk.written_in_full = outer


def name_texts(tree: Any, context: object) -> Any:
    """Return `tree` with names in place of its shared strings and bytes."""
    cls = type(tree)
    if cls in _TEXT_TYPES:
        segment = _segment_of(tree, context) if id(tree) in shared_text_ids else None
        return tree if segment is None else _name(segment, _TEXT)
    if cls in (list, tuple) and not _HOLDS_TEXT.isdisjoint(map(type, tree)):
        return [name_texts(item, context) for item in tree]
    if cls is dict and not _HOLDS_TEXT.isdisjoint(map(type, tree.values())):
        return {key: name_texts(item, context) for key, item in tree.items()}
    return tree


def write_view(view: memoryview) -> Any:
    """Return the tree for the bytes of a view, in C order.

    It is decoded as `bytes` or a `memoryview`. The decoded value should use a writable view without copying.
    """
    buffers = walk.buffers
    if view.nbytes >= LARGE_BUFFER_BYTES:
        if mapped_addresses and view.c_contiguous and (name := _name_buffer(address_of(view), view.nbytes)):
            return name
        if type(buffers) is BorrowedBuffers:
            flat = view.cast("B") if view.c_contiguous else memoryview(view.tobytes())
            return set_aside(flat, buffers)  # type: ignore[arg-type]
    # A copy, unless it cannot be changed before the message has left.
    is_whole = type(view.obj) is bytes and view.c_contiguous and len(view.obj) == view.nbytes
    if buffers is None or view.nbytes < LARGE_BUFFER_BYTES:
        return view.obj if is_whole else view.tobytes()
    return set_aside(view.obj if is_whole else snapshot_of(view), buffers)  # type: ignore[arg-type]


def _may_name(buffers: object) -> bool:
    return type(buffers) is not BorrowedBuffers or buffers.may_name


def _is_stand_in(value: Any) -> bool:
    return (id(value), walk.context) in (_stand_ins.get() or ())


def _segment_of(value: Any, context: object = None) -> Segment | None:
    if not _may_name(walk.buffers):
        return None
    context = context or walk.context
    if stand_in := (_stand_ins.get() or {}).get((id(value), context)):
        return stand_in
    decoded = _decoded.get(id(value))
    if decoded and decoded.is_of(value) and context in decoded.mapping.segment.contexts:
        return decoded.mapping.segment
    return None


def _is_unchanged(value: Any, write: Hook) -> bool:
    """Compare the value with a fresh decoding of its segment. This also checks it against its annotation."""
    decoded = _decoded[id(value)]
    segment = decoded.mapping.segment
    fingerprint = _fingerprint(value, write)
    if segment.fingerprint is None:
        with _lock:
            tree, _ = segment.unpack()
        segment.fingerprint = _fingerprint(decoded.read(tree), write)
    return fingerprint == segment.fingerprint


def _fingerprint(value: Any, write: Hook) -> bytes:
    """A digest of the encoded value. Buffers that are still the segment's count by name, and are not read."""
    outer, buffers = (walk.buffers, walk.takes_fingerprint), BorrowedBuffers()
    walk.buffers, walk.takes_fingerprint = buffers, True
    try:
        digest = hashlib.sha256(pack_tree(write(value)))
    finally:
        walk.buffers, walk.takes_fingerprint = outer
    for buffer in buffers:
        digest.update(buffer)
    return digest.digest()


def _name_buffer(address: int, length: int) -> Any:
    mapping = mapping_that_holds(address, length)
    if mapping is None or walk.context not in mapping.segment.contexts or not _may_name(walk.buffers):
        return None
    is_worth_naming = walk.takes_fingerprint or length * _SMALLEST_NAMED_FRACTION >= mapping.segment.size
    if is_worth_naming and mapping.is_unwritten(address, length):
        return _name(mapping.segment, _BUFFER, mapping.offset + address - mapping.address, length)
    return None


def _name(segment: Segment, kind: int, start: int = 0, length: int = 0) -> Any:
    if (held := _held_names.get()) is None:
        segment.was_named = True
    else:
        held.segments.append(segment)
        segment.names_held += 1
    if type(walk.buffers) is BorrowedBuffers:
        walk.buffers.has_names = True
    return msgpack.ExtType(packing.SHARED_NAME, _NAME.pack(segment.id, kind, start, length) + segment.ticket)


def _unpack_name(data: bytes) -> Any:
    id, kind, start, length = _NAME.unpack_from(data)
    segment = local_segments.get(id)
    if segment is None:
        raise NotFetched("a shared value cannot be received here. Send a copy of it instead.")
    if kind == _BUFFER:
        return segment.view(start, length)
    return read_segment(segment, lambda tree: tree) if kind == _TEXT else segment


packing.extension_readers[packing.SHARED_NAME] = _unpack_name


def read_segment(segment: Segment, read: Hook) -> Any:
    """Decode a segment's value. It will travel by name if it is sent on."""
    global _decodings_since_sweep
    with _lock:
        _decodings_since_sweep += 1
        if 2 * _decodings_since_sweep >= len(_decoded):
            forget_unused_values()
        tree, mapping = segment.unpack()
    value = read(tree)
    _remember(value, mapping, read)
    return value


async def fetch_named(context: FetchingContext, *payloads: bytes) -> None:
    """Fetch what the payloads name. Decode them before the next checkpoint, or the values may be released."""
    tickets: dict[bytes, bytes] = {}

    def note(code: int, data: bytes) -> None:
        if code == packing.SHARED_NAME and len(data) > _NAME.size:
            tickets.setdefault(_NAME.unpack_from(data)[0], data[_NAME.size :])

    for payload in payloads:
        with suppress(ValueError):  # Decoding it will say what is malformed.
            packing.unpack_tree(bytes(payload), note)
    if context.fetch_shared is not None:
        await context.fetch_shared(list(tickets.values()))


async def decode_fetching(decode: Callable[[bytes, Any], T], payload: bytes, context: FetchingContext) -> T:
    """Return `decode(payload, context)`, after fetching any shared values that are not here."""
    with suppress(NotFetched):
        return decode(payload, context)
    await fetch_named(context, payload)
    return decode(payload, context)
