"""The router: the actor that does the background work which keeps one `Routing` up to date."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio

import actors
from actors import ActorDied, ActorNotFound, ActorUnreachable
from actors.wire import Endpoint, next_tick, tick
from runtime.base._waiting import first_of, persistently
from runtime.client.serving._choice import has_room
from runtime.client.serving._replicas import RoutedReplica
from runtime.client.serving._routing import Routing
from runtime.services._serving import ControllerService, ReplicaService, ReplicaWatchService

_QUIET_PERIODS_BETWEEN_PROBES = 3
_REPORT_INTERVAL_SECONDS = 0.5


class Router(actors.Actor, grace=0):
    """Follows the controller, probes replicas and reports the queue. It ends when the deployment does."""

    def __init__(self, endpoint: Endpoint, controller: ControllerService, routing: Routing) -> None:
        self._endpoint = endpoint
        self._controller = controller
        self._routing = routing
        # Six periods make up the timeout: one with the last reply, three quiet ones and two for a probe.
        self._period = endpoint.limits.silence_timeout / 6
        """A replica in use that has not replied for this long is probed."""
        self._overdue_after = 2 * self._period
        """A replica whose probe takes this long gets no requests until it answers."""
        self._idle_spell: trio.Event | None = None
        """It is here while this process makes no requests, and is set when that ends."""

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._follow_controller)
            nursery.start_soon(self._start_probers, nursery)
            nursery.start_soon(self._report_queue)
            # Finding a silent node takes two heartbeats, which must be no slower than probing would be.
            if self._endpoint.limits.heartbeat_interval <= 2 * self._period:
                nursery.start_soon(self._find_idle_spells)
            nursery.start_soon(self._watch_queue)
            yield

    async def _follow_controller(self) -> None:
        routing = self._routing
        seen = routing.table.stamp if routing.table else None
        while (table := await persistently(self._controller.watch, routing.name, seen)) is not None:
            routing.update(table)
            seen = table.stamp
        routing.update(None)
        routing.has_router = False
        problem = f"there is no deployment named {routing.name!r}; it was undeployed, or failed to deploy"
        routing.queue.fail(partial(ActorNotFound, problem))
        actors.exit()

    async def _start_probers(self, nursery: trio.Nursery) -> None:
        routing = self._routing
        probed: dict[str, RoutedReplica] = {}
        while True:
            await routing.changes.wait_until(lambda: routing.replicas != probed)  # noqa: B023
            for id, replica in routing.replicas.items():
                if probed.get(id) is not replica:
                    nursery.start_soon(self._follow_replica, replica)
            probed = dict(routing.replicas)

    async def _follow_replica(self, replica: RoutedReplica) -> None:
        address = replica.member.location.address
        assert address is not None
        service = ReplicaService.at(self._endpoint, address)
        async with actors.open_background() as nursery:
            nursery.start_soon(self._follow_models, replica, service, heard := trio.Event())
            await self._keep_probing(replica, service, heard)

    async def _follow_models(
        self, replica: RoutedReplica, service: ReplicaService, heard: trio.Event
    ) -> None:
        """Keep up with the models that a multiplexed replica holds. Any other replica is asked only once."""
        seen = None
        try:
            while (report := await service.watch_models(seen)) is not None:
                replica.models.update(report)
                seen = report.stamp
                heard.set()
                self._routing.dispatch()
        except ActorDied:
            pass  # The probes deal with it.
        except ActorUnreachable:
            await trio.sleep(self._period)
            self._routing.reconnect(replica)
        heard.set()

    async def _keep_probing(self, replica: RoutedReplica, service: ReplicaService, heard: trio.Event) -> None:
        routing = self._routing
        has_rested = False
        while not replica.retired:
            try:
                # A rest may have ended because of a silence, which has then used up part of the time.
                await self._probe(
                    replica, service, heard, self._period if has_rested else self._overdue_after
                )
            except ActorDied as death:
                routing.mark_dead(replica.id, ActorDied(replica.member.label, False, death.cause), "a probe")
            except ActorUnreachable:
                await trio.sleep(self._period)
                routing.reconnect(replica)
            if not (has_rested := not has_rested and await self._rest(replica)):
                await self._wait_until_stale(replica)

    async def _probe(
        self, replica: RoutedReplica, service: ReplicaService, heard: trio.Event, overdue_after: float
    ) -> None:
        routing, channel = self._routing, replica.channel
        replies = replica.replies
        async with actors.open_background() as nursery:
            nursery.start_soon(self._set_aside_after, overdue_after, replica)
            answer = await service.probe(self._others_fill(replica))
            if not heard.is_set():
                await heard.wait()
        if not isinstance(answer, int):
            raise ActorDied(replica.member.label, False, answer)
        if not channel.usable:
            routing.reconnect(replica)
            return
        # A reply that came during the probe also carried the load, and may be newer than this answer.
        if replica.replies == replies:
            channel.load = max(0, answer - channel.busy)
        routing.set_answering(replica, True)
        routing.dispatch()

    async def _set_aside_after(self, seconds: float, replica: RoutedReplica) -> None:
        await trio.sleep(seconds)
        self._routing.set_answering(replica, False)

    async def _find_idle_spells(self) -> None:
        routing = self._routing
        while True:
            requests = routing.requests
            await tick(_QUIET_PERIODS_BETWEEN_PROBES * self._period)
            if routing.requests == requests and not routing.queue:
                self._idle_spell, routing.next_request = trio.Event(), trio.Event()
                await routing.next_request.wait()
                await tick(self._period)  # The request should not have to wait for the probes.
                self._idle_spell.set()
                self._idle_spell = None

    async def _rest(self, replica: RoutedReplica) -> bool:
        """While all is idle, leave a replica to its node until there is news. Return whether it was left."""
        spell, channel, address = self._idle_spell, replica.channel, replica.member.location.address
        if spell is None or replica.retired or not replica.answering or channel.busy or channel.load:
            return False
        if address is None or address.witness is None or address.witness.node != address.node:
            return False
        node = ReplicaWatchService.at(self._endpoint, address.witness)
        with suppress(ActorDied, ActorUnreachable):
            is_late = await first_of(
                partial(node.wait_until_not_idle, str(address.id)),
                partial(self._endpoint.wait_silent, address),
                partial(self._routing.changes.wait_until, lambda: replica.retired),
                spell.wait,
            )
            if is_late:
                self._routing.set_answering(replica, False)
        return True

    async def _wait_until_stale(self, replica: RoutedReplica) -> None:
        """Wait until a probe is due. Replies make probes needless, and an idle replica is probed rarely."""
        routing = self._routing
        quiet_periods = 0
        while quiet_periods < _QUIET_PERIODS_BETWEEN_PROBES:
            replies, requests = replica.replies, routing.requests
            with next_tick(self._period):
                await routing.changes.wait_until(lambda: replica.retired or self._others_fill(replica))
                return
            in_use = replica.channel.busy or routing.queue or routing.requests != requests
            quiet_periods = quiet_periods + 1 if replica.replies == replies else 0
            if (in_use and quiet_periods) or not replica.channel.outgoing.connected:
                return

    def _others_fill(self, replica: RoutedReplica) -> bool:
        """Whether requests wait because other routers fill this replica. No reply will say when that ends."""
        has_none_of_ours = replica.channel.busy == replica.promised == 0
        return bool(self._routing.queue) and has_none_of_ours and not has_room(replica)

    async def _watch_queue(self) -> None:
        while True:
            await self._routing.changes.wait_until(lambda: self._routing.queue)
            await self._fail_queue_if_unreachable()

    async def _report_queue(self) -> None:
        routing = self._routing
        reported = 0
        while True:
            await routing.changes.wait_until(lambda: routing.queue or reported)  # noqa: B023
            reported = len(routing.queue)
            with suppress(ActorDied, ActorUnreachable):
                await self._controller.report_queue(routing.name, str(self._endpoint.address.id), reported)
            await trio.sleep(_REPORT_INTERVAL_SECONDS)

    async def _fail_queue_if_unreachable(self) -> None:
        """Fail the queue if there is no replica for as long as a call would wait for a restart."""
        routing = self._routing
        seconds = 0.0
        while seconds < (
            (routing.table and routing.table.first_replica_timeout) or self._endpoint.limits.restart_timeout
        ):
            await trio.sleep(_REPORT_INTERVAL_SECONDS)
            seconds += _REPORT_INTERVAL_SECONDS
            if not routing.queue or routing.any_reachable:
                return
        death = routing.last_death
        if death is not None and not routing.replicas:
            routing.queue.fail(partial(ActorDied, routing.name, False, death.cause))
        else:
            reason = f"no replica answered for {seconds:g} s"
            routing.queue.fail(partial(ActorUnreachable, routing.name, False, reason))
