"""The store's file: its schema, and opening it without harming one that cannot be used."""

import errno
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import actors
from runtime.base._settings import ConfigError

_SCHEMA_1 = """
CREATE TABLE actors (
    id TEXT PRIMARY KEY, bundle TEXT, incarnation INTEGER NOT NULL, place BLOB, has_run INTEGER NOT NULL
);
-- Apart from `actors`, so that a restart does not rewrite large constructor arguments.
CREATE TABLE specs (id TEXT PRIMARY KEY, spec BLOB NOT NULL);
CREATE TABLE names (name TEXT PRIMARY KEY, incarnation INTEGER NOT NULL);
CREATE TABLE deployments (name TEXT PRIMARY KEY, bundle TEXT, spec BLOB NOT NULL);
CREATE TABLE code (digest TEXT PRIMARY KEY, files BLOB NOT NULL);
"""
_SCHEMA_2 = """
CREATE TABLE jobs (id TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE job_output (
    job TEXT NOT NULL, stop INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (job, stop)
);
ALTER TABLE actors ADD COLUMN death BLOB;
ALTER TABLE actors ADD COLUMN ending BLOB;
CREATE TABLE ended_actors (record BLOB NOT NULL);
CREATE TABLE epoch (number INTEGER NOT NULL);
INSERT INTO epoch VALUES (0);
CREATE TABLE dead_nodes (id TEXT PRIMARY KEY);
-- The dead nodes on which an actor, by its name or else its id, may still be running.
CREATE TABLE losses (actor TEXT NOT NULL, node TEXT NOT NULL, PRIMARY KEY (actor, node));
"""
_SCHEMA_3 = """
CREATE TABLE reservations (id TEXT PRIMARY KEY, record BLOB NOT NULL);
"""
_SCHEMA_4 = """
-- The rest of a deployment's `Versions`, with its canary. `bundle` is the canary's.
CREATE TABLE deployment_states (
    name TEXT PRIMARY KEY, depth INTEGER NOT NULL, bundle TEXT NOT NULL, state BLOB NOT NULL
);
CREATE TABLE earlier_versions (
    name TEXT NOT NULL, depth INTEGER NOT NULL, bundle TEXT, spec BLOB NOT NULL, PRIMARY KEY (name, depth)
);
"""
_MIGRATIONS = _SCHEMA_1, _SCHEMA_2, _SCHEMA_3, _SCHEMA_4
"""Migration N upgrades a store from version N - 1 to version N."""
SCHEMA_VERSION = len(_MIGRATIONS)

_ADVICE = "move it away to start afresh, or set RUNTIME_HOME to another folder"


def open_database(path: Path, read_all: Callable[[sqlite3.Connection], object]) -> sqlite3.Connection:
    """Open, create or upgrade the database. Raise ConfigError, with nothing written, if it is unusable."""
    try:
        if path.exists():
            _try_on_a_copy(path, read_all)
        with ExitStack() as on_failure:
            database = on_failure.enter_context(closing(sqlite3.connect(path)))
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = NORMAL")
            database.execute("PRAGMA cache_size = -256")  # The size is in KiB. The OS caches the file anyway.
            _upgrade(database)
            on_failure.pop_all()
    except (OSError, sqlite3.Error) as error:
        raise _explain(path, error, "Cannot open {}") from None
    return database


def _try_on_a_copy(path: Path, read_all: Callable[[sqlite3.Connection], object]) -> None:
    """Check a copy, because even a reader rewrites a database if it finds the log of a killed head."""
    folder = path.with_name(f"{path.name}.trial")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)
    try:
        for name in path.name, f"{path.name}-wal", f"{path.name}-journal":
            if path.with_name(name).exists():
                shutil.copyfile(path.with_name(name), folder / name)
        log = folder / f"{path.name}-wal"
        if not path.stat().st_size and log.exists() and log.stat().st_size:
            raise sqlite3.DatabaseError("it is empty, and its log is not")
        with closing(sqlite3.connect(folder / path.name)) as database:
            _check(database, path)
            _upgrade(database)
            read_all(database)
    except (sqlite3.Error, actors.EncodingError, TypeError, ValueError) as error:
        raise _explain(path, error, "{} is damaged") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _explain(path: Path, error: Exception, verdict: str) -> ConfigError:
    """Make the error for the user. If the disk is only full, do not advise moving the store away."""
    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    if is_full or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
        return ConfigError(f"Cannot open {path}, as its disk is full; make room for a copy of it.")
    return ConfigError(f"{verdict.format(path)} ({' '.join(str(error).split())}); {_ADVICE}.")


def _check(database: sqlite3.Connection, path: Path) -> None:
    database.execute("PRAGMA synchronous = OFF")
    [version] = database.execute("PRAGMA user_version").fetchone()
    if version > SCHEMA_VERSION:
        raise ConfigError(
            f"{path} has schema {version}, and this release reads up to {SCHEMA_VERSION}; "
            "upgrade trio-actors."
        )
    [verdict] = database.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict)
    if version <= 0 and database.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise sqlite3.DatabaseError("it is not a head's store")


def _upgrade(database: sqlite3.Connection) -> None:
    [version] = database.execute("PRAGMA user_version").fetchone()
    if steps := "".join(_MIGRATIONS[version:]):
        database.executescript(f"BEGIN; {steps} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT;")
