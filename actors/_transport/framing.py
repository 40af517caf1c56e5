"""The frames of RFC 6455, as far as links use them: binary messages, pings and the close. No I/O.

The parsers of the WebSocket libraries are generators that make several objects for each frame, which took
about a tenth of a call's time.
"""

from collections import deque
from os import urandom as _new_mask

from websockets.frames import apply_mask  # type: ignore[attr-defined]

from actors._transport.session import MAX_FRAME_SIZE

# A frame's first byte: whether it is the last of its message, three bits that are zero, and its opcode.
_NEXT_PART, _FIRST_PART, _LAST_PART = 0x00, 0x02, 0x80
_TEXT, BINARY, _CLOSE, _PING, _PONG = 0x81, 0x82, 0x88, 0x89, 0x8A
# Its second byte: whether it is masked, and its length, or else how many bytes the length takes.
_MASKED, _LONGEST_SHORT, _TWO_BYTES, _EIGHT_BYTES = 0x80, 125, 126, 127


class ConnectionBroken(Exception):
    """The connection has ended, or could not be set up."""


def make_frame(first_byte: int, payload: bytes | bytearray, is_client: bool) -> bytes:
    size, masked = len(payload), _MASKED if is_client else 0
    if size <= _LONGEST_SHORT:
        header = bytes((first_byte, masked | size))
    elif size < 1 << 16:
        header = bytes((first_byte, masked | _TWO_BYTES)) + size.to_bytes(2)
    else:
        header = bytes((first_byte, masked | _EIGHT_BYTES)) + size.to_bytes(8)
    if not is_client:
        return header + payload
    mask = _new_mask(4)
    return header + mask + apply_mask(payload, mask)


class FrameParser:
    def __init__(self, *, is_client: bool) -> None:
        self.messages: deque[bytes | bytearray] = deque()
        """Whole messages that have arrived and have not been taken yet."""
        self.reply = b""
        """The answer to the latest ping or to a close, until the owner takes it."""
        self.failure: str | None = None
        """Why nothing more is read, after a close or a frame that no peer sends."""
        self._is_client = is_client
        self._unparsed = bytearray()
        self._parts: bytearray | None = None

    def feed(self, data: bytes | bytearray | memoryview) -> None:
        if self._unparsed:
            self._unparsed += data
            with memoryview(self._unparsed) as view:
                used = self._parse(view)
            del self._unparsed[:used]
        elif (used := self._parse(data)) < len(data):
            self._unparsed += data[used:]

    def _parse(self, data: bytes | bytearray | memoryview) -> int:
        """Take the whole frames at the start of `data`, and return how many bytes they were."""
        used, available = 0, len(data)
        while available - used >= 2 and self.failure is None:
            first_byte, size = data[used], data[used + 1]
            is_masked, start = size >= _MASKED, used + 2
            if (size := size & ~_MASKED) > _LONGEST_SHORT:
                if (start := start + (2 if size == _TWO_BYTES else 8)) > available:
                    break
                size = int.from_bytes(data[used + 2 : start])
            if is_masked == self._is_client or size > MAX_FRAME_SIZE:
                self.failure = "it sent a frame that is too large, or is wrongly masked"
                break
            if (end := start + size + 4 * is_masked) > available:
                break
            if is_masked:
                payload = apply_mask(data[start + 4 : end], bytes(data[start : start + 4]))
            else:
                payload = bytes(data[start:end])
            if first_byte == BINARY and self._parts is None:
                self.messages.append(payload)
            else:
                self._take_other(first_byte, payload)
            used = end
        return used

    def _take_other(self, first_byte: int, payload: bytes) -> None:
        parts = self._parts
        if first_byte == _FIRST_PART and parts is None:
            self._parts = bytearray(payload)
        elif first_byte in (_NEXT_PART, _LAST_PART) and parts is not None:
            parts += payload
            if len(parts) > MAX_FRAME_SIZE:
                self.failure = "it sent a message that is too large"
            elif first_byte == _LAST_PART:
                self.messages.append(parts)
                self._parts = None
        elif first_byte not in (_CLOSE, _PING, _PONG) or len(payload) > _LONGEST_SHORT:
            self.failure = "it sent text" if first_byte | _LAST_PART == _TEXT else "it sent a malformed frame"
        elif first_byte == _PING:
            self.reply = make_frame(_PONG, payload, self._is_client)
        elif first_byte == _CLOSE:
            self.reply, self.failure = make_frame(_CLOSE, b"", self._is_client), "the connection broke"
