"""Where the head's store is, and opening it there."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import trio

from actors.basics import dataclass
from runtime.base._errors import StoreUnavailable
from runtime.base._settings import ConfigError
from runtime.head.storage._transactions import Transact
from runtime.model._store_url import PostgresUrl
from runtime.store._head_file import open_head_file
from runtime.store._head_schema import HEAD_STORE
from runtime.store._opening import open_database
from runtime.store._pool import PostgresPool
from runtime.store._secrets import Keyring
from runtime.store._sql import Purpose, Refused, Transaction

RunBlocking: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]

_CLOSE_SECONDS = 5.0


@dataclass(frozen=True)
class StoreSetup:
    place: Path | PostgresUrl
    keyring: Keyring = field(repr=False)
    syncs: bool = True
    """A store that is deleted when its head ends need not survive a power cut. This is only for SQLite."""


@asynccontextmanager
async def open_postgres(url: PostgresUrl, *, is_prepared: bool) -> AsyncIterator[Transact]:
    if not is_prepared:
        (await trio.to_thread.run_sync(open_database, url, HEAD_STORE, abandon_on_cancel=True)).close()
    with closing(PostgresPool(url, HEAD_STORE)) as pool:
        yield pool.transact


@asynccontextmanager
async def open_sqlite(
    path: Path, setup: StoreSetup, read_all: Callable[[Transaction], object], run: RunBlocking
) -> AsyncIterator[Transact]:
    database = await run(partial(open_head_file, path, setup.keyring, read_all, syncs=setup.syncs))

    def transact(purpose: Purpose, work: Callable[[Transaction], object]) -> object:
        try:
            with database.transaction(purpose) as transaction:
                return work(transaction)
        except StoreUnavailable as error:
            raise Refused(error.reason) from None  # A file is never away.

    try:
        yield lambda purpose, work: run(partial(transact, purpose, work))
    finally:
        with trio.move_on_after(_CLOSE_SECONDS, shield=True):
            await run(database.close)


def check_version(transaction: Transaction, url: PostgresUrl) -> None:
    """A newer head may have upgraded the tables while this one stood by."""
    [(version,)] = transaction.run("SELECT version FROM runtime_formats WHERE name = ?", HEAD_STORE.name)()
    if version > len(HEAD_STORE.migrations):
        raise ConfigError(HEAD_STORE.explain_newer(url, version))
