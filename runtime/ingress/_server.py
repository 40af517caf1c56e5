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
from runtime.ingress._budget import BodyBudget
from runtime.ingress._draining import Drain
from runtime.ingress._http import HttpApp
from runtime.ingress._readiness import Readiness
from runtime.ingress._routes import RouteTable
from runtime.ingress._traffic import Traffic
from runtime.ingress._uvicorn import HttpServer
from runtime.model.serving._ingress_loads import IngressLoads
from runtime.model.serving._protobuf import GRPC_ADVICE
from runtime.services._ingress import IngressService, Probe
from runtime.services._serving import IngressKeeperService

if TYPE_CHECKING:
    from runtime.ingress._grpc import GrpcServer

logger = logging.getLogger("runtime.ingress")


class Ingress(IngressService):
    """Runs the HTTP and gRPC servers. They need asyncio, so Trio is a guest on their event loop."""

    def __init__(self, listener_fd: int, grpc_reservation_fd: int, loads_fd: int | None = None) -> None:
        self._listener = socket.socket(fileno=listener_fd)
        with socket.socket(fileno=grpc_reservation_fd) as reservation:
            host, port = reservation.getsockname()[:2]
        self._grpc_address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._grpc: GrpcServer | None = None
        self._session = current_session()
        self._session.endpoint.host_loop = asyncio.get_running_loop()
        agent = self._session.endpoint.address.witness
        assert agent is not None
        self._keeper = IngressKeeperService.at(self._session.endpoint, agent)
        self._routes = RouteTable(self._session, self._keeper)
        self._readiness = Readiness(self._session, self._routes)
        self._loads = IngressLoads.open(loads_fd)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        place = await self._keeper.place_of(self._session.owner)
        self._traffic = traffic = Traffic(self._loads, place)
        self._drain = Drain(self._session, self._routes, traffic, self._close_ports)
        async with actors.open_background() as background, open_nursery() as self._servers:
            self._background = background
            self._bridge = Bridge(background)
            access_log.start(self._session, background, place)
            await self._routes.resume()
            background.start_soon(self._follow_controller)
            background.start_soon(self._routes.keep_copy)
            background.start_soon(self._routes.serve_refreshes)
            background.start_soon(self._readiness.keep_looking)
            tls, settings = self._session.endpoint.tls, self._session.settings
            budget = BodyBudget(settings.max_body_size, self._loads, place)
            app = HttpApp(self._routes, self._bridge, self._readiness, traffic, settings, budget)
            self._sockets = app.sockets
            context = tls.server_context() if tls else None
            self._http = HttpServer(
                app.answer, app.sockets, self._listener, settings, context, traffic.count_connections, budget
            )
            self._servers.start_soon(run_in_asyncio, self._http.serve_until_stopped())
            self._session.endpoint.publish(self.published_as, actors.current(self))
            yield
            self._http.stop()

    async def recent_probes(self) -> list[Probe]:
        return self._traffic.recent_probes()

    async def give_notice(self, quiet_seconds: float, probes: list[Probe]) -> bool:
        if not self._readiness.is_stopping:
            for probe in probes:
                self._traffic.note_probe(*probe)
            self._readiness.is_stopping = True
            self._routes.changes.notify()
            self._http.retire_connections()
            self._background.start_soon(self._sockets.close_quiet_sockets)
            self._background.start_soon(self._drain.run, quiet_seconds)
        return await _is_set_soon(self._drain.workers_may_stop)

    async def finish(self) -> bool:
        self._drain.should_close.set()
        return await _is_set_soon(self._drain.finished)

    async def _close_ports(self) -> None:
        if self._grpc is not None:
            self._servers.start_soon(run_in_asyncio, self._grpc.stop())
        await run_in_asyncio(self._http.close_port())

    async def _follow_controller(self) -> None:
        while True:
            if self._routes.rpcs and self._grpc is None and not self._readiness.is_stopping:
                await self._start_grpc()
            # Asking for the next change is what tells the controller that the last is in force.
            await self._routes.take_next_change()

    async def _start_grpc(self) -> None:
        """If the gRPC server cannot start, HTTP goes on, and the next change of routes tries again."""
        try:
            importlib.invalidate_caches()
            module = await trio.to_thread.run_sync(importlib.import_module, "runtime.ingress._grpc")
            server: GrpcServer = module.GrpcServer(
                self._routes, self._bridge, self._readiness, self._traffic, self._session.settings
            )
            await run_in_asyncio(server.start(self._grpc_address, self._session.endpoint.tls))
        except ImportError as error:
            logger.error("this node cannot serve gRPC (%s). %s", error, GRPC_ADVICE)
        except Exception:
            logger.exception("this node cannot serve gRPC at %s", self._grpc_address)
        else:
            self._grpc = server


async def _is_set_soon(event: trio.Event) -> bool:
    with trio.move_on_after(1):
        await event.wait()
    return event.is_set()
