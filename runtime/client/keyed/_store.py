"""The way from any process to the key store, wherever that is at the moment."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import trio

import actors
from actors.wire import Address, ChangeNotifier, Endpoint, unwrap_actor_errors
from runtime.base._errors import StoreUnavailable
from runtime.base._waiting import persistently
from runtime.model._store_url import PostgresUrl
from runtime.services._base import open_unlimited_supervisor
from runtime.services._key_store import (
    KeyStoreService,
    StoreKeeperService,
    StorePlace,
    StoreProcess,
    StoreTrouble,
)

if TYPE_CHECKING:
    from runtime.client.session._session import ClusterSession

FIND_SECONDS = 15.0
ANSWER_SECONDS = 20.0

StartTask = Callable[[Callable[[], Awaitable[None]]], None]

_of_sessions: dict["ClusterSession", KeyStoreService] = {}


async def key_store_of(session: "ClusterSession") -> KeyStoreService:
    """Return the session's way to the store. The result stays good when the store is started again."""
    if session not in _of_sessions:

        async def forget() -> None:
            try:
                await trio.sleep_forever()
            finally:
                del _of_sessions[session]

        _of_sessions[session] = reach_key_store(session.endpoint, session.head, session.start_in_background)
        session.start_in_background(forget)
    return _of_sessions[session]


def reach_key_store(endpoint: Endpoint, head: Address, start_task: StartTask) -> KeyStoreService:
    """Return a stand-in for a ref to the store. It costs nothing until its first call."""
    return cast(KeyStoreService, _Follower(endpoint, StoreKeeperService.at(endpoint, head), start_task))


class _Follower:
    """Sends each call to the place that the head last named, so calls go on while the head is down."""

    def __init__(self, endpoint: Endpoint, keeper: StoreKeeperService, start_task: StartTask) -> None:
        self._endpoint = endpoint
        self._keeper = keeper
        self._start_task: StartTask | None = start_task
        self._store: KeyStoreService | StoreTrouble | None = None
        self._changes = ChangeNotifier()
        self._calls: set[trio.CancelScope] = set()

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        if method not in KeyStoreService.__abstractmethods__:
            raise AttributeError(method)
        return partial(self._call, method)

    async def _call(self, method: str, *args: object, **kwargs: object) -> Any:
        store = self._store if self._store is not None else await self._find()
        if isinstance(store, StoreTrouble):
            await trio.lowlevel.checkpoint()
            raise StoreUnavailable(store.reason)
        may_write = method in ("exchange", "remove_pending", "delete_key")
        self._calls.add(scope := trio.move_on_after(ANSWER_SECONDS))
        try:
            with scope, unwrap_actor_errors():
                return await getattr(store, method)(*args, **kwargs)
        except (actors.ActorDied, actors.ActorUnreachable) as error:
            reason = str(error.cause) if isinstance(error, actors.ActorDied) else error.reason
            raise StoreUnavailable(
                f"it is not running ({reason})", may_write and error.may_have_run
            ) from None
        finally:
            self._calls.remove(scope)
        reason = f"it did not answer in {ANSWER_SECONDS:g} s" if store is self._store else "its process ended"
        raise StoreUnavailable(reason, may_write)

    async def _find(self) -> KeyStoreService | StoreTrouble:
        if self._start_task is not None:
            start_task, self._start_task = self._start_task, None
            start_task(self._follow)
        with trio.move_on_after(FIND_SECONDS):
            await self._changes.wait_until(lambda: self._store is not None)
        if self._store is None:
            return StoreTrouble(f"the head did not say where it is in {FIND_SECONDS:g} s")
        return self._store

    async def _follow(self) -> None:
        place: StorePlace | None = None
        while True:
            place = await persistently(self._keeper.locate, place)
            if isinstance(place, StoreProcess):
                self._use(KeyStoreService.at(self._endpoint, place.address))
            elif isinstance(place, StoreTrouble):
                self._use(place)
            else:
                await self._use_postgres(place)

    async def _use_postgres(self, url: PostgresUrl) -> None:
        from runtime.store._actors import PostgresKeyStore  # Only those who use it pay for this import.

        async with open_unlimited_supervisor() as supervisor:
            limit = self._endpoint.limits.max_message_size
            self._use(await supervisor.spawn(PostgresKeyStore, url, limit, name=KeyStoreService.published_as))
            await trio.sleep_forever()

    def _use(self, store: KeyStoreService | StoreTrouble) -> None:
        self._store = store
        self._changes.notify()
        for scope in self._calls:
            scope.cancel()
