"""One WebSocket connection, whose every failure is a `Broken` and which always closes its stream."""

import ipaddress
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast
from urllib.parse import urlsplit

import trio
import trio_websocket
from wsproto.utilities import ProtocolError

from actors._errors import Unauthorized
from actors._nurseries import open_background
from actors.wire._session import MAX_FRAME_SIZE
from actors.wire._tls import Tls, check_scheme

STRANGER_BYTES = 16 * 1024
"""The most that is read from a peer until it has proved the token."""

_OPTIONS: Any = {
    "message_queue_size": 8,
    "max_message_size": MAX_FRAME_SIZE,
    "receive_buffer_size": 256 * 1024,
}


class Broken(Exception):
    """The connection is over, or never began."""


_TRANSPORT_ERRORS = (
    Broken,
    OSError,
    ProtocolError,
    trio_websocket.ConnectionClosed,
    trio_websocket.HandshakeError,
)


class WebSocket(trio.abc.Stream):
    """Stands between trio-websocket and the real stream, to see what that library does not report."""

    connection: trio_websocket.WebSocketConnection

    def __init__(self, stream: trio.abc.Stream, *, we_dialled: bool) -> None:
        self.heard = False
        """Set whenever bytes arrive, even in the middle of a frame."""
        self.scope = trio.CancelScope()
        """Cancel it, or give it a deadline, to drop the connection."""
        self.fingerprint = b""
        """Of the server's certificate, under TLS."""
        self.upgraded = False
        self._stream = stream
        self._we_dialled = we_dialled
        self._allowance: int | None = STRANGER_BYTES
        self._trusted = trio.Event()

    def trust(self) -> None:
        """The peer has proved the token."""
        self._allowance = None
        self._trusted.set()

    async def receive_frame(self) -> bytes:
        frame = await self.connection.get_message()
        if isinstance(frame, str):
            raise Broken("it sent text")
        return frame

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        if self._allowance == 0:
            if not self._we_dialled:
                raise Broken("it sent too much before proving the token")
            # A server's first frames may be right behind a proof that we have not looked at yet.
            await self._trusted.wait()
        try:
            data = await self._stream.receive_some(self._allowance or max_bytes)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            data = b""
        if not data and not self.upgraded:
            # trio-websocket would wait for the rest of the upgrade for ever.
            hint = "" if self.fingerprint else ", as one that expects TLS does"
            raise Broken(f"it closed the connection{hint}")
        if self._allowance is not None:
            self._allowance -= len(data)
        self.heard = True
        return data

    async def aclose(self) -> None:
        await self._stream.aclose()

    async def upgrade_as_client(self, nursery: trio.Nursery, url: str, tls: Tls | None) -> None:
        check_scheme(url, tls)
        if tls is not None:
            self._stream, self.fingerprint = await tls.dial(self._stream, url)
        stream = cast(trio.SocketStream, self)
        # A listener cannot know every name that leads to it, so it is called what it calls itself.
        self.connection = await trio_websocket.wrap_client_stream(
            nursery, stream, "localhost", "/", **_OPTIONS
        )
        self.upgraded = True

    async def upgrade_as_server(self, nursery: trio.Nursery, tls: Tls | None) -> None:
        if tls is not None:
            self._stream, self.fingerprint = await tls.accept(self._stream)
        request = await trio_websocket.wrap_server_stream(nursery, self, **_OPTIONS)
        # Only browsers send an Origin, and no web page has any business here.
        if any(name == b"origin" for name, _ in request.headers) or _is_foreign(request._event.host):
            await request.reject(403)
            raise Broken("it is a browser")
        self.connection = await request.accept()
        self.upgraded = True


def _is_foreign(host_header: str) -> bool:
    """Whether it is a name that somebody else could have pointed at us."""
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
    """Upgrade `stream`, as the client of `url` or else as the server. The block may lift `deadline`."""
    websocket = WebSocket(stream, we_dialled=url is not None)
    websocket.scope.deadline = deadline
    try:
        with websocket.scope:
            async with open_background() as nursery:
                if url is None:
                    await websocket.upgrade_as_server(nursery, tls)
                else:
                    await websocket.upgrade_as_client(nursery, url, tls)
                yield websocket
    except _TRANSPORT_ERRORS as error:
        raise Broken(str(error) if isinstance(error, Broken | OSError) else "the connection broke") from error
    except Exception as error:
        # Given a strange upgrade, the libraries below raise all sorts.
        if not websocket.upgraded and not isinstance(error, Unauthorized):
            raise Broken("it does not speak WebSocket") from error
        if isinstance(error, ExceptionGroup) and error.split(_TRANSPORT_ERRORS)[1] is None:
            raise Broken("the connection broke") from error
        raise
    finally:
        await trio.aclose_forcefully(stream)
    if websocket.scope.cancelled_caught:
        raise Broken("it does not answer")
