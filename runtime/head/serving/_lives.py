"""The life of each replica of a deployment: its start, its configuration, its health and its end."""

import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import field, replace
from functools import partial

import trio

import actors
from actors import Cause, NodeLost
from actors.basics import dataclass
from actors.wire import ChangeNotifier, Location
from runtime.base._waiting import first_of
from runtime.head.directory._context import HeadContext
from runtime.head.directory._directory import Directory
from runtime.head.serving._configuring import ReplicaConfig
from runtime.head.serving._course import Course
from runtime.head.serving._health import HealthWatch
from runtime.head.serving._rollout import Rollout
from runtime.model._specs import ActorSpec, Exit, ReplicaRole
from runtime.model.serving._spec import DeploymentSpec, UserConfig
from runtime.model.serving._versions import Failure
from runtime.services._observing import Level
from runtime.services._serving import CHECK_INTERVAL_SECONDS, UNKNOWN_CONFIG, ReplicaWatchService

logger = logging.getLogger("runtime")


@dataclass
class Replica:
    label: str
    role: ReplicaRole
    config: ReplicaConfig
    location: Location | None = None
    health: HealthWatch = field(default_factory=HealthWatch)
    suspect: bool = False
    """Whether the replica's node has fallen silent."""


@dataclass(frozen=True)
class DeploymentHooks:
    """What a replica's life asks of its deployment."""

    reconcile: Callable[[], None]
    reconcile_soon: Callable[[], None]
    wait_reconciled: Callable[[], Awaitable[None]]
    record: Callable[[str, Level, Exit], None]


class Lives:
    """Runs a task for each replica, which tells the rollout and the course what becomes of it."""

    def __init__(
        self,
        name: str,
        head: HeadContext,
        directory: Directory,
        course: Course,
        rollout: Rollout,
        changes: ChangeNotifier,
        nursery: trio.Nursery,
        hooks: DeploymentHooks,
    ) -> None:
        self.by_id: dict[str, Replica] = {}
        self.unlocated_survivors: set[str] = set()
        self.removal: Cause = actors.Stopped()
        """How a replica that is no longer wanted is ended."""
        self.problem: str | None = None
        """The latest failure of a replica."""
        self._name = name
        self._head = head
        self._directory = directory
        self._course = course
        self._rollout = rollout
        self._changes = changes
        self._nursery = nursery
        self._hooks = hooks

    def start(self, spec: DeploymentSpec, place: int) -> None:
        id = self._head.endpoint.actor_host.new_id()
        role = ReplicaRole(self._name, spec.revision, spec.concurrency, spec.max_ongoing, spec.elastic)
        role = replace(role, place=place, in_pool=spec.owner is not None)
        # During a deploy, `Infeasible` goes to the caller. Later there is no caller, so wait for a node.
        is_deploying = self._course.is_attempting(spec.revision)
        needs = spec.needs if is_deploying else replace(spec.needs, wait_for_node=True)
        label = f"{self._name}({id[:6]})"
        actor = ActorSpec(id, label, spec.program, needs, console=spec.console, replica=role)
        self._rollout.added(id, role.version, place)
        self._add(id, Replica(label, role, ReplicaConfig(None)), actor)

    def adopt(self, id: str, label: str, role: ReplicaRole) -> None:
        """Take over a replica that has outlived the last head. The rollout must know of it already."""
        self.unlocated_survivors.add(id)
        self._add(id, Replica(label, role, ReplicaConfig(UNKNOWN_CONFIG)), None)

    def _add(self, id: str, replica: Replica, to_create: ActorSpec | None) -> None:
        self.by_id[id] = replica
        self._nursery.start_soon(self._run, id, replica, to_create)

    async def _run(self, id: str, replica: Replica, to_create: ActorSpec | None) -> None:
        if to_create is not None:
            await self._directory.begin(to_create)
            if self._rollout.replicas[id].state == "draining":
                await self._directory.request_end(id, self.removal)
        found = await self._directory.locate(id, 0)
        if isinstance(found, Location):
            assert found.address is not None and found.address.witness is not None
            replica.location, worker = found, str(found.address.id)
            node = ReplicaWatchService.at(self._head.endpoint, found.address.witness)
            if to_create is None and replica.role.place is None:
                replica.config.held = None  # It is from a release that had no user_config.
            self._hooks.reconcile_soon()
            await self._hooks.wait_reconciled()  # That has chosen its configuration.
            if to_create is not None and await self._head.membership.reasons_for_setting_aside():
                self._rollout.displaced.add(replica.role.place)
            await first_of(
                partial(self._directory.wait_dead, id, None),
                partial(self._serve, id, node, worker, to_create is None),
                partial(self._keep_configured, id, node, worker),
                partial(self._watch_node, replica, str(found.node)),
                partial(self._move_when_node_stops, id, str(found.node)),
            )
        self.unlocated_survivors.discard(id)
        self._hooks.reconcile_soon()
        exit = await self._directory.wait_exit(id)
        self._note_failure(id, exit)
        self._rollout.died(id, trio.current_time())
        del self.by_id[id]
        self._hooks.reconcile_soon()

    async def _watch_node(self, replica: Replica, node: str) -> None:
        while True:
            await self._head.membership.wait_suspect(node, not replica.suspect)
            replica.suspect = not replica.suspect
            self._hooks.reconcile_soon()

    async def _move_when_node_stops(self, id: str, node: str) -> None:
        """Start the replacement at once, as the drain may be long. The node itself stops this replica."""
        await self._head.membership.wait_replaceable(node)
        state = self._rollout.replicas[id]
        await self._changes.wait_until(lambda: state.state != "starting")
        if not await self._head.membership.is_lost(node):
            self._note_failure(id, Exit(NodeLost(node, drained=True)))
            self._rollout.retire(id)
            self._hooks.reconcile()
        await trio.sleep_forever()

    async def _serve(self, id: str, node: ReplicaWatchService, worker: str, is_survivor: bool) -> None:
        """Offer the replica for routing once it has its configuration, and then watch its health."""
        replica, state = self.by_id[id], self._rollout.replicas[id]
        await replica.config.wait_until_usable()
        assert replica.location is not None
        # A replica that was serving before the head restarted needs no probation.
        self._rollout.ready(id, replica.location.node, -math.inf if is_survivor else trio.current_time())
        state.routed = is_survivor and state.state == "running"
        self._course.note_progress(state.revision, trio.current_time())
        self._hooks.reconcile_soon()
        cause = await replica.health.wait_unhealthy(node, worker, partial(self._note_passed_check, id))
        await self._replace(id, Exit(cause))

    async def _keep_configured(self, id: str, node: ReplicaWatchService, worker: str) -> None:
        replica, state = self.by_id[id], self._rollout.replicas[id]
        wanted = self._course.wanted
        seconds = (wanted and wanted.newest.program.start_timeout) or self._head.settings.start_timeout
        problems: list[Exit] = []

        def report(config: UserConfig | None, refusal: Exit | None) -> bool:
            if refusal is None:
                self._course.note_progress(state.revision, trio.current_time())
            elif not self._course.refuse(replica.role.version, config, refusal):
                problems.append(refusal)
            self._hooks.reconcile_soon()
            return not problems and state.state != "draining"

        await replica.config.keep(node, worker, seconds, report)
        if problems and state.state == "starting":
            # It ends as a failed start, so that the next start is delayed.
            await self._directory.request_end(id, problems[0].cause)
        elif problems:
            await self._replace(id, problems[0])

    async def _replace(self, id: str, exit: Exit) -> None:
        cause = exit.cause
        self._note_failure(id, exit)
        self._hooks.record(
            f"is replacing {self.by_id[id].label}, which is unhealthy: {cause}", "warning", exit
        )
        self._rollout.retire(id)
        # A replica that reports a stall itself is still serving its other callers.
        is_serving = cause is self.by_id[id].health.latest.stall
        if is_serving:
            self._hooks.reconcile()
            await self._wait_for_replacements(self.by_id[id].role.version)
        self._rollout.withdraw(id)
        self._hooks.reconcile()
        is_hung = isinstance(cause, actors.Stalled) and not is_serving
        await self._directory.request_end(id, cause if is_hung else actors.Stopped())

    async def _wait_for_replacements(self, revision: str) -> None:
        """Wait while replicas are starting. Those with no node may need the old one's resources."""
        while True:
            with trio.move_on_after(CHECK_INTERVAL_SECONDS):
                await self._changes.wait_until(lambda: not self._rollout.on_their_way(revision))
            if not await self._directory.is_any_placed(self._rollout.on_their_way(revision)):
                return

    def _note_passed_check(self, id: str) -> bool:
        """Return whether the replica is past its probation, after which only news about it matters."""
        now, state = trio.current_time(), self._rollout.replicas[id]
        was_past_probation = state.past_probation
        self._rollout.passed_check(id, now)
        if self.by_id[id].health.latest.served_lately:
            self._course.last_request = now
        if state.past_probation and not was_past_probation:
            self._hooks.reconcile_soon()
        return state.past_probation

    def _note_failure(self, id: str, exit: Exit) -> None:
        replica, state = self.by_id[id], self._rollout.replicas[id]
        if state.state == "draining":
            return
        self.problem = f"{replica.label}: {exit.cause}"
        level = logging.INFO if isinstance(exit.cause, NodeLost) else logging.WARNING
        logger.log(level, "replacing replica %s", self.problem)
        if isinstance(exit.cause, NodeLost):
            self._rollout.displaced.add(state.place)
            return
        if not replica.config.is_settled:
            self._course.refuse(state.revision, replica.config.wanted, exit)
        if not state.routed and self._course.is_attempting(state.revision):
            self._course.fail(Failure(exit))
        self._course.note_death(state.revision, exit, trio.current_time())
