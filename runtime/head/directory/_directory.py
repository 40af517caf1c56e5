"""The directory: every cluster actor's record, its name and its owner."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import trio

import actors
from actors import ActorNotFound, Cause, Killed, NameTaken, SpawnFailed, Stopped
from actors.wire import Address, Chain, Endpoint, Incarnations, Keeper, Location, Recent
from runtime.head.directory._cluster_actor import Colleagues, Entry
from runtime.head.membership._client_leases import Leases
from runtime.head.membership._membership import Membership
from runtime.head.scheduling._scheduler import Scheduler
from runtime.head.storage._store import Store
from runtime.model._specs import ActorSpec, Exit, split_worker_id
from runtime.services._directory import DirectoryService, Listing, Overview


class Directory(Keeper, DirectoryService):
    def __init__(
        self,
        endpoint: Endpoint,
        store: Store,
        scheduler: Scheduler,
        membership: Membership,
        leases: Leases,
        epoch: int,
    ) -> None:
        self._with = Colleagues(
            endpoint, store, scheduler, membership, self._release_worker, endpoint.site.random, epoch
        )
        self._leases = leases
        self._entries: dict[str, Entry] = {}
        self._retired: Recent[str, Entry] = Recent(4096)
        self._names: dict[str, Entry | Listing] = {}
        self._incarnations = Incarnations()
        self._owned: dict[str, dict[Entry, None]] = {}
        self._watched_clients: set[str | None] = set()
        self._dead_workers: Recent[str, bool] = Recent(4096)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        store = self._with.store
        for name, incarnation in await store.read_names():
            self._incarnations.note(name, incarnation)
        for ended in await store.read_ended_actors():
            self._retired.put(ended.spec.id, Entry.recall(ended, self._with))
        entries = [Entry.recover(stored, self._with) for stored in await store.read_actors()]
        for entry in entries:
            if entry.grant is not None:
                await self._with.scheduler.claim(entry.worker, entry.claimant, entry.grant)
        async with actors.open_background() as self._nursery:
            for entry in entries:
                self._admit(entry)
                self._nursery.start_soon(entry.keep, self._retire)
            yield

    def find_record(self, id: str) -> Entry | None:
        return self._entries.get(id) or self._retired.get(id)

    async def create(self, spec: ActorSpec, chain: Chain, get_existing: bool) -> Listing | Exit:
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            entry = self.find_record(spec.id) or self._find_or_add(spec, chain, get_existing)
            await entry.changes.wait_until(lambda: entry.retired or _has_started(entry, spec))  # noqa: B023
            if entry.id == spec.id and not entry.has_run:
                return await self.wait_exit(entry.id)
            if entry.id == spec.id or not entry.retired:
                return _listing(entry)

    async def begin(self, spec: ActorSpec) -> None:
        """Start an unnamed actor, however long it has to wait for a node, and return at once."""
        self._find_or_add(spec, (), False)

    async def is_any_placed(self, ids: list[str]) -> bool:
        return any(id in self._entries and self._entries[id].grant is not None for id in ids)

    async def wait_exit(self, id: str) -> Exit:
        entry = self._entry(id)
        await entry.changes.wait_until(lambda: entry.retired)
        return entry.last_exit or Exit(entry.ending or Killed())

    async def condemn(self, id: str, cause: Cause) -> None:
        if id in self._entries:
            await self._entries[id].end_durably(cause)

    async def wait_suspect(self, node: str, suspect: bool) -> None:
        await self._with.membership.wait_suspect(node, suspect)

    async def wait_owner_gone(self, owner: str, client: Address | None) -> None:
        if client is not None:
            await self._leases.wait_expired(client)
        else:
            id, incarnation = split_worker_id(owner)
            if id in self._entries:
                await self._entries[id].wait_dead(incarnation)

    async def lookup(self, name: str) -> Listing:
        found = self._names.get(name)
        if found is None:
            raise ActorNotFound(f"no actor or deployment is named {name!r}; `runtime tree` lists them")
        return found if isinstance(found, Listing) else _listing(found)

    async def retire(self, id: str) -> None:
        if (entry := self._entries.get(id)) is not None:
            entry.end(Killed() if entry.alive else entry.last_death or Killed())
            await entry.changes.wait_until(lambda: entry.retired)

    async def withdraw(self, id: str) -> None:
        if (entry := self._entries.get(id)) is not None and not entry.has_run:
            await self.retire(id)

    @actors.idempotent
    async def stop(self, id: str, wait: bool) -> None:
        entry = self._entry(id)
        await entry.end_durably(Stopped())
        if wait:
            await entry.changes.wait_until(lambda: entry.retired)

    async def release(self, owner: str, gracefully: bool) -> None:
        while owned := self._owned.get(owner):
            ending = [next(reversed(owned))] if gracefully else list(owned)
            for entry in ending:
                entry.end(Stopped("supervisor") if gracefully else Killed())
            for entry in ending:
                await entry.changes.wait_until(lambda: entry.retired)  # noqa: B023

    async def restart(self, id: str, after: int) -> tuple[int, Location | Cause]:
        entry = self._entry(id)
        if not entry.alive:
            # A start that was called off may have used up a number, or not.
            entry.incarnation = max(entry.incarnation, after)
        entry.restart_wanted = entry.incarnation <= after
        entry.changes.notify()
        await entry.changes.wait_until(
            lambda: entry.retired or (entry.incarnation > after and (entry.location or not entry.alive))
        )
        return entry.incarnation, entry.location or await self.watch(id, None)

    async def watch(self, id: str, incarnation: int | None) -> Cause:
        entry = self._entry(id)
        cause = await entry.wait_dead(incarnation)
        return Stopped() if entry.ending == Stopped() else cause

    async def halt(self, id: str, incarnation: int, final: bool) -> None:
        entry = self._entry(id)
        if final:
            await entry.end_durably(Stopped("supervisor"))
        elif entry.alive and entry.incarnation == incarnation:
            entry.halt(Stopped("supervisor"))
        # So that the request is made again if this head dies before the node has heard it.
        await entry.wait_dead(incarnation)

    async def abort(self, id: str, up_to: int) -> None:
        entry = self._entries.get(id)
        if entry is not None and entry.incarnation <= up_to:
            entry.restart_wanted = False
            if entry.alive:
                await entry.kill(entry.incarnation)

    async def find_strays(self, node: str, workers: list[str]) -> tuple[int, list[str]]:
        entries = ((worker, self._entries.get(split_worker_id(worker)[0])) for worker in workers)
        return self._with.epoch, [
            worker
            for worker, entry in entries
            if not entry or (entry.worker, entry.grant and entry.grant.node) != (worker, node)
        ]

    async def overview(self) -> list[Overview]:
        return [
            Overview(each.summarize(), each.spec.owner, each.spec.replica) for each in self._entries.values()
        ]

    async def claim_name(self, name: str, class_name: str) -> None:
        """Deployments share their names with actors, so that `lookup` is never in doubt."""
        if isinstance(self._names.get(name), Entry):
            raise NameTaken(f"an actor is already named {name!r}; stop it or pick another name")
        self._names[name] = Listing(None, name, class_name)

    async def free_name(self, name: str) -> None:
        if isinstance(self._names.get(name), Listing):
            del self._names[name]

    def _entry(self, id: str) -> Entry:
        entry = self._record(id)
        assert isinstance(entry, Entry)
        return entry

    def _find_or_add(self, spec: ActorSpec, chain: Chain, get_existing: bool) -> Entry:
        holder = None if spec.name is None else self._names.get(spec.name)
        if isinstance(holder, Entry) and (holder.ending or (get_existing and holder.spec.owner is None)):
            return holder
        if holder is not None:
            raise NameTaken(
                f"{holder.label} already has the name {spec.name!r}; use cluster.lookup(), pick another "
                "name, or spawn both with detached=True and get_existing=True"
            )
        if spec.owner is not None and spec.owner_client is None and self._is_dead(spec.owner):
            raise SpawnFailed(f"{spec.label} cannot start: the actor that spawned it is dead")
        spec = replace(spec, last_incarnation=max(spec.last_incarnation, self._incarnations.last(spec.name)))
        self._admit(entry := Entry(spec, spec.last_incarnation, self._with, chain))
        self._nursery.start_soon(entry.keep, self._retire)
        return entry

    def _is_dead(self, worker: str) -> bool:
        """It may still be running, on a node that was lost under this head or an earlier one."""
        entry = self.find_record(split_worker_id(worker)[0])
        return bool(
            self._dead_workers.get(worker) or (entry and not (entry.alive and entry.worker == worker))
        )

    def _admit(self, entry: Entry) -> None:
        spec = entry.spec
        self._entries[spec.id] = entry
        if spec.name is not None:
            self._names[spec.name] = entry
        if spec.owner is not None:
            self._owned.setdefault(spec.owner, {})[entry] = None
        if spec.owner_client is not None and spec.owner not in self._watched_clients:
            self._watched_clients.add(spec.owner)
            self._nursery.start_soon(self._release_when_gone, spec.owner_client)

    def _retire(self, entry: Entry) -> None:
        spec = entry.spec
        del self._entries[spec.id]
        if spec.name is not None:
            del self._names[spec.name]
            self._incarnations.note(spec.name, entry.incarnation)
        if spec.owner is not None:
            del self._owned[spec.owner][entry]
            if not self._owned[spec.owner]:
                del self._owned[spec.owner]
        self._retired.put(spec.id, entry)

    async def _release_when_gone(self, client: Address) -> None:
        await self._leases.wait_expired(client)
        self._watched_clients.remove(client.id)
        await self.release(str(client.id), False)

    async def _release_worker(self, worker: str, gracefully: bool) -> None:
        self._dead_workers.put(worker, True)
        await self.release(worker, gracefully)


def _has_started(entry: Entry, wanted: ActorSpec) -> bool:
    """Someone else's actor will do only if it is not on its way out."""
    return (
        entry.has_run and bool(entry.location or entry.deaths) and (entry.id == wanted.id or not entry.ending)
    )


def _listing(entry: Entry) -> Listing:
    return Listing(entry.id, entry.label, entry.spec.program.class_name, entry.location)
