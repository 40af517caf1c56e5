"""The ingress actor."""

import asyncio
import importlib
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import trio

import actors
from actors.wire import open_nursery
from runtime.client.session._session import current_session
from runtime.ingress._access_log import access_log
from runtime.ingress._bridge import Bridge, run_in_asyncio
from runtime.ingress._http import HttpApp
from runtime.ingress._routes import RouteTable
from runtime.ingress._uvicorn import HttpServer
from runtime.model.serving._protobuf import GRPC_ADVICE

if TYPE_CHECKING:
    from runtime.ingress._grpc import GrpcServer

logger = logging.getLogger("runtime.ingress")


class Ingress(actors.Actor):
    """Runs the HTTP and gRPC servers. They need asyncio, so Trio is a guest on their event loop."""

    def __init__(self, listener_fd: int, grpc_reservation_fd: int) -> None:
        self._listener = socket.socket(fileno=listener_fd)
        with socket.socket(fileno=grpc_reservation_fd) as reservation:
            host, port = reservation.getsockname()[:2]
        self._grpc_address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._grpc: GrpcServer | None = None
        self._session = current_session()
        self._session.endpoint.host_loop = asyncio.get_running_loop()
        self._routes = RouteTable(self._session)
        self._max_body_size = self._session.settings.max_body_size

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as background, open_nursery() as servers:
            self._bridge = Bridge(background)
            access_log.start(self._session, background)
            await self._routes.resume()
            background.start_soon(self._follow_controller)
            background.start_soon(self._routes.keep_copy)
            background.start_soon(self._routes.serve_refreshes)
            tls = self._session.endpoint.tls
            app = HttpApp(self._routes, self._bridge, self._max_body_size)
            http = HttpServer(app, self._listener, tls.server_context() if tls else None)
            servers.start_soon(run_in_asyncio, http.serve_until_stopped())
            yield
            http.stop()
            if self._grpc is not None:
                await run_in_asyncio(self._grpc.stop())

    async def _follow_controller(self) -> None:
        while True:
            if self._routes.rpcs and self._grpc is None:
                await self._start_grpc()
            # Asking for the next change is what tells the controller that the last is in force.
            await self._routes.take_next_change()

    async def _start_grpc(self) -> None:
        """If the gRPC server cannot start, HTTP goes on, and the next change of routes tries again."""
        try:
            importlib.invalidate_caches()
            module = await trio.to_thread.run_sync(importlib.import_module, "runtime.ingress._grpc")
            server: GrpcServer = module.GrpcServer(self._routes, self._bridge, self._max_body_size)
            await run_in_asyncio(server.start(self._grpc_address, self._session.endpoint.tls))
        except ImportError as error:
            logger.error("this node cannot serve gRPC (%s). %s", error, GRPC_ADVICE)
        except Exception:
            logger.exception("this node cannot serve gRPC at %s", self._grpc_address)
        else:
            self._grpc = server
