"""One process's tasks of one kind, and the leased workers that they go to.

Callers use this from their own tasks. The `Dispatcher` actor finds the workers.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

import trio

import actors
from actors.wire import (
    ENDPOINT_CLOSED,
    CallAttempts,
    CallChannel,
    CallScope,
    CallTarget,
    ChangeNotifier,
    Endpoint,
    OutgoingCall,
)

_MAX_SENT_AHEAD = 32
_QUICK_TASK_SECONDS = 0.01


class Slot:
    """A worker, for the length of one lease."""

    def __init__(self, channel: CallChannel, queue: "TaskQueue") -> None:
        self.channel = channel
        self.depth = 1
        """How many tasks it may have at once. Quick ones are sent ahead, to hide the round trip."""
        self.promised = 0
        self.last_active = trio.current_time()
        self.changes = ChangeNotifier()
        self._queue = queue
        channel.on_end = self._note_reply

    @property
    def load(self) -> int:
        return self.channel.busy + self.promised

    def _note_reply(self, sent: OutgoingCall) -> None:
        now = trio.current_time()
        was_recalled = type(sent.error) is actors.Overloaded
        was_quick = now - self.last_active < _QUICK_TASK_SECONDS and not was_recalled
        self.depth = min(self.depth + 1, _MAX_SENT_AHEAD) if was_quick else 1
        self.last_active = now
        self._queue.fill(self)
        if not self.load:
            self.changes.notify()


@dataclass(eq=False, slots=True)
class _Waiter:
    woken: trio.Event = field(default_factory=trio.Event)
    outcome: Slot | actors.ActorError | None = None


class TaskQueue(CallTarget):
    """Each waiting task is its caller's own Trio task, which is what bounds the queue."""

    def __init__(self, endpoint: Endpoint, label: str) -> None:
        super().__init__(endpoint, endpoint.actor_host.new_id(), label)
        self.waiters: OrderedDict[_Waiter, None] = OrderedDict()
        self.slots: dict[CallChannel, Slot] = {}
        self.changes = ChangeNotifier()
        """Notified when a backlog forms or clears."""
        self._endpoint = endpoint
        self._idle: dict[Slot, None] = {}

    def ready(self) -> CallChannel | None:
        slot = None if self.waiters else self._take_idle()
        return None if slot is None else slot.channel

    async def choose(self, attempts: CallAttempts) -> CallChannel:
        if self._endpoint.closed:
            raise actors.ActorUnreachable(self.label, False, ENDPOINT_CLOSED)
        self.waiters[waiter := _Waiter()] = None
        if attempts.count:
            self.waiters.move_to_end(waiter, last=False)
        if len(self.waiters) == 1:
            self._offer_to_slots()
        if self.waiters:
            self.changes.notify()
        try:
            await waiter.woken.wait()
            await trio.lowlevel.checkpoint_if_cancelled()
        except BaseException:
            self._withdraw(waiter)
            raise
        if not isinstance(waiter.outcome, Slot):
            assert waiter.outcome is not None
            raise waiter.outcome
        waiter.outcome.promised -= 1
        return waiter.outcome.channel

    def failed(self, channel: CallChannel, error: actors.ActorError) -> bool:
        return True

    def describe(self, class_name: str, scope: CallScope) -> NoReturn:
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
            waiter.outcome = slot
            waiter.woken.set()
            if not self.waiters:
                self.changes.notify()
        if not slot.load:
            self._idle[slot] = None

    def fail_waiters(self, make_error: Callable[[], actors.ActorError]) -> None:
        while self.waiters:
            waiter, _ = self.waiters.popitem()
            waiter.outcome = make_error()
            waiter.woken.set()
        self.changes.notify()

    def _take_idle(self) -> Slot | None:
        while self._idle:
            slot, _ = self._idle.popitem()
            if slot.channel.usable:
                slot.last_active = trio.current_time()
                return slot
        return None

    def _offer_to_slots(self) -> None:
        slot = self._take_idle() or min(
            self.slots.values(), key=lambda each: each.load - each.depth, default=None
        )
        if slot is not None:
            self.fill(slot)

    def _withdraw(self, waiter: _Waiter) -> None:
        self.waiters.pop(waiter, None)
        if isinstance(slot := waiter.outcome, Slot):
            slot.promised -= 1
            self.fill(slot)
            slot.changes.notify()
        if not self.waiters:
            self.changes.notify()
