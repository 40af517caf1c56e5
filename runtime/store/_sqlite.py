"""A store in an SQLite file. Several processes may have it open, such as a cluster and a backup."""

import functools
import os
import sqlite3
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from runtime.base._errors import StoreUnavailable
from runtime.base._settings import ConfigError
from runtime.store._sql import Database, ForEach, Format, Purpose, Row, Rows, Transaction

_LOCK_SECONDS = 5.0
_CACHE_KIB = 16 * 1024
_CACHED_STATEMENTS = 128
_LOG_BYTES = 64 * 1024**2
_CHECKPOINT_PAGES = 4000
_DIALECT = {
    **dict.fromkeys(("for_update", "for_share", "unless_locked"), ""),
    "among": "IN (",
    "end": ")",
    "bytes": "BLOB",
    "serial": "INTEGER PRIMARY KEY AUTOINCREMENT",
    "empty": "x''",
    "greatest": "max",
    "row": "rowid",
}


class SqliteDatabase(Database):
    def __init__(
        self,
        path: Path,
        format: Format,
        clock: Callable[[], float] = time.time,
        *,
        syncs: bool = True,
        cache_kib: int = _CACHE_KIB,
        cached_statements: int = _CACHED_STATEMENTS,
    ) -> None:
        """Open, create or upgrade the file. Raises `ConfigError`, with nothing written, if it is unusable."""
        self._path = path
        self._clock = clock
        try:
            is_current = _check(path, format)
            with ExitStack() as on_failure:
                # Opening the file only to make it would drop the locks of this process's other connections.
                if not path.exists():
                    os.close(os.open(path, os.O_CREAT, 0o600))
                self._connection = connection = connect(path, "rw", cached_statements)
                on_failure.callback(connection.close)
                connection.execute(f"PRAGMA synchronous = {'FULL' if syncs else 'OFF'}")
                connection.execute("PRAGMA journal_mode = WAL")
                connection.execute(f"PRAGMA cache_size = -{cache_kib}")
                connection.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
                connection.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES}")
                if not is_current:
                    _upgrade(connection, format)
                on_failure.pop_all()
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"{_explain(path, error)}.") from None

    @contextmanager
    def transaction(self, purpose: Purpose) -> Iterator[Transaction]:
        connection, is_committing = self._connection, False
        try:
            try:
                connection.execute("BEGIN IMMEDIATE" if purpose.endswith("write") else "BEGIN")
                yield _SqliteTransaction(connection, self._clock)
                is_committing = True
                connection.commit()
            finally:
                connection.rollback()
        except sqlite3.Error as error:
            # If only the sync failed, the commit is in the log, where the next process to open it finds it.
            may_have_run = is_committing and _code_of(error) != sqlite3.SQLITE_FULL
            raise StoreUnavailable(_explain(self._path, error), may_have_run) from None

    def close(self) -> None:
        self._connection.close()


class _SqliteTransaction(Transaction):
    def __init__(self, connection: sqlite3.Connection, clock: Callable[[], float]) -> None:
        self._connection = connection
        self._clock = clock

    def run(self, statement: str, *values: object) -> Rows:
        return self._connection.execute(translate(statement), values).fetchall().copy

    def run_each(self, each: ForEach, given: Sequence[Row], *values: object) -> Rows:
        found: list[Row] = []
        if given and each.statement.startswith("SELECT"):
            statement, execute = _translate_each(each), self._connection.cursor().execute
            for row in given:
                found += execute(statement, row + values)
        elif given:
            self._connection.executemany(_translate_each(each), [row + values for row in given])
        return found.copy

    def stream(self, statement: str) -> Generator[Row, None, None]:
        yield from self._connection.execute(translate(statement))

    def now(self) -> Callable[[], float]:
        now = self._clock()
        return lambda: now

    def end_writes(self) -> None:
        """Several batches may share this transaction, so the commit waits for the last."""

    def exclude_writers(self, tables: Sequence[str]) -> None:
        """SQLite has one writer at a time."""

    def end_paused_lockers(self, table: str) -> None:
        """No other transaction has a lock while this one may write."""

    def end_paused_writers(self, tables: Sequence[str]) -> None:
        """Likewise."""

    def skip_ids(self, table: str, used: int) -> int:
        [(own,)] = self.run("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = ?", table)()
        if used > own:
            self.run("DELETE FROM sqlite_sequence WHERE name = ?", table)
            self.run("INSERT INTO sqlite_sequence VALUES (?, ?)", table, used)
        return max(int(own), used)


@functools.cache
def translate(statement: str) -> str:
    return statement.format_map(_DIALECT)


@functools.cache
def _translate_each(each: ForEach) -> str:
    names = [name for name, _ in each.names_and_types]
    given = f"WITH given ({', '.join(names)}) AS (VALUES ({', '.join('?' * len(names))}))"
    # `given` has one row. For an IN with several columns, SQLite 3.40 uses only the first column of an index.
    statement = each.statement.replace(
        "IN (SELECT * FROM given)", f"= (SELECT {', '.join(names)} FROM given)"
    )
    return f"{given} {translate(statement)}"


def connect(path: Path, mode: str, cached_statements: int = _CACHED_STATEMENTS) -> sqlite3.Connection:
    address = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(
        address,
        timeout=_LOCK_SECONDS,
        isolation_level=None,
        check_same_thread=False,
        uri=True,
        cached_statements=cached_statements,
    )


def _check(path: Path, format: Format) -> bool:
    """Return whether the file has the newest version. This reads a few pages, however large the file is."""
    log = path.with_name(f"{path.name}-wal")
    if not (path.exists() and path.stat().st_size):
        if log.exists() and log.stat().st_size:
            raise sqlite3.DatabaseError("it is missing or empty, and its log is not")
        return False
    # A connection that can write would copy the log of a killed process into the file, even if it only read.
    with closing(connect(path, "ro")) as connection:
        connection.execute("BEGIN")
        [application] = connection.execute("PRAGMA application_id").fetchone()
        [version] = connection.execute("PRAGMA user_version").fetchone()
        is_blank = not connection.execute("SELECT 1 FROM sqlite_master").fetchall()
        if application != format.application_id and not is_blank:
            raise sqlite3.DatabaseError(f"it is not a {format.name}")
        if version > len(format.migrations):
            raise ConfigError(format.explain_newer(path, version))
        if version < len(format.migrations):
            return False
        for table in format.tables:
            connection.execute(f"SELECT rowid FROM {table} NOT INDEXED LIMIT 1").fetchall()
    return True


def _upgrade(connection: sqlite3.Connection, format: Format) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        [version] = connection.execute("PRAGMA user_version").fetchone()
        for migration in format.migrations[version:]:
            for statement in migration:
                connection.execute(translate(statement))
        connection.execute(f"PRAGMA application_id = {format.application_id}")
        connection.execute(f"PRAGMA user_version = {len(format.migrations)}")


def _code_of(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_damage(error: Exception) -> bool:
    """Whether the fault is in what the file holds, and not in its disk or its permissions."""
    kinds = sqlite3.DatabaseError, sqlite3.IntegrityError
    return type(error) in kinds or _code_of(error) == sqlite3.SQLITE_ERROR


def _explain(path: Path, error: Exception) -> str:
    if _code_of(error) == sqlite3.SQLITE_FULL:
        return f"the disk of {path} is full; make room on it"
    if _code_of(error) == sqlite3.SQLITE_BUSY:
        return f"another process is writing to {path}, as a restore does"
    if is_damage(error):
        return f"{path} is damaged ({error}); move it and its -wal file away, and restore a backup"
    return f"cannot use {path} ({error}); check its disk and its permissions"
