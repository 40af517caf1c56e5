"""Reading and writing WebSocket frames after the upgrade, with the sans-I/O core of `websockets`.

trio-websocket takes several scheduler turns for each message, which would be most of a call's time. Here a
message is delivered in the turn that reads it, and on a plain socket any task can write one at once.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import trio
import websockets.protocol
from websockets.frames import Frame, Opcode

from actors._transport.session import MAX_FRAME_SIZE

_READ_BYTES = 256 * 1024
_BINARY, _CONT, _TEXT = Opcode.BINARY, Opcode.CONT, Opcode.TEXT


class ConnectionBroken(Exception):
    """The connection has ended, or could not be set up."""


class HostLoop(Protocol):
    """The asyncio loop on which Trio runs as a guest. Links use it directly, to save waking Trio."""

    def add_reader(self, fd: int, callback: Callable[[], Any], /) -> None: ...
    def remove_reader(self, fd: int, /) -> object: ...
    def call_soon(self, callback: Callable[[], Any], /) -> object: ...


class _Scratch(threading.local):
    """One read buffer for each thread. Allocating a buffer for each read would cost more than the read."""

    def __init__(self) -> None:
        self.buffers = [memoryview(bytearray(_READ_BYTES))]


_scratch = _Scratch()


class Frames:
    def __init__(self, stream: trio.abc.Stream, *, we_dialled: bool) -> None:
        self.heard = False
        """Set whenever bytes arrive, even in the middle of a message."""
        self.messages: deque[bytes | bytearray] = deque()
        """Whole messages that have arrived and have not been taken yet."""
        self.unsent = b""
        self.fd = stream.socket.fileno() if isinstance(stream, trio.SocketStream) else None
        """The socket's descriptor, for direct reads and writes. None under TLS and in memory."""
        self._stream = stream
        side = websockets.protocol.CLIENT if we_dialled else websockets.protocol.SERVER
        self._core = websockets.protocol.Protocol(side, max_size=MAX_FRAME_SIZE)
        self._core.debug = False  # It would log users' values.
        self._fragments = bytearray()
        self._over = False
        self._draining = False

    def feed(self, data: bytes | bytearray | memoryview) -> None:
        """Parse bytes that have arrived. Empty `data` means the end of the stream."""
        self.heard = True
        core = self._core
        core.receive_data(data)  # type: ignore[arg-type]
        for frame in core.events_received():
            assert isinstance(frame, Frame)
            if frame.opcode is _BINARY and frame.fin:
                self.messages.append(frame.data)  # type: ignore[arg-type]
            elif frame.opcode is _TEXT:
                raise ConnectionBroken("it sent text")
            elif frame.opcode is _BINARY or frame.opcode is _CONT:
                self._fragments += frame.data
                if frame.fin:
                    self.messages.append(self._fragments)
                    self._fragments = bytearray()
        self._over = not data or core.state is not websockets.protocol.OPEN
        if core.writes:
            replies = core.data_to_send()
            # Skip replies to pings once the buffer is full, so that it stays bounded if the peer never reads.
            if len(self.unsent) < _READ_BYTES:
                self.unsent = b"".join((self.unsent, *replies))

    def check_open(self) -> None:
        if self._over:
            raise ConnectionBroken("the connection broke")

    @property
    def is_backed_up(self) -> bool:
        return self._draining or bool(self.unsent)

    def put(self, message: bytes) -> None:
        """Write as much as a plain socket takes without waiting, and leave the rest for `drain`."""
        if self._over:
            return
        self._core.send_binary(message)
        [data] = self._core.data_to_send()
        if self.fd is not None and not self.is_backed_up:
            try:  # noqa: SIM105  # `suppress` costs too much here.
                data = data[os.write(self.fd, data) :]
            except OSError:
                pass  # `drain` waits for room, or meets the error again.
        self.unsent += data

    async def drain(self) -> None:
        """Send what is buffered. Only one task may call this, and interrupting it breaks the stream."""
        while self.unsent:
            data, self.unsent, self._draining = self.unsent, b"", True
            await self._stream.send_all(data)
        self._draining = False

    async def pump(self, deliver: Callable[[], None], host_loop: HostLoop | None) -> None:
        """Call `deliver` whenever there may be `messages`, until this raises `ConnectionBroken`."""
        deliver()
        self.check_open()
        if self.fd is not None and host_loop is not None:
            await self._pump_on(host_loop, self.fd, deliver)
        while True:
            if self.fd is None:
                self.feed(await read_some(self._stream, _READ_BYTES))
            else:
                await trio.lowlevel.wait_readable(self.fd)
                self._read_now(self.fd)
            deliver()
            self.check_open()

    async def _pump_on(self, loop: HostLoop, fd: int, deliver: Callable[[], None]) -> None:
        failures: list[Exception] = []
        failed = trio.Event()

        def read() -> None:
            try:
                self._read_now(fd)
                deliver()
                self.check_open()
            except Exception as error:
                loop.remove_reader(fd)
                failures.append(error)
                failed.set()

        loop.add_reader(fd, read)
        try:
            await failed.wait()
        finally:
            loop.remove_reader(fd)
        raise failures.pop()

    def _read_now(self, fd: int) -> None:
        buffers = _scratch.buffers
        try:
            count = os.readv(fd, buffers)
        except BlockingIOError:
            return
        except OSError:
            count = 0
        self.feed(buffers[0][:count])


async def read_some(stream: trio.abc.Stream, most: int) -> bytes | bytearray:
    try:
        return await stream.receive_some(most)
    except (trio.BrokenResourceError, trio.ClosedResourceError):
        return b""
