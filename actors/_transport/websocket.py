"""One WebSocket connection. It raises `ConnectionBroken` for every failure, and always closes its stream."""

import ipaddress
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import cast
from urllib.parse import urlsplit

import trio
import trio_websocket
from wsproto.utilities import ProtocolError

from actors._base.errors import Unauthorized
from actors._base.nurseries import open_trio_background
from actors._base.release import RELEASE
from actors._transport.frames import Frames, read_some
from actors._transport.framing import ConnectionBroken
from actors._transport.tls import Tls, check_scheme

MAX_UNAUTHENTICATED_BYTES = 16 * 1024
"""The most that is read from a peer until it has proved the token."""

_RELEASE_HEADER = b"trio-actors-release"
_END_OF_HEADERS = re.compile(rb"\n\r?\n")

_TRANSPORT_ERRORS = (
    ConnectionBroken,
    OSError,
    ProtocolError,
    trio.BrokenResourceError,
    trio_websocket.ConnectionClosed,
    trio_websocket.HandshakeError,
)


class _Upgrade(trio.abc.Stream):
    """The stream as trio-websocket sees it. It gets the bytes of the HTTP upgrade, and none of the frames."""

    def __init__(self, stream: trio.abc.Stream, is_secure: bool) -> None:
        self.received = b""
        self.used = 0
        self._stream = stream
        self._is_secure = is_secure
        self._complete = False

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            await self._stream.send_all(data)
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            # trio-websocket would swallow the error, and then wait for an answer for ever.
            raise ConnectionBroken("it closed the connection") from error

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if self._complete:
            await trio.sleep_forever()
        data = await _read_unauthenticated(self._stream, len(self.received))
        if not data:
            # trio-websocket would wait for the rest of the upgrade for ever.
            hint = "" if self._is_secure else ", as one that expects TLS does"
            raise ConnectionBroken(f"it closed the connection{hint}")
        self.received += data
        start, self.used = self.used, len(self.received)
        end = _END_OF_HEADERS.search(self.received, max(0, start - 2))
        if end and self.received.startswith((b"GET ", b"HTTP/1.1 101")):
            self.used, self._complete = end.end(), True
        return self.received[start : self.used]

    async def aclose(self) -> None:
        self._complete = False
        await self._stream.aclose()


async def _read_unauthenticated(stream: trio.abc.Stream, so_far: int) -> bytes | bytearray:
    if so_far >= MAX_UNAUTHENTICATED_BYTES:
        raise ConnectionBroken("it sent too much before proving the token")
    return await read_some(stream, MAX_UNAUTHENTICATED_BYTES - so_far)


class WebSocket:
    """A connection. The handshake uses its methods, and a link then uses its `frames` directly."""

    frames: Frames

    def __init__(self, stream: trio.abc.Stream) -> None:
        self.scope = trio.CancelScope()
        """Cancel it, or give it a deadline, to drop the connection."""
        self.fingerprint = b""
        """The fingerprint of the server's certificate, if TLS is on."""
        self.client_release: bytes | None = None
        """For a server, the release that the client named in its upgrade. The first release names none."""
        self.upgraded = False
        self.is_local = _stays_on_this_machine(stream)
        self.peer_host = _peer_host(stream)
        self._stream = stream
        self._bytes_read = 0

    async def receive_message(self) -> bytes:
        while not self.frames.messages:
            self.frames.check_open()
            data = await _read_unauthenticated(self._stream, self._bytes_read)
            self._bytes_read += len(data)
            self.frames.heard = True
            self.frames.feed(data)
        return bytes(self.frames.messages.popleft())

    async def send_message(self, message: bytes) -> None:
        self.frames.put(message)
        await self.frames.drain()

    async def upgrade(self, url: str | None, tls: Tls | None) -> None:
        if url is not None:
            check_scheme(url, tls)
        if tls is not None:
            securing = tls.accept(self._stream) if url is None else tls.dial(self._stream, url)
            self._stream, self.fingerprint = await securing
        upgrade = _Upgrade(self._stream, tls is not None)
        async with open_trio_background() as nursery:
            if url is None:
                request = await trio_websocket.wrap_server_stream(nursery, upgrade)
                self.client_release = dict(request.headers).get(_RELEASE_HEADER)
                await _accept(request)
            else:
                # Always send "localhost" as the Host, since a listener refuses every other name.
                stream, headers = cast(trio.SocketStream, upgrade), [(_RELEASE_HEADER, RELEASE.encode())]
                await trio_websocket.wrap_client_stream(
                    nursery, stream, "localhost", "/", extra_headers=headers
                )
        self.upgraded = True
        self._bytes_read = len(upgrade.received)
        self.frames = Frames(self._stream, we_dialled=url is not None)
        if early := upgrade.received[upgrade.used :]:
            self.frames.feed(early)


async def _accept(request: trio_websocket.WebSocketRequest) -> None:
    # Only browsers send an Origin header, and no web page should connect here.
    if any(name == b"origin" for name, _ in request.headers) or _is_foreign(request._event.host):
        await request.reject(403)
        raise ConnectionBroken("it is a browser")
    await request.accept()


def _peer_host(stream: trio.abc.Stream) -> str:
    if isinstance(stream, trio.SocketStream) and stream.socket.family != trio.socket.AF_UNIX:
        with suppress(OSError):
            return str(stream.socket.getpeername()[0])
    return "a peer"


def _stays_on_this_machine(stream: trio.abc.Stream) -> bool:
    if isinstance(stream, trio.SocketStream):
        if stream.socket.family == trio.socket.AF_UNIX:
            return True
        with suppress(OSError):
            ours, theirs = stream.socket.getsockname()[0], stream.socket.getpeername()[0]
            return bool(ours == theirs or ours.startswith("127."))
    return False


def _is_foreign(host_header: str) -> bool:
    """Whether the Host is a DNS name, which a web page could have pointed at us by DNS rebinding."""
    try:
        host = urlsplit(f"//{host_header}").hostname or ""
        if host != "localhost":
            ipaddress.ip_address(host)
    except ValueError:
        return True
    return False


@asynccontextmanager
async def open_websocket(
    stream: trio.abc.Stream, url: str | None, deadline: float, tls: Tls | None = None
) -> AsyncIterator[WebSocket]:
    """Upgrade `stream`, as the client of `url` or else as the server. Its `scope` has the `deadline`."""
    websocket = WebSocket(stream)
    websocket.scope.deadline = deadline
    try:
        with websocket.scope:
            await websocket.upgrade(url, tls)
            yield websocket
    except _TRANSPORT_ERRORS as error:
        reason = str(error) if isinstance(error, ConnectionBroken | OSError) else "the connection broke"
        raise ConnectionBroken(reason) from error
    except Exception as error:
        # The libraries raise many kinds of error for a malformed upgrade.
        if not websocket.upgraded and not isinstance(error, Unauthorized):
            raise ConnectionBroken("it does not speak WebSocket") from error
        if isinstance(error, ExceptionGroup) and error.split(_TRANSPORT_ERRORS)[1] is None:
            raise ConnectionBroken("the connection broke") from error
        raise
    finally:
        await trio.aclose_forcefully(stream)
    if websocket.scope.cancelled_caught:
        raise ConnectionBroken("it does not answer")
