"""The ingress actor."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import actors
from actors.wire import open_nursery
from runtime._session import current_session
from runtime.serve.ingress._bridge import Bridge, run_in_asyncio
from runtime.serve.ingress._http import HttpApp
from runtime.serve.ingress._routes import RouteTable
from runtime.serve.ingress._uvicorn import HttpServer


class Ingress(actors.Actor):
    """Its process runs Trio as a guest on the event loop of its servers."""

    def __init__(self, listener_fd: int) -> None:
        self._listener = socket.socket(fileno=listener_fd)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        session = current_session()
        routes = RouteTable(session)
        async with actors.open_background() as background, open_nursery() as servers:
            background.start_soon(routes.follow_controller)
            background.start_soon(routes.serve_refreshes)
            app = HttpApp(routes, Bridge(background), session.settings.max_body_size)
            http = HttpServer(app, self._listener)
            servers.start_soon(run_in_asyncio, http.serve_until_stopped())
            yield
            http.stop()
