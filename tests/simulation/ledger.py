"""The workload's keyed actor. Each turn adds an entry to its key's log, so a log is the order of turns."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import trio

import actors
import runtime
from runtime.client.session._session import current_session
from tests.simulation.history import MEMORY, Early, Plan, Ran, digest_of, record

NAME = "ledger"
KEYS = ("ann", "bob", "cy", "di")
REFUSAL = "asked to fail"

View = tuple[int, int]
"""The length of a log, and a digest of the whole state."""


@dataclass
class Book:
    log: list[str] = field(default_factory=list)
    finished: int = 0
    """How many turns reached their end. It differs from the log's length if part of a turn was kept."""
    balance: int = 0


def now(journal: str) -> float:
    """The store's time."""
    return trio.current_time() if journal == MEMORY else time.time()


class Ledger(actors.Actor, keyed=True, grace=0.5):
    state: Book

    def __init__(self, journal: str, version: str) -> None:
        self.journal = journal

    async def write(self, op: str | None, entry: str, plan: Plan) -> View:
        """`op` is None if the call has an idempotency key, as a repeat must have the same arguments."""
        if op is not None:
            record(self.journal, Ran(op, current_session().owner))
        before = self._view()
        self.state.log.append(entry)
        self._arrange(entry, plan)
        await trio.sleep(plan.seconds)
        if plan.fails:
            raise ValueError(f"{REFUSAL} at {before[0]} {before[1]}")
        self.state.finished += 1
        return self._view()

    @actors.idempotent
    async def write_again(self, op: str | None, entry: str, plan: Plan) -> View:
        """It is safe to run again only because a turn that did not commit leaves nothing."""
        return await self.write(op, entry, plan)

    @actors.stream
    async def write_slowly(self, op: str | None, entry: str, plan: Plan) -> AsyncIterator[View]:
        yield await self.write(op, entry, plan)
        await trio.sleep(plan.seconds)

    async def peek(self) -> View:
        return self._view()

    @actors.readonly
    async def read(self) -> View:
        return self._view()

    @actors.readonly
    @actors.stream
    async def watch(self) -> AsyncIterator[View]:
        async for _ in actors.commits():
            yield self._view()

    async def receive(self, entry: str, amount: int, seconds: float, fails_until: float) -> None:
        self.state.log.append(entry)
        self.state.balance += amount
        await trio.sleep(seconds)
        if now(self.journal) < fails_until:
            raise ValueError(REFUSAL)
        self.state.finished += 1

    async def _ring(self, entry: str, due: float, seconds: float, fails_until: float) -> None:
        if (early := due - now(self.journal)) > 1e-6:
            record(self.journal, Early(entry, early))
        await self.receive(entry, 0, seconds, fails_until)

    def _arrange(self, entry: str, plan: Plan) -> None:
        time, seconds = now(self.journal), min(plan.seconds, 1)
        for number, (key, amount) in enumerate(plan.payments):
            self.state.balance -= amount
            receiver = runtime.with_key(actors.current(self), key)
            fails_until = 0 if number else time + plan.trouble
            actors.post(receiver.receive, f"{entry} payment {number}", amount, seconds, fails_until)
        for name, delay in plan.timers.items():
            if delay is None:
                actors.cancel_timer(name)
            else:
                arguments = f"{entry} timer {name}", time + delay, seconds, time + plan.trouble
                actors.set_timer(name, delay, self._ring, *arguments)

    def _view(self) -> View:
        return len(self.state.log), digest_of(self.state.log, self.state.finished)


class SlowLedger(Ledger):
    """Its keys take time to start and to end."""

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        await trio.sleep(0.02)
        yield
        await trio.sleep(0.02)
