"""The cluster for synchronous scripts and notebooks. Each call blocks, and Ctrl-C cancels it."""

import atexit
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypeVar, TypeVarTuple, Unpack, overload

import actors
from actors.wire import cancel_futures, open_sync, submit_future, sync_view
from runtime.client import _cluster, _connect
from runtime.client._deploy_options import ReplicaOptions
from runtime.client.code._guard import check_not_loading_script
from runtime.client.code._preferences import note_synchronous_caller
from runtime.client.session._session import ClusterSession, current_session
from runtime.client.tasks._tasks import TaskOptions, refuse_ambiguous_options, remote_function
from runtime.launch import _private_cluster
from runtime.model._env import SpawnOptions
from runtime.model._gangs import GangPlacement, Slot
from runtime.model._status import Status

__all__ = ["Cluster", "connect", "current_cluster", "open_cluster"]

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
Args = TypeVarTuple("Args")


if TYPE_CHECKING:

    class _SpawnOptions(SpawnOptions, total=False):
        name: str | None
        restart: actors.Restart
        detached: bool
        get_existing: bool
        max_restarts: int

    class _DeployOptions(ReplicaOptions, total=False):
        name: str | None
        route: str | None
        grpc: bool
        bearer_token: str | None
        request_timeout: float
        cors_origins: Sequence[str] | None
        version: str | None
        max_unavailable: int
        canary: float | None

    class _MapOptions(TaskOptions, total=False):
        ordered: bool
        max_in_flight: int

    class _ClusterSupervisor(actors.sync.Supervisor, Protocol):
        def spawn(
            self,
            cls: Callable[[*Args], actors.Actor],
            /,
            *args: *Args,
            name: str | None = None,
            restart: actors.Restart = "permanent",
            **options: Unpack[SpawnOptions],
        ) -> Any: ...


class Cluster:
    """The synchronous form of `runtime.Cluster`: the same methods, without `await` or `async`.

    The methods of its refs block too. It stays open until its `with` block ends, `close` is called or the
    program exits. Any number of threads may share it.

        with runtime.sync.connect() as cluster:
            total = cluster.spawn(Counter).add(1)
    """

    def __init__(self, view: Any, opened: ExitStack) -> None:
        self._view = view
        self._opened = opened
        self._session: ClusterSession = view._proxy_subject._session
        self._is_closed = False

    @overload
    def submit(
        self, function: Callable[[*Args], Awaitable[R]], /, *args: *Args, **options: Unpack[TaskOptions]
    ) -> Future[R]: ...
    @overload
    def submit(
        self, function: Callable[[*Args], R], /, *args: *Args, **options: Unpack[TaskOptions]
    ) -> Future[R]: ...
    def submit(
        self, function: Callable[[*Args], Any], /, *args: *Args, **options: Unpack[TaskOptions]
    ) -> Future[Any]:
        """Start what `run` would, and return a `concurrent.futures.Future` of its result.

        Cancelling the future cancels the work, even once it runs. So does closing the cluster.

            futures = [cluster.submit(math.sqrt, number) for number in range(100)]
            for future in concurrent.futures.as_completed(futures, timeout=60):
                print(future.result())
        """
        if self._is_closed:
            raise RuntimeError("cannot submit work to a cluster that has been closed")
        if options:
            refuse_ambiguous_options(function, args, options)
        note_synchronous_caller()
        session = self._session.in_this_process()
        prepare = partial(remote_function, session, options=options)
        future: Future[Any] = submit_future(session.endpoint, prepare, function, args)
        return future

    def close(self) -> None:
        """Do what leaving the `with` block does.

        It cancels the unfinished futures, and stops this client's actors and a private cluster.
        """
        self.__exit__(None, None, None)

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *failure: Any) -> None:
        atexit.unregister(self.close)
        self._opened.__exit__(*failure)

    def _end_futures(self, failure: type[BaseException] | None, *_: object) -> None:
        self._is_closed = True
        if (count := cancel_futures(self._session.endpoint)) and failure is None:
            logging.getLogger("runtime").warning(
                "closing the cluster cancelled the futures that had not finished (%d); "
                "wait for them first, or cancel them yourself",
                count,
            )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        note_synchronous_caller()
        return getattr(self._view, name)

    def __dir__(self) -> list[str]:
        return [*dir(self._view), "close", "submit"]

    def __repr__(self) -> str:
        return f"<cluster at {self.address}>"

    if TYPE_CHECKING:
        # No type can say "this class, but with blocking methods", so refs are typed as `Any`. A program may
        # annotate one with its class, and then its calls through `submit`, `run` and `map` are checked.
        address: str
        http_url: str
        grpc_address: str

        def status(self) -> Status: ...
        def spawn(
            self, cls: Callable[[*Args], actors.Actor], /, *args: *Args, **options: Unpack[_SpawnOptions]
        ) -> Any: ...
        def deploy(
            self, cls: Callable[[*Args], actors.Actor], /, *args: *Args, **options: Unpack[_DeployOptions]
        ) -> Any: ...
        def lookup(self, cls: type[actors.Actor], name: str) -> Any: ...
        def list_actors(self, cls: type[actors.Actor]) -> list[Any]: ...
        def promote(self, name: str) -> None: ...
        def rollback(self, name: str) -> None: ...
        def undeploy(self, name: str) -> None: ...
        def keys(self, name: str, *, prefix: str = "") -> AbstractContextManager[Iterator[str]]: ...
        def delete_key(self, name: str, key: str) -> None: ...
        def share(self, value: T) -> AbstractContextManager[T]: ...
        def request_capacity(
            self,
            resources: Mapping[str, float | str],
            *,
            count: int = 1,
            labels: Mapping[str, str] | None = None,
        ) -> AbstractContextManager[None]: ...

        def reserve(
            self,
            slots: Sequence[Mapping[str, float | str]],
            *,
            placement: GangPlacement = "spread",
            labels: Mapping[str, str] | None = None,
            wait_for_node: bool = False,
        ) -> AbstractContextManager[list[Slot]]: ...

        def open_supervisor(
            self, strategy: actors.Strategy = "one_for_one", *, max_restarts: int = 3, within: float = 5.0
        ) -> AbstractContextManager[_ClusterSupervisor]: ...

        def open_pool(
            self, cls: Callable[[*Args], actors.Actor], /, *args: *Args, **options: Unpack[ReplicaOptions]
        ) -> AbstractContextManager[Any]: ...
        @overload
        def run(
            self, function: Callable[[*Args], Awaitable[R]], /, *args: *Args, **options: Unpack[TaskOptions]
        ) -> R: ...
        @overload
        def run(
            self, function: Callable[[*Args], R], /, *args: *Args, **options: Unpack[TaskOptions]
        ) -> R: ...
        def run(self, function: Callable[[*Args], Any], /, *args: *Args, **options: Any) -> Any: ...
        @overload
        def map(
            self,
            function: Callable[[T], Awaitable[R]],
            items: Iterable[T],
            /,
            *,
            return_errors: Literal[False] = ...,
            **options: Unpack[_MapOptions],
        ) -> AbstractContextManager[Iterator[R]]: ...
        @overload
        def map(
            self,
            function: Callable[[T], R],
            items: Iterable[T],
            /,
            *,
            return_errors: Literal[False] = ...,
            **options: Unpack[_MapOptions],
        ) -> AbstractContextManager[Iterator[R]]: ...
        @overload
        def map(
            self,
            function: Callable[[T], Awaitable[R]],
            items: Iterable[T],
            /,
            *,
            return_errors: bool,
            **options: Unpack[_MapOptions],
        ) -> AbstractContextManager[Iterator[R | Exception]]: ...
        @overload
        def map(
            self,
            function: Callable[[T], R],
            items: Iterable[T],
            /,
            *,
            return_errors: bool,
            **options: Unpack[_MapOptions],
        ) -> AbstractContextManager[Iterator[R | Exception]]: ...
        def map(self, function: Any, items: Any, /, **options: Any) -> Any: ...


def _synchronous(opener: Callable[P, AbstractAsyncContextManager[_cluster.Cluster]]) -> Callable[P, Cluster]:
    @wraps(opener)
    def open(*args: P.args, **kwargs: P.kwargs) -> Cluster:
        check_not_loading_script()
        opened = ExitStack()
        cluster = Cluster(opened.enter_context(open_sync(partial(opener, *args, **kwargs))), opened)
        opened.push(cluster._end_futures)
        atexit.register(cluster.close)
        return cluster

    open.__module__ = __name__  # Otherwise a notebook would pickle a copy of this code, and not its name.
    return open


connect = _synchronous(_connect.connect)
"""Connect to a running cluster, and return a `Cluster` that is already open. See `runtime.connect`."""
open_cluster = _synchronous(_private_cluster.open_cluster)
"""Start a private cluster, and return a `Cluster` that is already open. See `runtime.open_cluster`."""


def current_cluster() -> Cluster:
    """Return the cluster, from inside a plain task or a blocking method. Closing the result does nothing."""
    session = current_session()
    return Cluster(sync_view(session.endpoint.actor_host, _cluster.Cluster(session)), ExitStack())
