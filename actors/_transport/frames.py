"""Reading and writing WebSocket frames after the upgrade.

trio-websocket takes several scheduler turns for each message, which would be most of a call's time. Here a
message is delivered in the turn that reads it, and on a socket any task can write one at once.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, Protocol

import trio

from actors._transport.framing import BINARY, ConnectionBroken, FrameParser, make_frame
from actors._transport.tls_stream import TlsStream

_READ_BYTES = 256 * 1024
_BROKE = "the connection broke"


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
        self._tls = stream if isinstance(stream, TlsStream) else None
        self._stream = stream = stream if self._tls is None else self._tls.transport
        self._we_dialled = we_dialled
        self._parser = FrameParser(is_client=we_dialled)
        self._draining = False
        self.heard = False
        """Set whenever bytes arrive, even in the middle of a message."""
        self.messages = self._parser.messages
        self.unsent = b""
        """Bytes for the socket, which under TLS are encrypted already."""
        self.fd = stream.socket.fileno() if isinstance(stream, trio.SocketStream) else None
        """The socket's descriptor, for direct reads and writes. None in memory."""

    def feed(self, data: bytes | bytearray | memoryview) -> None:
        """Parse bytes that have arrived and are decrypted. Empty `data` means the end of the stream."""
        parser = self._parser
        if not data:
            parser.failure = parser.failure or _BROKE
        parser.feed(data)
        # Skip replies to pings once the buffer is full, so that it stays bounded if the peer never reads.
        if parser.reply and len(self.unsent) < _READ_BYTES:
            reply, parser.reply = parser.reply, b""
            self.unsent += reply if self._tls is None else self._encrypt(self._tls, reply)

    def check_open(self) -> None:
        if self._parser.failure is not None:
            raise ConnectionBroken(self._parser.failure)

    @property
    def is_backed_up(self) -> bool:
        return self._draining or bool(self.unsent)

    def put(self, message: bytes) -> None:
        """Write as much as a socket takes without waiting, and leave the rest for `drain`."""
        if self._parser.failure is not None:
            return
        data = make_frame(BINARY, message, self._we_dialled)
        if self._tls is not None:
            data = self._encrypt(self._tls, data)
        if self.fd is not None and not self._draining and not self.unsent:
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
                self._take_in(await read_some(self._stream, _READ_BYTES))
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
        self._take_in(buffers[0][:count])

    def _take_in(self, data: bytes | bytearray | memoryview) -> None:
        self.heard = True
        if self._tls is not None and data:
            try:
                if not (data := self._tls.decrypt(data)):
                    return
            except trio.BrokenResourceError:
                data = b""
        self.feed(data)

    def _encrypt(self, tls: TlsStream, data: bytes) -> bytes:
        try:
            return tls.encrypt(data)
        except trio.BrokenResourceError:
            self._parser.failure = _BROKE
            return b""


async def read_some(stream: trio.abc.Stream, most: int) -> bytes | bytearray:
    try:
        return await stream.receive_some(most)
    except (trio.BrokenResourceError, trio.ClosedResourceError):
        return b""
