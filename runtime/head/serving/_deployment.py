"""The actor that keeps one deployment's replicas as its versions ask."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import trio

import actors
from actors.wire import ChangeNotifier, next_tick, tick
from runtime.base._errors import StoreUnavailable
from runtime.head.directory._context import HeadContext, finish_write
from runtime.head.directory._directory import Directory
from runtime.head.serving._course import Attempt, Course
from runtime.head.serving._lives import DeploymentHooks, Lives, Replica
from runtime.head.serving._rollout import Drain, Rollout
from runtime.head.serving._spreading import Spreader
from runtime.head.storage._events import record_event
from runtime.model._specs import Exit
from runtime.model._status import (
    BacklogStatus,
    DeploymentState,
    DeploymentStatus,
    ReplicaStatus,
    explain_silence,
)
from runtime.model.serving._spec import Autoscale, DeploymentSpec, Member, Table
from runtime.model.serving._versions import Failure, Versions, show_share
from runtime.services._observing import Level
from runtime.services._serving import CHECK_INTERVAL_SECONDS

_PAUSE_FOR_100_REPLICAS_SECONDS = 0.005
"""A large deployment gathers news between two reconciliations, or their cost would grow as a square."""
_SECONDS_TO_FIND_AN_ACTOR = 0.01
"""A new head finds all its actors together, so with thousands it is slow to find any one of them."""


class Deployment(actors.Actor, concurrency=1_000_000, grace=0):
    """The directory owns the replicas, so they keep serving while this actor or the head restarts."""

    def __init__(self, name: str, head: HeadContext, directory: Directory) -> None:
        self._name = name
        self._head = head
        self._directory = directory
        self._rollout = Rollout(head.endpoint.actor_host.random)
        self._table = Table(head.endpoint.actor_host.new_id(), [], 0, 1)
        self._is_on_hold = False
        """Whether the last head may have left a rollout unfinished. Its caller is about to ask again."""
        self._changes = ChangeNotifier()
        self._timer = trio.CancelScope()
        self._reconciled = trio.Event()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        stored = await self._head.store.read_deployment(self._name)
        async with actors.open_background() as self._nursery:
            survivors = await self._directory.replicas_of(self._name)
            for id, (_, role) in survivors.items():
                self._rollout.added(id, role.version, role.place)
            self._course = Course(stored, self._rollout, trio.current_time())
            shared = self._name, self._head, self._directory, self._course, self._rollout
            hooks = DeploymentHooks(
                self._reconcile, self._reconcile_soon, self._wait_reconciled, self._record
            )
            self._lives = Lives(*shared, self._changes, self._nursery, hooks)
            self._replicas = self._lives.by_id
            self._spreader = Spreader(*shared)
            for id, (label, role) in survivors.items():
                self._lives.adopt(id, label, role)
            if any(each.role.version not in self._course.revisions for each in self._replicas.values()):
                self._is_on_hold = True
                self._nursery.start_soon(self._hold_for_caller)
            self._nursery.start_soon(self._reconcile_on_timer)
            self._nursery.start_soon(self._keep_observing)
            self._nursery.start_soon(self._wake_for_timers)
            self._nursery.start_soon(self._spreader.run, self._announce_move, self._reconcile)
            yield

    async def roll(self, versions: Versions, is_judged: bool) -> Failure | None:
        """Move to `versions`, and store them. If that fails, or the call is cancelled, move back.

        If `is_judged`, a new version must also do as well with its requests as the old one.
        """
        # Until it is found, a replica that outlived the last head looks idle, and would be drained at once.
        await self._wait_for_survivors()
        course, now, self._is_on_hold = self._course, trio.current_time(), False
        old = course.stored.current.revision if course.stored else ""
        attempt = course.begin(versions, is_judged, self._head.requests.lately(self._name, old, now), now)
        subject, changes = _describe(versions), "; ".join(versions.differences)
        if changes:
            self._record(f"is rolling out {subject} ({changes})")
        is_stored = False
        try:
            self._reconcile()
            await self._wait_for_outcome(attempt)
            await trio.lowlevel.checkpoint_if_cancelled()
            if attempt.failure is None:
                attempt.is_accepted = True
                await self._store(versions)
                is_stored, self._lives.problem = True, None
        finally:
            if is_stored:
                if changes:
                    self._record(f"is serving {subject}")
            elif (failure := attempt.failure) is not None and failure.summary is not None:
                level: Level = "info" if failure.exit.cause == actors.Stopped() else "error"
                self._record(failure.summary, level, failure.exit)
            elif failure is None or failure.exit.cause == actors.Stopped():
                self._record(f"has called off {subject}")
            else:
                self._record(f"failed to roll out {subject}: {failure.exit.cause}", "error", failure.exit)
            course.end()
            self._reconcile()
        return attempt.failure

    async def switch(self, versions: Versions) -> None:
        """Store `versions` and make them the goal, without waiting to see whether they serve."""
        await self._store(versions)
        self._is_on_hold = False
        self._reconcile()

    async def wait_until_released(self) -> None:
        """Wait until an unfinished rollout has been taken up again, or its caller has had time to ask."""
        await self._changes.wait_until(lambda: not self._is_on_hold)

    async def wait_until_settled(self, after_failure: bool) -> None:
        """Wait for the replicas that the last rollout replaced, or for those that a failed one touched."""
        states, wanted = self._rollout.replicas, self._course.revisions
        leaving = [
            id
            for id, each in states.items()
            if each.state == "draining" and (after_failure or each.revision not in wanted)
        ]
        await self._changes.wait_until(lambda: states.keys().isdisjoint(leaving))
        if after_failure:
            await self._changes.wait_until(lambda: self._course.attempt or self._is_configured(wanted))

    @actors.idempotent
    async def wait_for_failing_canary(self) -> tuple[str, str]:
        """Return the canary's version, and the evidence that it is worse than the current one."""
        while (found := self._course.failing_canary) is None:
            await self._changes.wait_until(lambda: self._course.failing_canary)
        return found

    async def remove(self) -> None:
        """Remove the deployment from the store, and wait until every replica has drained."""
        await self._head.store.remove_deployment(self._name)
        self._course.store(None)
        self._is_on_hold = False
        self._reconcile()
        await self._changes.wait_until(lambda: not self._replicas)
        self._record("was removed")

    async def call_off(self, summary: str | None) -> bool:
        """Fail the rollout that is under way, and return whether there was one that could still fail."""
        was_open = self._course.fail(Failure(Exit(actors.Stopped()), summary))
        self._changes.notify()
        return was_open

    async def kill_instead_of_draining(self) -> None:
        """Kill the replicas that are draining, and from now on kill replicas instead of draining them."""
        self._lives.removal = actors.Killed()
        for id in [id for id, each in self._rollout.replicas.items() if each.state == "draining"]:
            await self._directory.request_end(id, self._lives.removal)

    async def watch(self, seen: str | None) -> Table:
        # With no version, the table could not say how to route, not even whether the deployment is keyed.
        await self._changes.wait_until(lambda: self._course.stored or not self._is_on_hold)
        if seen is not None:
            # Just after a restart of the head, a router knows more replicas than we do.
            await self._wait_for_survivors()
        await self._changes.wait_until(lambda: self._table.stamp != seen)
        return self._table

    async def report_queue(self, router: str, queued: int) -> None:
        self._course.report_queue(router, queued, trio.current_time())
        if queued and not self._replicas:
            self._observe_demand()

    async def status(self) -> DeploymentStatus:
        wanted, goal, attempt = self._course.wanted, self._course.goal(), self._course.attempt
        replicas = [
            ReplicaStatus(
                id=id,
                state=self._rollout.replicas[id].state,
                version=each.role.version,
                pid=each.location.pid if each.location else None,
                node=each.location.node if each.location else None,
                ongoing=each.health.latest.ongoing,
                is_answering=not each.health.latest.is_blocked,
            )
            for id, each in self._replicas.items()
        ]
        if wanted is None:
            return DeploymentStatus(self._name, "stopping", "", None, 0, replicas)
        spec, parts = wanted.current, [goal, *filter(None, [goal.canary])]
        serving = all(map(self._rollout.is_serving, parts))
        state: DeploymentState = "ready" if serving else "degraded"
        if attempt is not None and (attempt.versions.differences or not serving):
            state = "updating" if self._course.stored else "deploying"
        note = self._advice(spec) if serving else self._lives.problem
        if state == "ready" and (silence := explain_silence(self._name, replicas)):
            state, note = "degraded", silence
        route, count = spec.exposure.route if spec.exposure else None, sum(each.count for each in parts)
        status = DeploymentStatus(self._name, state, goal.revision, route, count, replicas, note)
        if spec.keyed:
            status = replace(status, backlog=BacklogStatus())
        if wanted.canary is None:
            return status
        return replace(status, canary_version=wanted.canary.revision, canary_share=wanted.share)

    def _record(self, news: str, level: Level = "info", exit: Exit | None = None) -> None:
        text = f"deployment {self._name} {news}"
        record_event("deployment", self._name, text, level=level, detail=exit.details if exit else "")

    def _advice(self, spec: DeploymentSpec) -> str | None:
        has_idle_queue = any(each.health.latest.queues_while_idle for each in self._replicas.values())
        if has_idle_queue and spec.concurrency == spec.batch_size == 1:
            return "requests queue because concurrency=1, while the handlers mostly wait; raise `concurrency`"
        return None

    async def _wait_for_survivors(self) -> None:
        if not self._lives.unlocated_survivors:
            return
        backlog_seconds = _SECONDS_TO_FIND_AN_ACTOR * await self._directory.count_actors()
        with trio.move_on_after(self._head.settings.node_timeout + backlog_seconds):
            await self._changes.wait_until(lambda: not self._lives.unlocated_survivors)
        self._lives.unlocated_survivors.clear()

    async def _hold_for_caller(self) -> None:
        await self._wait_for_survivors()
        with trio.move_on_after(self._head.settings.silence_timeout):
            await self.wait_until_released()
        self._is_on_hold = False
        self._reconcile()

    async def _store(self, versions: Versions) -> None:
        await finish_write(self._head.settings.head_timeout, self._head.store.put_deployment, versions)
        self._course.store(versions)

    async def _wait_for_outcome(self, attempt: Attempt) -> None:
        spec = attempt.versions.newest
        seconds = spec.program.start_timeout or self._head.settings.start_timeout

        def is_decided() -> bool:
            if attempt.failure is not None:
                return True
            return self._course.has_arrived(attempt) and self._is_configured(attempt.subjects)

        while not is_decided():
            if trio.current_time() >= attempt.progressed_at + seconds:
                if await self._may_be_building(spec) or is_decided():
                    attempt.progressed_at = trio.current_time()
                    continue
                problem = (
                    f"no replica became ready for {seconds:g} s; see `runtime status` for what it waits for"
                )
                if any(each.location and not each.config.is_settled for each in self._replicas.values()):
                    problem = f"reconfigure did not finish within start_timeout, which is {seconds:g} s"
                self._course.fail(Failure(Exit(actors.Crashed("TimeoutError", problem))))
            with trio.move_on_at(attempt.progressed_at + seconds):
                await self._changes.wait_until(is_decided)

    def _is_configured(self, revisions: frozenset[str]) -> bool:
        return all(each.config.is_settled for each in self._reachable() if each.role.version in revisions)

    def _reachable(self) -> list[Replica]:
        states = self._rollout.replicas
        return [
            each for id, each in self._replicas.items() if each.location and states[id].state != "draining"
        ]

    async def _may_be_building(self, spec: DeploymentSpec) -> bool:
        """Whether an environment may be building. The node times that, so `start_timeout` waits here."""
        starting = [id for id, each in self._replicas.items() if each.location is None]
        return spec.program.needs_build and await self._directory.is_any_placed(starting)

    def _reconcile(self) -> None:
        wanted, now = self._course.wanted, trio.current_time()
        steps = [] if self._is_on_hold else self._rollout.plan(self._course.goal(), now)
        self._course.assign_configs([(each.role.version, each.config) for each in self._reachable()])
        self._publish(wanted.current if wanted else None)
        for step in steps:
            if isinstance(step, Drain) and self._spreader.has_moved(step.id):
                self._rollout.moving = None
                self._nursery.start_soon(self._end_after_move, step.id, self._replicas[step.id])
            elif isinstance(step, Drain):
                self._nursery.start_soon(self._directory.request_end, step.id, self._lives.removal)
            else:
                for place in self._rollout.take_places(step.revision, step.count):
                    self._lives.start(self._course.spec_of(step.revision), place)
        self._timer.deadline = self._rollout.next_change(now)
        # A survivor counts as found only once it is in the table.
        states = self._rollout.replicas
        self._lives.unlocated_survivors = {
            id for id in self._lives.unlocated_survivors if states[id].ready_at == math.inf
        }
        self._reconciled.set()
        self._reconciled = trio.Event()
        self._spreader.note_change()
        self._changes.notify()

    def _reconcile_soon(self) -> None:
        """Reconciling looks at every replica, so news of many replicas that comes together shares one."""
        self._timer.cancel()

    async def _wait_reconciled(self) -> None:
        await self._reconciled.wait()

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
                self._course.split(),
                spec.keyed,
            )
        if table.keyed:
            draining = (id for id, each in self._rollout.replicas.items() if each.state == "draining")
            table = replace(table, draining=tuple(id for id in draining if not self._replicas[id].suspect))
        if table != self._table:
            self._table = replace(table, stamp=self._head.endpoint.actor_host.new_id())

    async def _reconcile_on_timer(self) -> None:
        while True:
            self._timer = trio.CancelScope()
            self._reconcile()
            self._observe_requests()  # A trial begins as soon as a new replica gets requests.
            await trio.sleep(len(self._replicas) // 100 * _PAUSE_FOR_100_REPLICAS_SECONDS)
            with self._timer:
                await trio.sleep(math.inf)

    async def _keep_observing(self) -> None:
        while True:
            await self._changes.wait_until(self._course.needs_samples)
            # Scaling down and the end of a trial must be on time, even if nothing else is happening.
            await (trio.sleep if self._course.is_changing_with_time() else tick)(CHECK_INTERVAL_SECONDS)
            self._observe_demand()
            self._observe_requests()

    def _announce_move(self, id: str, node: str) -> None:
        self._record(f"is moving {self._replicas[id].label} to node {node}, to spread its replicas")

    async def _end_after_move(self, id: str, replica: Replica) -> None:
        await self._spreader.wait_until_idle(id, replica.health)
        await self._directory.request_end(id, self._lives.removal)

    async def _wake_for_timers(self) -> None:
        """A keyed deployment that has scaled to zero has no replica to notice a timer or a post."""
        while True:
            await self._changes.wait_until(lambda: self._table.keyed and not self._replicas)
            seconds = None
            with suppress(StoreUnavailable):
                seconds = await self._head.key_store.seconds_until_due(self._name)
            if seconds is not None and seconds <= 0:
                await self.report_queue("timers", 1)
            with next_tick(self._head.settings.silence_timeout):
                await trio.sleep(math.inf if seconds is None or seconds <= 0 else seconds)

    def _observe_demand(self) -> None:
        before = self._course.goal()
        loads = [(each.role.version, each.health) for each in self._replicas.values()]
        self._course.observe_demand(loads, trio.current_time())
        if (after := self._course.goal()) != before:
            for what, old, new in ("", before, after), (" its canary", before.canary, after.canary):
                if old and new and old.count != new.count:
                    self._record(f"is scaling{what} from {old.count} to {new.count} replicas")
            self._reconcile()

    def _observe_requests(self) -> None:
        if self._course.rivals is not None:
            loads = [(each.role.version, each.health) for each in self._replicas.values()]
            self._course.judge(self._head.requests.totals(self._name), loads, trio.current_time())
            self._reconcile()


def _describe(versions: Versions) -> str:
    if versions.canary is None:
        return f"version {versions.current.revision}"
    return f"version {versions.canary.revision} as a canary with {show_share(versions.share)} of the traffic"
