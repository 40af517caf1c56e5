"""A queue of tasks that share code, environment and needs, and the leased workers that run them.

A caller of `run` waits here in its own Trio task, and a `map` queues each of its items.
The `Dispatcher` actor finds the workers.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import trio

import actors
from actors import wire
from runtime.base._waiting import Waiter, Waiting, WaitQueue

_MAX_SENT_AHEAD = 32
_QUICK_TASK_SECONDS = 0.01


class Slot:
    """A worker that the queue may use for the length of one task lease."""

    def __init__(self, channel: wire.CallChannel, queue: "TaskQueue") -> None:
        self.channel = channel
        self.depth = 1
        """How many tasks the worker may hold. Quick tasks are sent ahead, to hide the round trip."""
        self.promised = 0
        self.last_active = trio.current_time()
        self.changes = wire.ChangeNotifier()
        self._queue = queue
        channel.on_end = self._note_end
        channel.on_give_up = self._refill

    @property
    def load(self) -> int:
        return self.channel.busy + self.channel.waiting + self.promised

    def note_replies(self, count: int, *, was_recalled: bool) -> None:
        if count or was_recalled:
            now = trio.current_time()
            was_quick = now - self.last_active < count * _QUICK_TASK_SECONDS and not was_recalled
            self.depth = min(self.depth + count, _MAX_SENT_AHEAD) if was_quick else 1
            self.last_active = now

    def release(self, count: int) -> None:
        """Give back places that were `promised`."""
        self.promised -= count
        # Waiting for half of the places makes batches larger. Otherwise small ones only beget small ones.
        if self.load <= self.depth // 2 or not self.promised:
            self._refill()

    def _note_end(self, sent: wire.OutgoingCall) -> None:
        if sent.kind == wire.CALL_REQUEST or not sent.wanted:  # A batch notes its own replies.
            self.note_replies(1, was_recalled=type(sent.error) is actors.Overloaded)
            self._refill()

    def _refill(self) -> None:
        self._queue.fill(self)
        if not self.load:
            self.changes.notify()


class TaskQueue(wire.CallTarget):
    """The queue needs no limit of its own, because a `run` blocks its caller and a `map` has a limit."""

    def __init__(self, endpoint: wire.Endpoint, label: str) -> None:
        super().__init__(endpoint, endpoint.actor_host.new_id(), label)
        self.waiters: WaitQueue[Waiting[Slot]] = WaitQueue()
        self.slots: dict[wire.CallChannel, Slot] = {}
        self.changes = wire.ChangeNotifier()
        """Notified when a backlog forms or clears."""
        self.is_retired = False
        """Set once it has been idle for so long that its dispatcher has ended."""
        self._endpoint = endpoint
        self._idle: dict[Slot, None] = {}
        self._is_holding = False
        self._numbered = 0

    def ready(self) -> wire.CallChannel | None:
        slot = None if self.waiters else self._take_idle()
        return None if slot is None else slot.channel

    async def choose(self, attempts: wire.CallAttempts) -> wire.CallChannel:
        waiter: Waiter[Slot] = Waiter(trio.Event())
        self.enqueue(waiter, is_retry=attempts.count > 0)
        try:
            slot = await waiter.wait()
        except BaseException:
            self.withdraw(waiter)
            raise
        slot.promised -= 1
        return slot.channel

    def enqueue(self, waiter: Waiting[Slot], *, is_retry: bool) -> None:
        if self._endpoint.closed:
            waiter.error = actors.ActorUnreachable(self.label, False, wire.ENDPOINT_CLOSED)
            waiter.wake()
            return
        self.waiters.add(waiter, is_retry=is_retry)
        if len(self.waiters) == 1 and not self._is_holding:
            self._offer_to_slots()
        if self.waiters:
            self.changes.notify()

    def withdraw(self, waiter: Waiting[Slot]) -> None:
        self.waiters.pop(waiter, None)
        if waiter.place is not None:
            waiter.place.release(1)
        if not self.waiters:
            self.changes.notify()

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Give out no place until the block ends, so that tasks can be put back in any order."""
        self._is_holding = True
        try:
            yield
        finally:
            self._is_holding = False
            for slot in sorted(self.slots.values(), key=lambda each: each.load) if self.waiters else ():
                self.fill(slot)

    def number_tasks(self, count: int) -> int:
        """Return the first of `count` numbers that are higher than any before."""
        self._numbered += count
        return self._numbered - count + 1

    def failed(self, channel: wire.CallChannel, error: actors.ActorError) -> bool:
        return True

    def describe(self, class_name: str, scope: wire.CallScope) -> NoReturn:
        raise actors.EncodingError("a queue of tasks cannot be sent")

    def add(self, slot: Slot) -> None:
        self.slots[slot.channel] = slot
        self.fill(slot)

    def remove(self, slot: Slot) -> None:
        self.slots.pop(slot.channel, None)
        self._idle.pop(slot, None)

    def fill(self, slot: Slot) -> None:
        if slot.channel not in self.slots or not slot.channel.usable:
            self.remove(slot)
            slot.changes.notify()
            return
        while self.waiters and slot.load < slot.depth:
            waiter, _ = self.waiters.popitem(last=False)
            self._idle.pop(slot, None)
            slot.promised += 1
            waiter.place = slot
            waiter.wake()
            if not self.waiters:
                self.changes.notify()
        if not slot.load:
            self._idle[slot] = None

    def fail_waiters(self, make_error: Callable[[], actors.ActorError]) -> None:
        self.waiters.fail(make_error)
        self.changes.notify()

    def _take_idle(self) -> Slot | None:
        while self._idle:
            slot, _ = self._idle.popitem()
            if slot.channel.usable:
                slot.last_active = trio.current_time()
                return slot
        return None

    def _offer_to_slots(self) -> None:
        slots = self.slots.values()
        slot = self._take_idle() or min(slots, key=lambda each: each.load - each.depth, default=None)
        if slot is not None:
            self.fill(slot)


def copy_of(error: actors.ActorError) -> actors.ActorError:
    """Each caller needs its own copy, since raising an exception changes it."""
    twin = copy.copy(error)
    twin.__cause__ = error.__cause__
    if hasattr(error, "__notes__"):
        twin.__notes__ = error.__notes__[:]
    return twin
