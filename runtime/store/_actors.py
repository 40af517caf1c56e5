"""The actors that answer for a key store."""

import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import field
from pathlib import Path
from typing import Any, TypeVar, cast

import trio

import actors
from actors.basics import dataclass
from runtime.base._errors import StoreUnavailable
from runtime.model._store_url import PostgresUrl
from runtime.model.keyed._contents import Backlog, KeyContents
from runtime.model.keyed._records import Batch, Outcome
from runtime.services._key_store import KeyStoreService
from runtime.store import _operating
from runtime.store._exchange import exchange
from runtime.store._pool import PostgresPool
from runtime.store._schema import KEY_STORE
from runtime.store._sql import Purpose, Refused, Transaction
from runtime.store._sqlite import SqliteDatabase

logger = logging.getLogger("runtime")

T = TypeVar("T")

_CLOSE_SECONDS = 5.0
_REPLY_BYTES = 16 * 1024**2


class SqlKeyStore(KeyStoreService, concurrency=1024, grace=1):
    """Turns each request into a function of a transaction, which a subclass runs."""

    def __init__(self, max_message_size: int) -> None:
        self._room = min(_REPLY_BYTES, max_message_size // 4)

    async def exchange(self, batch: Batch) -> Outcome:
        return (await self._transact("write", lambda each: exchange(each, batch, self._room)))()

    async def seconds_until_due(self, deployment: str) -> float | None:
        return await self._transact("read", lambda each: _operating.seconds_until_due(each, deployment))

    async def backlog(self, deployment: str) -> Backlog:
        return await self._transact("read", lambda each: _operating.backlog(each, deployment))

    async def list_keys(self, deployment: str, prefix: bytes, after: bytes, limit: int) -> list[bytes]:
        return await self._transact(
            "read", lambda each: _operating.list_keys(each, deployment, prefix, after, limit)
        )

    async def read_key(self, deployment: str, key: bytes) -> KeyContents:
        return await self._transact("read", lambda each: _operating.read_key(each, deployment, key))

    async def remove_pending(self, deployment: str, id: int) -> bool:
        return await self._transact("write", lambda each: _operating.remove_pending(each, deployment, id))

    async def delete_key(self, deployment: str, key: bytes) -> bool:
        return await self._transact("write", lambda each: _operating.delete_key(each, deployment, key))

    async def _transact(self, purpose: Purpose, work: Callable[[Transaction], T]) -> T:
        raise NotImplementedError


class PostgresKeyStore(SqlKeyStore):
    """Runs in each process that uses the store, so that replicas commit directly."""

    def __init__(self, url: PostgresUrl, max_message_size: int) -> None:
        super().__init__(max_message_size)
        self._pool = PostgresPool(url, KEY_STORE)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        with closing(self._pool):
            yield

    async def _transact(self, purpose: Purpose, work: Callable[[Transaction], T]) -> T:
        try:
            return await self._pool.transact(purpose, work)
        except Refused as error:
            raise StoreUnavailable(error.reason) from None


@dataclass(frozen=True)
class SqliteSetup:
    path: Path
    clock: Callable[[], float] = time.time
    syncs: bool = True
    """A simulation has no power cuts, so it need not wait for the disk."""


@dataclass(eq=False)
class _Write:
    work: Callable[[Transaction], Any]
    result: Any = None
    error: Exception | None = field(default_factory=lambda: StoreUnavailable("it is stopping", True))


class SqliteKeyStore(SqlKeyStore):
    """The writes that arrive during one transaction share the next, and so share its sync."""

    def __init__(self, setup: SqliteSetup, max_message_size: int) -> None:
        super().__init__(max_message_size)
        self._setup = setup
        self._waiting: list[_Write] = []
        self._writing = trio.Lock()
        self._reading = trio.Lock()
        self._trouble: str | None = None

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        await self._open()
        try:
            yield
        finally:
            with trio.move_on_after(_CLOSE_SECONDS, shield=True):
                async with self._writing, self._reading:
                    await self._close()

    async def _transact(self, purpose: Purpose, work: Callable[[Transaction], T]) -> T:
        if purpose == "read":
            async with self._reading:
                return cast(T, await self._read(work))
        self._waiting.append(write := _Write(work))
        async with self._writing:
            if write in self._waiting:
                writes, self._waiting = self._waiting, []
                await self._write(writes)
        if write.error is not None:
            raise write.error
        return cast(T, write.result)

    @actors.blocking
    def _read(self, work: Callable[[Transaction], object]) -> object:
        with self._reader.transaction("read") as transaction:
            return work(transaction)

    @actors.blocking
    def _write(self, writes: list[_Write]) -> None:
        # One that fails, such as a write to a full disk, must not fail the others, which may only read.
        if self._write_together(writes) and len(writes) > 1:
            for write in writes:
                self._write_together([write])

    def _write_together(self, writes: list[_Write]) -> bool:
        """Return whether they were rolled back for a reason that may concern only one of them."""
        failure, has_begun = None, False
        try:
            with self._writer.transaction("write") as transaction:
                has_begun = True
                for write in writes:
                    write.result = write.work(transaction)
        except Exception as error:
            failure = error
            if isinstance(error, StoreUnavailable) and error.reason != self._trouble:
                self._trouble = error.reason
                logger.warning("%s", error)
        for write in writes:
            write.error = failure
        return has_begun and failure is not None and not getattr(failure, "may_have_run", False)

    @actors.blocking
    def _open(self) -> None:
        setup = self._setup
        self._writer = SqliteDatabase(setup.path, KEY_STORE, setup.clock, syncs=setup.syncs)
        # With a connection of their own, slow questions from commands never hold up a commit.
        self._reader = SqliteDatabase(setup.path, KEY_STORE, setup.clock, syncs=setup.syncs)

    @actors.blocking
    def _close(self) -> None:
        self._reader.close()
        self._writer.close()
