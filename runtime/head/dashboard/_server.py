"""The actor that accepts the dashboard's connections. It imports the routes when the first visitor comes."""

import logging
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import trio

import actors
from actors.wire import Endpoint, format_url
from runtime.base._settings import Settings
from runtime.services._base import open_unlimited_supervisor, start_service
from runtime.services._observing import DashboardService, SignInLink

if TYPE_CHECKING:
    from runtime.head.dashboard._routes import Routes

logger = logging.getLogger("runtime")

_MAX_CONNECTIONS = 128
_RETRY_SECONDS = 1.0


@asynccontextmanager
async def open_dashboard(
    endpoint: Endpoint, settings: Settings, listening: socket.socket, others: Callable[[], list[str]] = list
) -> AsyncIterator["Dashboard"]:
    """`others` returns the URLs of the other heads' dashboards."""
    async with open_unlimited_supervisor() as supervisor:
        yield await start_service(supervisor, endpoint, Dashboard, endpoint, settings, listening, others)


class Dashboard(DashboardService, grace=0):
    def __init__(
        self,
        endpoint: Endpoint,
        settings: Settings,
        listening: socket.socket,
        others: Callable[[], list[str]],
    ) -> None:
        self._others = others
        self._endpoint = endpoint
        self._settings = settings
        self._listening = listening
        self._tls = None if endpoint.tls is None else endpoint.tls.server_context()
        self._scheme = "https" if self._tls else "http"
        self._routes: Routes | None = None

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        with trio.socket.from_stdlib_socket(self._listening.dup()) as listening:
            async with actors.open_background() as self._nursery:
                self._nursery.start_soon(self._keep_accepting, trio.SocketListener(listening))
                yield

    async def admit(self, host: str) -> SignInLink:
        url = format_url(self._scheme, host, self._listening.getsockname()[1])
        name = urlsplit(url).hostname or host
        return SignInLink(url, self._load().auth.issue_ticket(name, time.time()))

    def _load(self) -> "Routes":
        if self._routes is None:
            from runtime.head.dashboard._auth import DashboardAuth
            from runtime.head.dashboard._routes import Routes
            from runtime.head.dashboard._views import Views

            names = socket.gethostname(), urlsplit(self._endpoint.address.url).hostname or "localhost"
            views = Views(self._endpoint, self._settings, self._others, self._nursery)
            self._routes = Routes(DashboardAuth(self._endpoint.token, names), views)
        return self._routes

    async def _keep_accepting(self, listener: trio.SocketListener) -> None:
        slots = trio.Semaphore(_MAX_CONNECTIONS)
        while True:
            await slots.acquire()
            try:
                self._nursery.start_soon(self._serve, await listener.accept(), slots)
            except OSError as error:
                slots.release()
                logger.error("the dashboard cannot accept a connection: %s", error)
                await trio.sleep(_RETRY_SECONDS)

    async def _serve(self, plain: trio.SocketStream, slots: trio.Semaphore) -> None:
        try:
            from runtime.head.dashboard._http import serve_connection

            stream: trio.abc.Stream = plain
            if self._tls is not None:
                stream = trio.SSLStream(plain, self._tls, server_side=True, https_compatible=True)
            await serve_connection(stream, self._scheme, plain.socket.getsockname()[0], self._load().answer)
        except (trio.BrokenResourceError, trio.TooSlowError):
            pass
        except Exception:
            logger.exception("the dashboard has dropped a connection")
        finally:
            plain.socket.close()
            slots.release()
