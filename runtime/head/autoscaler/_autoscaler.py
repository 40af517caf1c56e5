"""The actor that looks at the cluster, makes a plan and carries it out."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import trio

import actors
from actors.basics import dataclass
from actors.wire import Address, new_random, tick
from runtime.head.autoscaler._announcer import Announcer, Situation
from runtime.head.autoscaler._driver import Driver
from runtime.head.autoscaler._expected_nodes import ExpectedNodes
from runtime.head.autoscaler._fleet import Fleet
from runtime.head.autoscaler._plan import Node, Plan, State, make_plan, types_for
from runtime.head.autoscaler._wording import (
    show_nodes,
    some_of,
    who_blocks,
    who_blocks_gang,
    why_capped,
    why_infeasible,
)
from runtime.head.directory._context import HeadContext
from runtime.head.scheduling._scheduler import NodeLoad, Waiting
from runtime.model._cluster_file import Policy
from runtime.model._gangs import GangShape, Shape
from runtime.model._needs import ResourceShape
from runtime.model._providers import INSTANCE_LABEL, Provider
from runtime.model._specs import NodeInfo
from runtime.model._status import Demand, FailedNode, PendingNode, Verdict
from runtime.services._console import ConsoleService, Line
from runtime.services._scheduling import AutoscalerService

_TICK_SECONDS = 0.25
_REST_SECONDS_PER_NODE = 0.01
"""A step looks at every node, so a large cluster with no waiting work takes steps less often."""
_DELIVERY_SECONDS = 2.0
_UNSENT_EVENTS = 1024


@dataclass(frozen=True)
class AutoscalerSetup:
    """The autoscaler's configuration, and the objects that outlast a restart of its actor."""

    policy: Policy
    provider: Provider | None
    """The provider, which is already open, or None if all nodes are started by hand."""
    stopping: trio.Event
    """Once this event is set, nothing is launched, terminated or refused."""


@dataclass(frozen=True)
class Report:
    demands: list[Demand]
    pending: list[PendingNode]
    failed: list[FailedNode]
    notes: dict[str, str]
    """For each node, why it is not idle, or for how long it has been idle."""


class Autoscaler(AutoscalerService, concurrency=1_000_000, grace=0):
    def __init__(self, head: HeadContext, scaling: AutoscalerSetup) -> None:
        self._head = head
        self._scaling = scaling
        self._policy = scaling.policy
        self._fleet = Fleet(scaling.policy, new_random())
        self._announcer = Announcer()
        self._driver: Driver | None = None
        self._state = State()
        self._requests: Counter[ResourceShape] = Counter()
        self._requesters: Counter[tuple[ResourceShape, Address | None]] = Counter()
        self._stepping = trio.Lock()
        self._outbox, self._unsent = trio.open_memory_channel[tuple[Address, list[str]]](_UNSENT_EVENTS)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        stored, timeout = await self._head.store.read_expected_nodes(), self._head.settings.node_timeout
        self._expected_nodes = ExpectedNodes(stored, trio.current_time(), timeout)
        async with actors.open_background() as nursery:
            nursery.start_soon(self._expected_nodes.keep_saving, self._head.store)
            if self._scaling.provider is not None:
                self._driver = Driver(self._scaling.provider, self._fleet, self._head.store, nursery)
            nursery.start_soon(self._keep_stepping)
            nursery.start_soon(self._deliver_events)
            yield

    @actors.idempotent
    @actors.shielded
    async def report(self) -> Report:
        return await self._step()

    async def check_feasible(self, shape: ResourceShape) -> str | None:
        while not types_for(self._policy, shape):
            await actors.current(self).report()  # This refreshes `_state`.
            if any(shape.fits(node.resources, node.labels) for node in self._state.all_nodes):
                break
            if not self._is_too_early_for(shape, self._state.all_nodes):
                return why_infeasible(self._policy, self._state.all_nodes, shape)
            await trio.sleep(_TICK_SECONDS)
        return None

    async def hold_capacity(self, shape: ResourceShape, count: int, console: Address | None) -> None:
        self._requests += {shape: count}
        self._requesters += {(shape, console): 1}
        try:
            await trio.sleep_forever()
        finally:
            self._requests -= {shape: count}
            self._requesters -= {(shape, console): 1}

    async def _keep_stepping(self) -> None:
        while True:
            began = trio.current_time()
            report = await self._step()
            # However large the cluster, most of the head's time is left for others.
            await tick(max(_TICK_SECONDS, 3 * (trio.current_time() - began)))
            if not (report.demands or report.pending):
                await self._rest_until(began + _REST_SECONDS_PER_NODE * len(self._state.all_nodes))

    async def _rest_until(self, deadline: float) -> None:
        while trio.current_time() < deadline and not (self._requests or await self._head.scheduler.waiting()):
            await tick(_TICK_SECONDS)

    async def _step(self) -> Report:
        async with self._stepping:
            # This order counts a node that joins meanwhile twice. Missing it would cause an extra launch.
            living = [(info, state) for info, state in await self._head.membership.nodes() if state != "dead"]
            loads = await self._head.scheduler.loads()
            waiting = await self._head.scheduler.waiting()
            gangs = {each.shape: each.count for each in waiting if isinstance(each.shape, GangShape)}
            rooms = await self._head.scheduler.rooms(False) if gangs else {}
            rooms_after_tasks = await self._head.scheduler.rooms(True) if gangs else {}
            now, fleet = trio.current_time(), self._fleet

            were_booting = [each for each in fleet.members.values() if each.phase == "booting"]
            fleet.note_nodes({info.labels.get(INSTANCE_LABEL, "") for info, _ in living}, now)
            joined = Counter(each.node_type for each in were_booting if each.phase == "joined")
            self._expected_nodes.update([info for info, state in living if state == "alive"], now)
            singles = {each.shape: each.count for each in waiting if isinstance(each.shape, ResourceShape)}
            state = self._build_state(loads, singles, now)
            gangs = {
                gang: count
                for gang, count in gangs.items()
                if not self._is_too_early_for(gang, state.all_nodes)
            }
            self._state = replace(state, gangs=gangs, rooms=rooms, rooms_after_tasks=rooms_after_tasks)
            plan = make_plan(self._policy, self._state, now)
            launched = await self._apply(plan, now)
            launching = frozenset(shape for shape, verdict in plan.verdicts.items() if verdict == "launching")
            await self._head.scheduler.expect_nodes(launching)
            await self._head.scheduler.allow_last_resorts(plan.last_resorts)

            situations = [self._explain(each, plan.verdicts.get(each.shape), loads, plan) for each in waiting]
            for shape, verdict in plan.unmet_requests.items():
                consoles = [console for each, console in self._requesters if each == shape and console]
                request = Waiting(shape, self._state.requests[shape], impatient=False, consoles=consoles)
                situations.append(self._explain(request, verdict, loads, plan))
            if not self._scaling.stopping.is_set():
                for each in waiting:
                    if each.impatient and plan.verdicts.get(each.shape) == "infeasible":
                        reason = why_infeasible(self._policy, self._state.all_nodes, each.shape)
                        await self._head.scheduler.refuse(each.shape, reason)
                if self._head.settings.scaling_events:
                    news = self._announcer.update(situations, launched, joined, fleet.count("booting"), now)
                    self._announce(news)
            demands = [each.as_demand() for each in situations]
            notes = self._describe_nodes([info for info, _ in living], loads, plan, now)
            return Report(demands, fleet.pending(now), fleet.recent_failures(now), notes)

    def _build_state(self, loads: list[NodeLoad], demands: dict[ResourceShape, int], now: float) -> State:
        fleet = self._fleet
        emptied = {
            node.id: node.empty_since for node in self._state.all_nodes if node.empty_since is not None
        }
        nodes, set_aside = list[Node](), list[Node]()
        for load in loads:
            member = fleet.members.get(load.labels.get(INSTANCE_LABEL, ""))
            if load.open:
                node_type = member.node_type if member and member.phase == "joined" else None
                since = None if load.holders else emptied.get(load.id, now)
                node = Node(load.id, load.resources, load.labels, load.used, node_type, since)
                (set_aside if load.is_set_aside else nodes).append(node)
        draining = fleet.count("joined") - Counter(node.node_type for node in nodes if node.node_type)
        demands, requests = (
            {
                shape: count
                for shape, count in each.items()
                if not self._is_too_early_for(shape, nodes + set_aside)
            }
            for each in (demands, self._requests)
        )
        leaving = fleet.count("leaving") + draining
        state = State(nodes, fleet.count("booting"), leaving, demands, requests, fleet.backing_off(now))
        return replace(state, set_aside=set_aside)

    def _is_too_early_for(self, shape: Shape, nodes: Sequence[Node]) -> bool:
        has_nothing_to_judge_by = not nodes and not self._policy.node_types
        return has_nothing_to_judge_by or any(
            self._expected_nodes.expects_node_for(each, trio.current_time()) for each in _pieces_of(shape)
        )

    async def _apply(self, plan: Plan, now: float) -> dict[str, int]:
        """Launch and terminate nodes. Return the launches to announce, which leaves out retries."""
        if self._driver is None or not self._fleet.is_known:
            return {}
        if self._scaling.stopping.is_set():
            self._driver.cancel_launches()
            return {}
        for name in plan.launch.elements():
            self._driver.launch(self._policy.node_types[name], now)
        idle = set(plan.terminate)
        for node in self._state.all_nodes:
            if node.id in idle and await self._head.scheduler.close_if_empty(node.id):
                self._fleet.members[node.labels[INSTANCE_LABEL]].phase = "leaving"
        self._driver.terminate_leaving()
        return {name: count for name, count in plan.launch.items() if name not in self._fleet.troubles}

    def _explain(
        self, work: Waiting, verdict: Verdict | None, loads: list[NodeLoad], plan: Plan
    ) -> Situation:
        shape, fleet, is_stuck = work.shape, self._fleet, True
        if verdict is None:
            return Situation(work, "busy", "nodes are still joining", is_stuck=False)
        if verdict == "launching":
            booting = fleet.count("booting")
            detail, is_stuck = f"waiting for {show_nodes(booting)}" if booting else "", False
        elif verdict == "infeasible":
            detail = why_infeasible(self._policy, self._state.all_nodes, shape, is_waiting=True)
        elif verdict == "provider_failing":
            types = {
                each.name: None for piece in _pieces_of(shape) for each in types_for(self._policy, piece)
            }
            names = [name for name in types if name in fleet.troubles]
            detail = "; ".join(f"node type {n!r} is failing ({fleet.troubles[n].reason})" for n in names)
        else:
            reasons = []
            if verdict == "capped":
                counts = Counter(each.node_type for each in fleet.members.values())
                reasons.append(why_capped(self._policy, counts, shape))
            holders = (
                who_blocks_gang(loads, shape) if isinstance(shape, GangShape) else who_blocks(loads, shape)
            )
            if holders:
                reasons.append(f"what it needs is held by {holders}, and nothing can be launched")
            has_a_node = all(
                any(each.fits(node.resources, node.labels) for node in self._state.all_nodes)
                for each in _pieces_of(shape)
            )
            # A node that is leaving makes room under the maximum, and so will one that has only tasks.
            with_actors = {load.id for load in loads if load.has_actors}
            room_is_coming = self._state.leaving or any(
                node.node_type and node.id not in with_actors and node.id not in plan.kept
                for node in self._state.all_nodes
            )
            is_stuck = bool(holders or not has_a_node) and not (verdict == "capped" and room_is_coming)
            detail = "; ".join(reasons)
        pieces = _pieces_of(shape)
        unused = [x.id for x in self._state.set_aside if any(y.fits(x.resources, x.labels) for y in pieces)]
        if unused and verdict != "launching":
            detail = "; ".join(filter(None, [detail, f"no worker can start on node {some_of(unused)}"]))
        return Situation(work, verdict, detail, is_stuck)

    def _describe_nodes(
        self, living: list[NodeInfo], loads: list[NodeLoad], plan: Plan, now: float
    ) -> dict[str, str]:
        notes = {}
        for info in living:
            if info.labels.get(INSTANCE_LABEL, "") in self._fleet.members:
                notes[info.id] = "being terminated"
            else:
                notes[info.id] = "started with the head" if info.beside_head else "joined by hand"
        for node in self._state.all_nodes:
            if node.node_type is not None and node.empty_since is not None:
                idle = f"idle for {now - node.empty_since:.0f} of {self._policy.idle_timeout:g} s"
                notes[node.id] = f"kept for {plan.kept[node.id]}" if node.id in plan.kept else idle
        for load in loads:
            if load.holders:
                labels = (f"tasks of {each.label}" if each.is_task else each.label for each in load.holders)
                notes[load.id] = f"runs {some_of(labels)}"
        return notes

    def _announce(self, news: dict[Address, list[str]]) -> None:
        for event in news.items():
            with suppress(trio.WouldBlock):
                self._outbox.send_nowait(event)

    async def _deliver_events(self) -> None:
        """Send the messages to clients. A slow client misses them, but the status has the same facts."""
        async for address, lines in self._unsent:
            console = ConsoleService.at(self._head.endpoint, address)
            with trio.move_on_after(_DELIVERY_SECONDS), suppress(actors.ActorError):
                await console.show(AutoscalerService.published_as, [Line(each, True) for each in lines])


def _pieces_of(shape: Shape) -> list[ResourceShape]:
    return shape.pieces if isinstance(shape, GangShape) else [shape]
