"""uvicorn's server and its WebSockets, set up as one part of a process that they do not own."""

import asyncio
import math
import select
import socket
import ssl
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from time import monotonic
from typing import Any

import uvicorn
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from runtime.base._platform import ignore_new_connections, stop_listening
from runtime.base._settings import Settings
from runtime.ingress._budget import BodyBudget
from runtime.ingress._connections import Connection, ConnectionLimit
from runtime.ingress._exchange import HttpExchange
from runtime.ingress._protocol import FIRST_REQUEST_SECONDS, HttpProtocol, Service

_ROUND_TRIP_SECONDS = 0.1
_MAX_MESSAGE_BYTES = 16 * 1024**2
_BACKLOG = 4096
HANDSHAKE_SECONDS = 10


class _SocketProtocol(WebSocketsSansIOProtocol):
    """uvicorn's protocol, which also completes `scope["state"]["lost"]` when the connection ends."""

    limit: ConnectionLimit

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.app_state["lost"] = self.loop.create_future()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.limit.recount()
        self.app_state["connection"].stop_watching()
        self.app_state["lost"].set_result(None)


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        answer: Callable[[HttpExchange], Coroutine[Any, Any, None]],
        socket_app: Callable[..., Any],
        listener: socket.socket,
        settings: Settings,
        tls: ssl.SSLContext | None = None,
        count_on_node: Callable[[int], int] = int,
        budget: BodyBudget | None = None,
    ) -> None:
        config = uvicorn.Config(
            socket_app,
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
        )
        super().__init__(config)
        self._listener = listener
        self._tls = tls
        self._budget = budget
        self._limit = ConnectionLimit(settings.max_connections, self.server_state.connections, count_on_node)
        self._service = Service(
            answer, self._make_socket_protocol, self.server_state, self._limit, settings.keep_alive_timeout
        )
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

    def _make_protocol(self) -> HttpProtocol:
        self._accepted_at = monotonic()
        return HttpProtocol(self._service)

    def _make_socket_protocol(self, connection: Connection) -> _SocketProtocol:
        protocol = _SocketProtocol(self.config, self.server_state, {"connection": connection})
        protocol.limit = self._limit
        return protocol

    async def on_tick(self, counter: int) -> bool:
        if self._budget is not None:
            self._budget.make_room(monotonic())
        if counter % 10 == 0:
            self._limit.check_descriptors()
        return await super().on_tick(counter)

    def retire_connections(self) -> None:
        """Close each connection with its next reply. Closing it while idle could cross with a request."""
        self.server_state.lame_duck = True
        for connection in self._http_connections():
            connection.retire()

    async def close_port(self) -> None:
        """Refuse new connections, and wait for the first request of each that is already in."""
        with self._listener.dup() as listener:
            ignore_new_connections(listener)
            if monotonic() - self._accepted_at < FIRST_REQUEST_SECONDS:
                await asyncio.sleep(_ROUND_TRIP_SECONDS)
            queue, deadline = select.poll(), monotonic() + FIRST_REQUEST_SECONDS
            queue.register(listener, select.POLLIN)
            while (queue.poll(0) or not self.started) and monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            for server in self.servers:
                server.close()
            stop_listening(listener.fileno())
        while True:
            await asyncio.sleep(0.01)
            lately = monotonic() - FIRST_REQUEST_SECONDS
            if not any(each.latest is None and each.opened_at > lately for each in self._http_connections()):
                return await asyncio.sleep(0)  # A request that has just arrived gets to begin.

    def _http_connections(self) -> list[HttpProtocol]:
        connections: set[Any] = self.server_state.connections
        return [each for each in connections if isinstance(each, HttpProtocol)]

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def serve_until_stopped(self) -> None:
        await self.serve([self._listener])

    def stop(self) -> None:
        """Accept nothing more, and let the requests in flight finish."""
        self.should_exit = True
