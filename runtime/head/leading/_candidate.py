"""The life of a head that shares its store with others: it stands by, leads for a term, and stands by again.

A leader counts its lease from when it *sent* the last renewal that succeeded, and steps down a little before
the database would let another head take it. So two heads do not lead at once while their clocks run. Safety
does not rest on that: the store and the nodes refuse an earlier epoch.

A term ends as if its head had crashed. The tree is cancelled and the endpoint closes, so every other process
treats a takeover as it treats a restart of the head.
"""

import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Protocol, TypeVar

import trio

import actors
from actors.wire import ChangeNotifier, Endpoint, GroupView, open_nursery
from runtime.base._errors import StoreUnavailable
from runtime.base._settings import ConfigError
from runtime.base._tls import is_secure
from runtime.base._waiting import first_of
from runtime.head.leading._conflicts import find_conflict
from runtime.head.storage._events import record_event
from runtime.services._base import open_unlimited_supervisor, start_service
from runtime.services._election import ElectionService
from runtime.store import _lease
from runtime.store._lease import HeadRecord, Lease, Outlook
from runtime.store._sql import Purpose, Transaction

logger = logging.getLogger("runtime")

T = TypeVar("T")

_RENEWALS_PER_LEASE = 6
_POLL_SECONDS = 0.1
_FAREWELL_SECONDS = 1.0


class Transact(Protocol):
    async def __call__(self, purpose: Purpose, work: Callable[[Transaction], T]) -> T:
        """Run one transaction on the lease's database. Raises `StoreUnavailable`."""


Listen = Callable[[], AbstractAsyncContextManager[Endpoint]]
"""Opens an endpoint at the head's address. Each term has its own."""
Lead = Callable[[Endpoint, int], AbstractAsyncContextManager[object]]
"""Runs the head's tree for an epoch."""


class Candidate:
    def __init__(self, own: HeadRecord, transact: Transact, lease_seconds: float) -> None:
        self.epoch = 0
        """Above zero while this head leads."""
        self.heads = [own]
        """The heads that are running, with the leader first."""
        self.urls = [own.url]
        """Where other processes should look for a leader."""
        self.is_settled = False
        """Whether this head has yet led, or stood by for another."""
        self.changes = ChangeNotifier()
        self._own = own
        self._transact = transact
        self._lease_seconds = lease_seconds
        self._renewal_seconds = lease_seconds / _RENEWALS_PER_LEASE
        self._term = trio.CancelScope()
        self._epoch_handed_over: int | None = None
        self._is_leaving = False
        self._is_vacant = False
        """Whether no head leads, and one is about to."""
        self._is_new = True
        self._cluster = ""
        self._outage = ""
        """What has kept this head from the lease's database, since it last led or stood by for a leader."""
        self._is_finishing = False
        self._trouble = ""

    @asynccontextmanager
    async def running(self, listen: Listen, lead: Lead) -> AsyncIterator[None]:
        """Take part for the length of the block. Raises `ConfigError` if the other heads are not ours."""
        async with open_nursery() as nursery:
            nursery.start_soon(self._run, listen, lead)
            yield
            self._is_finishing = True
            # The last head stops its tree in order, because no successor is waiting.
            if len(self.heads) > 1:
                self._term.cancel()
            self.changes.notify()

    def other_leader(self) -> str:
        return "" if self.heads[0] == self._own else self.heads[0].url

    def other_dashboards(self) -> list[str]:
        return [each.dashboard for each in self.heads if each.id != self._own.id]

    async def stays_until_the_end(self) -> bool:
        """If all the heads are stopped at once, none wants the lease, so one of them takes it in the end."""
        self._is_leaving = True
        await self.hand_over()
        with trio.move_on_after(2 * self._lease_seconds):
            await self.changes.wait_until(lambda: not self._is_vacant)
        return bool(self.epoch) and not self._is_vacant

    async def _run(self, listen: Listen, lead: Lead) -> None:
        try:
            while not self._is_finishing:
                async with listen() as self._endpoint, open_unlimited_supervisor() as supervisor:
                    self._stand_by_because("is asking who leads", logging.INFO)
                    await start_service(supervisor, self._endpoint, Election, self)
                    wait_finishing = partial(self.changes.wait_until, lambda: self._is_finishing)
                    if (won := await first_of(self._stand_by, wait_finishing)) is not None:
                        await self._lead(lead, *won)
        finally:
            with trio.move_on_after(_FAREWELL_SECONDS, shield=True), suppress(StoreUnavailable):
                await self._transact("write", partial(_lease.sign_out, head=self._own))

    async def hand_over(self) -> bool:
        """Step down if a standby answers. Return whether this head has stopped leading."""
        if (epoch := self.epoch) and not await self._has_standby() and self.epoch == epoch:
            return False
        if self.epoch:
            self._epoch_handed_over, self._is_vacant = self.epoch, True
            self._term.cancel()
        return True

    async def _has_standby(self) -> bool:
        async def greet(url: str) -> None:
            with suppress(actors.ActorError):
                if (view := (await self._endpoint.greet(url)).group) is not None and view.why_standing_by:
                    answered.set()

        answered = trio.Event()
        standbys = [each.url for each in self.heads if each.id != self._own.id]
        with trio.move_on_after(self._lease_seconds / 2 if standbys else 0):
            async with actors.open_background() as nursery:
                for url in standbys:
                    nursery.start_soon(greet, url)
                await answered.wait()
        return answered.is_set()

    async def _stand_by(self) -> tuple[int, float, Lease]:
        """Wait for the lease. Return the epoch, when the lease was asked for, and the lease before it."""
        own, seconds = self._own, self._lease_seconds
        next_sign_in, conflict_since, free_since = -math.inf, math.inf, math.inf
        may_be_blocked = True
        while True:
            began = trio.current_time()
            try:
                with trio.fail_after(seconds):
                    if may_be_blocked:
                        await self._transact("write", _lease.free_locks)
                    if self._is_new:
                        await self._transact("write", partial(_lease.arrive, head=own))
                        self._is_new = False
                    outlook = await self._transact("read", _lease.look)
                    is_free = outlook.lease.has_expired or outlook.lease.holder == own.id
                    free_since = min(free_since, began) if is_free else math.inf
                    self._set_vacant(is_free)
                    if conflict := find_conflict(own, outlook.heads):
                        # The record of a head that was killed lasts for one lease more.
                        conflict_since = min(conflict_since, began)
                        if began - conflict_since > seconds and not self.is_settled:
                            raise ConfigError(conflict)
                        self._stand_by_because(f"cannot lead: {conflict}")
                    elif began >= free_since + self._seconds_to_wait_for_others(outlook.lease):
                        asked = trio.current_time()
                        take = partial(_lease.take, head=own, seconds=seconds)
                        if epoch := await self._transact("write", take):
                            self._note_heads(outlook, own.id)
                            return epoch, asked, outlook.lease
                    else:
                        conflict_since = math.inf
                        if began >= next_sign_in:
                            await self._transact("write", self._show_presence)
                            next_sign_in = began + self._renewal_seconds
                        self._note_standing_by(outlook)
                may_be_blocked = False
            except (StoreUnavailable, trio.TooSlowError) as error:
                may_be_blocked, free_since = True, math.inf
                self._set_vacant(False)
                self._outage = f"had no answer from the store's database in {seconds:g} s"
                if isinstance(error, StoreUnavailable):
                    self._outage = f"cannot use {error.reason}"
                self._stand_by_because(self._outage)
            await trio.sleep(_POLL_SECONDS)

    def _seconds_to_wait_for_others(self, lease: Lease) -> float:
        return self._lease_seconds if self._is_leaving or lease.epoch == self._epoch_handed_over else 0.0

    def _set_vacant(self, is_vacant: bool) -> None:
        if is_vacant != self._is_vacant:
            self._is_vacant = is_vacant
            self.changes.notify()

    def _show_presence(self, transaction: Transaction) -> None:
        if self._is_leaving:
            _lease.sign_out(transaction, self._own)
        else:
            _lease.sign_in(transaction, self._own, self._lease_seconds)

    def _note_standing_by(self, outlook: Outlook) -> None:
        lease = outlook.lease
        self._note_heads(outlook, lease.holder)
        self._outage = self._outage if lease.has_expired else ""
        self._stand_by_because(
            "stands by" if lease.has_expired else f"stands by for {lease.url}", logging.INFO
        )
        self._settle()

    def _stand_by_because(self, reason: str, level: int = logging.WARNING) -> None:
        self._endpoint.leaders.adopt(GroupView(self._cluster, tuple(self.urls)))
        self._endpoint.leaders.stand_by(reason)
        if reason != self._trouble:
            self._trouble = reason
            logger.log(level, "this head %s", reason)

    def _note_heads(self, outlook: Outlook, leader: str) -> None:
        heads = [self._own, *(each for each in outlook.heads if each.id != self._own.id)]
        heads.sort(key=lambda each: (each.id != leader, each.url))
        # The cluster may have turned TLS on or off since a head left.
        absent = [each for each in outlook.absent if is_secure(each) == is_secure(self._own.url)]
        urls = list(dict.fromkeys([*(each.url for each in heads), *absent]))
        self._cluster = self._endpoint.leaders.group_id = outlook.lease.cluster
        if (heads, urls) != (self.heads, self.urls):
            self.heads, self.urls = heads, urls
            self._endpoint.leaders.set_members(urls)
            self.changes.notify()

    def _settle(self) -> None:
        if not self.is_settled:
            self.is_settled = True
            self.changes.notify()

    async def _lead(self, lead: Lead, epoch: int, asked: float, earlier: Lease) -> None:
        self._term = trio.CancelScope(deadline=self._deadline_from(asked))
        self.epoch, self._trouble = epoch, ""
        self._set_vacant(False)
        self._endpoint.leaders.lead(epoch)

        async def renew_until_the_term_ends() -> None:
            with self._term:
                await self._keep_renewing(epoch)
            # Otherwise callers would be told of the errors that our actors get as the others are cancelled.
            self._endpoint.stop_serving()
            nursery.cancel_scope.cancel()

        try:
            async with actors.open_background() as nursery:
                nursery.start_soon(renew_until_the_term_ends)
                async with lead(self._endpoint, epoch):
                    self._record_takeover(earlier)
                    self._settle()
                    await self._record_standbys()
        finally:
            self.epoch = 0
            self._endpoint.leaders.stand_by("has stepped down")
        if trio.current_time() >= self._term.deadline:
            logger.error("this head has stepped down, as it could not renew its lease in time")
        else:
            with trio.move_on_after(_FAREWELL_SECONDS), suppress(StoreUnavailable):
                await self._transact("write", partial(_lease.release, head=self._own))

    def _deadline_from(self, asked: float) -> float:
        return asked + self._lease_seconds - self._renewal_seconds

    async def _keep_renewing(self, epoch: int) -> None:
        renew = partial(_lease.renew, head=self._own, epoch=epoch, seconds=self._lease_seconds)
        pause = self._renewal_seconds
        while True:
            await trio.sleep(pause)
            asked = trio.current_time()
            try:
                outlook = await self._transact("write", renew)
            except StoreUnavailable as error:
                if pause != _POLL_SECONDS:
                    logger.warning("cannot renew the lease: %s", error.reason)
                pause = _POLL_SECONDS
                continue
            if outlook.lease.epoch != epoch:
                logger.error("this head is stepping down, as %s has taken over", outlook.lease.url)
                return
            self._term.deadline, pause = self._deadline_from(asked), self._renewal_seconds
            self._note_heads(outlook, self._own.id)

    def _record_takeover(self, earlier: Lease) -> None:
        if outage := self._outage:
            self._outage = ""
            text = f"no head has led for a while; the last word from {self._own.url} was that it {outage}"
            record_event("head", "head", text, level="warning")
        if earlier.url not in ("", self._own.url):
            record_event("head", "head", f"the head at {self._own.url} has taken over from {earlier.url}")

    async def _record_standbys(self) -> None:
        """Record an event as each standby comes or goes, until this head is told to finish."""
        known: list[HeadRecord] = []
        while not self._is_finishing:
            before, known = {each.url for each in known}, self.heads[1:]
            for url in sorted((now := {each.url for each in known}) - before):
                record_event("head", "head", f"the head at {url} is standing by")
            for url in sorted(before - now):
                record_event("head", "head", f"the standby head at {url} is gone", level="warning")
            await self.changes.wait_until(lambda: self._is_finishing or self.heads[1:] != known)  # noqa: B023


class Election(ElectionService, concurrency=100, grace=0):
    def __init__(self, candidate: Candidate) -> None:
        self._candidate = candidate

    async def hand_over(self, epoch: int) -> bool:
        return self._candidate.epoch != epoch or await self._candidate.hand_over()

    async def standbys(self) -> list[str]:
        return [each.url for each in self._candidate.heads[1:]]
