"""Payloads whose large buffers travel beside their msgpack, and so are not copied into it and out again."""

from collections.abc import Sequence
from typing import Self

LARGE_BUFFER_BYTES = 64 * 1024


class Parcel(bytes):
    """Its own bytes refer to `buffers` by position."""

    buffers: Sequence[bytes]

    def __new__(cls, head: bytes, buffers: Sequence[bytes]) -> Self:
        self = super().__new__(cls, head)
        self.buffers = buffers
        return self


def size_of(payload: bytes) -> int:
    return len(payload) + sum(map(len, payload.buffers)) if type(payload) is Parcel else len(payload)
