"""The cluster for synchronous scripts and notebooks. Each call blocks, and Ctrl-C cancels it."""

import atexit
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypeVar, TypeVarTuple, Unpack, overload

import actors
from actors.wire import open_sync, sync_view
from runtime.client import _cluster, _connect
from runtime.client._deploy_options import ReplicaOptions
from runtime.client.code._guard import check_not_loading_script
from runtime.client.session._session import current_session
from runtime.client.tasks._tasks import TaskOptions
from runtime.launch import _private_cluster
from runtime.model._env import WorkOptions
from runtime.model._status import Status

__all__ = ["Cluster", "connect", "current_cluster", "open_cluster"]

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
Args = TypeVarTuple("Args")


if TYPE_CHECKING:

    class _ClusterSupervisor(actors.sync.Supervisor, Protocol):
        def spawn(
            self,
            cls: Callable[[*Args], actors.Actor],
            /,
            *args: *Args,
            name: str | None = None,
            restart: actors.Restart = "permanent",
            **options: Unpack[WorkOptions],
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

    def close(self) -> None:
        """Do what leaving the `with` block does: stop this client's actors, and a private cluster."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *failure: Any) -> None:
        atexit.unregister(self.close)
        self._opened.__exit__(*failure)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._view, name)

    def __dir__(self) -> list[str]:
        return [*dir(self._view), "close"]

    def __repr__(self) -> str:
        return f"<cluster at {self.address}>"

    if TYPE_CHECKING:
        # No type can say "this class, but with blocking methods", so refs are typed as `Any`.
        address: str
        http_url: str
        grpc_address: str

        def status(self) -> Status: ...
        def spawn(self, cls: Callable[[*Args], actors.Actor], /, *args: *Args, **options: Any) -> Any: ...
        def deploy(self, cls: Callable[[*Args], actors.Actor], /, *args: *Args, **options: Any) -> Any: ...
        def lookup(self, cls: type[actors.Actor], name: str) -> Any: ...
        def undeploy(self, name: str) -> None: ...
        def request_capacity(
            self,
            resources: Mapping[str, float | str],
            *,
            count: int = 1,
            labels: Mapping[str, str] | None = None,
        ) -> AbstractContextManager[None]: ...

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
            function: Callable[[T], Awaitable[R] | R],
            items: Iterable[T],
            /,
            *,
            return_errors: Literal[True],
            **options: Any,
        ) -> AbstractContextManager[Iterator[Any]]: ...
        @overload
        def map(
            self, function: Callable[[T], Awaitable[R]], items: Iterable[T], /, **options: Any
        ) -> AbstractContextManager[Iterator[R]]: ...
        @overload
        def map(
            self, function: Callable[[T], R], items: Iterable[T], /, **options: Any
        ) -> AbstractContextManager[Iterator[R]]: ...
        def map(self, function: Any, items: Any, /, **options: Any) -> Any: ...


def _synchronous(opener: Callable[P, AbstractAsyncContextManager[_cluster.Cluster]]) -> Callable[P, Cluster]:
    @wraps(opener)
    def open(*args: P.args, **kwargs: P.kwargs) -> Cluster:
        check_not_loading_script()
        opened = ExitStack()
        cluster = Cluster(opened.enter_context(open_sync(partial(opener, *args, **kwargs))), opened)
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
