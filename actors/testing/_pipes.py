"""In-memory connections whose bytes can be delayed, discarded or cut off."""

import math
from collections import deque
from collections.abc import Callable

import trio

from actors._base.changes import ChangeNotifier

_BUFFER_SIZE = 1024**2


class Pipe:
    """One direction of a connection. `delay` gives the seconds that bytes take; infinity loses them."""

    def __init__(self, delay: Callable[[], float]) -> None:
        self.changes = ChangeNotifier()
        self.reader_gone = False
        self.broken = False
        self._delay = delay
        self._packets: deque[tuple[float, bytes]] = deque()
        self._size = 0
        self._lost = False

    async def write(self, data: bytes) -> None:
        await self.changes.wait_until(lambda: self._size < _BUFFER_SIZE or self.broken or self.reader_gone)
        if self.broken:
            raise trio.BrokenResourceError("the connection was cut")
        if data:
            self.put(data)
        await trio.lowlevel.cancel_shielded_checkpoint()

    def put(self, data: bytes) -> None:
        """Send `data` without waiting for room. Empty `data` ends the stream."""
        delay = self._delay()
        # A stream cannot skip bytes: once some are lost, so are all that follow.
        self._lost |= delay == math.inf
        if not self._lost and not self.reader_gone:
            self._packets.append((trio.current_time() + delay, data))
            self._size += len(data)
            self.changes.notify()

    async def read(self, max_bytes: int) -> bytes:
        must_wait = not (self._packets or self.broken or self.reader_gone)
        await self.changes.wait_until(lambda: self._packets or self.broken or self.reader_gone)
        arrival = self._packets[0][0] if self._packets else -math.inf
        # Yield to the scheduler only once, since a simulation spends many of its turns here.
        if not must_wait or arrival > trio.current_time():
            await trio.sleep_until(arrival)
        if self.reader_gone:
            raise trio.ClosedResourceError
        if self.broken:
            raise trio.BrokenResourceError("the connection was cut")
        arrival, data = self._packets[0]
        if len(data) > max_bytes:
            self._packets[0] = (arrival, data[max_bytes:])
        elif data:
            self._packets.popleft()
        self._size -= min(len(data), max_bytes)
        self.changes.notify()
        return data[:max_bytes]


class PipeStream(trio.abc.Stream):
    def __init__(self, outbound: Pipe, inbound: Pipe, on_close: Callable[["PipeStream"], object]) -> None:
        self._outbound = outbound
        self._inbound = inbound
        self._on_close = on_close

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        if self._inbound.reader_gone:
            raise trio.ClosedResourceError
        await self._outbound.write(bytes(data))

    async def wait_send_all_might_not_block(self) -> None:
        await self._outbound.write(b"")

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return await self._inbound.read(max_bytes or 65536)

    def close(self) -> None:
        if not self._inbound.reader_gone:
            self._inbound.reader_gone = True
            self._inbound.changes.notify()
            self._outbound.put(b"")
            self._on_close(self)

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()

    def cut(self) -> None:
        """Break the connection. Both ends get an error, and bytes in flight are lost."""
        for pipe in self._outbound, self._inbound:
            pipe.broken = True
            pipe.changes.notify()
