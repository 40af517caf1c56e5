"""Whether a load balancer should send this ingress requests, as `/-/ready` and gRPC's health service say."""

import math

import trio

from actors.wire import target_of
from runtime.client.serving._routing import Routing
from runtime.client.session._session import ClusterSession
from runtime.ingress._routes import RouteTable

_LOOK_SECONDS = 0.5
_WARM_UP_SECONDS = 1.0


class Readiness:
    """A balancer drops every node that is not ready, so one broken deployment must not make them all so."""

    def __init__(self, session: ClusterSession, routes: RouteTable) -> None:
        self.is_stopping = False
        self.unserved: set[str] = set()
        """The deployments whose requests would fail here, for want of a replica."""
        self._session = session
        self._routes = routes
        self._reached_at: dict[str, float] = {}
        self._routed_at = math.inf
        self._is_warm = False

    def problem(self) -> str | None:
        """Say why the ingress is not ready, if it is not."""
        if self.is_stopping:
            return "this node is stopping"
        if self._routes.stamp is None:
            return "this node has not yet learnt the routes"
        self._look()
        if not self._is_warm:
            return "this node is waiting for the deployments' first replicas"
        if self.unserved and self.unserved == self._routes.routings.keys():
            return "this node can reach no replica of any deployment"
        return None

    async def wait_briefly(self) -> None:
        """Give a new ingress a moment, since the probe may be what started it."""
        with trio.move_on_after(_WARM_UP_SECONDS):
            while self.problem() and not (self._is_warm or self.is_stopping):  # noqa: ASYNC110 (no one event)
                await trio.sleep(0.01)

    async def keep_looking(self) -> None:
        while True:
            await self._routes.changes.wait_until(lambda: self._routes.stamp)
            self._look()
            await trio.sleep(_LOOK_SECONDS)

    def _look(self) -> None:
        now, routings, session = trio.current_time(), self._routes.routings, self._session
        before = self.unserved, self._is_warm
        # The deployments that a new ingress finds have yet to be reached. Later ones come with replicas.
        unseen = -math.inf if self._routed_at == math.inf else now
        self._routed_at = min(self._routed_at, now)
        self._reached_at = {
            name: now if _can_serve(routing) else self._reached_at.get(name, unseen)
            for name, routing in routings.items()
        }
        # Requests wait this long for a replica to be replaced, which only the head can do.
        to_head = target_of(session.controller).ready()
        wait = session.settings.restart_timeout if to_head and to_head.outgoing.connected else 0
        self.unserved = {name for name, reached in self._reached_at.items() if now - reached > wait}
        self._is_warm |= not self.unserved or now - self._routed_at > wait
        if (self.unserved, self._is_warm) != before:
            self._routes.changes.notify()


def _can_serve(routing: Routing) -> bool:
    scales_from_zero = routing.table is not None and routing.table.first_replica_timeout is not None
    return routing.any_reachable or scales_from_zero
