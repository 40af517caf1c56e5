"""Opening a store, without importing the Postgres client unless it is needed."""

from pathlib import Path
from typing import TYPE_CHECKING

from runtime.base._settings import ConfigError
from runtime.model._store_url import PostgresUrl
from runtime.store._sql import Database, Format

if TYPE_CHECKING:
    from runtime.store._postgres import PostgresDatabase


def postgres_database(url: PostgresUrl, format: Format) -> "PostgresDatabase":
    try:
        from runtime.store._postgres import PostgresDatabase
    except ImportError:
        raise ConfigError(
            "[store] needs the extra `postgres` on every machine; run `pip install 'trio-actors[postgres]'`."
        ) from None
    return PostgresDatabase(url, format)


def open_database(place: Path | PostgresUrl, format: Format) -> Database:
    """Connect, and create or upgrade the tables. This blocks, and raises `ConfigError`."""
    if isinstance(place, Path):
        from runtime.store._sqlite import SqliteDatabase

        return SqliteDatabase(place, format)
    database = postgres_database(place, format)
    try:
        database.prepare()
    except BaseException:
        database.close()
        raise
    return database
