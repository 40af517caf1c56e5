"""The serve controller, which knows which deployments exist and passes requests to their actors."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import dropwhile

import trio

import actors
from actors import ActorNotFound
from actors.wire import ChangeNotifier, unwrap_actor_errors
from runtime.base._waiting import first_of
from runtime.client.code._unshipped import is_simulated
from runtime.head.directory._context import HeadContext
from runtime.head.directory._directory import Directory
from runtime.head.serving._deployment import Deployment
from runtime.head.storage._events import record_event
from runtime.model._status import DeploymentStatus
from runtime.model.serving._exposure import Exposure, check_no_clash
from runtime.model.serving._spec import DeploymentSpec, Routes, Table
from runtime.model.serving._versions import (
    Deploy,
    Failure,
    Outcome,
    Versions,
    after_deploy,
    after_promotion,
    after_restoring,
    after_rollback,
    describe_differences,
    without_canary,
)
from runtime.services._observing import Level
from runtime.services._serving import ControllerService

_INGRESS_SECONDS = 5.0


class _NotTheLastChange(Exception):
    pass


class Controller(ControllerService, concurrency=1_000_000, grace=0):
    def __init__(self, head: HeadContext, directory: Directory) -> None:
        self._head = head
        self._directory = directory
        self._deployments: dict[str, Deployment] = {}
        self._specs: dict[str, DeploymentSpec] = {}
        self._last_changes: dict[str, str] = {}
        """The id of the request that last changed each deployment."""
        self._rolling: dict[str, DeploymentSpec] = {}
        self._deploys: list[Deploy] = []
        """The deploys that have not been answered, in the order in which they take effect."""
        self._rollbacks = Counter[str]()
        """How many rollbacks of each deployment are under way."""
        self._locks: defaultdict[str, trio.Lock] = defaultdict(trio.Lock)
        self._routes = Routes(head.endpoint.actor_host.new_id(), {}, {})
        self._ingress_stamps: dict[str, str | None] = {}
        self._ingress_changes = ChangeNotifier()
        self._route_changes = ChangeNotifier()
        """Every node waits on this, so nothing but news of the routes may notify it."""
        self._changes = ChangeNotifier()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_supervisor() as self._supervisor, actors.open_background() as self._nursery:
            for spec in (each.current for each in await self._head.store.read_deployments()):
                await self._directory.claim_name(spec.name, spec.program.class_name)
                await self._open(spec.name)
                self._commit(spec)
            for name in await self._directory.deployments_with_replicas():
                if name not in self._deployments:
                    self._nursery.start_soon(self._remove_unless_deployed, name, await self._open(name))
            yield

    async def deploy(self, deploy: Deploy) -> Outcome:
        async def decide(before: Versions | None) -> Versions:
            return after_deploy(before, deploy)

        self._deploys.append(deploy)
        try:
            return await self._change(deploy.spec.name, deploy.id, decide, is_judged=True)
        finally:
            self._deploys.remove(deploy)

    async def promote(self, name: str, id: str) -> Outcome:
        async def decide(before: Versions | None) -> Versions:
            return after_promotion(_existing(name, before))

        return await self._change(name, id, decide, is_judged=True)

    async def rollback(self, name: str, id: str) -> Outcome:
        # Two people who react to one fault must not go back by two versions.
        is_undone = name in self._rollbacks
        if not is_undone and name in self._rolling:
            if name not in self._specs:
                raise ActorNotFound(f"{name} is still starting its first version; undeploy it instead")
            with suppress(actors.ActorDied):
                is_undone = await self._deployments[name].call_off(
                    f"was rolled back by request, before version {self._rolling[name].revision} was serving"
                )

        async def decide(before: Versions | None) -> Versions:
            before = _existing(name, before)
            if is_undone or before.canary is not None:
                return without_canary(before)
            return after_rollback(before, await self._head.store.read_earlier(name, before.depth - 1))

        self._rollbacks[name] += 1
        try:
            return await self._change(name, id, decide, is_judged=False)
        finally:
            self._rollbacks -= Counter([name])

    async def restore(self, name: str, undone: str, versions: Versions | None) -> Failure | bool:
        if versions is None:
            async with self._lock(name):
                stored = await self._head.store.read_deployment(name)
                if is_ours := stored is not None and stored.change == undone:
                    await self._remove(name)
            return is_ours

        async def decide(before: Versions | None) -> Versions:
            if before is None or before.change != undone:
                raise _NotTheLastChange
            return after_restoring(before, versions)

        with suppress(_NotTheLastChange):
            return (await self._change(name, f"{undone} undone", decide, is_judged=False)).failure or True
        return False

    async def versions(self, name: str) -> Versions | None:
        return await self._head.store.read_deployment(name)

    async def _change(
        self, name: str, id: str, decide: Callable[[Versions | None], Awaitable[Versions]], *, is_judged: bool
    ) -> Outcome:
        routes, has_to_wait = self._routes, name in self._locks
        async with self._lock(name):
            before = await self._head.store.read_deployment(name)
            if before is not None and before.change == id:
                after, failure = before, None
            else:
                after = await decide(before)
                after = replace(after, change=id, differences=describe_differences(before, after))
                failure = await self._roll(before, after, is_judged)
            deployment = self._deployments.get(name)
        if deployment is not None:
            with suppress(actors.ActorDied):
                await deployment.wait_until_settled(failure is not None)
        if self._routes.exposures.get(name) != routes.exposures.get(name):
            await self._wait_for_ingresses()
        newest, share = after.newest, after.share if after.canary else None
        outcome = Outcome(newest.revision, newest.replicas, share, after.differences, failure)
        if has_to_wait and before is not None:
            outcome = replace(outcome, followed=before.newest.revision)
        return replace(outcome, overtaken_by=None if failure else await self._find_successor(name, after))

    async def _find_successor(self, name: str, ours: Versions) -> str | None:
        """Return the version that a later request has put in the place of ours, or is about to."""
        latest: Versions | None = ours
        if self._last_changes.get(name) != ours.change:  # A spec may be large, so it is read only if need be.
            latest = await self._head.store.read_deployment(name)
        if latest is None:
            return None
        later = dropwhile(lambda each: each.id != ours.change, self._deploys)
        for deploy in list(later)[1:]:
            latest = after_deploy(latest, deploy) if deploy.spec.name == name else latest
        spec = ours.newest
        if any(
            (each.revision, each.user_config) == (spec.revision, spec.user_config) for each in latest.specs
        ):
            return None
        return latest.newest.revision

    async def _roll(self, before: Versions | None, after: Versions, is_judged: bool) -> Failure | None:
        spec = after.current
        name = spec.name
        for each in after.specs:
            self._check_route(each)
        self._rolling[name] = after.newest
        if after.newest.exposure:
            self._route_changes.notify()
        try:
            with unwrap_actor_errors():
                await self._directory.claim_name(name, spec.program.class_name)
            if name not in self._deployments:
                self._head.requests.forget(name)
            deployment = self._deployments.get(name) or await self._open(name)
            if before is not None and not is_judged and before.current == spec and after.canary is None:
                # Ending a canary must not depend on the health of the version that stays.
                await deployment.switch(after)
                if before.canary is not None:
                    _record_rollback(name, f"its canary {before.canary.revision} by request")
                    return None
            failure = await deployment.roll(after, is_judged)
            if before is not None and after.depth < before.depth and failure is None:
                _record_rollback(
                    name, f"from version {before.current.revision} to {spec.revision} by request"
                )
            return failure
        finally:
            del self._rolling[name]
            # However the call ended, the store has the true result of the rollout.
            with trio.move_on_after(self._head.endpoint.limits.restart_timeout, shield=True):
                await self._sync_with_store(name)

    async def _roll_back_failing_canaries(self, name: str, deployment: Deployment) -> None:
        with suppress(actors.ActorDied):
            while True:
                version, evidence = await deployment.wait_for_failing_canary()
                async with self._lock(name):
                    stored = await self._head.store.read_deployment(name)
                    if stored is not None and stored.canary and stored.canary.revision == version:
                        await deployment.switch(replace(without_canary(stored), change="", differences=()))
                        _record_rollback(name, f"its canary by itself, because {evidence}", "error")

    async def undeploy(self, name: str, missing_ok: bool) -> None:
        existed = name in self._deployments
        if existed:
            with suppress(actors.ActorDied):
                await self._deployments[name].call_off(None)
        async with self._lock(name):
            if name in self._deployments:
                await self._remove(name)
            elif not (missing_ok or existed):
                raise _not_found(name)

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
        self._ingress_changes.notify()
        try:
            await self._route_changes.wait_until(condition)
        except trio.Cancelled:
            self._ingress_stamps.pop(ingress, None)
            raise

    async def _wait_for_ingresses(self) -> None:
        """Wait until every ingress has the current routes. A late ingress is not waited for again."""
        stamps = self._ingress_stamps
        if not stamps and is_simulated(self._head.endpoint):  # Most have none.
            return
        with trio.move_on_after(_INGRESS_SECONDS):
            await self._ingress_changes.wait_until(lambda: set(stamps.values()) == {self._routes.stamp})
        for ingress in [ingress for ingress, stamp in stamps.items() if stamp != self._routes.stamp]:
            del stamps[ingress]

    def _check_route(self, spec: DeploymentSpec) -> None:
        for other in (*self._specs.values(), *self._rolling.values()):
            if other.name != spec.name:
                check_no_clash(spec.exposure, other.name, other.exposure)
            elif other.keyed != spec.keyed:
                what = "keyed" if other.keyed else "not keyed"
                raise actors.NameTaken(
                    f"the deployment {spec.name!r} is {what}, and a new version must be the same; undeploy "
                    "it first"
                )

    async def _open(self, name: str) -> Deployment:
        deployment = await self._supervisor.spawn(Deployment, name, self._head, self._directory, name=name)
        self._deployments[name] = deployment
        self._nursery.start_soon(self._roll_back_failing_canaries, name, deployment)
        return deployment

    async def _sync_with_store(self, name: str) -> None:
        stored = await self._head.store.read_deployment(name)
        if stored is not None:
            await self._directory.claim_name(name, stored.current.program.class_name)
            self._commit(stored.current)
            self._last_changes[name] = stored.change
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
        self._last_changes.pop(name, None)
        self._publish_routes()
        await self._deployments[name].remove()
        await actors.stop(self._deployments.pop(name))
        await self._directory.free_name(name)

    async def _remove_unless_deployed(self, name: str, deployment: Deployment) -> None:
        """The last head had started replicas, and had not stored a version."""
        with suppress(actors.ActorDied):
            await deployment.wait_until_released()
        async with self._lock(name):
            if name not in self._specs and self._deployments.get(name) is deployment:
                await deployment.kill_instead_of_draining()
                await self._remove(name)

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
            self._route_changes.notify()
        self._changes.notify()


def _not_found(name: str) -> ActorNotFound:
    return ActorNotFound(f"there is no deployment named {name!r}; `runtime status` lists them")


def _existing(name: str, versions: Versions | None) -> Versions:
    if versions is None:
        raise _not_found(name)
    return versions


def _record_rollback(name: str, what: str, level: Level = "info") -> None:
    record_event("deployment", name, f"deployment {name} rolled back {what}", level=level)
