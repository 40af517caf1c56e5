"""The shards that this replica owns: following the deployment's table, claiming them and giving them up."""

from collections.abc import Callable, Collection
from contextlib import suppress

import trio

from actors import wire
from runtime.base._errors import StoreUnavailable
from runtime.base._waiting import persistently
from runtime.client.serving._shards import shard_owners
from runtime.client.session._session import ClusterSession
from runtime.model.keyed._records import Epochs, Release
from runtime.model.serving._spec import Table
from runtime.worker.keyed._batches import Batches

_CLAIM_PAUSE_SECONDS = 0.02
_TABLE_WAIT_SECONDS = 0.05
"""How long a call for another's shard waits, in case the caller has a newer table than this replica.

A replica that has no shards yet has probably just started, and waits ten times as long.
"""


class Shards:
    """`retire` ends the keys of some shards. If asked to, it holds and returns those that are in mid-turn."""

    def __init__(
        self,
        session: ClusterSession,
        deployment: str,
        id: str,
        batches: Batches,
        retire: Callable[[Collection[int], bool], dict[int, list[bytes]]],
        on_claim: Callable[[], None],
    ) -> None:
        self.epochs: Epochs = {}
        self.changes = wire.ChangeNotifier()
        self._session = session
        self._deployment = deployment
        self._id = id
        self._batches = batches
        self._retire = retire
        self._on_claim = on_claim
        self._assigned: dict[int, float] = {}
        """The shards that the table gives to this replica, and since when."""
        self._watch = trio.CancelScope()
        self._claim_error: StoreUnavailable | None = None
        self._has_left = False

    async def wait_for(self, shard: int) -> int | None:
        """Return the shard's epoch once it is claimed, or None if it is another replica's."""
        if shard not in self._assigned:
            with trio.move_on_after(_TABLE_WAIT_SECONDS if self._assigned else 10 * _TABLE_WAIT_SECONDS):
                await self.changes.wait_until(lambda: shard in self._assigned)
        earlier = self._claim_error
        await self.changes.wait_until(
            lambda: shard in self.epochs or shard not in self._assigned or self._claim_error is not earlier
        )
        if shard not in self.epochs and shard in self._assigned and self._claim_error is not None:
            raise StoreUnavailable(self._claim_error.reason)
        return self.epochs.get(shard)

    def note_lost(self, epochs: Epochs) -> None:
        """Drop shards that the store says are no longer ours, and ask the head whose they are now."""
        if lost := {shard for shard, epoch in epochs.items() if self.epochs.get(shard) == epoch}:
            for shard in lost:
                del self.epochs[shard], self._assigned[shard]
            self._retire(lost, False)
            self._watch.cancel()
            self.changes.notify()

    def leave(self) -> None:
        self._has_left = True
        self._apply(None)

    async def follow_table(self) -> None:
        while True:
            seen = ""  # Unlike with None, a head that has just started first waits to find every replica.
            with trio.CancelScope() as self._watch:
                while table := await persistently(self._session.controller.watch, self._deployment, seen):
                    if not self._watch.cancel_called and not self._has_left:
                        self._apply(table)
                    seen = table.stamp
                self._apply(None)
                await wire.tick(self._session.settings.silence_timeout)

    async def keep_claiming(self) -> None:
        while True:
            await self.changes.wait_until(self._unclaimed)
            # An owner that can hear the head gives a shard up at once, so one that takes this long cannot.
            overdue = trio.current_time() - self._session.settings.silence_timeout
            wanted = self._unclaimed()
            try:
                claimed = await self._batches.claim(
                    wanted, [s for s in wanted if self._assigned[s] <= overdue]
                )
            except StoreUnavailable as error:
                claimed, self._claim_error = {}, error
            self.epochs |= claimed
            self._release(claimed.keys() - self._assigned.keys())
            self.changes.notify()
            if claimed:
                self._on_claim()
            if len(claimed) < len(wanted):
                await trio.sleep(_CLAIM_PAUSE_SECONDS)

    async def wait_released(self) -> None:
        with suppress(StoreUnavailable):
            await self._batches.flush()

    def _unclaimed(self) -> list[int]:
        return [shard for shard in self._assigned if shard not in self.epochs]

    def _apply(self, table: Table | None) -> None:
        now = trio.current_time()
        if table is not None:
            living = (*(each.id for each in table.members), *table.draining)
            self._batches.living = [each for each in living if each != self._id]
        ours = (shard for shard, owner in enumerate(shard_owners(table)) if owner == self._id)
        self._assigned = {shard: self._assigned.get(shard, now) for shard in ours}
        self._release(self.epochs.keys() - self._assigned.keys())
        self.changes.notify()

    def _release(self, shards: set[int]) -> None:
        if shards:
            epochs = {shard: self.epochs.pop(shard) for shard in sorted(shards)}
            holds = self._retire(shards, True)
            for shard, epoch in epochs.items():
                self._batches.release(Release(shard, epoch, holds.get(shard, [])))
