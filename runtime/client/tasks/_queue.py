"""A queue of tasks that share code, environment and needs, and the leased workers that run them.

Each caller uses the queue from its own Trio task. The `Dispatcher` actor finds the workers.
"""

from collections.abc import Callable
from typing import NoReturn

import trio

import actors
from actors import wire
from runtime.base._waiting import Waiter, WaitQueue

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
        channel.on_end = self._note_reply
        channel.on_give_up = self._refill

    @property
    def load(self) -> int:
        return self.channel.busy + self.channel.waiting + self.promised

    def _note_reply(self, sent: wire.OutgoingCall) -> None:
        now = trio.current_time()
        was_recalled = type(sent.error) is actors.Overloaded
        was_quick = now - self.last_active < _QUICK_TASK_SECONDS and not was_recalled
        self.depth = min(self.depth + 1, _MAX_SENT_AHEAD) if was_quick else 1
        self.last_active = now
        self._refill()

    def _refill(self) -> None:
        self._queue.fill(self)
        if not self.load:
            self.changes.notify()


class TaskQueue(wire.CallTarget):
    """The queue needs no limit of its own, because each waiting task blocks the Trio task of its caller."""

    def __init__(self, endpoint: wire.Endpoint, label: str) -> None:
        super().__init__(endpoint, endpoint.actor_host.new_id(), label)
        self.waiters: WaitQueue[Waiter[Slot]] = WaitQueue()
        self.slots: dict[wire.CallChannel, Slot] = {}
        self.changes = wire.ChangeNotifier()
        """Notified when a backlog forms or clears."""
        self._endpoint = endpoint
        self._idle: dict[Slot, None] = {}

    def ready(self) -> wire.CallChannel | None:
        slot = None if self.waiters else self._take_idle()
        return None if slot is None else slot.channel

    async def choose(self, attempts: wire.CallAttempts) -> wire.CallChannel:
        if self._endpoint.closed:
            raise actors.ActorUnreachable(self.label, False, wire.ENDPOINT_CLOSED)
        waiter: Waiter[Slot] = Waiter(trio.Event())
        self.waiters.add(waiter, is_retry=attempts.count > 0)
        if len(self.waiters) == 1:
            self._offer_to_slots()
        if self.waiters:
            self.changes.notify()
        try:
            slot = await waiter.wait()
        except BaseException:
            self.waiters.pop(waiter, None)
            if waiter.place is not None:
                waiter.place.promised -= 1
                self.fill(waiter.place)
                waiter.place.changes.notify()
            if not self.waiters:
                self.changes.notify()
            raise
        slot.promised -= 1
        return slot.channel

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
            waiter.woken.set()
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
