"""uvicorn, set up as one part of a process that it does not own."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, cast

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# Longer than clients and load balancers keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_SECONDS = 75
_MAX_HEADER_BYTES = 1024 * 1024
_BACKLOG = 4096
HANDSHAKE_SECONDS = 10


class Connection:
    """A wrapper of uvicorn's transport, which each request finds as `scope["state"]["connection"]`.

    It tells a request of a disconnect without the second task that ASGI would need. It also joins a reply's
    head and body into one system call.
    """

    __slots__ = ("_held", "holds_next_write", "is_closing", "lost", "task", "transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.lost = False
        self.task: asyncio.Task[Any] | None = None
        """The task to cancel when the connection is lost."""
        self.holds_next_write = False
        """Whether to send the next write with the one after it, which must follow at once."""
        self.is_closing = transport.is_closing
        self._held = b""

    def write(self, data: bytes) -> None:
        data, self._held = self._held + data, b""
        if self.holds_next_write:
            self.holds_next_write, self._held = False, data
        else:
            self.transport.write(data)

    def close(self) -> None:
        if self._held:
            self.write(b"")
        self.transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.transport, name)


class _Parser(httptools.HttpRequestParser):
    protocol: "_Protocol"

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if not self.protocol.is_offered_upgrade():
                raise
            self.protocol.decline_upgrade(data[upgrade.args[0] :])


class _Protocol(HttpToolsProtocol):
    """uvicorn's protocol, with limits on the time and size of headers. It declines offers to upgrade.

    Java's client offers HTTP/2 by default, and uvicorn would drop the body of such a request.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection = Connection(transport)
        self.transport = cast(asyncio.Transport, self._connection)
        self._socket = transport.get_extra_info("socket")
        self.app_state = {"connection": self._connection}
        self._renew_parser()
        self._header_bytes = 0
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def data_received(self, data: bytes) -> None:
        # uvicorn would stop its idle timer for any byte. Only the start of a request may do so.
        idle_timer, self.timeout_keep_alive_task = self.timeout_keep_alive_task, None
        previous = self.cycle
        super().data_received(data)
        if self.cycle is not previous:
            self._header_bytes = 0
            if idle_timer is not None:
                idle_timer.cancel()
            return
        self.timeout_keep_alive_task = idle_timer
        is_reading_headers = previous is None or previous.scope is not self.scope
        if is_reading_headers:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                self.send_400_response("The request's headers are too large.")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._connection.lost = True
        if self._connection.task is not None:
            self._connection.task.cancel()

    def shutdown(self) -> None:
        super().shutdown()
        if self.scheme == "https" and self.transport.is_closing():
            # TLS would wait for the client's close_notify, which an idle client never sends.
            with suppress(OSError), self._socket.dup() as duplicate:
                duplicate.shutdown(socket.SHUT_RD)

    def on_headers_complete(self) -> None:
        if not self.is_offered_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.is_offered_upgrade():
            super().on_message_complete()

    def is_offered_upgrade(self) -> bool:
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"

    def decline_upgrade(self, rest: bytes) -> None:
        """Parse the request again without the offer."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._renew_parser()
        self.parser.feed_data(b"\r\n".join([*lines, b"", rest]))

    def _renew_parser(self) -> None:
        self.parser = parser = _Parser(self)
        parser.protocol = self


class HttpServer(uvicorn.Server):
    def __init__(
        self, app: Callable[..., Any], listener: socket.socket, tls: ssl.SSLContext | None = None
    ) -> None:
        config = uvicorn.Config(
            app,
            http=_Protocol,
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._listener = listener
        self._tls = tls

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn has no timeout for the TLS handshake, so we create the server ourselves.
        await super().startup([])
        server = await asyncio.get_running_loop().create_server(
            lambda: _Protocol(self.config, self.server_state, {}),
            sock=self._listener,
            backlog=_BACKLOG,
            ssl=self._tls,
            ssl_handshake_timeout=HANDSHAKE_SECONDS if self._tls else None,
        )
        self.servers.append(server)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def serve_until_stopped(self) -> None:
        await self.serve([self._listener])

    def stop(self) -> None:
        """Accept nothing more, and let the requests in flight finish."""
        self.should_exit = True
