"""The life of one reservation: waiting for its slots, lending them to work, and replacing lost ones.

A reservation never holds some of its slots while it waits for others, so two of them cannot deadlock.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

import trio

import actors
from actors import Cause, NodeLost
from actors.basics import dataclass
from actors.wire import ChangeNotifier
from runtime.base._waiting import first_of
from runtime.head.directory._context import HeadContext
from runtime.head.storage._events import record_event
from runtime.model._gangs import ReservationSpec, Slot, reservation_label
from runtime.model._needs import Grant, Needs
from runtime.model._status import ReservationState, ReservationStatus
from runtime.services._scheduling import PlacementRequest, Refusal

_FAILING_STARTS_SECONDS = 2.0
"""How long a move from a node that is set aside waits for the other starts there to fail."""
_TASK_GRACE_SECONDS = 30.0
"""How long running tasks may keep other work waiting, once their gang has to give up its slots."""


class Tenant(Protocol):
    """A cluster actor that has a slot. It keeps the slot between its incarnations."""

    label: str
    ending: Cause | None
    retired: bool
    changes: ChangeNotifier

    def end(self, cause: Cause) -> None: ...


@dataclass(eq=False)
class Use:
    """The use of a slot by one incarnation, or by one task lease."""

    slot: Slot
    evict: Callable[[NodeLost], None]
    """Asks the work to leave, because the slot is being given up or moved."""
    tenant: Tenant | None = None
    queue: str | None = None
    """The queue of tasks that a task lease is for."""
    overdue: Refusal | None = None
    """Why the running task must now be killed, if it has not left in time."""


class Reservation:
    def __init__(self, spec: ReservationSpec, head: HeadContext) -> None:
        self.spec = spec
        self.label = reservation_label(spec.id)
        self.changes = ChangeNotifier()
        self.grants: list[Grant] | None = None
        """Where each slot is, or None while the reservation waits. Only stored grants are put here."""
        self.has_been_held = False
        self.refusal: Refusal | None = None
        self.ending: Cause | None = None
        self.retired = False
        self._head = head
        self._is_stored = False
        self._tenants: dict[int, Tenant] = {}
        self._uses: dict[int, deque[Use]] = {}
        """For each slot, the work that wants it, oldest first. Only the first can be in `_running`."""
        self._running: dict[Use, None] = {}
        self._to_leave: dict[str, None] = {}
        """The nodes that are set aside, and whose slots work is waiting for."""

    async def recover(self, grants: list[Grant] | None, has_been_held: bool) -> None:
        self.grants, self.has_been_held, self._is_stored = grants, has_been_held, True
        if grants is not None:
            await self._head.scheduler.claim_gang(self.spec.id, self._request, self.spec.gang, grants)

    def end(self, cause: Cause) -> None:
        """Begin to end the actors in the slots, and then the reservation. `Stopped` does so gracefully."""
        self.ending = self.ending or cause
        for tenant in self._tenants.values():
            tenant.end(cause)
        self.changes.notify()

    def describe(self) -> ReservationStatus:
        state: ReservationState = "ending" if self.ending else "held" if self.grants else "waiting"
        slots = self.spec.slots
        nodes = [each.node for each in self.grants or ()]
        tenants = [each.label if (each := self.tenant_of(slot)) else None for slot in slots]
        resources = [each.resources for each in slots]
        return ReservationStatus(self.spec.id, state, self.spec.gang.placement, resources, nodes, tenants)

    def tenant_of(self, slot: Slot) -> Tenant | None:
        tenant = self._tenants.get(slot.index)
        return None if tenant is None or tenant.retired else tenant

    def refusal_for(self, slot: Slot, tenant: Tenant | None = None) -> Refusal | None:
        """Say why work cannot have a slot. An actor that is ending is no reason, as it will soon leave."""
        if self.ending is not None:
            return slot_has_ended(slot)
        if not 0 <= slot.index < len(self.spec.gang.slots):
            return Refusal(f"there is no {slot}")
        if (other := self.tenant_of(slot)) is not None and other is not tenant and other.ending is None:
            return Refusal(f"{slot} belongs to {other.label}; stop that actor first, or reserve more slots")
        return None

    def add_tenant(self, slot: Slot, tenant: Tenant) -> None:
        self._tenants[slot.index] = tenant
        self.changes.notify()

    def resume(self, use: Use) -> None:
        """Count an incarnation that was already running when this head started."""
        self._uses.setdefault(use.slot.index, deque()).appendleft(use)
        self._running[use] = None

    async def enter(self, use: Use) -> Grant | Refusal:
        """Wait until the slot has a node and is free. The caller must `leave`, even if this is cancelled."""
        slot = use.slot
        (uses := self._uses.setdefault(slot.index, deque())).append(use)
        self.changes.notify()
        has_asked_to_move = False
        while True:
            await self.changes.wait_until(
                lambda: (
                    self.refusal_for(slot, use.tenant)
                    or (self.grants and uses[0] is use and self.grants[slot.index].node not in self._to_leave)
                )
            )
            if refusal := self.refusal_for(slot, use.tenant):
                return refusal
            grants = self.grants
            assert grants is not None
            node, membership = grants[slot.index].node, self._head.membership
            if not has_asked_to_move and node in await membership.reasons_for_setting_aside():
                has_asked_to_move, self._to_leave[node] = True, None
                self.changes.notify()
            # A restart can get here before `run` has heard that the node is gone.
            elif await membership.find_replaceable([node]):
                await self.changes.wait_until(lambda: self.grants is not grants or self.ending)  # noqa: B023
            elif self.grants is grants and self.ending is None and node not in self._to_leave:
                self._running[use] = None
                return grants[slot.index]

    def leave(self, use: Use) -> None:
        if use in (uses := self._uses.get(use.slot.index, deque())):
            uses.remove(use)
        self._running.pop(use, None)
        self.changes.notify()

    def is_wanted_by_others(self, use: Use) -> bool:
        return any(each.queue != use.queue for each in self._uses[use.slot.index])

    async def run(self) -> None:
        store, id = self._head.store, self.spec.id
        if not self._is_stored:
            await store.put_reservation(self.spec, None, False)
        while self.ending is None:
            await (self._acquire() if self.grants is None else self._keep(self.grants))
        for tenant in list(self._tenants.values()):
            await tenant.changes.wait_until(lambda: tenant.retired)  # noqa: B023
        await self.changes.wait_until(lambda: not self._running)
        await store.remove_reservation(id)
        await self._head.scheduler.release(id)
        self.retired = True
        self.changes.notify()

    @property
    def _request(self) -> PlacementRequest:
        # A gang that has been held is feasible, so it waits for nodes to replace those that it lost.
        needs = Needs(wait_for_node=self.spec.wait_for_node or self.has_been_held)
        return PlacementRequest(self.label, needs, console=self.spec.console)

    async def _acquire(self) -> None:
        reserve = partial(self._head.scheduler.reserve_gang, self.spec.id, self._request, self.spec.gang)
        answer = await first_of(reserve, self._wait_ending)
        if isinstance(answer, Refusal):
            self.refusal = answer
            self.end(actors.Killed())
        elif answer is not None:
            await self._hold(answer)

    async def _keep(self, grants: list[Grant]) -> None:
        """Wait for the end, or until a node is dead or draining. Then move its slots, or give all up."""
        membership, scheduler = self._head.membership, self._head.scheduler
        nodes = list(dict.fromkeys(each.node for each in grants))
        wait_asked = partial(self.changes.wait_until, lambda: self.ending or self._to_leave)
        await first_of(wait_asked, *(partial(membership.wait_replaceable, each) for each in nodes))
        if self.ending is not None:
            return
        if not (lost := await membership.find_replaceable(nodes)):
            await self._leave_if_unused(next(iter(self._to_leave)), grants)
            return
        cause = await membership.describe_loss(lost[0])
        moved = await scheduler.move_slots(self.spec.id, lost)
        outcome = "has moved its slots from there" if moved else "gives up its other slots, and waits for all"
        record_event("node", lost[0], f"{self.label} has lost node {lost[0]}, and {outcome}")
        if moved is not None:
            await self._hold(moved)
        else:
            self.grants = None
            self.changes.notify()
        # The work on a lost node ends anyway, but an idle task lease would otherwise not find out.
        for use in list(self._running):
            if moved is None or grants[use.slot.index].node in lost:
                use.evict(cause)
        if moved is None:
            wait_empty = partial(self.changes.wait_until, lambda: not self._running)
            await first_of(wait_empty, partial(self._end_tasks_in_the_way, lost[0]))
            await self._head.store.put_reservation(self.spec, None, True)
            await scheduler.release(self.spec.id)

    async def _leave_if_unused(self, node: str, grants: list[Grant]) -> None:
        """Move the slots from a node that is set aside, if no work runs there and others have room."""

        def is_unused() -> bool:
            return all(grants[use.slot.index].node != node for use in self._running)

        with trio.move_on_after(_FAILING_STARTS_SECONDS):
            await self.changes.wait_until(is_unused)
        is_ours = any(each.node == node for each in grants)
        if is_ours and is_unused() and (moved := await self._head.scheduler.move_slots(self.spec.id, [node])):
            record_event(
                "node", node, f"{self.label} has moved its slots from node {node}, which is set aside"
            )
            await self._hold(moved)
        del self._to_leave[node]
        self.changes.notify()

    async def _end_tasks_in_the_way(self, lost: str) -> None:
        """A running task may be waiting for work in another slot, which is waiting for that task to leave."""
        while True:
            await self.changes.wait_until(self._keeps_work_waiting)
            await trio.sleep(_TASK_GRACE_SECONDS)
            if self._keeps_work_waiting():
                reason = f"{self.label} has lost node {lost}, and must give up its slots to get all again"
                for use in self._running:
                    use.overdue = Refusal(reason)
                self.changes.notify()

    def _keeps_work_waiting(self) -> bool:
        """Whether an actor wants a slot, or a queue of tasks that has none running does."""
        running = {each.queue for each in self._running}
        return any(each.queue not in running for uses in self._uses.values() for each in uses)

    async def _hold(self, grants: list[Grant]) -> None:
        await self._head.store.put_reservation(self.spec, grants, True)
        self.grants, self.has_been_held = grants, True
        self.changes.notify()

    async def _wait_ending(self) -> None:
        await self.changes.wait_until(lambda: self.ending)


def slot_has_ended(slot: Slot) -> Refusal:
    return Refusal(f"{slot} is no longer reserved; use a slot only inside its cluster.reserve block")
