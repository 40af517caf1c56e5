"""The ingress's copy of the routes, and keeping it up to date."""

from dataclasses import dataclass

import trio

from actors.wire import Changes, Message, Target
from runtime._session import Session
from runtime._waiting import persistently
from runtime.serve._exposure import Exposure, PublicMethod
from runtime.serve._handles import Handle
from runtime.serve._public import GRPC_PREFIX, HTTP_PREFIX
from runtime.serve._spec import Routes
from runtime.serve.ingress._bridge import PassThrough

_REFRESH_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Served:
    """A deployment."""

    exposure: Exposure
    handle: Handle

    @property
    def prefix(self) -> str:
        return (self.exposure.route or "").rstrip("/")

    def target(self, key: str | None) -> Target:
        return self.handle if key is None else self.handle.with_key(key)


@dataclass(frozen=True, slots=True)
class Operation:
    """One of its public methods."""

    served: Served
    message: Message
    raw_reply: bool


class RouteTable:
    def __init__(self, session: Session) -> None:
        self.stamp: str | None = None
        """None until the controller has been heard from."""
        self.endpoints: dict[str, Operation] = {}
        self.rpcs: dict[str, Operation] = {}
        self.grpc_services: set[str] = set()
        self.changes = Changes()
        self._by_route: dict[str, Served] = {}
        self._session = session
        self._refreshes_wanted = self._refreshes_begun = self._refreshes_done = 0

    def owner_of(self, path: str) -> Served | None:
        """The deployment with the longest route that `path` is under."""
        return next(
            (served for route, served in self._by_route.items() if f"{path}/".startswith(f"{route}/")), None
        )

    async def take_next_change(self) -> None:
        session = self._session
        self._apply(await persistently(session.controller.watch_routes, self.stamp, session.owner))

    async def refresh(self) -> None:
        """Wait, briefly, until the routes are at least as new as they were when this was called."""
        wanted = self._refreshes_wanted = self._refreshes_begun + 1
        self.changes.notify()
        with trio.move_on_after(_REFRESH_SECONDS):
            await self.changes.wait_until(lambda: self._refreshes_done >= wanted)

    async def serve_refreshes(self) -> None:
        """One at a time, however many requests miss."""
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
        by_route, self.endpoints, self.rpcs, self.grpc_services = {}, {}, {}, set()
        for name, exposure in routes.exposures.items():
            served = Served(exposure, self._session.routers.target(name))
            # Now, since the head may be down by the time of the first request.
            served.handle.start_router()
            if exposure.route is not None:
                by_route[served.prefix] = served
            for method, public in exposure.methods.items():
                self.endpoints[f"{served.prefix}/{method}"] = _operation(served, HTTP_PREFIX + method, public)
            for path, public in exposure.grpc_methods.items():
                self.rpcs[path] = _operation(served, GRPC_PREFIX + path, public)
            self.grpc_services |= exposure.grpc_services
        self._by_route = dict(sorted(by_route.items(), reverse=True))
        self.stamp = routes.stamp
        self.changes.notify()


def _operation(served: Served, name: str, public: PublicMethod) -> Operation:
    message = Message(name, PassThrough(), public.idempotent, public.stream, public.shielded)
    return Operation(served, message, public.raw_reply)
