"""HTTP/1.1 on one connection: turns what httptools parses into exchanges, and runs them one at a time.

uvicorn's own protocol would put ASGI's events between the socket and the ingress, which doubles the work of a
request. This one behaves as uvicorn's does, and hands the connection to uvicorn for a WebSocket.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from socket import SHUT_RD
from time import monotonic
from typing import Any, cast

import httptools
from uvicorn.server import ServerState

from runtime.ingress._connections import Connection, ConnectionLimit
from runtime.ingress._exchange import HttpExchange, format_head

FIRST_REQUEST_SECONDS = 1.0
"""How long a new connection is waited for, if the ingress is full or is stopping."""
_MAX_HEADER_BYTES = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Service:
    """What the connections of one server share."""

    answer: Callable[[HttpExchange], Coroutine[Any, Any, None]]
    make_socket_protocol: Callable[[Connection], asyncio.Protocol]
    state: ServerState
    limit: ConnectionLimit
    keep_alive_timeout: float


class HttpProtocol(asyncio.Protocol):
    def __init__(self, service: Service) -> None:
        self.opened_at = monotonic()
        self.latest: HttpExchange | None = None
        """The request whose head came last. Any body that arrives is its own."""
        self._service = service
        self._loop = asyncio.get_running_loop()
        self._unanswered: deque[HttpExchange] = deque()
        """The first is running, and the others were pipelined behind it."""
        self._is_retired = service.state.lame_duck
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._header_bytes = 0
        self._is_upgrading = False
        self._renew_parser()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        service, seconds = self._service, self._service.keep_alive_timeout
        self._connection = connection = Connection(cast(asyncio.Transport, transport), seconds, service.state)
        self._socket = transport.get_extra_info("socket")
        service.state.connections.add(cast(Any, self))
        service.limit.admit(connection)
        connection.alarm.set(FIRST_REQUEST_SECONDS if connection.is_surplus else seconds, connection.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._service.state.connections.discard(cast(Any, self))
        self._service.limit.forget(self._connection)
        self._connection.note_loss()
        # Each of these refers back to this object, and could hold a large body until the next collection.
        self._unanswered.clear()
        self.latest = None
        del self._parser

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        try:
            while data:
                try:
                    self._parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    data = self._answer_offer(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(b"Invalid HTTP request received.")
        else:
            if self._header_bytes > _MAX_HEADER_BYTES:
                self._refuse(b"The request's headers are too large.")

    def pause_writing(self) -> None:
        self._connection.note_full()

    def resume_writing(self) -> None:
        self._connection.note_room()

    def retire(self) -> None:
        """Close the connection with its next reply. Closing it while idle could cross with a request."""
        self._is_retired = True
        if self.latest is not None and not self.latest.started:
            self.latest.keep_alive = False

    def shutdown(self) -> None:
        """uvicorn's server calls this when it stops."""
        if self._unanswered:
            self._unanswered[-1].keep_alive = False
        else:
            self._connection.close()
        if self._connection.scheme == "https" and self._connection.is_closing():
            # TLS would wait for the client's close_notify, which an idle client never sends.
            with suppress(OSError), self._socket.dup() as duplicate:
                duplicate.shutdown(SHUT_RD)

    def on_message_begin(self) -> None:
        self._url, self._headers = b"", []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        connection, parser = self._connection, self._parser
        self._header_bytes = 0
        if connection.is_surplus:
            self._service.limit.admit(connection)  # Another connection may have closed since this one opened.
            self._is_retired |= connection.is_surplus
        method, version = parser.get_method(), parser.get_http_version()
        if parser.should_upgrade() and method != b"CONNECT":
            self._is_upgrading = True
            return
        keep_alive = version != "1.0" and parser.should_keep_alive() and not self._is_retired
        self.latest = exchange = HttpExchange(
            connection, method.decode(), self._url, version, self._headers, keep_alive, self._go_on
        )
        self._headers = []  # Trailers must not pass for headers.
        self._unanswered.append(exchange)
        if len(self._unanswered) == 1:
            self._start(exchange)
        else:
            connection.has_backlog = True
            connection.stop_reading()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if self.latest is not None:
            self.latest.add_body(body)

    def on_message_complete(self) -> None:
        if self.latest is not None and not self._is_upgrading:
            self.latest.end_body()

    def _start(self, exchange: HttpExchange) -> None:
        self._connection.alarm.clear()
        self._connection.tasks.add(self._loop.create_task(self._service.answer(exchange)))

    def _go_on(self) -> None:
        """Start the next request, or wait for one, now that a reply is complete."""
        connection, unanswered = self._connection, self._unanswered
        if connection.is_closing():
            return connection.alarm.clear()
        unanswered.popleft()
        connection.has_backlog = len(unanswered) > 1
        connection.go_on_reading()
        if unanswered:
            return self._start(unanswered[0])
        return connection.alarm.set(self._service.keep_alive_timeout, connection.close)

    def _answer_offer(self, rest: bytes) -> bytes:
        """Accept an upgrade to WebSocket, or else return the request without its offer, to be parsed again.

        Java's client offers HTTP/2 by default, and the parser takes the body of such a request for HTTP/2.
        """
        if not self._is_upgrading:
            return b""
        self._is_upgrading = False
        connection, method, headers = self._connection, self._parser.get_method(), self._headers
        found = dict(headers)
        options = [each.strip() for each in found.get(b"connection", b"").lower().split(b",")]
        wants_socket = b"upgrade" in options and found.get(b"upgrade", b"").lower() == b"websocket"
        if wants_socket and method == b"GET" and not self._unanswered and not connection.is_surplus:
            self._service.state.connections.discard(cast(Any, self))
            connection.alarm.close()
            protocol = self._service.make_socket_protocol(connection)
            protocol.connection_made(cast(asyncio.Transport, connection))
            connection.transport.set_protocol(protocol)
            protocol.data_received(format_head(b"GET %b HTTP/1.1" % self._url, headers))
            return b""
        line = b"%b %b HTTP/%b" % (method, self._url, self._parser.get_http_version().encode())
        self._renew_parser()
        return format_head(line, [each for each in headers if each[0] != b"upgrade"]) + rest

    def _refuse(self, reason: bytes) -> None:
        content = (b"content-type", b"text/plain; charset=utf-8"), (b"content-length", b"%d" % len(reason))
        headers = [*self._service.state.default_headers, *content, (b"connection", b"close")]
        self._connection.write(format_head(b"HTTP/1.1 400 Bad Request", headers) + reason)
        self._connection.close()

    def _renew_parser(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        # Answer a request that ends its connection even if more bytes follow it.
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)
