"""The actor that keeps one deployment's replicas as its spec asks."""

import logging
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import trio

import actors
from actors import Cause, NodeLost
from actors.wire import ChangeNotifier, Location
from runtime.base._waiting import first_of
from runtime.head.directory._context import HeadContext
from runtime.head.directory._directory import Directory
from runtime.head.serving._health import CHECK_INTERVAL_SECONDS, HealthWatch
from runtime.head.serving._rollout import Drain, Goal, Rollout
from runtime.head.serving._scaling import ReplicaScaler
from runtime.head.storage._events import record_event
from runtime.model._specs import ActorSpec, Exit, ReplicaRole
from runtime.model._status import DeploymentState, DeploymentStatus, ReplicaStatus
from runtime.model.serving._spec import Autoscale, DeploymentSpec, Member, Table
from runtime.services._observing import Level
from runtime.services._serving import ReplicaService

logger = logging.getLogger("runtime")


@dataclass
class _Replica:
    label: str
    role: ReplicaRole
    location: Location | None = None
    health: HealthWatch = field(default_factory=HealthWatch)
    suspect: bool = False
    """Whether the replica's node has fallen silent."""


@dataclass
class _Attempt:
    """A rollout in progress. Its spec is stored only once its replicas are serving."""

    spec: DeploymentSpec
    progressed_at: float
    failure: Exit | None = None


class Deployment(actors.Actor, concurrency=1_000_000, grace=0):
    """The directory owns the replicas, so they keep serving while this actor or the head restarts."""

    def __init__(self, name: str, head: HeadContext, directory: Directory) -> None:
        self._name = name
        self._head = head
        self._directory = directory
        self._rollout = Rollout(head.endpoint.actor_host.random)
        self._replicas: dict[str, _Replica] = {}
        self._spec: DeploymentSpec | None = None
        self._attempt: _Attempt | None = None
        self._table = Table(head.endpoint.actor_host.new_id(), [], 0, 1)
        self._removal: Cause = actors.Stopped()
        self._unlocated_survivors: set[str] = set()
        self._problem: str | None = None
        self._changes = ChangeNotifier()
        self._timer = trio.CancelScope()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._spec = await self._head.store.read_deployment(self._name)
        async with actors.open_background() as self._nursery:
            for each in await self._directory.overview():
                if each.replica and each.replica.deployment == self._name:
                    self._add(each.summary.id, _Replica(each.summary.label, each.replica), None)
                    self._unlocated_survivors.add(each.summary.id)
            self._scaling = ReplicaScaler(len(self._replicas), trio.current_time())
            self._nursery.start_soon(self._reconcile_on_timer)
            self._nursery.start_soon(self._keep_scaling)
            yield

    async def roll(self, spec: DeploymentSpec) -> Exit | None:
        """Roll out `spec`. If one of its replicas fails, or the call is cancelled, roll back."""
        self._attempt = attempt = _Attempt(spec, trio.current_time())
        self._rollout.reset_backoff()
        if self._spec is not None and isinstance(self._spec.replicas, int):
            self._scaling = ReplicaScaler(self._spec.replicas, trio.current_time())
        self._record(f"is rolling out version {spec.revision}")
        try:
            self._reconcile()
            await self._wait_for_outcome(attempt)
            await trio.lowlevel.checkpoint_if_cancelled()
            if attempt.failure is None:
                with trio.fail_after(self._head.settings.head_timeout, shield=True):
                    await self._head.store.put_deployment(spec)
                self._spec, self._problem = spec, None
        finally:
            if self._spec is spec:
                self._record(f"is serving version {spec.revision}")
            elif (failure := attempt.failure) is None or failure.cause == actors.Stopped():
                self._record(f"has called off version {spec.revision}")
            else:
                self._record(f"failed to roll out version {spec.revision}: {failure.cause}", "error", failure)
            self._attempt = None
            self._rollout.reset_backoff()
            self._reconcile()
        await self._changes.wait_until(
            lambda: self._rollout.has_only(self._goal().revision) or self._has_failed_and_drained(attempt)
        )
        return attempt.failure

    async def remove(self) -> None:
        """Remove the deployment from the store, and wait until every replica has drained."""
        await self._head.store.remove_deployment(self._name)
        self._spec = None
        self._reconcile()
        await self._changes.wait_until(lambda: not self._replicas)
        self._record("was removed")

    async def call_off(self) -> None:
        """Fail the rollout that is under way, if any."""
        if self._attempt is not None:
            self._attempt.failure = self._attempt.failure or Exit(actors.Stopped())
            self._changes.notify()

    async def kill_instead_of_draining(self) -> None:
        """Kill the replicas that are draining, and from now on kill replicas instead of draining them."""
        self._removal = actors.Killed()
        for id in [id for id, each in self._rollout.replicas.items() if each.state == "draining"]:
            await self._directory.request_end(id, self._removal)

    async def watch(self, seen: str | None) -> Table:
        if seen is not None:
            # Just after a restart of the head, a router knows more replicas than we do.
            with trio.move_on_after(self._head.settings.node_timeout):
                await self._changes.wait_until(lambda: not self._unlocated_survivors)
            self._unlocated_survivors.clear()
        await self._changes.wait_until(lambda: self._table.stamp != seen)
        return self._table

    async def report_queue(self, router: str, queued: int) -> None:
        self._scaling.report_queue(router, queued, trio.current_time())
        if queued and not self._replicas:
            self._observe_demand()

    async def status(self) -> DeploymentStatus:
        spec, goal = self._wanted_spec(), self._goal()
        replicas = [
            ReplicaStatus(
                id=id,
                state=self._rollout.replicas[id].state,
                version=each.role.version,
                pid=each.location.pid if each.location else None,
                node=each.location.node if each.location else None,
                ongoing=each.health.latest.ongoing,
            )
            for id, each in self._replicas.items()
        ]
        route = spec.exposure.route if spec and spec.exposure else None
        if spec is None:
            return DeploymentStatus(self._name, "stopping", "", route, 0, replicas)
        serving = self._rollout.is_serving(goal)
        state: DeploymentState = "ready" if serving else "degraded"
        if self._attempt is not None:
            state = "updating" if self._spec else "deploying"
        note = self._advice(spec) if serving else self._problem
        return DeploymentStatus(self._name, state, goal.revision, route, goal.count, replicas, note)

    def _record(self, news: str, level: Level = "info", exit: Exit | None = None) -> None:
        text = f"deployment {self._name} {news}"
        record_event("deployment", self._name, text, level=level, detail=exit.details if exit else "")

    def _advice(self, spec: DeploymentSpec) -> str | None:
        has_idle_queue = any(each.health.queues_while_idle for each in self._replicas.values())
        if has_idle_queue and spec.concurrency == spec.batch_size == 1:
            return "requests queue because concurrency=1, while the handlers mostly wait; raise `concurrency`"
        return None

    def _wanted_spec(self) -> DeploymentSpec | None:
        return self._attempt.spec if self._attempt and self._attempt.failure is None else self._spec

    def _goal(self) -> Goal:
        spec = self._wanted_spec()
        if spec is None:
            return Goal("", 0)
        is_new = self._spec is None or self._spec.revision != spec.revision
        count = spec.replicas
        if isinstance(count, Autoscale):
            # A new version starts one replica even if it may scale to zero, to show that it works.
            count = max(self._scaling.count(count), int(is_new))
        return Goal(spec.revision, count, spec.max_unavailable, probation=is_new and self._spec is not None)

    def _has_failed_and_drained(self, attempt: _Attempt) -> bool:
        """Whether a failed rollout has drained. It ignores the old version, which may be failing too."""
        is_draining = any(each.state == "draining" for each in self._rollout.replicas.values())
        return attempt.failure is not None and not is_draining

    async def _wait_for_outcome(self, attempt: _Attempt) -> None:
        seconds = attempt.spec.program.start_timeout or self._head.settings.start_timeout

        def is_decided() -> bool:
            return attempt.failure is not None or self._rollout.is_serving(self._goal())

        while not is_decided():
            if trio.current_time() >= attempt.progressed_at + seconds:
                if await self._may_be_building(attempt.spec) or is_decided():
                    attempt.progressed_at = trio.current_time()
                    continue
                advice = "see `runtime status` for what it waits for"
                problem = f"no replica became ready for {seconds:g} s; {advice}"
                attempt.failure = Exit(actors.Crashed("TimeoutError", problem))
            with trio.move_on_at(attempt.progressed_at + seconds):
                await self._changes.wait_until(is_decided)

    async def _may_be_building(self, spec: DeploymentSpec) -> bool:
        """Whether an environment may be building. The node times that, so `start_timeout` waits here."""
        starting = [id for id, each in self._replicas.items() if each.location is None]
        return spec.program.needs_build and await self._directory.is_any_placed(starting)

    def _reconcile(self) -> None:
        spec, goal, now = self._wanted_spec(), self._goal(), trio.current_time()
        steps = self._rollout.plan(goal, now)
        self._publish(spec)
        for step in steps:
            if isinstance(step, Drain):
                self._nursery.start_soon(self._directory.request_end, step.id, self._removal)
            elif spec is not None:
                for place in self._rollout.take_places(spec.revision, step.count):
                    self._start_replica(spec, place)
        self._timer.deadline = self._rollout.next_change(now)
        self._changes.notify()

    def _publish(self, spec: DeploymentSpec | None) -> None:
        members = [
            Member(id, each.label, each.location, role.max_ongoing, role.elastic, role.version, role.place)
            for id, each in self._replicas.items()
            for role in [each.role]
            if each.location is not None and self._rollout.replicas[id].routed
        ]
        # If every node seems silent, it may well be the head that is cut off.
        members = [each for each in members if not self._replicas[each.id].suspect] or members
        table = replace(self._table, members=members)
        if spec is not None:
            # Scaling up from zero is a start, which can take far longer than a call waits for a restart.
            from_zero = isinstance(spec.replicas, Autoscale) and not self._rollout.is_failing
            first_replica_timeout = spec.program.start_timeout if from_zero and not members else None
            if first_replica_timeout is not None and spec.program.needs_build:
                first_replica_timeout += self._head.settings.env_build_timeout
            table = Table(
                table.stamp,
                members,
                spec.max_queued,
                spec.concurrency * spec.batch_size,
                first_replica_timeout,
            )
        if table != self._table:
            self._table = replace(table, stamp=self._head.endpoint.actor_host.new_id())

    async def _reconcile_on_timer(self) -> None:
        while True:
            self._timer = trio.CancelScope()
            self._reconcile()
            with self._timer:
                await trio.sleep(math.inf)

    async def _keep_scaling(self) -> None:
        while True:
            await trio.sleep(CHECK_INTERVAL_SECONDS)
            self._observe_demand()

    def _observe_demand(self) -> None:
        spec = self._wanted_spec()
        if spec is not None and isinstance(spec.replicas, Autoscale):
            watches = [each.health for each in self._replicas.values()]
            ongoing = sum(each.latest.ongoing for each in watches)
            busy = self._attempt is not None or any(each.served_lately for each in watches)
            before = self._goal().count
            self._scaling.observe(ongoing, busy, spec.replicas, trio.current_time())
            if (after := self._goal().count) != before:
                self._record(f"is scaling from {before} to {after} replicas")
            self._reconcile()

    def _start_replica(self, spec: DeploymentSpec, place: int) -> None:
        id = self._head.endpoint.actor_host.new_id()
        role = ReplicaRole(self._name, spec.revision, spec.concurrency, spec.max_ongoing, spec.elastic)
        role = replace(role, stall_timeout=spec.program.stall_timeout, place=place)
        # During a deploy, `Infeasible` goes to the caller. Later there is no caller, so wait for a node.
        is_deploying = self._attempt and self._attempt.spec is spec
        needs = spec.needs if is_deploying else replace(spec.needs, wait_for_node=True)
        label = f"{self._name}({id[:6]})"
        actor = ActorSpec(id, label, spec.program, needs, console=spec.console, replica=role)
        self._add(id, _Replica(label, role), actor)

    def _add(self, id: str, replica: _Replica, to_create: ActorSpec | None) -> None:
        self._replicas[id] = replica
        self._rollout.added(id, replica.role.version, replica.role.place)
        self._nursery.start_soon(self._run_replica, id, replica, to_create)

    async def _run_replica(self, id: str, replica: _Replica, to_create: ActorSpec | None) -> None:
        if to_create is not None:
            await self._directory.begin(to_create)
            if self._rollout.replicas[id].state == "draining":
                await self._directory.request_end(id, self._removal)
        found = await self._directory.locate(id, 0)
        self._unlocated_survivors.discard(id)
        if isinstance(found, Location):
            replica.location = found
            # A replica that was serving before the head restarted needs no probation.
            self._rollout.ready(id, found.node, trio.current_time() if to_create else -math.inf)
            state = self._rollout.replicas[id]
            state.routed = to_create is None and state.state == "running"
            if self._attempt is not None:
                self._attempt.progressed_at = trio.current_time()
            self._reconcile()
            await first_of(
                partial(self._directory.wait_dead, id, None),
                partial(self._watch_health, id, found),
                partial(self._watch_node, replica, str(found.node)),
            )
        exit = await self._directory.wait_exit(id)
        self._note_failure(id, exit)
        self._rollout.died(id, trio.current_time())
        del self._replicas[id]
        self._reconcile()

    async def _watch_node(self, replica: _Replica, node: str) -> None:
        while True:
            await self._head.membership.wait_suspect(node, not replica.suspect)
            replica.suspect = not replica.suspect
            self._reconcile()

    async def _watch_health(self, id: str, location: Location) -> None:
        assert location.address is not None
        replica, health = ReplicaService.at(self._head.endpoint, location.address), self._replicas[id].health
        on_pass = partial(self._note_passed_check, id)
        stall_timeout = self._replicas[id].role.stall_timeout or self._head.settings.stall_timeout
        cause: Cause = await health.wait_unhealthy(replica, stall_timeout, on_pass)
        self._note_failure(id, exit := Exit(cause))
        self._record(f"is replacing {self._replicas[id].label}, which is unhealthy: {cause}", "warning", exit)
        self._rollout.vacate(id)
        self._rollout.withdraw(id)
        self._reconcile()
        ending = cause if isinstance(cause, actors.Stalled) else actors.Stopped()
        await self._directory.request_end(id, ending)

    def _note_passed_check(self, id: str) -> None:
        self._rollout.passed_check(id, trio.current_time())
        if not self._rollout.replicas[id].routed:
            self._reconcile()

    def _note_failure(self, id: str, exit: Exit) -> None:
        state, attempt = self._rollout.replicas[id], self._attempt
        if state.state == "draining":
            return
        self._problem = f"{self._replicas[id].label}: {exit.cause}"
        level = logging.INFO if isinstance(exit.cause, NodeLost) else logging.WARNING
        logger.log(level, "replacing replica %s", self._problem)
        on_trial = attempt is not None and state.revision == attempt.spec.revision and not state.routed
        if attempt is not None and on_trial and not isinstance(exit.cause, NodeLost):
            attempt.failure = attempt.failure or exit
