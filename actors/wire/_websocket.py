"""One WebSocket connection, whose every failure is a `Broken` and which always closes its stream."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast
from urllib.parse import urlsplit

import trio
import trio_websocket
from wsproto.utilities import ProtocolError

from actors._nurseries import open_background
from actors.wire._session import MAX_FRAME_SIZE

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

    def __init__(self, stream: trio.abc.Stream) -> None:
        self.heard = False
        """Set whenever bytes arrive, even in the middle of a frame."""
        self.scope = trio.CancelScope()
        """Cancel it, or give it a deadline, to drop the connection."""
        self._stream = stream
        self.upgraded = False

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
        try:
            data = await self._stream.receive_some(max_bytes)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            data = b""
        if not data and not self.upgraded:
            # trio-websocket would wait for the rest of the upgrade for ever.
            raise Broken("it closed the connection")
        self.heard = True
        return data

    async def aclose(self) -> None:
        await self._stream.aclose()

    async def upgrade_as_client(self, nursery: trio.Nursery, url: str) -> None:
        stream = cast(trio.SocketStream, self)
        self.connection = await trio_websocket.wrap_client_stream(
            nursery, stream, urlsplit(url).netloc, "/", **_OPTIONS
        )
        self.upgraded = True

    async def upgrade_as_server(self, nursery: trio.Nursery) -> None:
        request = await trio_websocket.wrap_server_stream(nursery, self, **_OPTIONS)
        # Only browsers send an Origin, and no web page has any business here.
        if any(name == b"origin" for name, _ in request.headers):
            await request.reject(403)
            raise Broken("it is a browser")
        self.connection = await request.accept()
        self.upgraded = True


@asynccontextmanager
async def open_websocket(
    stream: trio.abc.Stream, url: str | None, deadline: float
) -> AsyncIterator[WebSocket]:
    """Upgrade `stream`, as the client of `url` or else as the server. The block may lift `deadline`."""
    websocket = WebSocket(stream)
    websocket.scope.deadline = deadline
    try:
        with websocket.scope:
            async with open_background() as nursery:
                await (
                    websocket.upgrade_as_client(nursery, url) if url else websocket.upgrade_as_server(nursery)
                )
                yield websocket
    except _TRANSPORT_ERRORS as error:
        raise Broken(str(error) if isinstance(error, Broken | OSError) else "the connection broke") from error
    except Exception as error:
        # Given a strange upgrade, the libraries below raise all sorts.
        if not websocket.upgraded:
            raise Broken("it does not speak WebSocket") from error
        if isinstance(error, ExceptionGroup) and error.split(_TRANSPORT_ERRORS)[1] is None:
            raise Broken("the connection broke") from error
        raise
    finally:
        await trio.aclose_forcefully(stream)
    if websocket.scope.cancelled_caught:
        raise Broken("it does not answer")
