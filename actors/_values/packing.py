"""Packing trees of plain data with msgpack, and unpacking them. docs/reference/values.md has the format."""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any

import msgpack

from actors._values.payloads import MultipartPayload

PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})

_BIG_INTEGER = 0
SHARED_NAME = 126
_BUFFER = 127
_REUSED_BUFFER_BYTES = 256 * 1024
_TRUSTED_ARRAY_LENGTH = 2048


class Tag(enum.IntEnum):
    """A list that starts with a tag stands for a value of another type, such as a tuple or a dataclass.

    A tag is sent as an empty msgpack extension. Tags are also stored on disk, so never renumber one.
    """

    KEYWORDS = 1
    TUPLE = 2
    SET = 3
    FROZENSET = 4
    DEQUE = 5
    FLOATS = 6
    DICT = 7
    ORDERED_DICT = 8
    COUNTER = 9
    DEFAULT_DICT = 10
    RECORD = 11
    ENUM = 12
    REGISTERED = 13
    REF = 14
    ARRAY = 15
    ARRAY_SCALAR = 16
    BYTEARRAY = 17
    COMPLEX = 18
    RANGE = 19
    DECIMAL = 20
    FRACTION = 21
    UUID = 22
    DATETIME = 23
    DATE = 24
    TIME = 25
    TIMEDELTA = 26
    TIMEZONE = 27
    ZONE_INFO = 28
    PATH = 29
    PURE_POSIX_PATH = 30
    PURE_WINDOWS_PATH = 31
    LIBRARY = 40
    MEMORYVIEW = 41
    PICKLE = 42
    RECORDS = 43
    DUMPED_MODEL = 44
    STATE_DICT = 45
    SHARED = 64


TAG_MARKERS: dict[Tag, Any] = {tag: msgpack.ExtType(tag.value, b"") for tag in Tag}
_TAGS = {tag.value: tag for tag in Tag}

extension_readers: dict[int, Callable[[bytes], Any]] = {}
"""By msgpack extension code, the readers that higher modules add."""

# Reusing packers saves 3% of the instructions of a streamed item. A packer is removed from this list while it
# is in use, so threads never share one.
_idle_packers: list[Any] = []


def tag_of(tree: Any) -> Tag | None:
    if type(tree) is list and tree and type(first := tree[0]) is Tag:
        return first
    return None


def pack_tree(tree: Any) -> bytes:
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = msgpack.Packer(default=_pack_big_integer, unicode_errors="surrogatepass")
    data: bytes = packer.pack(tree)
    if len(data) <= _REUSED_BUFFER_BYTES:  # a packer never shrinks its buffer
        _idle_packers.append(packer)
    return data


def set_aside(buffer: bytes, buffers: list[bytes]) -> Any:
    """Add `buffer` to the buffers of a `MultipartPayload`, and return its placeholder for the tree."""
    buffers.append(buffer)
    return msgpack.ExtType(_BUFFER, (len(buffers) - 1).to_bytes(4))


def unpack_tree(data: bytes | bytearray, hook: Callable[[int, bytes], Any] | None = None) -> Any:
    hook, longest = hook or _unpack_extension, _TRUSTED_ARRAY_LENGTH
    while True:
        if type(data) is MultipartPayload:
            hook = partial(_unpack_multipart, dict(enumerate(data.buffers)))
        try:
            return msgpack.unpackb(data, ext_hook=hook, unicode_errors="surrogatepass", max_array_len=longest)
        except ValueError:
            if longest >= len(data):
                raise
        # The data may hold a long array. msgpack allocates whatever length an array claims, at every level of
        # nesting, so first check that the items are really there. Skipping over them allocates nothing.
        _skip_over(data)
        longest = len(data)


def _skip_over(data: bytes | bytearray) -> None:
    scanner = msgpack.Unpacker(max_buffer_size=len(data) + 1)
    scanner.feed(data)
    scanner.skip()


def _unpack_multipart(unused: dict[int, bytes], code: int, data: bytes) -> Any:
    if code != _BUFFER:
        return _unpack_extension(code, data)
    # Each buffer may be used once. Otherwise a few bytes could ask for many copies of a large array.
    buffer = unused.pop(int.from_bytes(data), None)
    if buffer is None:
        raise ValueError("a buffer is missing")
    return buffer


def _pack_big_integer(value: int) -> Any:
    return msgpack.ExtType(_BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True))


def _unpack_extension(code: int, data: bytes) -> Any:
    if code == _BIG_INTEGER:
        return int.from_bytes(data, signed=True)
    if data or code not in _TAGS:
        if code in extension_readers:
            return extension_readers[code](data)
        raise ValueError(f"unknown extension {code}")
    return _TAGS[code]
