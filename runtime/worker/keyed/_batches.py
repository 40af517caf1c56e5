"""A replica's traffic with the key store: one batch at a time, with all that has gathered since the last.

So many keys' turns share one write to disk, and a key's requests reach the store in order. A batch that fails
is sent again. A commit that may have arrived is sent until the store answers, even if its turn has given up,
because the key must not be read again before its outcome is settled.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import trio
from trio.lowlevel import Abort, Task

import actors
from actors import wire
from actors.basics import dataclass
from runtime.base._errors import StoreUnavailable
from runtime.base._settings import Settings
from runtime.model.keyed._records import (
    Batch,
    Commit,
    Epochs,
    Failure,
    Load,
    Loaded,
    Outcome,
    Poll,
    Polled,
    Release,
    Verdict,
)
from runtime.services._key_store import KeyStoreService

logger = logging.getLogger("runtime.serve")

T = TypeVar("T")

_BATCH_BYTES = 16 * 1024**2
_BATCH_ITEMS = 2048
_WORTH_A_BATCH = 16
_ITEM_OVERHEAD_BYTES = 256
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5


@dataclass(slots=True, eq=False)
class _Ticket(Generic[T]):
    item: T
    task: Task | None
    """The task that waits for the answer, until it has one."""
    size: int = 0
    may_have_arrived: bool = False
    answer: Any = None

    def settle(self, answer: object) -> None:
        if self.task is not None:
            self.answer = answer
            trio.lowlevel.reschedule(self.task)
            self.task = None


class Batches:
    """Its async methods cannot be cancelled. `run` ends each wait within twice `store_timeout`."""

    def __init__(
        self, deployment: str, owner: str, store: Callable[[], Awaitable[KeyStoreService]], settings: Settings
    ) -> None:
        self.living: list[str] = []
        self._deployment = deployment
        self._owner = owner
        self._store = store
        self._patience = settings.store_timeout
        self._message_bytes = settings.max_message_size
        self._commits: list[_Ticket[Commit]] = []
        self._loads: list[_Ticket[Load]] = []
        self._claims: list[_Ticket[tuple[list[int], list[int]]]] = []
        self._polls: list[_Ticket[Poll]] = []
        self._failures: list[Failure] = []
        self._releases: list[Release] = []
        self._unholds: list[bytes] = []
        self._changes = wire.ChangeNotifier()
        self._refusal: str | None = None
        """Why new requests fail at once, or each of a key's queued calls would wait in turn."""
        self._first_failure = self._last_failure = -math.inf
        self._logged: str | None = None

    def commit(self, commit: Commit, size: int = 0) -> Awaitable[Verdict]:
        """`size` is that of its state, results and arguments."""
        size += len(commit.key) + _ITEM_OVERHEAD_BYTES * (1 + len(commit.timers) + len(commit.posts))
        for post in commit.posts:
            size += len(post.key) + len(post.lane) + len(post.receiver or b"")
        if size > (limit := self._message_bytes * 3 // 4):
            # Its batch could never be sent, and every other key's commits would wait behind it.
            raise actors.EncodingError(
                f"this turn would store {size:,} bytes, and the limit is {limit:,}; store less, or raise "
                "max_message_size"
            )
        return self._ask(self._commits, commit, size)

    def load(self, load: Load) -> Awaitable[Loaded]:
        return self._ask(self._loads, load)

    def claim(self, claims: list[int], seizures: list[int]) -> Awaitable[Epochs]:
        return self._ask(self._claims, (claims, seizures))

    def poll(self, poll: Poll) -> Awaitable[Polled]:
        return self._ask(self._polls, poll)

    def note_failure(self, failure: Failure) -> None:
        self._failures.append(failure)
        self._changes.notify()

    def release(self, release: Release) -> None:
        self._releases.append(release)
        self._changes.notify()

    def unhold(self, key: bytes) -> None:
        self._unholds.append(key)
        self._changes.notify()

    async def flush(self) -> None:
        """Wait until the store has all that was noted so far."""
        await self.claim([], [])

    async def run(self) -> None:
        try:
            while True:
                await self._changes.wait_until(self._has_work)
                await self._send_until_answered()
                # The store can work on these while the turns that have just been woken send their replies.
                while len(self._commits) >= _WORTH_A_BATCH:
                    await self._send_until_answered()
                # Let the turns that have just been woken, and the calls that have just arrived, join in.
                await trio.lowlevel.checkpoint()
        finally:
            for ticket in self._commits:
                ticket.may_have_arrived = True
            self._give_up("its replica is ending")

    async def _ask(self, queue: list[_Ticket[T]], item: T, size: int = 0) -> Any:
        if self._refusal is not None:
            await trio.lowlevel.checkpoint()
            raise StoreUnavailable(self._refusal)
        queue.append(ticket := _Ticket(item, trio.lowlevel.current_task(), size))
        self._changes.notify()
        await trio.lowlevel.wait_task_rescheduled(lambda _: Abort.FAILED)
        if type(ticket.answer) is StoreUnavailable:
            raise ticket.answer
        return ticket.answer

    def _has_work(self) -> bool:
        waiting = self._commits or self._loads or self._claims or self._polls
        return bool(waiting or self._failures or self._releases or self._unholds)

    async def _send_until_answered(self) -> None:
        began, pause = trio.current_time(), _FIRST_PAUSE_SECONDS
        while (error := await self._attempt(batch := self._gather())) is not None:
            for ticket in self._commits[: len(batch.commits)]:
                ticket.may_have_arrived |= error.may_have_run
            # A full store still answers reads, so only a write, or a quiet spell, ends a run of failures.
            if began > self._last_failure + self._patience:
                self._first_failure = began
            self._last_failure = trio.current_time()
            if self._last_failure >= self._first_failure + self._patience:
                if error.reason != self._logged:
                    logger.warning("turns are failing, because %s", StoreUnavailable(error.reason))
                self._logged = error.reason
                self._give_up(error.reason)
            await trio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        self._refusal = None
        if any(each.receipts for each in batch.commits):
            self._last_failure, self._logged = -math.inf, None

    async def _attempt(self, batch: Batch) -> StoreUnavailable | None:
        claims, is_sent = self._claims[:1], False
        try:
            with trio.fail_after(self._patience), wire.unwrap_actor_errors():
                store, is_sent = await self._store(), True
                outcome = await store.exchange(batch)
        except StoreUnavailable as error:
            return error
        except trio.TooSlowError:
            return StoreUnavailable(f"it did not answer for {self._patience:g} s", is_sent)
        except actors.ActorError as error:
            return StoreUnavailable(str(error), is_sent and getattr(error, "may_have_run", True))
        self._hand_out(batch, outcome, len(claims))
        return None

    def _gather(self) -> Batch:
        batch, size = Batch(self._deployment, self._owner, self.living), 0
        for ticket in self._commits[:_BATCH_ITEMS]:
            if size and size + ticket.size > min(_BATCH_BYTES, self._message_bytes // 2):
                break
            batch.commits.append(ticket.item)
            size += ticket.size
        batch.failures = self._failures[:]
        # All the rest must see the outcome of every earlier commit.
        if not any(each.may_have_arrived for each in self._commits[len(batch.commits) :]):
            batch.releases, batch.unholds = self._releases[:], self._unholds[:]
            batch.loads = [each.item for each in self._loads[:_BATCH_ITEMS]]
        if self._claims:
            batch.claims, batch.seizures = self._claims[0].item
        if self._polls:
            batch.poll = self._polls[0].item
        return batch

    def _hand_out(self, batch: Batch, outcome: Outcome, claims: int) -> None:
        _settle(self._commits, outcome.verdicts)
        _settle(self._loads, outcome.loaded)
        _settle(self._claims, [outcome.claimed] * claims)
        _settle(self._polls, [] if batch.poll is None else [outcome.polled])
        del self._failures[: len(batch.failures)]
        del self._releases[: len(batch.releases)]
        del self._unholds[: len(batch.unholds)]

    def _give_up(self, reason: str) -> None:
        self._refusal = reason
        for ticket in self._commits:
            ticket.settle(StoreUnavailable(reason, ticket.may_have_arrived and bool(ticket.item.receipts)))
        self._commits[:] = [each for each in self._commits if each.may_have_arrived and each.item.receipts]
        queues: list[list[Any]] = [self._loads, self._claims, self._polls]
        for queue in queues:
            _settle(queue, [StoreUnavailable(reason) for _ in queue])


def _settle(queue: list[_Ticket[Any]], answers: list[Any]) -> None:
    for ticket, answer in zip(queue, answers, strict=False):
        ticket.settle(answer)
    del queue[: len(answers)]
