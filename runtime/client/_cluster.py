"""`Cluster`: what a program can ask of the cluster that it is connected to."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar, TypeVarTuple, Unpack, cast, overload

import trio

import actors
from actors import Restart, Strategy, wire
from runtime.base._checks import check_count, check_name
from runtime.base._errors import Infeasible
from runtime.base._public import public
from runtime.base._waiting import persistently
from runtime.client._deploy_options import (
    ReplicaOptions,
    check_canary,
    inherit_exposure,
    make_deploy,
    make_spec,
)
from runtime.client._deploying import change_deployment, log_outcome
from runtime.client._reserve import open_reservation
from runtime.client._supervisor import ClusterSupervisor
from runtime.client.code._script import main_script_name
from runtime.client.keyed._keys import delete_key, open_keys
from runtime.client.serving._exposing import expose
from runtime.client.session._session import ClusterSession, current_session
from runtime.client.sharing._common import CommonValues
from runtime.client.tasks._batches import BatchedMap
from runtime.client.tasks._map import Map
from runtime.client.tasks._tasks import RemoteFunction, TaskOptions, remote_function
from runtime.model._env import SpawnOptions
from runtime.model._gangs import GangPlacement, Slot, check_gang, check_needs_or_slot
from runtime.model._needs import check_needs
from runtime.model._status import Status
from runtime.model.serving._exposure import DEFAULT_REQUEST_TIMEOUT
from runtime.model.serving._versions import Deploy
from runtime.services._directory import Listing

A = TypeVar("A", bound=actors.Actor)
T = TypeVar("T")
R = TypeVar("R")
Args = TypeVarTuple("Args")


@public
class Cluster:
    """A connection to a cluster, through which a program starts actors, tasks and deployments.

    Get one from `connect`, `open_cluster` or `current_cluster`. The methods that start work take the options
    `resources`, `labels`, `placement` and `wait_for_node`, which say where it runs, and `env`. They raise
    `Infeasible` if no node could ever hold it. To pass keywords to your own class or function, wrap it in
    `functools.partial`.
    """

    def __init__(self, session: ClusterSession) -> None:
        self._opened_with = session

    @property
    def _session(self) -> ClusterSession:
        if self._opened_with.endpoint.is_inherited:
            raise RuntimeError(
                "this Cluster belongs to the Trio run of the process from which this one was forked; "
                "get the child's own from runtime.current_cluster() or runtime.sync.current_cluster()"
            )
        return self._opened_with

    def __reconnect__(self) -> "tuple[wire.ActorHost, Cluster]":
        session = self._opened_with.in_this_process()
        return session.endpoint.actor_host, Cluster(session)

    @property
    def address(self) -> str:
        """The head's address, in the form that `connect` and `runtime start --address` take."""
        return self._session.head.url

    @property
    def http_url(self) -> str:
        """The base URL of an HTTP ingress. Raises `ActorNotFound` if the cluster has no node.

        A worker gets the ingress of its own node. A client gets that of a living node, preferably the one
        beside the head.
        """
        return _require_ingress(self._session.http_url)

    @property
    def grpc_address(self) -> str:
        """The HOST:PORT where the ingress of `http_url` serves gRPC, once a deployment has `grpc=True`."""
        return _require_ingress(self._session.grpc_address)

    async def status(self) -> Status:
        """Describe the cluster's nodes, resources, waiting work and deployments."""
        return await self._session.cluster_info.status()

    @asynccontextmanager
    async def request_capacity(
        self, resources: Mapping[str, float | str], *, count: int = 1, labels: Mapping[str, str] | None = None
    ) -> AsyncIterator[None]:
        """Ask the autoscaler to keep enough nodes for `count` pieces of this work, during the block.

        This reserves nothing, and does not wait for the nodes. Raises `Infeasible` if no node could hold one
        piece.
        """
        session = self._session
        check_count("count", count, 1)
        shape = check_needs({"resources": resources, "labels": labels}).shape
        with wire.unwrap_actor_errors():
            reason = await session.autoscaler.check_feasible(shape)
        if reason is not None:
            raise Infeasible(reason)
        async with actors.open_background() as nursery:
            nursery.start_soon(persistently, session.autoscaler.hold_capacity, shape, count, session.console)
            yield

    def reserve(
        self,
        slots: Sequence[Mapping[str, float | str]],
        *,
        placement: GangPlacement = "spread",
        labels: Mapping[str, str] | None = None,
        wait_for_node: bool = False,
    ) -> AbstractAsyncContextManager[list[Slot]]:
        """Wait until all of these resources can be held at once, and hold them for the length of a block.

        It holds nothing while it waits, and raises `Infeasible` if the slots could never all fit. "spread"
        prefers different nodes and "pack" prefers few, while "separate" requires a node for each slot and
        "together" requires one node for all. Leaving the block ends the actors that are still in the slots.

            async with cluster.reserve([{"CPU": 1}] * 3) as slots:
                ranks = [await cluster.spawn(Trainer, i, slot=slot) for i, slot in enumerate(slots)]
        """
        return open_reservation(self._session, check_gang(slots, labels, placement), bool(wait_for_node))

    @wire.hiding_own_frames
    async def spawn(
        self,
        cls: Callable[[*Args], A],
        /,
        *args: *Args,
        name: str | None = None,
        restart: Restart = "temporary",
        detached: bool = False,
        get_existing: bool = False,
        max_restarts: int = 10,
        **options: Unpack[SpawnOptions],
    ) -> A:
        """Start `cls(*args)` in a process of its own, and return its ref once it is ready.

        The actor ends with this client's block, or with the actor that spawned it, unless it is `detached`.
        `restart` says after which deaths it is restarted, and `max_restarts` limits its consecutive failures.
        Raises `SpawnFailed` if it cannot start.

        `name` is unique in the cluster, and one that is in use raises `NameTaken`. With `get_existing`, which
        needs `detached`, the actor that already has the name is returned instead. `slot` runs the actor in a
        slot from `reserve`.

            counter = await cluster.spawn(Counter, 10, resources={"CPU": 1})
            total = await counter.add(1)
        """
        session = self._session
        wire.check_restart(restart)
        check_count("max_restarts", max_restarts, 0)
        if name is not None:
            check_name(name)
        if get_existing and not (detached and name):
            raise ValueError(
                "get_existing=True needs a name and detached=True, as a shared actor has no one owner"
            )
        needs = check_needs_or_slot(options, SpawnOptions)
        if detached and options.get("slot") is not None:
            raise ValueError("an actor in a slot ends with its reservation, so it cannot be detached")
        actor_class, positional, keywords = wire.split_factory(cls, args)
        program = await session.ship(actor_class, positional, keywords, options.get("env"))
        spec = session.new_spec(actor_class, name, program, needs)
        spec = replace(spec, name=name, restart=restart, max_restarts=max_restarts, slot=options.get("slot"))
        if detached:
            spec = replace(spec, owner=None, owner_client=None, ancestors=())
        return cast(A, self._ref_to(actor_class, await session.create(spec, get_existing=get_existing)))

    @wire.hiding_own_frames
    async def lookup(self, cls: type[A], name: str) -> A:
        """Return a ref to the actor, or a handle to the deployment, that has this name.

        Raises `ActorNotFound` if there is none, and `TypeError` if it is known not to be a `cls`.
        """
        wire.split_factory(cls, ())
        with wire.unwrap_actor_errors():
            listing = await self._session.directory.lookup(name)
        ref = self._ref_to(cls, listing)
        if listing.id is None:
            await self._session.routers.target(name).learn_replicas()
        return ref

    @wire.hiding_own_frames
    async def list_actors(self, cls: type[A]) -> list[A]:
        """Return refs to the running cluster actors of a class and its subclasses, the oldest first.

        Every client's actors are listed, with or without a name. The replicas of deployments are not.
        """
        actor_class, _, _ = wire.split_factory(cls, ())
        listings = await self._session.directory.list_running(
            wire.qualified_name(actor_class), main_script_name()
        )
        return [self._ref_to(_closest_class(cls, each.class_name), each) for each in listings]

    def open_supervisor(
        self, strategy: Strategy = "one_for_one", *, max_restarts: int = 3, within: float = 5.0
    ) -> AbstractAsyncContextManager[ClusterSupervisor]:
        """Like `actors.open_supervisor`, with each child in a process of its own on any node."""
        return ClusterSupervisor(self._session, strategy, max_restarts, within)._open()

    def share(self, value: T) -> AbstractAsyncContextManager[T]:
        """Yield a snapshot of `value` that crosses the network once for each node, however often it is sent.

        The snapshot equals `value` and has its type. Receivers map its arrays without copying them, and what
        they write is private. It lasts for the block, and for as long as a receiver still uses it. Raises
        `SharedValueUnavailable` if there is too little memory, as does a call that needs one which is lost.

            async with cluster.share(dataset) as shared:
                model = await cluster.run(fit, shared)
        """
        return self._session.sharer.share(value)

    @overload
    async def run(
        self, function: Callable[[*Args], Awaitable[R]], /, *args: *Args, **options: Unpack[TaskOptions]
    ) -> R: ...
    @overload
    async def run(
        self, function: Callable[[*Args], R], /, *args: *Args, **options: Unpack[TaskOptions]
    ) -> R: ...
    @wire.hiding_own_frames
    async def run(
        self, function: Callable[[*Args], Any], /, *args: *Args, **options: Unpack[TaskOptions]
    ) -> Any:
        """Call a plain or async function in a worker, and return its result.

        The task reserves one CPU by default. Its exception is raised here as a `RemoteError`. `retries` is
        how often to run it again if its worker dies. After running for `timeout` seconds it raises
        `TimeoutError`. It also takes `resources`, `labels`, `placement`, `wait_for_node` and `env`.

            length = await cluster.run(math.hypot, 3, 4)
        """
        return await remote_function(self._session, function, options)(*args)

    @overload
    def map(
        self,
        function: Callable[[T], Awaitable[R]],
        items: Iterable[T] | AsyncIterable[T],
        /,
        *,
        ordered: bool = ...,
        return_errors: Literal[False] = ...,
        max_in_flight: int = ...,
        **options: Unpack[TaskOptions],
    ) -> AbstractAsyncContextManager[AsyncIterator[R]]: ...
    @overload
    def map(
        self,
        function: Callable[[T], R],
        items: Iterable[T] | AsyncIterable[T],
        /,
        *,
        ordered: bool = ...,
        return_errors: Literal[False] = ...,
        max_in_flight: int = ...,
        **options: Unpack[TaskOptions],
    ) -> AbstractAsyncContextManager[AsyncIterator[R]]: ...
    @overload
    def map(
        self,
        function: Callable[[T], Awaitable[R]],
        items: Iterable[T] | AsyncIterable[T],
        /,
        *,
        ordered: bool = ...,
        return_errors: bool,
        max_in_flight: int = ...,
        **options: Unpack[TaskOptions],
    ) -> AbstractAsyncContextManager[AsyncIterator[R | Exception]]: ...
    @overload
    def map(
        self,
        function: Callable[[T], R],
        items: Iterable[T] | AsyncIterable[T],
        /,
        *,
        ordered: bool = ...,
        return_errors: bool,
        max_in_flight: int = ...,
        **options: Unpack[TaskOptions],
    ) -> AbstractAsyncContextManager[AsyncIterator[R | Exception]]: ...
    def map(
        self,
        function: Callable[[Any], Any],
        items: Iterable[Any] | AsyncIterable[Any],
        /,
        *,
        ordered: bool = True,
        return_errors: bool = False,
        max_in_flight: int = 256,
        **options: Unpack[TaskOptions],
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
        """Apply a function, or a method of a ref or handle, to each item, with the options of `run`.

        Results come in the order of the items, or as they finish if `ordered` is false. At most
        `max_in_flight` items are taken ahead of the results that have been read. With `return_errors`, an
        item's exception takes the place of its result. Leaving the block cancels the remaining work.

            async with cluster.map(math.sqrt, range(100)) as roots:
                async for root in roots: ...
        """
        check_count("max_in_flight", max_in_flight, 1)
        session = self._session
        apply = remote_function(session, function, options, many=True)
        _, args, kwargs = wire.split_partial(function, ())
        pickles = apply.function.pickles if isinstance(apply, RemoteFunction) else []
        common = CommonValues(session.sharer, (*args, *kwargs.values(), *pickles), items)
        shape = max_in_flight, ordered, return_errors
        # A span belongs to a call, so each item needs a call of its own while spans are recorded.
        if isinstance(apply, RemoteFunction) and not session.settings.tracing:
            return common.around(BatchedMap(session, apply, common, *shape).open(items))
        return common.around(Map(partial(common.apply, apply), *shape, common).open(items))

    @wire.hiding_own_frames
    async def deploy(
        self,
        cls: Callable[[*Args], A],
        /,
        *args: *Args,
        name: str | None = None,
        route: str | None = None,
        grpc: bool = False,
        bearer_token: str | None = None,
        request_timeout: float = DEFAULT_REQUEST_TIMEOUT,
        cors_origins: Sequence[str] | None = None,
        version: str | None = None,
        max_unavailable: int = 0,
        canary: float | None = None,
        **options: Unpack[ReplicaOptions],
    ) -> A:
        """Keep replicas of `cls(*args)` running until `undeploy`, and return a handle once they are ready.

        `replicas` is a number or an `Autoscale`, and `name` defaults to the class's name. Deploying under an
        existing name rolls out the new version, with at most `max_unavailable` replicas missing. If that
        fails to start, or fails its requests clearly more often than the old one, it is rolled back and
        `SpawnFailed` is raised. `version` is a label for the status. It also takes `concurrency`,
        `max_ongoing`, `max_queued`, `start_timeout`, `drain_timeout`, and the placement options and `env` of
        `run`.

        With `canary=0.1`, the new version runs beside the old one and gets a tenth of the traffic, until
        `promote` or `rollback`. `user_config` is passed to the `reconfigure` method of every replica, before
        its first request and at each change, with no restart.

        `route` serves the class's endpoints or ASGI app over HTTP, and `grpc` serves its gRPC methods. Such
        requests must carry `bearer_token`, if given, and are cancelled after `request_timeout` seconds.
        Browsers let pages from `cors_origins`, such as ["https://example.com"] or ["*"], call the route.

            model = await cluster.deploy(Model, replicas=2, route="/model")
            label = await model.predict("some text")
        """
        parts = wire.split_factory(cls, args)
        name = parts[0].__name__ if name is None else name
        interface = wire.interface_of(parts[0])
        exposure = expose(interface, route, grpc, bearer_token, request_timeout, version, cors_origins)
        check_canary(canary)
        if canary is not None and exposure is None:
            exposure = await inherit_exposure(self._session, parts[0], name, version)
        spec = await make_spec(self._session, parts, options, name, exposure, version, max_unavailable)
        return cast(
            A, await self._deploy(parts[0], make_deploy(self._session, parts[0], spec, options, canary))
        )

    @wire.hiding_own_frames
    async def promote(self, name: str) -> None:
        """Give all of a deployment's traffic to its canary, and return once the old version has drained.

        Raises `ActorNotFound` if there is no canary, and `SpawnFailed` if the rollout fails.

            await cluster.deploy(ModelV2, name="model", canary=0.1)
            await cluster.promote("model")
        """
        check_name(name)
        session, id = self._session, self._session.endpoint.actor_host.new_id()
        log_outcome(name, await change_deployment(session, name, session.controller.promote, name, id))

    @wire.hiding_own_frames
    async def rollback(self, name: str) -> None:
        """End a deployment's canary or rollout. If it has neither, go back to the version before.

        Each further call goes back by one more, up to five. Raises `ActorNotFound` if there is no earlier
        version, and `SpawnFailed` if that no longer starts.

            await cluster.rollback("model")
        """
        check_name(name)
        session, id = self._session, self._session.endpoint.actor_host.new_id()
        log_outcome(name, await change_deployment(session, name, session.controller.rollback, name, id))

    @wire.hiding_own_frames
    async def undeploy(self, name: str) -> None:
        """Drain a deployment's replicas and remove it. Raises `ActorNotFound` if it does not exist."""
        controller = self._session.controller
        with wire.unwrap_actor_errors():
            # If the head restarts, the retried request may find the deployment gone. That is not an error.
            existed = await controller.watch(name, None) is not None
            await controller.undeploy(name, existed)

    def keys(self, name: str, *, prefix: str = "") -> AbstractAsyncContextManager[AsyncIterator[str]]:
        """Yield the keys of a keyed deployment that have a state, a timer or a post, in order.

        This reads the store a page at a time, so it wakes no key and also works after `undeploy`. Raises
        `StoreUnavailable` if the store cannot be reached.

            async with cluster.keys("rooms", prefix="lo") as keys:
                async for key in keys: ...
        """
        return open_keys(self._session, name, prefix)

    @wire.hiding_own_frames
    async def delete_key(self, name: str, key: str) -> None:
        """Delete a key's state, timers and posts, if it has any. This also works after `undeploy`.

        await cluster.delete_key("rooms", "lobby")
        """
        await delete_key(self._session, name, key)

    @asynccontextmanager
    async def open_pool(
        self, cls: Callable[[*Args], A], /, *args: *Args, **options: Unpack[ReplicaOptions]
    ) -> AsyncIterator[A]:
        """Run replicas of `cls(*args)` for the length of a block, and yield a handle to them. See `deploy`.

        The replicas are drained if the block ends normally, and are killed otherwise.
        """
        session = self._session
        parts = wire.split_factory(cls, args)
        wire.interface_of(parts[0]).check_unkeyed()
        name = f"{parts[0].__name__}-pool-{session.endpoint.actor_host.new_id()[:8]}"
        spec = await make_spec(session, parts, options, name=name)
        cleanup: Callable[[], Awaitable[None]] | None = partial(session.controller.abort, name)
        try:
            spec = replace(spec, owner=session.owner, owner_client=session.owner_client)
            yield cast(A, await self._deploy(parts[0], Deploy(name, spec)))
            drain = partial(session.controller.undeploy, name, True)
            with trio.move_on_after(spec.program.grace + session.settings.head_timeout) as patience:
                await persistently(drain)
            # If the head is down, the drain is asked for in the background until it is back.
            cleanup = drain if patience.cancelled_caught else None
        finally:
            if cleanup is not None:
                await session.finish_even_if_cancelled(cleanup)

    async def _deploy(self, cls: type[A], deploy: Deploy) -> A:
        session, name = self._session, deploy.spec.name
        log_outcome(name, await change_deployment(session, name, session.controller.deploy, deploy))
        handle = session.routers.target(name)
        await handle.learn_replicas()
        return wire.make_ref(cls, handle)

    def _ref_to(self, cls: type[A], listing: Listing) -> A:
        actual = wire.find_class(listing.class_name)
        # A class can be loaded twice, as a script and as a module, so an equal name also counts as a match.
        if actual is not None and not issubclass(actual, cls) and actual.__name__ != cls.__name__:
            raise TypeError(f"{listing.label} is a {listing.class_name}, not a {cls.__name__}")
        if listing.id is None:
            return wire.make_ref(cls, self._session.routers.target(listing.label))
        route = self._session.route(listing.id, listing.label)
        if listing.location is not None:
            route.move_to(listing.location)
        return wire.make_ref(cls, route)


def _closest_class(cls: type[A], name: str) -> type[A]:
    """Return the subclass of `cls` that has this name if it is imported here, so that its methods work."""
    found = wire.find_class(name)
    return found if found is not None and issubclass(found, cls) else cls


def _require_ingress(address: str | None) -> str:
    if address is None:
        raise actors.ActorNotFound("the cluster has no node, and so no ingress; `runtime start` adds one")
    return address


@public
def current_cluster() -> Cluster:
    """Return the cluster, from inside a worker or a `connect` block. Raises `RuntimeError` elsewhere.

    Actors that a worker spawns through it end with that worker's actor, unless they are detached.
    """
    session = current_session()
    return wire.for_any_loop(session.endpoint.actor_host, Cluster(session))
