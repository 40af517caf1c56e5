"""A buffer for a job's output that has not yet been sent to the head."""

from actors.wire import ChangeNotifier
from runtime.model._jobs import CHUNK_BYTES, MAX_OUTPUT_BYTES, Output

_MASK = b"[token]"


class Spool:
    """Writing never blocks the command. While the head is down, only the latest `limit` bytes are kept."""

    def __init__(self, token: str, limit: int = MAX_OUTPUT_BYTES) -> None:
        self._token = token.encode()
        self._limit = limit
        self._held_back = b""
        """The end of the output, while it could be the start of the token."""
        self._unsent = bytearray()
        self._offset = 0
        self._closed = False
        self._changes = ChangeNotifier()

    def write(self, data: bytes) -> None:
        """Add output, with the token masked: people often debug by printing the environment, which has it."""
        *pieces, rest = (self._held_back + data).split(self._token)
        starts = range(max(0, len(rest) - len(self._token)), len(rest) + 1)
        cut = next(start for start in starts if self._token.startswith(rest[start:]))
        self._held_back = rest[cut:]
        self._add(_MASK.join([*pieces, rest[:cut]]))

    def close(self) -> None:
        self._closed = True
        self._add(self._held_back)

    async def take(self) -> Output | None:
        """Wait for output and return the next chunk, or None once the spool is closed and empty."""
        await self._changes.wait_until(lambda: self._unsent or self._closed)
        output = Output(self._offset, bytes(self._unsent[:CHUNK_BYTES]))
        self._drop(len(output.data))
        return output if output.data else None

    def _add(self, data: bytes) -> None:
        self._unsent += data
        self._drop(max(0, len(self._unsent) - self._limit))
        self._changes.notify()

    def _drop(self, size: int) -> None:
        del self._unsent[:size]
        self._offset += size
