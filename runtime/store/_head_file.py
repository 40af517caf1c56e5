"""Opening the SQLite file of the head's store, without harming one that cannot be used."""

import errno
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import actors
from runtime.base._errors import StoreUnavailable
from runtime.base._settings import ConfigError
from runtime.store._head_schema import HEAD_STORE
from runtime.store._head_upgrade import LAST_OLD_VERSION, upgrade_old_store
from runtime.store._secrets import Keyring
from runtime.store._sql import Transaction
from runtime.store._sqlite import SqliteDatabase, connect, is_damage

_CACHE_KIB = 256  # The operating system caches the file anyway.


def open_head_file(
    path: Path, keyring: Keyring, read_all: Callable[[Transaction], object], *, syncs: bool = True
) -> SqliteDatabase:
    """Open, create or upgrade the file. Raises `ConfigError`, with nothing written, if it is unusable."""
    with _explaining(path):
        if path.exists() and _try_on_a_copy(path, keyring, read_all):
            _upgrade_if_old(path, path, keyring)
    return _open(path, syncs)


@contextmanager
def open_unchanged(path: Path, keyring: Keyring) -> Iterator[SqliteDatabase]:
    """Open the file for reading. If it is old, upgrade a copy, so that its own release can still use it."""
    with ExitStack() as stack:
        with _explaining(path), closing(connect(path, "ro")) as original:
            [version] = original.execute("PRAGMA user_version").fetchone()
            if version <= LAST_OLD_VERSION:
                folder = stack.enter_context(TemporaryDirectory(prefix=f"{path.name}.", dir=path.parent))
                with closing(sqlite3.connect(copy := Path(folder, path.name))) as target:
                    original.backup(target)
                _check(copy, path)
                _upgrade_if_old(copy, path, keyring)
                path = copy
        yield stack.enter_context(closing(_open(path, True)))


def _open(path: Path, syncs: bool) -> SqliteDatabase:
    # A cached statement would keep its last values, which may be a whole bundle.
    return SqliteDatabase(
        path, HEAD_STORE, lambda: time.time(), syncs=syncs, cache_kib=_CACHE_KIB, cached_statements=0
    )


def _try_on_a_copy(path: Path, keyring: Keyring, read_all: Callable[[Transaction], object]) -> bool:
    """Check a copy, because even a reader rewrites a database if it finds the log of a killed head.

    Return whether the file has an old version.
    """
    folder = path.with_name(f"{path.name}.trial")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)
    try:
        for name in path.name, f"{path.name}-wal", f"{path.name}-journal":
            if path.with_name(name).exists():
                shutil.copyfile(path.with_name(name), folder / name)
        copy, log = folder / path.name, folder / f"{path.name}-wal"
        if not path.stat().st_size and log.exists() and log.stat().st_size:
            raise sqlite3.DatabaseError("it is empty, and its log is not")
        _check(copy, path)
        is_old = _upgrade_if_old(copy, path, keyring)
        with closing(_open(copy, False)) as database, database.transaction("read") as transaction:
            read_all(transaction)
        return is_old
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _check(copy: Path, original: Path) -> None:
    with closing(sqlite3.connect(copy)) as database:
        database.execute("PRAGMA synchronous = OFF")
        [version] = database.execute("PRAGMA user_version").fetchone()
        if version > len(HEAD_STORE.migrations):
            raise ConfigError(HEAD_STORE.explain_newer(original, version))
        [verdict] = database.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise sqlite3.DatabaseError(verdict)
        if version <= 0 and database.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise sqlite3.DatabaseError("it is not a head's store")


def _upgrade_if_old(file: Path, original: Path, keyring: Keyring) -> bool:
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        database.execute(f"PRAGMA synchronous = {'FULL' if file == original else 'OFF'}")
        [version] = database.execute("PRAGMA user_version").fetchone()
        if is_old := 0 < version <= LAST_OLD_VERSION:
            upgrade_old_store(database, version, original.parent, keyring)
    return bool(is_old)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    """Advise moving the file away only if the fault is in the file."""
    try:
        yield
    except (OSError, sqlite3.Error, StoreUnavailable, actors.EncodingError, TypeError, ValueError) as caught:
        # An error of `SqliteDatabase` names the copy, so use what caused it.
        error = caught.__context__ if isinstance(caught, StoreUnavailable | ConfigError) else caught
        if error is None or (
            isinstance(caught, ConfigError) and not isinstance(error, OSError | sqlite3.Error)
        ):
            raise
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if is_full or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            message = f"Cannot open {path}, as its disk is full; make room for three copies of it."
        elif isinstance(error, OSError) or (isinstance(error, sqlite3.Error) and not is_damage(error)):
            message = f"Cannot open {path} for writing ({cause}); check its disk and its permissions."
        else:
            advice = "move it away to start afresh, or set RUNTIME_HOME to another folder"
            message = f"{path} is damaged ({cause}); {advice}."
        raise ConfigError(message) from None
