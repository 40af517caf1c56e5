"""A task lends its CPU back while it waits on the cluster, so that what it waits for can run."""

from contextlib import AbstractContextManager
from functools import partial

from actors import SpawnFailed
from actors.wire import ChangeNotifier
from runtime.base._waiting import first_of, persistently
from runtime.model._gangs import Slot
from runtime.services._scheduling import SchedulerService


class Lender:
    def __init__(self, scheduler: SchedulerService) -> None:
        self.lease: str | None = None
        """The id of this worker's task lease, or None if this process does not run tasks."""
        self.slot: Slot | None = None
        """The reserved slot that the lease is for, if any. Its resources are never lent."""
        self._scheduler = scheduler
        self._waits = 0
        self._changes = ChangeNotifier()

    def refuse_own_slot(self, slot: Slot | None) -> None:
        if slot is not None and slot == self.slot:
            raise SpawnFailed(
                f"this task is using {slot}, so work that it starts there would wait for it for ever; "
                "use another slot, or call the function directly"
            )

    def waiting(self) -> AbstractContextManager[None]:
        return self  # `@contextmanager` would cost each task several times as much.

    def begin_wait(self) -> None:
        self._waits += 1
        if self.lease is not None:
            self._changes.notify()

    def end_wait(self, *_: object) -> None:
        self._waits -= 1
        if self.lease is not None:
            self._changes.notify()

    __enter__, __exit__ = begin_wait, end_wait

    async def run(self) -> None:
        while True:
            await self._changes.wait_until(lambda: self._waits and self.lease)
            lease = str(self.lease)
            await first_of(
                partial(persistently, self._scheduler.lend, lease),
                partial(self._changes.wait_until, lambda: not self._waits or self.lease != lease),  # noqa: B023
            )
