"""The serve controller, which knows which deployments exist and passes requests to their actors."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio

import actors
from actors import ActorNotFound
from actors.wire import ChangeNotifier, unwrap_actor_errors
from runtime.base._waiting import first_of
from runtime.head.directory._context import HeadContext
from runtime.head.directory._directory import Directory
from runtime.head.serving._deployment import Deployment
from runtime.model._specs import Exit
from runtime.model._status import DeploymentStatus
from runtime.model.serving._exposure import Exposure, check_no_clash
from runtime.model.serving._spec import DeploymentSpec, Routes, Table
from runtime.services._serving import ControllerService

_INGRESS_SECONDS = 5.0


class Controller(ControllerService, concurrency=1_000_000, grace=0):
    def __init__(self, head: HeadContext, directory: Directory) -> None:
        self._head = head
        self._directory = directory
        self._deployments: dict[str, Deployment] = {}
        self._specs: dict[str, DeploymentSpec] = {}
        self._rolling: dict[str, DeploymentSpec] = {}
        self._locks: defaultdict[str, trio.Lock] = defaultdict(trio.Lock)
        self._routes = Routes(head.endpoint.actor_host.new_id(), {}, {})
        self._ingress_stamps: dict[str, str | None] = {}
        self._changes = ChangeNotifier()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_supervisor() as self._supervisor, actors.open_background() as self._nursery:
            for spec in await self._head.store.read_deployments():
                await self._directory.claim_name(spec.name, spec.program.class_name)
                await self._open(spec.name)
                self._commit(spec)
            for each in await self._directory.overview():
                if each.replica is not None and each.replica.deployment not in self._specs:
                    await self._directory.request_end(each.summary.id, actors.Killed())
            yield

    async def deploy(self, spec: DeploymentSpec) -> Exit | None:
        before = self._routes.exposures.get(spec.name)
        failure = await self._roll(spec)
        if self._routes.exposures.get(spec.name) != before:
            await self._wait_for_ingresses()
        return failure

    async def _roll(self, spec: DeploymentSpec) -> Exit | None:
        name = spec.name
        async with self._lock(name):
            self._check_route(spec)
            self._rolling[name] = spec
            self._changes.notify()
            try:
                with unwrap_actor_errors():
                    await self._directory.claim_name(name, spec.program.class_name)
                deployment = self._deployments.get(name) or await self._open(name)
                return await deployment.roll(spec)
            finally:
                del self._rolling[name]
                # However the call ended, the store has the true result of the rollout.
                with trio.move_on_after(self._head.endpoint.limits.restart_timeout, shield=True):
                    await self._sync_with_store(name)

    async def undeploy(self, name: str, missing_ok: bool) -> None:
        existed = name in self._deployments
        if existed:
            with suppress(actors.ActorDied):
                await self._deployments[name].call_off()
        async with self._lock(name):
            if name in self._deployments:
                await self._remove(name)
            elif not (missing_ok or existed):
                raise ActorNotFound(f"there is no deployment named {name!r}; `runtime status` lists them")

    async def abort(self, name: str) -> None:
        if name in self._deployments:
            with suppress(actors.ActorDied):
                await self._deployments[name].kill_instead_of_draining()
        await self.undeploy(name, True)

    async def watch(self, name: str, seen: str | None) -> Table | None:
        while (deployment := self._deployments.get(name)) is not None:
            try:
                return await deployment.watch(seen)
            except actors.ActorDied:
                await trio.sleep(0.01)
        return None

    async def watch_routes(self, seen: str | None, ingress: str) -> Routes:
        await self._wait_for_ingress_request(ingress, seen, lambda: self._routes.stamp != seen)
        return self._routes

    async def wait_until_needed(self, ingress: str) -> None:
        def is_needed() -> object:
            return self._routes.exposures or any(each.exposure for each in self._rolling.values())

        await self._wait_for_ingress_request(ingress, None, is_needed)

    async def exposures(self) -> dict[str, Exposure]:
        return self._routes.exposures

    async def routes_stamp(self) -> str:
        return self._routes.stamp

    async def report_queue(self, name: str, router: str, queued: int) -> None:
        if name in self._deployments:
            with suppress(actors.ActorDied):
                await self._deployments[name].report_queue(router, queued)

    async def status(self) -> list[DeploymentStatus]:
        found = []
        for _, deployment in sorted(self._deployments.items()):
            with suppress(actors.ActorDied):
                found.append(await deployment.status())
        return found

    @asynccontextmanager
    async def _lock(self, name: str) -> AsyncIterator[None]:
        """Lock a deployment, so that changes to it happen one at a time and in the order asked."""
        lock = self._locks[name]
        try:
            async with lock:
                yield
        finally:
            if not lock.locked():
                self._locks.pop(name, None)

    async def _wait_for_ingress_request(
        self, ingress: str, seen: str | None, condition: Callable[[], object]
    ) -> None:
        self._ingress_stamps[ingress] = seen
        self._changes.notify()
        try:
            await self._changes.wait_until(condition)
        except trio.Cancelled:
            self._ingress_stamps.pop(ingress, None)
            raise

    async def _wait_for_ingresses(self) -> None:
        """Wait until every ingress has the current routes. A late ingress is not waited for again."""
        stamps = self._ingress_stamps
        with trio.move_on_after(_INGRESS_SECONDS):
            await self._changes.wait_until(lambda: set(stamps.values()) == {self._routes.stamp})
        for ingress in [ingress for ingress, stamp in stamps.items() if stamp != self._routes.stamp]:
            del stamps[ingress]

    def _check_route(self, spec: DeploymentSpec) -> None:
        for other in (*self._specs.values(), *self._rolling.values()):
            if other.name != spec.name:
                check_no_clash(spec.exposure, other.name, other.exposure)

    async def _open(self, name: str) -> Deployment:
        self._head.requests.forget(name)
        deployment = await self._supervisor.spawn(Deployment, name, self._head, self._directory, name=name)
        self._deployments[name] = deployment
        return deployment

    async def _sync_with_store(self, name: str) -> None:
        stored = await self._head.store.read_deployment(name)
        if stored is not None:
            await self._directory.claim_name(name, stored.program.class_name)
            self._commit(stored)
        elif name in self._deployments:
            await self._remove(name)
        else:
            await self._directory.free_name(name)

    def _commit(self, spec: DeploymentSpec) -> None:
        if spec.owner is not None and spec.name not in self._specs:
            self._nursery.start_soon(self._remove_with_owner, spec, spec.owner)
        self._specs[spec.name] = spec
        self._publish_routes()

    async def _remove(self, name: str) -> None:
        self._specs.pop(name, None)
        self._publish_routes()
        await self._deployments[name].remove()
        await actors.stop(self._deployments.pop(name))
        await self._directory.free_name(name)

    async def _remove_with_owner(self, spec: DeploymentSpec, owner: str) -> None:
        owner_gone = partial(self._directory.wait_owner_gone, owner, spec.owner_client)
        await first_of(owner_gone, partial(self._changes.wait_until, lambda: spec.name not in self._specs))
        if spec.name in self._specs:
            await self.abort(spec.name)

    def _publish_routes(self) -> None:
        exposures = {name: spec.exposure for name, spec in self._specs.items() if spec.exposure}
        drain_timeouts = {name: self._specs[name].program.grace for name in exposures}
        if (exposures, drain_timeouts) != (self._routes.exposures, self._routes.drain_timeouts):
            self._routes = Routes(self._head.endpoint.actor_host.new_id(), exposures, drain_timeouts)
        self._changes.notify()
