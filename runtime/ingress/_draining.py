"""The ingress's part in its node's stop.

1. The notice: the ingress says that it is not ready, and serves as before until the balancers have noticed.
2. The node's workers drain. Each request in flight here has its deployment's `drain_timeout` to finish.
3. The ports close, and the last requests finish. They close sooner if requests keep coming, since a balancer
   that sends no probes learns of the stop only from a refused connection.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic

import trio

import actors
from actors.wire import open_nursery
from runtime.base._waiting import first_of
from runtime.client.serving._routing import Routing
from runtime.client.session._session import ClusterSession
from runtime.ingress._admission import Caller
from runtime.ingress._failures import Failure
from runtime.ingress._routes import RouteTable
from runtime.ingress._traffic import LONGEST_NOTICE_SECONDS, Traffic
from runtime.services._membership import MembershipService

logger = logging.getLogger("runtime.ingress")

_LOOK_SECONDS = 0.05
_HEAD_SECONDS = 1.0
_LAST_WORD_SECONDS = 1.0
"""How long a request that has been cut is waited for. A client that does not read cannot be told."""


class Drain:
    def __init__(
        self,
        session: ClusterSession,
        routes: RouteTable,
        traffic: Traffic,
        close_ports: Callable[[], Awaitable[None]],
    ) -> None:
        self.workers_may_stop = trio.Event()
        self.should_close = trio.Event()
        self.finished = trio.Event()
        self._session = session
        self._routes = routes
        self._traffic = traffic
        self._close_ports = close_ports
        self._membership = MembershipService.at(session.endpoint, session.head)
        self._is_closed = False

    async def run(self, quiet_seconds: float) -> None:
        """The notice lasts until there has been no request for `quiet_seconds`."""
        traffic, began = self._traffic, monotonic()
        probes_end, requests_end = traffic.time_for_probes(began), began + LONGEST_NOTICE_SECONDS

        def end_of_notice() -> float:
            return max(probes_end + quiet_seconds, min(traffic.last_arrival + quiet_seconds, requests_end))

        async with actors.open_background() as nursery:
            nursery.start_soon(self._refuse_what_nothing_can_serve)
            await _until(lambda: monotonic() >= end_of_notice())
            if is_still_asked := monotonic() < traffic.last_arrival + quiet_seconds:
                self.should_close.set()
            nursery.start_soon(self._release_workers, is_still_asked)
            async with open_nursery() as cutting:
                cutting.start_soon(self._cut_overdue_requests, cutting)
                too_late = max(monotonic(), requests_end)
                await first_of(
                    self.should_close.wait, partial(_until, lambda: traffic.last_arrival > too_late)
                )
                await self._close_ports()
                self._is_closed = True
            self.workers_may_stop.set()
            self.finished.set()

    async def _release_workers(self, is_still_asked: bool) -> None:
        # With no other node, a request in flight may yet need any actor here, as in a pipeline.
        if (is_still_asked or self._traffic.is_node_busy) and not await self._has_other_node():
            await _until(lambda: not self._traffic.is_node_busy and (self._is_closed or not is_still_asked))
        self.workers_may_stop.set()

    async def _cut_overdue_requests(self, nursery: trio.Nursery) -> None:
        running = self._traffic.running
        since: dict[Caller, float] = {}
        while running or not self._is_closed:
            now, cut = monotonic(), Counter[tuple[str, float]]()
            since = {caller: since.get(caller, now) for caller in running}
            for caller, task in list(running.items()):
                assert caller.served is not None and task is not None
                seconds = caller.served.drain_timeout
                if caller.cut is None and now - since[caller] >= seconds:
                    caller.cut = Failure(
                        502, "the node stopped before this request, which may have run, ended"
                    )
                    task.cancel()
                    cut[caller.served.handle.label, seconds] += 1
                elif now - since[caller] >= seconds + _LAST_WORD_SECONDS:
                    self._traffic.end(caller)
            for (name, seconds), count in cut.items():
                nursery.start_soon(self._report_cut, name, seconds, count)
            await trio.sleep(_LOOK_SECONDS)

    async def _report_cut(self, name: str, seconds: float, count: int) -> None:
        logger.warning("cut %d of the requests to %s, at its drain_timeout of %g s", count, name, seconds)
        with trio.move_on_after(_HEAD_SECONDS), contextlib.suppress(actors.ActorError):
            await self._membership.report_cut(str(self._session.endpoint.address.node), name, seconds, count)

    async def _refuse_what_nothing_can_serve(self) -> None:
        """A queued request would wait for a new replica, which no node is left to run."""
        while True:
            await _until(self._stranded)
            if not await self._has_other_node():
                for routing in self._stranded():
                    routing.queue.fail(
                        partial(actors.ActorUnreachable, routing.name, False, "no node is left")
                    )
            await trio.sleep(_LOOK_SECONDS)

    def _stranded(self) -> list[Routing]:
        return [
            each for each in self._routes.routings.values() if each.queue and each.table and not each.replicas
        ]

    async def _has_other_node(self) -> bool:
        own = self._session.endpoint.address.node
        with trio.move_on_after(_HEAD_SECONDS), contextlib.suppress(actors.ActorError):
            return any(state == "alive" and info.id != own for info, state in await self._membership.nodes())
        return False


async def _until(condition: Callable[[], object]) -> None:
    """Poll, so that the path of a request has nobody to notify."""
    while not condition():  # noqa: ASYNC110
        await trio.sleep(_LOOK_SECONDS)
