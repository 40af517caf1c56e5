"""The life of one cluster actor: placing each incarnation, watching it, and deciding on the next."""

import logging
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

import trio

import actors
from actors import Cause, NodeLost, Stopped
from actors.wire import Chain, Endpoint, Location, Record, Service, backoff, wants_restart
from runtime._needs import Grant
from runtime._specs import ActorSpec, Assignment, Exit, worker_id
from runtime._waiting import first_of, persistently
from runtime.head._membership import Membership
from runtime.head._scheduler import Claimant, Refusal, Scheduler
from runtime.head._store import Store, StoredActor
from runtime.node._agent import AGENT, Agent

logger = logging.getLogger("runtime")

HEALTHY_AFTER_SECONDS = 10.0
"""An incarnation that runs this long ends its actor's run of consecutive failures."""


@dataclass(frozen=True)
class Colleagues:
    endpoint: Endpoint
    store: Store
    scheduler: Scheduler
    membership: Membership
    release_owner: Callable[[str, bool], Awaitable[None]]
    random: random.Random


class Entry(Record):
    def __init__(
        self, spec: ActorSpec, last_incarnation: int, colleagues: Colleagues, chain: Chain = ()
    ) -> None:
        super().__init__(spec.id, spec.label, spec.ancestors, last_incarnation)
        self.spec = spec
        self.grant: Grant | None = None
        self.has_run = False
        self.last_exit: Exit | None = None
        self.retired = False
        self.restart_wanted = False
        """For an actor with an outside supervisor."""
        self._with = colleagues
        self._chain = chain
        self._halting: Cause | None = None
        self._failures = 0
        self._running_since: float | None = None

    @classmethod
    def recover(cls, stored: StoredActor, colleagues: Colleagues) -> "Entry":
        entry = cls(stored.spec, stored.incarnation or stored.spec.last_incarnation, colleagues)
        entry.first_incarnation = stored.spec.last_incarnation + 1
        entry.grant, entry.alive, entry.has_run = stored.grant, stored.grant is not None, stored.has_run
        if entry.has_run and not entry.alive:
            # Its cause is not stored, but a supervisor may have yet to hear of this death.
            entry.deaths[entry.incarnation] = actors.ProcessExited()
        return entry

    @property
    def worker(self) -> str:
        return worker_id(self.id, self.incarnation)

    @property
    def claimant(self) -> Claimant:
        spec = self.spec
        # It has had a node before, so a restart waits for another.
        needs = replace(spec.needs, wait_for_node=True) if self.has_run else spec.needs
        return Claimant(
            self.label,
            needs,
            spec.replica.deployment if spec.replica else None,
            spec.console,
            spec.leased is not None,
        )

    def halt(self, cause: Cause) -> None:
        if self._halting is None or (isinstance(self._halting, Stopped) and not isinstance(cause, Stopped)):
            self._halting = cause
            self.changes.notify()

    async def keep(self, on_retired: Callable[["Entry"], None]) -> None:
        """Run incarnation after incarnation until there are to be no more."""
        store = self._with.store
        delay: float | None = 0.0
        while delay is not None and await self._wait_for_turn(delay):
            self.last_exit = await self._live()
            cause = self.last_exit.cause
            await self._with.release_owner(self.worker, isinstance(cause, Stopped))
            delay = self._delay_before_restart(cause)
            self.grant = None
            await (store.remove_actor(self.id) if delay is None else self._save())
            self.died(cause)
            if not isinstance(cause, Stopped):
                logger.warning("%s (incarnation %d) died: %s", self.label, self.incarnation, cause)
        if delay is not None:
            await store.remove_actor(self.id)
        self.end(self.last_death or actors.Killed())
        self.retired = True
        on_retired(self)

    async def _wait_for_turn(self, delay: float) -> bool:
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
            self.begin()
        return self.alive

    def _delay_before_restart(self, cause: Cause) -> float | None:
        restart = self.spec.restart
        if self.ending is not None or not self.has_run or not wants_restart(restart or "permanent", cause):
            return None
        if restart is None or isinstance(cause, NodeLost):
            return 0.0
        if (
            self._running_since is not None
            and trio.current_time() - self._running_since >= HEALTHY_AFTER_SECONDS
        ):
            self._failures = 0
        self._failures += 1
        return (
            backoff(self._failures - 1, self._with.random)
            if self._failures <= self.spec.max_restarts
            else None
        )

    async def _live(self) -> Exit:
        outcome = self.grant or await self._find_place()
        if isinstance(outcome, Grant):
            node = outcome.node
            outcome = await first_of(partial(self._run_on, node), partial(self._wait_lost, node))
        self.location = None
        await self._with.scheduler.release(self.worker)
        return outcome

    async def _find_place(self) -> Grant | Exit:
        scheduler = self._with.scheduler
        answer: Grant | Refusal | None = self.spec.leased
        if isinstance(answer, Grant):
            await scheduler.claim(self.worker, self.claimant, answer)
        else:
            reserve = partial(scheduler.reserve, self.worker, self.claimant)
            answer = await first_of(reserve, partial(self.changes.wait_until, lambda: self._halting))
        if isinstance(answer, Refusal):
            return Exit(actors.Crashed("Infeasible", answer.reason), infeasible=answer.reason)
        if answer is None:
            return Exit(self._halting or actors.Killed())
        self.grant = answer
        await self._save()
        return answer

    async def _wait_lost(self, node: str) -> Exit:
        await self._with.membership.wait_lost(node)
        return Exit(NodeLost(node))

    async def _run_on(self, node: str) -> Exit:
        address = await self._with.membership.wait_joined(node)
        if address is None:
            return Exit(NodeLost(node))
        agent = self._with.endpoint.service(Agent, Service(address, AGENT))
        assignment, self._chain = Assignment(self.spec, self.incarnation, self._chain, self.grant), ()
        async with actors.open_background() as nursery:
            nursery.start_soon(self._pass_on_halts, agent)
            # After a restart of the head this finds the worker that is already there.
            outcome = await persistently(agent.launch, assignment)
            if isinstance(outcome, Location):
                self._running_since = trio.current_time()
                if not self.has_run:
                    self.has_run = True
                    await self._save()
                self.started(outcome)
                outcome = await persistently(agent.wait_exit, self.worker)
        return outcome

    async def _pass_on_halts(self, agent: Agent) -> None:
        passed: Cause | None = None
        while True:
            await self.changes.wait_until(lambda: self._halting is not passed)  # noqa: B023
            passed = self._halting
            assert passed is not None
            await persistently(agent.halt, self.worker, passed)

    async def _save(self) -> None:
        await self._with.store.update_actor(
            self.id, self.spec.name, self.incarnation, self.grant, self.has_run
        )
