"""Which nodes are in the cluster. Only this actor decides that one is dead."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import field
from functools import partial

import trio

import actors
from actors import wire
from actors.basics import dataclass
from actors.wire import tick
from runtime.base._settings import Settings
from runtime.base._waiting import first_of, persistently
from runtime.head.membership._node_health import NodeHealth
from runtime.head.scheduling._scheduler import Scheduler
from runtime.head.storage._events import record_event
from runtime.head.storage._store import Store
from runtime.model._specs import NodeInfo
from runtime.model._status import NodeState
from runtime.services._agent import AgentService
from runtime.services._membership import MembershipService
from runtime.services._observing import Level

logger = logging.getLogger("runtime")

_DEAD_NODES_LISTED = 16
_SUCCESSION_LOOKS = 50
_SUCCESSION_LOOK_SECONDS = 0.01
_LEFT = "it left"
_CUT_SHORT = "it ended before it had drained, which cut whatever it still ran"


@dataclass
class _Member:
    info: NodeInfo | None = None
    """This is None for a node that others have mentioned, but that has not yet reported to this head."""
    draining: bool = False
    seconds_silent: float = 0.0
    suspect: bool = False
    refused: bool = False
    is_being_removed: bool = False
    why_dead: str = ""
    health: NodeHealth = field(default_factory=NodeHealth)
    changes: wire.ChangeNotifier = field(default_factory=wire.ChangeNotifier)


def record_head_restart(url: str, last_exit: str) -> None:
    text = f"the head at {url} died ({last_exit}), and has been restarted"
    record_event("head", "head", text, level="warning")


class Membership(wire.DeathReporter, MembershipService, concurrency=1_000_000):
    def __init__(
        self,
        endpoint: wire.Endpoint,
        settings: Settings,
        store: Store,
        scheduler: Scheduler,
        epoch: int,
    ) -> None:
        self._joins = wire.ChangeNotifier()
        super().__init__(self._joins)
        self._endpoint = endpoint
        self._settings = settings
        self._store = store
        self._scheduler = scheduler
        self._epoch = epoch
        self._latest_epoch = epoch
        self._members: dict[str, _Member] = {}
        self._dead: wire.BoundedDict[str, _Member] = wire.BoundedDict(4096)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        for id in await self._store.read_dead_nodes():
            self._dead.put(id, _Member())
        async with actors.open_background() as nursery:
            self._nursery = nursery
            nursery.start_soon(self._watch)
            try:
                yield
            finally:
                self._record_cut_drains()

    async def heartbeat(self, info: NodeInfo, epoch: int, draining: bool) -> tuple[int, bool]:
        if epoch > self._latest_epoch:
            self._latest_epoch = epoch
            logger.error("node %s obeys a later head; stop this one, or else restart that node", info.id)
        member = self._member(info.id) if epoch <= self._epoch else None
        if member is None:
            return self._epoch, False
        member.seconds_silent = 0
        if draining and not member.draining:
            await self.drain(info.id)
        await self._set_suspect(info.id, member, False)
        if member.info is None:
            member.info = info
            member.changes.notify()
            self._joins.notify()
            record_event("node", info.id, f"node {info.id} joined from {info.address.url}")
            if not (member.draining or member.is_being_removed):
                await self._scheduler.open_node(info.id, info.resources, info.labels)
        return self._epoch, True

    async def brief_heartbeat(self, id: str, epoch: int) -> bool:
        member = self._members.get(id)
        if member is None or member.info is None or member.suspect or epoch != self._epoch:
            return False
        member.seconds_silent = 0
        return True

    async def drain(self, id: str) -> None:
        if (member := self._member(id)) is not None:
            member.draining = True
            member.changes.notify()
            await self._scheduler.close_node(id)

    async def leave(self, id: str) -> None:
        await self._mark_dead(id, _LEFT, "info")

    async def succeed(self, id: str, earlier: list[wire.Address], last_exit: str) -> None:
        async with wire.open_nursery() as nursery:
            for agent in earlier:
                nursery.start_soon(self._mark_dead_if_refused, agent, f"node {id} has replaced it")
        if last_exit:
            text = f"a node's agent died ({last_exit}), and has been restarted as node {id}"
            record_event("node", id, text, level="warning")

    async def report_head_restart(self, url: str, last_exit: str) -> None:
        record_head_restart(url, last_exit)

    async def report_ingress_death(self, id: str, ingress: str, cause: str) -> None:
        text = f"an ingress of node {id} died, and is being restarted: {cause}"
        record_event("actor", "Ingress", text, level="warning", log=ingress)

    async def report_cut(self, id: str, deployment: str, drain_timeout: float, count: int) -> None:
        text = (
            f"node {id} stopped, and cut {count} of the requests to deployment {deployment}, which outlasted "
            f"its drain_timeout of {drain_timeout:g} s"
        )
        record_event("deployment", deployment, text, level="warning")

    async def report_failed_start(self, id: str, problem: str) -> bool:
        """Set a node aside until it can start workers again. Return whether it already was."""
        member = self._members.get(id)
        if member is None or member.info is None:
            return False
        is_news = member.health.start_failed(problem, trio.current_time())
        if is_news:
            record_event("node", id, f"node {id} is set aside, because {problem}", level="warning")
            probe = partial(self._probe_until_well, member.info, member.health)
            self._nursery.start_soon(first_of, probe, partial(self.wait_lost, id))
        await self._scheduler.set_aside(id, True)
        return not is_news

    @actors.idempotent
    async def reasons_for_setting_aside(self) -> dict[str, str]:
        """Return what is wrong with each node that is set aside."""
        return {id: each.health.problem for id, each in self._members.items() if each.health.problem}

    async def wait_joined(self, id: str) -> wire.Address | None:
        """Wait until the node has reported, and return its agent's address. Return None if it is dead."""
        await self._wait_until(id, lambda member: member is None or member.info)
        member = self._member(id)
        return member.info.address if member and member.info else None

    async def wait_connected(self, id: str) -> bool:
        """Wait while the head's connection to the agent is down. Return false if the node is dead."""
        member = self._member(id)
        reconnector = self._endpoint.reconnector_of(member.info.address) if member and member.info else None
        if reconnector is not None and (link := reconnector.link).websocket is None:
            wait_back = partial(link.changes.wait_until, lambda: link.websocket is not None or link.closed)
            await first_of(wait_back, partial(self.wait_lost, id))
        return self._member(id) is not None

    async def is_lost(self, id: str) -> bool:
        return self._member(id) is None

    async def wait_lost(self, id: str) -> actors.NodeLost:
        await self._wait_until(id, lambda member: member is None)
        return self._loss_of(id)

    async def describe_loss(self, id: str) -> actors.NodeLost:
        """Return the cause with which work ends on a node that is draining or dead."""
        return self._loss_of(id)

    async def wait_suspect(self, id: str, suspect: bool) -> None:
        """Wait until the node has fallen silent or, if `suspect` is false, has been heard from again."""
        await self._wait_until(id, lambda member: member and member.suspect == suspect)

    async def wait_replaceable(self, id: str | None) -> None:
        """Wait until node `id` is draining or dead. If `id` is None, wait until any node is alive."""
        if id:
            await self._wait_until(id, lambda member: member is None or member.draining)
        else:
            await self._joins.wait_until(self._alive)

    async def find_replaceable(self, ids: list[str]) -> list[str]:
        """Return those of the nodes that are draining or dead."""
        return [id for id in ids if (member := self._member(id)) is None or member.draining]

    async def is_superseded(self) -> bool:
        """Whether a node has said that it obeys a later head."""
        return self._latest_epoch > self._epoch

    async def first_alive(self) -> NodeInfo | None:
        """Return the first node that `nodes` would list as alive."""
        return min(self._alive(), key=lambda info: not info.beside_head, default=None)

    async def nodes(self) -> list[tuple[NodeInfo, NodeState]]:
        members = sorted(self._members.values(), key=lambda each: not (each.info and each.info.beside_head))
        return [
            *((each.info, "draining" if each.draining else "alive") for each in members if each.info),
            *((each.info, "dead") for each in self._dead.values()[-_DEAD_NODES_LISTED:] if each.info),
        ]

    @actors.idempotent
    async def reasons_for_deaths(self) -> dict[str, str]:
        """Return the reason for the death of each dead node that `nodes` lists."""
        listed = self._dead.values()[-_DEAD_NODES_LISTED:]
        return {each.info.id: each.why_dead for each in listed if each.info}

    def changes_of(self, process: wire.Address) -> wire.ChangeNotifier:
        return self._changes_of(str(process.node))

    def status_of(self, process: wire.Address, abandoned: list[tuple[int, int]]) -> wire.ProcessStatus:
        node = str(process.node)
        return wire.DeathNotice(self._loss_of(node)) if self._member(node) is None else None

    def _loss_of(self, id: str) -> actors.NodeLost:
        dead = self._dead.get(id)
        return actors.NodeLost(id, drained=dead is None or dead.why_dead == _LEFT)

    def _record_cut_drains(self) -> None:
        """When its timeout passes, `runtime stop` ends the head before `_watch` can notice the nodes' end."""
        for id, member in self._members.items():
            is_unfinished = member.draining and not member.is_being_removed
            if is_unfinished and member.info and self._endpoint.reach(member.info.address) != "connected":
                record_event("node", id, f"node {id} is gone: {_CUT_SHORT}", level="error")

    def _member(self, id: str) -> _Member | None:
        """Return the node, or None if it is dead. An unknown node is added, and gets time to report."""
        return None if self._dead.get(id) else self._members.setdefault(id, _Member())

    def _alive(self) -> list[NodeInfo]:
        return [each.info for each in self._members.values() if each.info and not each.draining]

    def _changes_of(self, id: str) -> wire.ChangeNotifier:
        """Return the node's own notifier. A shared one would wake a task for every actor in the cluster."""
        return (self._member(id) or _Member()).changes

    async def _wait_until(self, id: str, condition: Callable[[_Member | None], object]) -> None:
        await self._changes_of(id).wait_until(lambda: condition(self._member(id)))

    async def _watch(self) -> None:
        # Silence is counted in ticks, so that a pause of the head does not count against the nodes.
        # Up to two ticks can pass between the heartbeats of a healthy node.
        seconds_to_suspicion = max(self._settings.silence_timeout, 2.5 * self._settings.heartbeat_interval)
        while True:
            await tick(self._settings.heartbeat_interval)
            if self._endpoint.find_running_actor(self.published_as) is None:
                continue  # No heartbeat can arrive while the head's tree starts or stops.
            for id, member in list(self._members.items()):
                member.seconds_silent += self._settings.heartbeat_interval
                was_refused = member.refused
                member.refused = bool(member.info and self._endpoint.reach(member.info.address) == "refused")
                if member.refused and was_refused:
                    await self._mark_dead(id, _CUT_SHORT if member.draining else "its agent's port is closed")
                elif member.seconds_silent > self._settings.node_timeout:
                    await self._mark_dead(id, f"it has been silent for {self._settings.node_timeout:g} s")
                elif member.seconds_silent >= seconds_to_suspicion:
                    await self._set_suspect(id, member, True)

    async def _probe_until_well(self, node: NodeInfo, health: NodeHealth) -> None:
        agent = AgentService.at(self._endpoint, node.address)
        while True:
            await trio.sleep_until(health.next_probe)
            try:
                problem = await persistently(agent.probe)
            except actors.ActorError as error:  # A sick node must not take the head's tree down with it.
                problem = f"its probe failed: {error}"
            if health.probed(problem, trio.current_time()):
                break
        record_event("node", node.id, f"node {node.id} can start workers again, and is taken back")
        await self._scheduler.set_aside(node.id, False)

    async def _mark_dead_if_refused(self, agent: wire.Address, reason: str) -> None:
        """If the agent answers, or its machine is silent, leave it to `_watch`."""
        id = str(agent.id)
        for _ in range(_SUCCESSION_LOOKS):
            if id not in self._members:
                return
            if self._endpoint.reach(agent) == "refused":
                await self._mark_dead(id, _CUT_SHORT if self._members[id].draining else reason)
                return
            await trio.sleep(_SUCCESSION_LOOK_SECONDS)

    async def _set_suspect(self, id: str, member: _Member, suspect: bool) -> None:
        if member.suspect != suspect:
            member.suspect = suspect
            member.changes.notify()
            await self._scheduler.set_suspect(id, suspect)

    async def _mark_dead(self, id: str, reason: str, level: Level = "error") -> None:
        if id in self._members:
            self._members[id].is_being_removed = True
        # Close the node first, or a restart could be sent to the very node whose loss caused it.
        await self._scheduler.close_node(id)
        # Other processes block a dead node for good, so no later head may accept it again.
        await self._store.add_dead_node(id)
        if (member := self._members.pop(id, None)) is not None:
            member.why_dead = reason
            self._dead.put(id, member)
            member.changes.notify()
            record_event("node", id, f"node {id} is gone: {reason}", level=level)
