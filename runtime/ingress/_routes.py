"""The ingress's copy of the routes, and keeping it up to date."""

import contextlib
from dataclasses import dataclass
from functools import partial
from urllib.parse import unquote_to_bytes

import trio

import actors
from actors.wire import CallerMethod, ChangeNotifier, ValueCodec
from runtime.base._waiting import first_of, persistently
from runtime.client.serving._handles import Handle, PassThrough
from runtime.client.serving._routing import Routing
from runtime.client.session._session import ClusterSession
from runtime.ingress._trips import IngressHandle
from runtime.model.serving._exposure import Exposure, PublicMethod
from runtime.model.serving._request import GRPC_PREFIX, HTTP_PREFIX
from runtime.model.serving._spec import Routes, Table
from runtime.services._serving import IngressKeeperService

_REFRESH_SECONDS = 1.0
_KEY = "{key}"
_COPY = ValueCodec(tuple[Routes, dict[str, Table | None]], "routes")


@dataclass(frozen=True, slots=True)
class Served:
    """A deployment that the ingress serves."""

    exposure: Exposure
    handle: IngressHandle
    drain_timeout: float

    @property
    def prefix(self) -> str:
        return (self.exposure.route or "").rstrip("/")

    def target(self, key: str | None) -> Handle:
        return self.handle if key is None else self.handle.with_key(key)


@dataclass(frozen=True, slots=True)
class Operation:
    """One public method of a served deployment."""

    served: Served
    message: CallerMethod
    raw_reply: bool


class RouteTable:
    def __init__(self, session: ClusterSession, keeper: IngressKeeperService) -> None:
        self.stamp: str | None = None
        """None until the controller has been heard from."""
        self.endpoints: dict[str, Operation] = {}
        self.rpcs: dict[str, Operation] = {}
        self.changes = ChangeNotifier()
        self._by_route: dict[str, Served] = {}
        self._has_keyed = False
        self._session = session
        self._routes: Routes | None = None
        self.routings: dict[str, Routing] = {}
        self._keeper = keeper
        self._refreshes_wanted = self._refreshes_begun = self._refreshes_done = 0

    def owner_of(self, path: str) -> Served | None:
        """The deployment with the longest route that `path` is under."""
        path += "/"
        for prefix, served in self._by_route.items():
            if path.startswith(prefix):
                return served
        return None

    def operation_at(self, path: str, raw_path: bytes) -> tuple[Operation | None, bytes | None]:
        """Return the endpoint that a request names, if any, and the key in its path if that is keyed."""
        operation = self.endpoints.get(path)
        if (operation is not None and not operation.served.exposure.keyed) or not self._has_keyed:
            return operation, None
        # A key may have an escaped slash, so the path is split before it is decoded.
        *route, key, method = b"", *raw_path.split(b"/")
        if b"%" in raw_path:
            *route, key, method = map(unquote_to_bytes, (*route, key, method))
        pattern = b"/".join([*route[1:], _KEY.encode(), method]).decode(errors="replace")
        return (self.endpoints.get(pattern), key) if key and not path.startswith("/-/") else (None, None)

    async def take_next_change(self) -> None:
        session = self._session
        self._apply(await persistently(session.controller.watch_routes, self.stamp, session.owner))

    async def resume(self) -> None:
        """After a restart, use the previous ingress's routes if the head does not answer."""
        if (copy := await self._keeper.kept_routes()) is None:
            return
        with trio.move_on_after(_REFRESH_SECONDS):
            await self.take_next_change()
            return
        routes, tables = _COPY.decode(copy)
        handles = {name: self._session.routers.target(name) for name in tables}
        for name, handle in handles.items():
            handle.routing.update(tables[name])
        self._apply(routes)

    async def keep_copy(self) -> None:
        """Send the node agent a copy of the routes and replicas whenever they change, for `resume`."""
        await self.changes.wait_until(lambda: self._routes)
        while True:
            routes, routings = self._routes, self.routings
            tables = {name: routing.table for name, routing in routings.items()}
            with contextlib.suppress(actors.ActorDied, actors.ActorUnreachable):
                await self._keeper.keep_routes(_COPY.encode((routes, tables)))
            await first_of(
                partial(self.changes.wait_until, lambda: self._routes is not routes),  # noqa: B023
                *(partial(_wait_for_other_table, routings[name], table) for name, table in tables.items()),
            )

    async def refresh(self) -> None:
        """Wait, briefly, until the routes are at least as new as they were when this was called."""
        wanted = self._refreshes_wanted = self._refreshes_begun + 1
        self.changes.notify()
        with trio.move_on_after(_REFRESH_SECONDS):
            await self.changes.wait_until(lambda: self._refreshes_done >= wanted)

    async def serve_refreshes(self) -> None:
        """Ask the head for new routes, once for all the requests that are waiting in `refresh`."""
        while True:
            await self.changes.wait_until(lambda: self._refreshes_wanted > self._refreshes_begun)
            self._refreshes_begun += 1
            with trio.move_on_after(_REFRESH_SECONDS):
                await self._catch_up()
            self._refreshes_done += 1
            self.changes.notify()

    async def _catch_up(self) -> None:
        latest = await persistently(self._session.controller.routes_stamp)
        await self.changes.wait_until(lambda: self.stamp == latest)

    def _apply(self, routes: Routes) -> None:
        by_route, self.endpoints, self.rpcs = {}, {}, {}
        self._routes, self.routings = routes, {}
        for name, exposure in routes.exposures.items():
            served = Served(
                exposure, IngressHandle.of(self._session.routers, name), routes.drain_timeouts[name]
            )
            # Start the router now, since the head may be down by the time of the first request.
            served.handle.start_router()
            self.routings[name] = served.handle.routing
            if exposure.route is not None:
                by_route[f"{served.prefix}/"] = served
            for method, public in exposure.methods.items():
                path = f"{served.prefix}/{_KEY}/{method}" if exposure.keyed else f"{served.prefix}/{method}"
                self.endpoints[path] = _operation(served, HTTP_PREFIX + method, public)
            for path, public in exposure.grpc_methods.items():
                self.rpcs[path] = _operation(served, GRPC_PREFIX + path, public)
        self._has_keyed = any(each.keyed for each in routes.exposures.values())
        self._by_route = dict(sorted(by_route.items(), reverse=True))
        self.stamp = routes.stamp
        self.changes.notify()


async def _wait_for_other_table(routing: Routing, table: Table | None) -> None:
    await routing.changes.wait_until(lambda: routing.table is not table)


def _operation(served: Served, name: str, public: PublicMethod) -> Operation:
    message = CallerMethod(name, PassThrough(), public.idempotent, public.stream, public.shielded)
    return Operation(served, message, public.raw_reply)
