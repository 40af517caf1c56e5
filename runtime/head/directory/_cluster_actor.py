"""The life of one cluster actor: placing each incarnation, watching it, and deciding on the next."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import trio

import actors
from actors import Cause, NodeLost, Stopped
from actors.wire import ActorRecord, CallChain, Location, restart_backoff, wants_restart
from runtime.base._failure_count import FailureCount
from runtime.base._waiting import first_of, forward_changes, persistently
from runtime.head.directory._context import HeadContext, finish_write
from runtime.head.directory._reservation import Reservation, Use, slot_has_ended
from runtime.head.storage._events import record_event
from runtime.model._gangs import Slot
from runtime.model._needs import Grant, Needs
from runtime.model._specs import ActorSpec, Assignment, Exit, worker_id
from runtime.services._agent import AgentService, Superseded
from runtime.services._observing import Level
from runtime.services._scheduling import PlacementRequest, Refusal
from runtime.store._head_records import EndedActor, StoredActor, without_contents

logger = logging.getLogger("runtime")

_WRITE_SECONDS = 30.0
_LAST_RESORT_PAUSE_SECONDS = 2.0


class ClusterActor(ActorRecord):
    def __init__(
        self, spec: ActorSpec, last_incarnation: int, head: HeadContext, chain: CallChain = ()
    ) -> None:
        super().__init__(spec.id, spec.label, spec.ancestors, last_incarnation)
        self.spec = spec
        self.grant: Grant | None = None
        self.has_run = False
        self.last_exit: Exit | None = None
        self.retired = False
        self.restart_wanted = False
        """Whether a supervisor outside the head has asked for the next incarnation."""
        self.reservation: Reservation | None = None
        """The reservation that has the actor's slot, if any."""
        self._use: Use | None = None
        self._evicted_by: NodeLost | None = None
        self._head = head
        self._chain = chain
        self._halting: Cause | None = None
        self._failures = FailureCount()
        self._is_stored = False
        self._running_since: float | None = None

    @classmethod
    def recover(cls, stored: StoredActor, head: HeadContext) -> "ClusterActor":
        actor = cls(stored.spec, stored.incarnation or stored.spec.last_incarnation, head)
        actor.first_incarnation = stored.spec.last_incarnation + 1
        actor.grant, actor.alive, actor.has_run = stored.grant, stored.grant is not None, stored.has_run
        if actor.has_run and not actor.alive:
            # A supervisor may have yet to hear of this death.
            actor.deaths[actor.incarnation] = stored.death or actors.ProcessExited()
        elif actor.alive and stored.death is not None:
            actor.deaths[actor.incarnation - 1] = stored.death
        if stored.ending is not None:
            actor.end(stored.ending)
        actor._is_stored = True
        return actor

    @classmethod
    def from_ended(cls, ended: EndedActor, head: HeadContext) -> "ClusterActor":
        """Rebuild an actor that has ended, so that callers can still learn how it ended."""
        death = ended.exit.cause if ended.exit else None
        stored = StoredActor(ended.spec, ended.incarnation, None, ended.has_run, death, ended.ending)
        actor = cls.recover(stored, head)
        actor.last_exit, actor.retired = ended.exit, True
        return actor

    @property
    def worker(self) -> str:
        return worker_id(self.id, self.incarnation)

    @property
    def placement_request(self) -> PlacementRequest:
        spec = self.spec
        # An actor that has run before is feasible, so its restart waits for a node.
        needs = replace(spec.needs, wait_for_node=True) if self.has_run else spec.needs
        if spec.slot is not None:
            needs = Needs()  # The slot holds the resources.
        group = spec.replica.deployment if spec.replica else None
        return PlacementRequest(self.label, needs, group, spec.console, runs_tasks=spec.leased is not None)

    def move_in(self, reservation: Reservation) -> None:
        assert self.spec.slot is not None
        self.reservation = reservation
        if self.ending is None or reservation.tenant_of(self.spec.slot) is None:
            reservation.add_tenant(self.spec.slot, self)
        if self.grant is not None:
            self._use = Use(self.spec.slot, self._evict, self)
            reservation.resume(self._use)

    def halt(self, cause: Cause) -> None:
        if self._halting is None or (isinstance(self._halting, Stopped) and not isinstance(cause, Stopped)):
            self._halting = cause
            self.changes.notify()

    async def end_durably(self, cause: Cause) -> None:
        """Store the request and then call `end`. Use this if nobody would repeat it to the next head."""
        await self.changes.wait_until(lambda: self._is_stored or self.ending)
        if self.ending is None:
            await finish_write(_WRITE_SECONDS, self._head.store.end_actor, self.id, cause)
        self.end(cause)

    async def run(self, release_owner: Callable[[str, bool], Awaitable[None]]) -> None:
        """Run each incarnation in turn. After each, `release_owner` ends the actors that it owned."""
        if not self._is_stored:
            await self._add_to_store()
        delay: float | None = 0.0
        while delay is not None and await self._begin_when_due(delay):
            self.last_exit = await self._run_incarnation()
            cause = self.last_exit.cause
            await release_owner(self.worker, isinstance(cause, Stopped) or _is_drain(cause))
            delay = self._delay_before_restart(cause)
            self.grant = None
            await (self._remove_from_store(cause) if delay is None else self._save(cause))
            self.died(cause)
            if self.last_exit.was_cut and self.spec.replica is not None:
                self._record_cut(self.spec.replica.deployment)
            if not isinstance(cause, Stopped):
                self._record_death(self.last_exit, is_final=delay is None)
        if delay is not None:
            await self._remove_from_store(self.last_death or actors.Killed())
        self.end(self.last_death or actors.Killed())
        self.retired = True

    def _record_cut(self, deployment: str) -> None:
        text = (
            f"replica {self.label} outlasted its drain_timeout of {self.spec.program.grace:g} s, so the "
            "work that it still ran was cut"
        )
        record_event("deployment", deployment, text, level="warning")

    def _record_death(self, exit: Exit, *, is_final: bool) -> None:
        text = f"{self.label} (incarnation {self.incarnation}) {'ended' if _is_drain(exit.cause) else 'died'}"
        # These are not warnings, because a lost node has its own event and a kill was asked for.
        level: Level = "info" if isinstance(exit.cause, NodeLost | actors.Killed) else "warning"
        if is_final and self._failures.count > self.spec.max_restarts:
            level, text = "error", f"{text}, with no restarts left"
        subject = self.spec.replica.deployment if self.spec.replica else self.label
        has_log = not (exit.infeasible or exit.env_failure or isinstance(exit.cause, NodeLost))
        log = self.spec.id if has_log else ""
        record_event("actor", subject, f"{text}: {exit.cause}", level=level, detail=exit.details, log=log)

    async def _begin_when_due(self, delay: float) -> bool:
        """Begin the next incarnation when it is due, unless the actor is ended first."""
        if self.alive:
            return True
        if self.spec.restart is None and self.has_run:
            await self.changes.wait_until(lambda: self.ending or self.restart_wanted)
        elif delay:
            with trio.move_on_after(delay):
                await self.changes.wait_until(lambda: self.ending)
        if self.ending is None:
            self.restart_wanted, self._halting, self._running_since = False, None, None
            self._evicted_by = None
            self.begin()
        return self.alive

    def _delay_before_restart(self, cause: Cause) -> float | None:
        restart = self.spec.restart
        if self.ending is not None or not self.has_run or not wants_restart(restart or "permanent", cause):
            return None
        if restart is None or isinstance(cause, NodeLost):
            return 0.0
        seconds_run = 0.0 if self._running_since is None else trio.current_time() - self._running_since
        self._failures.add_death(seconds_run)
        delay = restart_backoff(self._failures.earlier, self._head.endpoint.actor_host.random)
        return delay if self._failures.count <= self.spec.max_restarts else None

    async def _run_incarnation(self) -> Exit:
        """A start that fails because of its node costs nothing: the same incarnation is placed again."""
        failed_on: set[str] = set()
        while True:
            exit, was_set_aside = await self._place_and_run()
            # A task's worker has the node of its lease, so its owner must ask for another.
            if exit.node_failure is None or self.grant is None or self.spec.leased is not None:
                return exit
            is_last_resort = was_set_aside and self.grant.node in failed_on
            if is_last_resort and not (self.has_run or self.spec.needs.wait_for_node):
                return exit
            failed_on.add(self.grant.node)
            self.grant = None
            with trio.move_on_after(_LAST_RESORT_PAUSE_SECONDS if is_last_resort else 0):
                await self.changes.wait_until(lambda: self._halting)
            if self._halting is not None:
                return Exit(self.ending or self._evicted_by or self._halting)

    async def _place_and_run(self) -> tuple[Exit, bool]:
        """Also return whether the start failed on a node that was already set aside."""
        was_set_aside = False
        is_adopted = self.grant is not None
        outcome = self.grant or await self._find_place()
        if isinstance(outcome, Grant):
            node = outcome.node
            run = partial(self._run_on, node, is_adopted=is_adopted)
            outcome = await first_of(run, partial(self._wait_lost, node))
            if isinstance(outcome.cause, NodeLost) and await self._head.membership.is_lost(node):
                await self._head.store.add_loss(self.spec.name or self.id, node)
            if outcome.node_failure is not None:
                was_set_aside = await self._head.membership.report_failed_start(node, outcome.node_failure)
                # The next head must not claim what is about to be released.
                grant, self.grant = self.grant, None
                await self._save()
                self.grant = grant
        self.location = None
        await self._head.scheduler.release(self.worker)
        if self.reservation is not None and self._use is not None:
            self.reservation.leave(self._use)
        if self._evicted_by is not None and self.ending is None and outcome.cause == Stopped("supervisor"):
            outcome = replace(outcome, cause=self._evicted_by)
        return outcome, was_set_aside

    def _evict(self, cause: NodeLost) -> None:
        """Stop this incarnation as a drain would: gracefully, and at no cost to the restart budget."""
        self._evicted_by = cause
        self.halt(Stopped("supervisor"))

    async def _enter_slot(self, slot: Slot) -> Grant | Refusal | None:
        if self.reservation is None:
            return slot_has_ended(slot)
        self._use = Use(slot, self._evict, self)
        enter = partial(self.reservation.enter, self._use)
        answer: Grant | Refusal | None = await first_of(
            enter, partial(self.changes.wait_until, lambda: self._halting)
        )
        return answer

    async def _find_place(self) -> Grant | Exit:
        scheduler = self._head.scheduler
        answer: Grant | Refusal | None = self.spec.leased
        if self.spec.slot is not None:
            answer = await self._enter_slot(self.spec.slot)
        if isinstance(answer, Grant):
            await scheduler.claim(self.worker, self.placement_request, answer)
        elif self.spec.slot is None:
            answer = await first_of(self._reserve, partial(self.changes.wait_until, lambda: self._halting))
        if isinstance(answer, Refusal):
            return Exit(actors.Crashed("Infeasible", answer.reason), infeasible=answer.reason)
        if answer is None:
            return Exit(self._halting or actors.Killed())
        self.grant = answer
        await self._save()
        return answer

    async def _reserve(self) -> Grant | Refusal:
        """A dead agent is still a member for a moment, and a first start that was sent there would fail."""
        while True:
            answer = await self._head.scheduler.reserve(self.worker, self.placement_request)
            if isinstance(answer, Refusal) or await self._head.membership.wait_connected(answer.node):
                return answer
            await self._head.scheduler.release(self.worker)

    async def _wait_lost(self, node: str) -> Exit:
        return Exit(await self._head.membership.wait_lost(node))

    async def _run_on(self, node: str, *, is_adopted: bool) -> Exit:
        address = await self._head.membership.wait_joined(node)
        if address is None:
            return Exit(NodeLost(node))
        agent = AgentService.at(self._head.endpoint, address)
        key = self.spec.name or self.id
        lost_nodes = await self._head.store.read_losses(key) if self.incarnation > 1 else []
        assignment = Assignment(self.spec, self.incarnation, self._chain, self.grant, tuple(lost_nodes))
        self._chain = ()
        async with actors.open_background() as nursery:
            halt = partial(self._send_halt, agent)
            nursery.start_soon(forward_changes, self.changes, lambda: self._halting, halt)
            # After a restart of the head this finds the worker that is already there.
            outcome: Location | Exit = await self._command(agent.launch, assignment)
            if isinstance(outcome, Location):
                self._running_since = trio.current_time()
                if not self.has_run:
                    self.has_run = True
                    await self._save()
                self.started(outcome)
                if self.deaths and not is_adopted:
                    text = f"{self.label} has restarted, as incarnation {self.incarnation}, on node {node}"
                    record_event("actor", self.label, text)
                outcome = await persistently(agent.wait_exit, self.worker)
        return outcome

    async def _send_halt(self, agent: AgentService, cause: Cause) -> None:
        # The next head would take the worker's exit for a crash, unless it knows that the actor has ended.
        if self.ending is not None and self.spec.restart and wants_restart(self.spec.restart, cause):
            with suppress(actors.RemoteError):  # A full store must not keep it running.
                await self._head.store.end_actor(self.id, self.ending)
        await self._command(agent.halt, self.worker, cause)

    async def _command(self, command: Callable[..., Awaitable[Any]], *args: object) -> Any:
        try:
            return await persistently(partial(command, *args, self._head.epoch))
        except Superseded as refusal:
            # The later head decides what happens to the actor.
            logger.error("stop this head, as another has taken over: %s", refusal)
            await trio.sleep_forever()

    async def _add_to_store(self) -> None:
        try:
            await self._head.store.add_actor(self.spec)
        except actors.RemoteError as error:
            self.end(actors.Crashed(error.type_name, f"the head could not store it: {error}"))
        else:
            self._is_stored = True
            self.changes.notify()

    async def _save(self, death: Cause | None = None) -> None:
        await self._head.store.update_actor(
            self.id, self.spec.name, self.incarnation, self.grant, self.has_run, death or self.last_death
        )

    async def _remove_from_store(self, cause: Cause) -> None:
        self.spec = without_contents(self.spec)
        if self._is_stored:
            exit = self.last_exit and replace(self.last_exit, error=None, stderr="")
            ended = EndedActor(self.spec, self.incarnation, self.has_run, self.ending or cause, exit)
            await self._head.store.remove_actor(ended)


def _is_drain(cause: Cause) -> bool:
    return isinstance(cause, NodeLost) and cause.drained
