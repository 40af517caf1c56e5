"""uvicorn, set up as one part of a process that it does not own."""

import asyncio
import math
import select
import socket
import ssl
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from time import monotonic
from typing import Any, cast

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from runtime.base._platform import ignore_new_connections, stop_listening
from runtime.base._settings import Settings
from runtime.ingress._connections import Connection, ConnectionLimit

_FIRST_REQUEST_SECONDS = 1.0
"""How long a new connection is waited for, if the ingress is full or is stopping."""
_ROUND_TRIP_SECONDS = 0.1
_MAX_HEADER_BYTES = 1024 * 1024
_MAX_MESSAGE_BYTES = 16 * 1024**2
_BACKLOG = 4096
HANDSHAKE_SECONDS = 10


class _Parser(httptools.HttpRequestParser):
    protocol: "_Protocol"

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if not self.protocol.is_offered_upgrade():
                raise
            self.protocol.decline_upgrade(data[upgrade.args[0] :])


class _SocketProtocol(WebSocketsSansIOProtocol):
    """uvicorn's protocol, which also completes `scope["state"]["lost"]` when the connection ends."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.app_state["lost"] = self.loop.create_future()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state["connection"].stop_watching()
        self.app_state["lost"].set_result(None)


class _Protocol(HttpToolsProtocol):
    """uvicorn's protocol, with limits on the time and size of headers. It upgrades only to WebSocket.

    Java's client offers HTTP/2 by default, and uvicorn would drop the body of such a request.
    """

    limit: ConnectionLimit

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection = Connection(transport, self.timeout_keep_alive)
        self.transport = cast(asyncio.Transport, self._connection)
        self._socket = transport.get_extra_info("socket")
        self.app_state = {"connection": self._connection}
        self._renew_parser()
        self._header_bytes = 0
        self.opened_at = monotonic()
        self.limit.admit(self._connection)
        seconds = _FIRST_REQUEST_SECONDS if self._connection.is_surplus else self.timeout_keep_alive
        self.timeout_keep_alive_task = self.loop.call_later(seconds, self.timeout_keep_alive_handler)

    def data_received(self, data: bytes) -> None:
        # uvicorn would stop its idle timer for any byte. Only the start of a request may do so.
        idle_timer, self.timeout_keep_alive_task = self.timeout_keep_alive_task, None
        previous = self.cycle
        super().data_received(data)
        if self.cycle is not previous or self not in self.connections:  # The latter follows an upgrade.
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
        self._unset_keepalive_if_required()
        self._connection.stop_watching()
        self.limit.forget(self._connection)
        self._connection.lost = True
        if self._connection.task is not None:
            self._connection.task.cancel()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._connection.watch_reader()

    def resume_writing(self) -> None:
        super().resume_writing()
        if not self.transport.is_closing():
            self._connection.stop_watching()

    def shutdown(self) -> None:
        super().shutdown()
        if self.scheme == "https" and self.transport.is_closing():
            # TLS would wait for the client's close_notify, which an idle client never sends.
            with suppress(OSError), self._socket.dup() as duplicate:
                duplicate.shutdown(socket.SHUT_RD)

    def on_headers_complete(self) -> None:
        if self._connection.is_surplus:
            self.limit.admit(self._connection)  # Another connection may have closed since this one opened.
            if self._connection.is_surplus:
                self.deadline = -math.inf  # The reply closes it.
        if not self.is_offered_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.is_offered_upgrade():
            super().on_message_complete()

    def is_offered_upgrade(self) -> bool:
        """Whether the request offers an upgrade that will be declined."""
        parser = self.parser
        return parser.should_upgrade() and parser.get_method() != b"CONNECT" and not self._should_upgrade()

    def _should_upgrade(self) -> bool:
        is_free = (self.cycle is None or self.cycle.response_complete) and not self._connection.is_surplus
        return is_free and self.parser.get_method() == b"GET" and super()._should_upgrade()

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
        # As uvicorn does, answer a request that ends its connection even if more bytes follow it.
        parser.set_dangerous_leniencies(lenient_data_after_close=True)


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        app: Callable[..., Any],
        listener: socket.socket,
        settings: Settings,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        config = uvicorn.Config(
            app,
            http=_Protocol,
            ws=_SocketProtocol,
            ws_max_size=min(_MAX_MESSAGE_BYTES, settings.max_body_size),
            # One small compressed packet could unpack to hundreds of megabytes, in a process that all share.
            ws_per_message_deflate=False,
            interface="asgi3",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            forwarded_allow_ips=list(settings.trusted_proxies),
            server_header=False,
            timeout_keep_alive=cast(int, settings.keep_alive_timeout),
        )
        super().__init__(config)
        self._listener = listener
        self._tls = tls
        self._limit = ConnectionLimit(settings.max_connections, self.server_state.connections)
        self._accepted_at = -math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn has no timeout for the TLS handshake, so we create the server ourselves.
        await super().startup([])
        server = await asyncio.get_running_loop().create_server(
            self._make_protocol,
            sock=self._listener,
            backlog=_BACKLOG,
            ssl=self._tls,
            ssl_handshake_timeout=HANDSHAKE_SECONDS if self._tls else None,
        )
        self.servers.append(server)

    def _make_protocol(self) -> _Protocol:
        protocol = _Protocol(self.config, self.server_state, {})
        protocol.limit, self._accepted_at = self._limit, monotonic()
        return protocol

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            self._limit.check_descriptors()
        return await super().on_tick(counter)

    def retire_connections(self) -> None:
        """Close each connection with its next reply. Closing it while idle could cross with a request."""
        self.server_state.lame_duck = True
        for connection in self._http_connections():
            connection.retire(0)

    async def close_port(self) -> None:
        """Refuse new connections, and wait for the first request of each that is already in."""
        with self._listener.dup() as listener:
            ignore_new_connections(listener)
            if monotonic() - self._accepted_at < _FIRST_REQUEST_SECONDS:
                await asyncio.sleep(_ROUND_TRIP_SECONDS)
            queue, deadline = select.poll(), monotonic() + _FIRST_REQUEST_SECONDS
            queue.register(listener, select.POLLIN)
            while (queue.poll(0) or not self.started) and monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            for server in self.servers:
                server.close()
            stop_listening(listener.fileno())
        while True:
            await asyncio.sleep(0.01)
            lately = monotonic() - _FIRST_REQUEST_SECONDS
            if not any(each.cycle is None and each.opened_at > lately for each in self._http_connections()):
                return await asyncio.sleep(0)  # A request that has just arrived gets to begin.

    def _http_connections(self) -> list[_Protocol]:
        return [each for each in self.server_state.connections if isinstance(each, _Protocol)]

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def serve_until_stopped(self) -> None:
        await self.serve([self._listener])

    def stop(self) -> None:
        """Accept nothing more, and let the requests in flight finish."""
        self.should_exit = True
