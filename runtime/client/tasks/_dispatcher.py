"""The actor that leases workers for one queue of tasks. The head sees its leases, and none of its tasks."""

import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import field, replace
from functools import partial

import trio

import actors
from actors import ActorDied, ActorUnreachable
from actors.basics import dataclass
from actors.wire import Location, current_lineage, make_ref
from runtime.base._errors import EnvSetupFailed, Infeasible
from runtime.base._failure_count import FailureCount
from runtime.base._waiting import first_of, persistently
from runtime.client.session._session import ClusterSession
from runtime.client.tasks._queue import Slot, TaskQueue, copy_of
from runtime.model import _gangs
from runtime.model._bundle import Bundle
from runtime.model._needs import Grant, Needs
from runtime.model._specs import ActorSpec, Program, is_nodes_fault
from runtime.services._scheduling import PlacementRequest, Refusal
from runtime.services._tasks import TaskRunnerService

logger = logging.getLogger("runtime")

IDLE_LEASE_SECONDS = 0.1
IDLE_WORKER_SECONDS = 10.0
"""A worker holds no resources between leases, and is kept this long to save starting another."""
_BACKLOG_REPORT_SECONDS = 0.25
_MAX_START_FAILURES = 3
_SAME_WORK_SECONDS = 0.25
"""A request this soon after a lease is for the same work: a retry, or the rest of a queue."""


@dataclass(eq=False)
class _Worker:
    id: str
    label: str
    location: Location
    reused: trio.Event = field(default_factory=trio.Event)


class Dispatcher(actors.Actor, grace=0):
    """Asks for one task lease at a time, while more tasks are waiting than workers are starting."""

    def __init__(
        self,
        session: ClusterSession,
        queue: TaskQueue,
        program: Program,
        bundles: list[Bundle | None],
        needs: Needs,
        reserved_slot: _gangs.Slot | None,
        forget: Callable[[], object],
    ) -> None:
        self._session = session
        self._queue = queue
        self._program = program
        self._bundles = bundles
        self._request = PlacementRequest(queue.label, needs, queue.id, session.console)
        self._reserved_slot = reserved_slot
        self._parked: dict[Grant, list[_Worker]] = {}
        self._starting = 0
        self._start_failures = FailureCount()
        self._failed_nodes: set[str] = set()
        self._forget = forget
        self._leases = 0
        self._last_under_way = -math.inf

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as self._nursery:
            self._nursery.start_soon(self._keep_leasing)
            yield

    def _backlog(self) -> int:
        return max(0, len(self._queue.waiters) - self._starting)

    async def _keep_leasing(self) -> None:
        while True:
            with trio.move_on_after(IDLE_WORKER_SECONDS):
                await self._queue.changes.wait_until(self._backlog)
            if self._backlog():
                await self._nursery.start(self._hold_lease)
            elif len(self._nursery.child_tasks) == 1:
                # No lease, no worker and no task is left.
                self._queue.is_retired = True
                self._forget()
                actors.exit()
                return

    async def _hold_lease(self, task_status: trio.TaskStatus[None]) -> None:
        """Get one lease and use it. This reports as started once the request is answered or withdrawn."""
        key = self._session.endpoint.actor_host.new_id()
        # Tasks that have had a node wait for another if it is lost, instead of failing as infeasible.
        is_under_way = self._leases > 0 or trio.current_time() < self._last_under_way + _SAME_WORK_SECONDS
        needs = replace(self._request.needs, wait_for_node=True) if is_under_way else self._request.needs
        request = replace(self._request, label=self._queue.label, needs=needs)
        answer = None
        try:
            async with (
                self._session.scheduler.lease(key, request, self._backlog())
                if self._reserved_slot is None
                else self._session.directory.lease_slot(self._reserved_slot, self._queue.id)
            ) as answers:
                answer = await first_of(partial(anext, answers), partial(self._report_while_needed, key))
                if isinstance(answer, Grant):
                    self._starting += 1
                    self._leases += 1
                    task_status.started()
                    await self._use(key, answer, answers)
                    self._leases -= 1
                    self._last_under_way = trio.current_time()
                    return
        except (ActorDied, ActorUnreachable) as error:
            if isinstance(error, ActorUnreachable) and not self._queue.slots:
                self._queue.fail_waiters(partial(ActorUnreachable, error.actor, False, error.reason))
            await trio.sleep(_BACKLOG_REPORT_SECONDS)
            if is_under_way:
                self._last_under_way = trio.current_time()
        if isinstance(answer, Refusal):
            self._queue.fail_waiters(partial(Infeasible, f"{self._queue.label} cannot run: {answer.reason}"))
        task_status.started()

    async def _report_while_needed(self, key: str) -> None:
        while self._backlog():
            with trio.move_on_after(_BACKLOG_REPORT_SECONDS):
                await self._queue.changes.wait_until(lambda: not self._backlog())
                return
            await self._session.scheduler.set_backlog(key, self._backlog())

    async def _use(self, key: str, grant: Grant, answers: AsyncIterator[object]) -> None:
        try:
            worker = await self._find_worker(key, grant)
        finally:
            self._starting -= 1
            self._queue.changes.notify()
        if worker is None:
            return
        channel = self._session.endpoint.open_channel(worker.id, worker.label, worker.location)
        slot = Slot(channel, self._queue)
        self._queue.add(slot)
        try:
            await first_of(partial(self._wait_idle, slot), partial(self._wait_wanted_back, answers))
        finally:
            self._queue.remove(slot)
        wait_finished = partial(slot.changes.wait_until, lambda: not slot.load)
        if self._reserved_slot is not None and slot.load and slot.channel.usable:
            refusal = await first_of(wait_finished, partial(self._wait_overdue, answers))
            if refusal is not None:
                logger.warning("Killing the task %s, because %s", self._queue.label, refusal.reason)
                await persistently(self._session.directory.retire, worker.id)
        await wait_finished()
        if slot.channel.usable:
            parked = replace(worker, reused=trio.Event())
            self._parked.setdefault(grant, []).append(parked)
            self._nursery.start_soon(self._keep_parked, parked, grant)
        else:
            self._nursery.start_soon(self._dismiss, worker)

    async def _wait_idle(self, slot: Slot) -> None:
        while slot.channel.usable:
            await slot.changes.wait_until(lambda: not slot.load or not slot.channel.usable)
            await trio.sleep_until(slot.last_active + IDLE_LEASE_SECONDS * slot.channel.usable)
            if not slot.load and trio.current_time() >= slot.last_active + IDLE_LEASE_SECONDS:
                return

    async def _wait_wanted_back(self, answers: AsyncIterator[object]) -> None:
        try:
            await anext(answers)
        except ActorDied:
            pass  # A new head knows nothing of this lease.
        except ActorUnreachable:
            # While the head is down nobody else can get these resources, so go on using them.
            await persistently(self._session.cluster_info.introduce, None)

    async def _wait_overdue(self, answers: AsyncIterator[object]) -> Refusal | None:
        """Return why a task in a reserved slot cannot be left to finish, or None if the head is gone."""
        with suppress(ActorDied, ActorUnreachable):
            answer = await anext(answers, None)
            return answer if isinstance(answer, Refusal) else None
        return None

    async def _find_worker(self, lease: str, grant: Grant) -> _Worker | None:
        parked, failures_before = self._parked.get(grant), self._start_failures.count
        # The head sends us back to a node that is set aside only if there is no other.
        is_last_resort = grant.node in self._failed_nodes
        try:
            worker = parked.pop() if parked else await self._start_worker(grant)
        except actors.ActorError as error:
            if is_nodes_fault(error) and not is_last_resort:
                self._failed_nodes.add(grant.node)
                return None
            # Starts that fail together, as when their node dies, count once.
            self._start_failures.add(failures_before)
            is_final = error.__cause__ is not None or isinstance(error, EnvSetupFailed)
            if is_final or self._start_failures.count >= _MAX_START_FAILURES:
                self._start_failures.reset()
                self._failed_nodes.clear()
                self._queue.fail_waiters(partial(copy_of, error))
            return None
        self._start_failures.reset()
        self._failed_nodes.clear()
        worker.reused.set()
        route = self._session.route(worker.id, worker.label)
        route.move_to(worker.location)
        try:
            await make_ref(TaskRunnerService, route).assign(lease, self._reserved_slot)  # type: ignore[type-abstract]
        except (ActorDied, ActorUnreachable):
            self._nursery.start_soon(self._dismiss, worker)
            return None
        return worker

    async def _start_worker(self, grant: Grant) -> _Worker:
        session = self._session
        id = session.endpoint.actor_host.new_id()
        spec = ActorSpec(
            id,
            f"Tasks({id[:6]})",
            self._program,
            owner=session.owner,
            owner_client=session.owner_client,
            ancestors=current_lineage(),
            console=session.console,
            leased=grant,
        )
        # Upload for every worker, since the head may prune the code whenever no worker uses it.
        await session.shipper.upload(self._bundles)
        listing = await session.create(spec)
        if listing.location is None:
            raise actors.SpawnFailed(f"{spec.label} died as soon as it had started")
        return _Worker(id, spec.label, listing.location)

    async def _keep_parked(self, worker: _Worker, grant: Grant) -> None:
        with trio.move_on_after(IDLE_WORKER_SECONDS):
            await worker.reused.wait()
        if not worker.reused.is_set():
            self._parked[grant].remove(worker)
            await self._dismiss(worker)
        if not self._parked.get(grant):
            self._parked.pop(grant, None)

    async def _dismiss(self, worker: _Worker) -> None:
        await persistently(self._session.directory.request_end, worker.id, actors.Stopped())
