"""Running transactions on Postgres from Trio, each on a thread. All but the long ones have a bound."""

import contextlib
import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import trio

from runtime.base._errors import StoreUnavailable
from runtime.base._settings import ConfigError
from runtime.model._store_url import PostgresUrl
from runtime.store._opening import postgres_database
from runtime.store._sql import Format, Purpose, Transaction, WorthRepeating

if TYPE_CHECKING:
    from runtime.store._postgres import PostgresDatabase

T = TypeVar("T")

TRANSACTION_SECONDS = 15.0
_MAX_CONNECTIONS = 4


class PostgresPool:
    """It opens a connection only when the others are busy, so most processes have one."""

    def __init__(self, url: PostgresUrl, format: Format) -> None:
        self._url = url
        self._format = format
        self._slots = trio.CapacityLimiter(_MAX_CONNECTIONS)
        self._threads = trio.CapacityLimiter(2 * _MAX_CONNECTIONS)
        self._idle: list[_Connection] = []

    async def transact(self, purpose: Purpose, work: Callable[[Transaction], T]) -> T:
        has_begun = False
        with trio.move_on_after(math.inf if purpose.startswith("long") else TRANSACTION_SECONDS):
            async with self._slots:
                connection = self._idle.pop() if self._idle else _Connection(self._url, self._format)
                has_begun = True
                try:
                    # Users' code may have taken all of Trio's default threads.
                    return await trio.to_thread.run_sync(
                        connection.run, purpose, work, abandon_on_cancel=True, limiter=self._threads
                    )
                except trio.Cancelled:
                    connection.abandon()
                    raise
                finally:
                    if not connection.is_abandoned:
                        self._idle.append(connection)
        reason = f"{self._url} did not answer in {TRANSACTION_SECONDS:g} s"
        raise StoreUnavailable(reason, has_begun and purpose == "write")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().abandon()


class _Connection:
    """A thread cannot be cancelled, so whichever of it and its caller finishes last closes the connection."""

    def __init__(self, url: PostgresUrl, format: Format) -> None:
        self.is_abandoned = False
        self._url = url
        self._format = format
        self._database: PostgresDatabase | None = None
        self._lock = threading.Lock()
        self._is_running = False

    def run(self, purpose: Purpose, work: Callable[[Transaction], T]) -> T:
        try:
            # The first of these imports the client, which is too slow for Trio's thread.
            database = self._database or postgres_database(self._url, self._format)
        except ConfigError as error:
            raise StoreUnavailable(str(error).removesuffix(".")) from None
        with self._lock:
            self._database, self._is_running = database, True
            if self.is_abandoned:
                database.sever()
        try:
            with contextlib.suppress(WorthRepeating), database.transaction(purpose) as transaction:
                return work(transaction)
            with database.transaction(purpose) as transaction:
                return work(transaction)
        except WorthRepeating as error:
            raise StoreUnavailable(error.reason) from None
        finally:
            with self._lock:
                self._is_running = False
                if self.is_abandoned:
                    database.close()

    def abandon(self) -> None:
        with self._lock:
            self.is_abandoned = True
            if self._database is not None and self._is_running:
                self._database.sever()
            elif self._database is not None:
                self._database.close()
