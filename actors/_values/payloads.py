"""Payloads, which are encoded arguments or results, and the limit on their size."""

from collections.abc import Sequence
from typing import Self

from actors._base.errors import EncodingError

LARGE_BUFFER_BYTES = 64 * 1024


class MultipartPayload(bytes):
    """msgpack data whose large buffers are kept apart, to save copying. It refers to them by index.

    A buffer that is a `memoryview` arrives over a link as a writable one, which an array then uses in place.
    """

    buffers: Sequence[bytes]

    def __new__(cls, head: bytes, buffers: Sequence[bytes]) -> Self:
        self = super().__new__(cls, head)
        self.buffers = buffers
        return self


def size_of(payload: bytes) -> int:
    return len(payload) + (sum(map(len, payload.buffers)) if type(payload) is MultipartPayload else 0)


def large_size_of(payload: bytes) -> int:
    """Return zero for a small payload. The limits on numbers of messages are enough for those."""
    return size_of(payload) if len(payload) >= LARGE_BUFFER_BYTES or type(payload) is MultipartPayload else 0


def check_message_size(payload: bytes, limit: int, label: str) -> bytes:
    if (size := size_of(payload) if type(payload) is MultipartPayload else len(payload)) > limit:
        raise EncodingError(
            f"a message for {label} is {size:,} bytes, and the limit is {limit:,}; "
            "send it in parts, or raise max_message_size"
        )
    return payload
