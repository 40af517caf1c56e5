"""The actor that says where the key store is, and keeps the process of an SQLite one running."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

import trio

import actors
from actors.wire import ChangeNotifier
from runtime.base._settings import ConfigError
from runtime.head.storage._events import record_event
from runtime.model._store_url import PostgresUrl
from runtime.services._key_store import (
    StoreKeeperService,
    StorePlace,
    StoreProcess,
    StoreTrouble,
)

_LONGEST_RETRY_SECONDS = 10.0
_SHORTEST_LIFE_SECONDS = 0.5


class StoreLauncher(Protocol):
    """Starts the store's process, which outlives a crash of the head."""

    def find(self) -> StoreProcess | None:
        """Return the process if it is running, whichever head started it."""

    async def launch(self) -> StoreProcess:
        """Raises `ConfigError` if the store cannot start."""

    async def wait_ended(self, process: StoreProcess) -> None: ...


class StoreKeeper(StoreKeeperService, concurrency=1_000_000, grace=0):
    def __init__(self, store: StoreLauncher | PostgresUrl) -> None:
        self._store = store
        self._place: StorePlace | None = store if isinstance(store, PostgresUrl) else store.find()
        self._changes = ChangeNotifier()
        self._is_wanted = self._place is not None

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            if not isinstance(self._store, PostgresUrl):
                nursery.start_soon(self._keep_running, self._store)
            yield

    async def locate(self, known: StorePlace | None) -> StorePlace:
        if not self._is_wanted:
            self._is_wanted = True
            self._changes.notify()
        await self._changes.wait_until(lambda: self._place not in (None, known))
        assert self._place is not None
        return self._place

    async def peek(self) -> StorePlace | None:
        return self._place

    async def _keep_running(self, launcher: StoreLauncher) -> None:
        await self._changes.wait_until(lambda: self._is_wanted)
        delay = _SHORTEST_LIFE_SECONDS
        while True:
            try:
                process = launcher.find() or await launcher.launch()
            except ConfigError as error:
                if (trouble := StoreTrouble(str(error).removesuffix("."))) != self._place:
                    record_event("head", "store", f"the key store cannot start: {error}", level="error")
                    self._move_to(trouble)
                await trio.sleep(delay)
                delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
                continue
            delay = _SHORTEST_LIFE_SECONDS
            record_event("head", "store", f"the key store is running (pid {process.pid})")
            self._move_to(process)
            began = trio.current_time()
            await launcher.wait_ended(process)
            text = f"the key store (pid {process.pid}) has ended, and is starting again"
            record_event("head", "store", text, level="warning")
            self._move_to(None)
            await trio.sleep_until(began + _SHORTEST_LIFE_SECONDS)

    def _move_to(self, place: StorePlace | None) -> None:
        self._place = place
        self._changes.notify()
