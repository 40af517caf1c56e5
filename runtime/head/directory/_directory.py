"""The directory: every cluster actor's record, its name and its owner, and every reservation."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

import trio

import actors
from actors import ActorNotFound, Cause, Killed, NameTaken, SpawnFailed, Stopped
from actors.wire import ActorRegistry, Address, BoundedDict, CallChain, IncarnationsByName, Location
from runtime.base._waiting import first_of
from runtime.head.directory._cluster_actor import ClusterActor
from runtime.head.directory._context import HeadContext
from runtime.head.directory._reservation import Reservation, Use, slot_has_ended
from runtime.head.scheduling._scheduler import TIME_SLICE_SECONDS
from runtime.model._gangs import ReservationSpec, Slot
from runtime.model._needs import Grant
from runtime.model._specs import ActorSpec, Exit, ReplicaRole, split_worker_id
from runtime.model._status import ReservationStatus
from runtime.services._directory import DirectoryService, Listing, Overview
from runtime.services._scheduling import Refusal

_OWNER_IS_GONE = Refusal("the reservation has ended, because the head lost touch with its owner")


class Directory(ActorRegistry, DirectoryService):
    def __init__(self, head: HeadContext) -> None:
        self._head = head
        self._actors: dict[str, ClusterActor] = {}
        self._replicas: dict[str, dict[str, tuple[str, ReplicaRole]]] = {}
        self._retired: BoundedDict[str, ClusterActor] = BoundedDict(4096)
        self._names: dict[str, ClusterActor | Listing] = {}
        self._incarnations = IncarnationsByName()
        self._reservations: dict[str, Reservation] = {}
        self._ended_reservations: BoundedDict[str, Refusal] = BoundedDict(4096)
        self._owned: dict[str, dict[ClusterActor | Reservation, None]] = {}
        self._watched_clients: set[str | None] = set()
        self._dead_workers: BoundedDict[str, bool] = BoundedDict(4096)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        store = self._head.store
        self._incarnations.raise_floor(await store.read_floor())
        for name, incarnation in await store.read_names():
            self._incarnations.note(name, incarnation)
        for ended in await store.read_ended_actors():
            self._retired.put(ended.spec.id, ClusterActor.from_ended(ended, self._head))
        found = [ClusterActor.recover(stored, self._head) for stored in await store.read_actors()]
        placed = [(each.worker, each.placement_request, each.grant) for each in found if each.grant]
        await self._head.scheduler.claim_all(placed)
        reservations = []
        for stored in await store.read_reservations():
            reservations.append(reservation := Reservation(stored.spec, self._head))
            await reservation.recover(stored.grants, stored.has_been_held)
        async with actors.open_background() as self._nursery:
            for reservation in reservations:
                self._register_reservation(reservation)
            for actor in found:
                self._register(actor)
            yield

    def find_record(self, id: str) -> ClusterActor | None:
        return self._actors.get(id) or self._retired.get(id)

    async def create(self, spec: ActorSpec, chain: CallChain, get_existing: bool) -> Listing | Exit:
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            actor = self.find_record(spec.id) or self._find_or_add(spec, chain, get_existing)
            await actor.changes.wait_until(lambda: actor.retired or _has_started(actor, spec))  # noqa: B023
            if actor.id == spec.id and not actor.has_run:
                return await self.wait_exit(actor.id)
            if actor.id == spec.id or not actor.retired:
                return _listing(actor)

    async def begin(self, spec: ActorSpec) -> None:
        """Start an unnamed actor, however long it has to wait for a node, and return at once."""
        self._find_or_add(spec, (), False)

    async def is_any_placed(self, ids: list[str]) -> bool:
        return any(id in self._actors and self._actors[id].grant is not None for id in ids)

    async def wait_exit(self, id: str) -> Exit:
        actor = self._actor(id)
        await actor.changes.wait_until(lambda: actor.retired)
        return actor.last_exit or Exit(actor.ending or Killed())

    async def request_end(self, id: str, cause: Cause) -> None:
        if id in self._actors:
            await self._actors[id].end_durably(cause)

    async def wait_owner_gone(self, owner: str, client: Address | None) -> None:
        if client is not None:
            await self._head.leases.wait_expired(client)
        else:
            id, incarnation = split_worker_id(owner)
            if id in self._actors:
                await self._actors[id].wait_dead(incarnation)

    async def lookup(self, name: str) -> Listing:
        found = self._names.get(name)
        if found is None:
            raise ActorNotFound(f"no actor or deployment is named {name!r}; {self._advice_for(name)}")
        return found if isinstance(found, Listing) else _listing(found)

    def _advice_for(self, name: str) -> str:
        """`runtime tree` shows more than names: labels, ids, and the names of supervisors' children."""
        inner = name.removesuffix(")").rpartition("(")[2]
        if inner in self._names:
            return f"that is how `runtime tree` labels it, and its name is {inner!r}"
        return (
            "only a name given to `cluster.spawn` or `cluster.deploy` can be looked up. `runtime tree` also "
            "shows ids, and the names of supervisors' children, which only their own supervisor knows: pass "
            "such an actor's ref to whoever needs it"
        )

    async def list_running(self, class_name: str, script: str | None) -> list[Listing]:
        running = (each for each in self._actors.values() if each.location and not each.ending)
        return [_listing(each) for each in running if _is_spawned_as(each.spec, class_name, script)]

    async def retire(self, id: str) -> None:
        if (actor := self._actors.get(id)) is not None:
            actor.end(Killed() if actor.alive else actor.last_death or Killed())
            await actor.changes.wait_until(lambda: actor.retired)

    async def withdraw(self, id: str) -> None:
        if (actor := self._actors.get(id)) is not None and not actor.has_run:
            await self.retire(id)

    @actors.idempotent
    async def stop(self, id: str, wait: bool) -> None:
        actor = self._actor(id)
        await actor.end_durably(Stopped())
        if wait:
            await actor.changes.wait_until(lambda: actor.retired)

    async def release(self, owner: str, gracefully: bool) -> None:
        while owned := self._owned.get(owner):
            ending = [next(reversed(owned))] if gracefully else list(owned)
            for actor in ending:
                actor.end(Stopped("supervisor") if gracefully else Killed())
            for actor in ending:
                await actor.changes.wait_until(lambda: actor.retired)  # noqa: B023

    async def restart(self, id: str, after: int) -> tuple[int, Location | Cause]:
        actor = self._actor(id)
        if not actor.alive:
            # A cancelled start may or may not have used up an incarnation number.
            actor.incarnation = max(actor.incarnation, after)
        actor.restart_wanted = actor.incarnation <= after
        actor.changes.notify()
        await actor.changes.wait_until(
            lambda: actor.retired or (actor.incarnation > after and (actor.location or not actor.alive))
        )
        return actor.incarnation, actor.location or await self.watch(id, None)

    async def watch(self, id: str, incarnation: int | None) -> Cause:
        actor = self._actor(id)
        cause = await actor.wait_dead(incarnation)
        return Stopped() if actor.ending == Stopped() else cause

    async def halt(self, id: str, incarnation: int, final: bool) -> None:
        actor = self._actor(id)
        if final:
            await actor.end_durably(Stopped("supervisor"))
        elif actor.alive and actor.incarnation == incarnation:
            actor.halt(Stopped("supervisor"))
        # Wait, so that the caller repeats the request if this head dies before the node has heard it.
        await actor.wait_dead(incarnation)

    async def abort(self, id: str, up_to: int) -> None:
        actor = self._actors.get(id)
        if actor is not None and actor.incarnation <= up_to:
            actor.restart_wanted = False
            if actor.alive:
                await actor.kill(actor.incarnation)

    async def reserve(self, spec: ReservationSpec) -> Refusal | None:
        if refusal := self._ended_reservations.get(spec.id):
            return refusal
        if (reservation := self._reservations.get(spec.id)) is None:
            if spec.owner_client is None and self._is_dead(spec.owner):
                return _OWNER_IS_GONE
            self._register_reservation(reservation := Reservation(spec, self._head))
        await reservation.changes.wait_until(lambda: reservation.has_been_held or reservation.ending)
        return reservation.refusal or (_OWNER_IS_GONE if reservation.ending else None)

    async def end_reservation(self, id: str, gracefully: bool) -> None:
        if (reservation := self._reservations.get(id)) is None:
            # A `reserve` that was cancelled may still be on its way.
            self._ended_reservations.put(id, _OWNER_IS_GONE)
        else:
            reservation.end(Stopped() if gracefully else Killed())
            await reservation.changes.wait_until(lambda: reservation.retired)

    @actors.stream
    async def lease_slot(self, slot: Slot, queue: str) -> AsyncIterator[Grant | Refusal | None]:
        if (reservation := self._reservations.get(slot.reservation)) is None:
            yield slot_has_ended(slot)
            return
        evicted = trio.Event()
        use = Use(slot, lambda _: evicted.set(), queue=queue)

        async def wait_wanted_by_others() -> None:
            await trio.sleep(TIME_SLICE_SECONDS)
            await reservation.changes.wait_until(lambda: reservation.is_wanted_by_others(use))

        try:
            yield await reservation.enter(use)
            wait_ending = partial(reservation.changes.wait_until, lambda: reservation.ending)
            await first_of(evicted.wait, wait_ending, wait_wanted_by_others)
            yield None
            await reservation.changes.wait_until(lambda: use.overdue)
            yield use.overdue
            await trio.sleep_forever()
        finally:
            reservation.leave(use)

    async def reservations(self) -> list[ReservationStatus]:
        return [each.describe() for each in self._reservations.values()]

    async def find_strays(self, node: str, workers: list[str]) -> tuple[int, list[str]]:
        def is_wanted(worker: str) -> bool:
            actor = self._actors.get(split_worker_id(worker)[0])
            return bool(actor and actor.worker == worker and actor.grant and actor.grant.node == node)

        return self._head.epoch, [worker for worker in workers if not is_wanted(worker)]

    async def overview(self) -> list[Overview]:
        living = self._actors.values()
        return [Overview(each.summarize(), each.spec.owner, each.spec.replica) for each in living]

    async def replicas_of(self, deployment: str) -> dict[str, tuple[str, ReplicaRole]]:
        """Return the label and the role of each of a deployment's replicas, by its id."""
        return self._replicas.get(deployment, {})

    async def count_actors(self) -> int:
        return len(self._actors)

    async def deployments_with_replicas(self) -> list[str]:
        return list(self._replicas)

    async def claim_name(self, name: str, class_name: str) -> None:
        """Reserve a name for a deployment. Actors cannot take it, so `lookup` is never ambiguous."""
        if isinstance(self._names.get(name), ClusterActor):
            raise NameTaken(f"an actor is already named {name!r}; stop it or pick another name")
        self._names[name] = Listing(None, name, class_name)

    async def free_name(self, name: str) -> None:
        if isinstance(self._names.get(name), Listing):
            del self._names[name]

    def _actor(self, id: str) -> ClusterActor:
        actor = self._record(id)
        assert isinstance(actor, ClusterActor)
        return actor

    def _find_or_add(self, spec: ActorSpec, chain: CallChain, get_existing: bool) -> ClusterActor:
        holder = None if spec.name is None else self._names.get(spec.name)
        if isinstance(holder, ClusterActor):
            is_shared = get_existing and holder.spec.owner is None
            if is_shared or holder.ending:
                return holder
        if holder is not None:
            raise NameTaken(
                f"{holder.label} already has the name {spec.name!r}; use cluster.lookup(), pick another "
                "name, or spawn both with detached=True and get_existing=True"
            )
        if spec.owner is not None and spec.owner_client is None and self._is_dead(spec.owner):
            raise SpawnFailed(f"{spec.label} cannot start: the actor that spawned it is dead")
        if spec.slot is not None:
            reservation = self._reservations.get(spec.slot.reservation)
            if refusal := reservation.refusal_for(spec.slot) if reservation else slot_has_ended(spec.slot):
                raise SpawnFailed(f"{spec.label} cannot start: {refusal.reason}")
        spec = replace(spec, last_incarnation=max(spec.last_incarnation, self._incarnations.last(spec.name)))
        self._register(actor := ClusterActor(spec, spec.last_incarnation, self._head, chain))
        return actor

    def _is_dead(self, worker: str) -> bool:
        """Whether the worker counts as dead, even if it still runs on a node that was declared lost."""
        actor = self.find_record(split_worker_id(worker)[0])
        has_moved_on = actor is not None and not (actor.alive and actor.worker == worker)
        return has_moved_on or bool(self._dead_workers.get(worker))

    def _register(self, actor: ClusterActor) -> None:
        spec = actor.spec
        self._actors[spec.id] = actor
        if spec.replica is not None:
            self._replicas.setdefault(spec.replica.deployment, {})[spec.id] = spec.label, spec.replica
        if spec.name is not None:
            self._names[spec.name] = actor
        if spec.slot is not None and spec.slot.reservation in self._reservations:
            actor.move_in(self._reservations[spec.slot.reservation])
        self._add_to_owner(actor)
        self._nursery.start_soon(self._run_until_retired, actor)

    def _register_reservation(self, reservation: Reservation) -> None:
        self._reservations[reservation.spec.id] = reservation
        self._add_to_owner(reservation)
        self._nursery.start_soon(self._run_reservation, reservation)

    async def _run_reservation(self, reservation: Reservation) -> None:
        await reservation.run()
        del self._reservations[reservation.spec.id]
        self._remove_from_owner(reservation)
        self._ended_reservations.put(reservation.spec.id, reservation.refusal or _OWNER_IS_GONE)

    def _add_to_owner(self, owned: ClusterActor | Reservation) -> None:
        spec = owned.spec
        if spec.owner is not None:
            self._owned.setdefault(spec.owner, {})[owned] = None
        if spec.owner_client is not None and spec.owner not in self._watched_clients:
            self._watched_clients.add(spec.owner)
            self._nursery.start_soon(self._release_when_gone, spec.owner_client)

    def _remove_from_owner(self, owned: ClusterActor | Reservation) -> None:
        if (owner := owned.spec.owner) is not None:
            del self._owned[owner][owned]
            if not self._owned[owner]:
                del self._owned[owner]

    async def _run_until_retired(self, actor: ClusterActor) -> None:
        await actor.run(self._release_worker)
        spec = actor.spec
        del self._actors[spec.id]
        if spec.replica is not None:
            del self._replicas[spec.replica.deployment][spec.id]
            if not self._replicas[spec.replica.deployment]:
                del self._replicas[spec.replica.deployment]
        if spec.name is not None:
            del self._names[spec.name]
            self._incarnations.note(spec.name, actor.incarnation)
        self._remove_from_owner(actor)
        self._retired.put(spec.id, actor)

    async def _release_when_gone(self, client: Address) -> None:
        await self._head.leases.wait_expired(client)
        self._watched_clients.remove(client.id)
        await self.release(str(client.id), False)

    async def _release_worker(self, worker: str, gracefully: bool) -> None:
        self._dead_workers.put(worker, True)
        await self.release(worker, gracefully)


def _has_started(actor: ClusterActor, wanted: ActorSpec) -> bool:
    """Whether `actor` can be returned for `wanted`. Another caller's actor must not be ending."""
    is_usable = actor.id == wanted.id or not actor.ending
    return is_usable and actor.has_run and bool(actor.location or actor.deaths)


def _is_spawned_as(spec: ActorSpec, class_name: str, script: str | None) -> bool:
    def is_same_class(other: str) -> bool:
        if "__main__" not in (other.partition(":")[0], class_name.partition(":")[0]):
            return other == class_name
        return _by_file(other, spec.program.code.script) == _by_file(class_name, script)

    return spec.replica is None and any(map(is_same_class, (spec.program.class_name, *spec.bases)))


def _by_file(class_name: str, script: str | None) -> tuple[str, str]:
    """A file is `__main__` to the process that runs it, and has its own name where it is imported."""
    module, _, name = class_name.partition(":")
    return PurePosixPath(script).stem if module == "__main__" and script else module.rpartition(".")[2], name


def _listing(actor: ClusterActor) -> Listing:
    return Listing(actor.id, actor.label, actor.spec.program.class_name, actor.location)
