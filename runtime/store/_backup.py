"""Copying the key store to a backup and back. Each is one transaction, so the cluster may be running.

The rows here are the backup's format. If a table changes, convert its rows, and keep reading these.
"""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path

from runtime.base._settings import ConfigError
from runtime.model._store_url import PostgresUrl
from runtime.store._backup_file import read_backup, write_backup
from runtime.store._exchange import PUT_RECEIPTS, PUT_STATES
from runtime.store._messages import ADD, changing_lanes
from runtime.store._opening import open_database
from runtime.store._schema import KEY_STORE
from runtime.store._sql import Row, Transaction

STATES, MESSAGES, RECEIPTS, _LAST_ID = "key states", "key messages", "key receipts", "last message id"
_QUERIES = {
    STATES: "SELECT deployment, key, state FROM keyed_states",
    MESSAGES: """SELECT deployment, key, lane, place, due, attempts, timer, lane_name, method, receiver,
        error, arguments FROM keyed_pending ORDER BY id""",
    RECEIPTS: "SELECT deployment, key, id, expires, digest, result FROM keyed_receipts",
}
OWNED_SHARDS = "owned shards"
_KINDS = _LAST_ID, *_QUERIES


def back_up(place: Path | PostgresUrl, file: Path) -> Counter[str]:
    """Return how many rows of each kind were written."""
    counts: Counter[str] = Counter()

    def counted(kind: str, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            counts[kind] += 1
            yield row

    def parts() -> Generator[tuple[str, Iterable[Row]], None, None]:
        with (
            closing(open_database(place, KEY_STORE)) as database,
            database.transaction("long read") as reading,
        ):
            yield _LAST_ID, [(reading.skip_ids("keyed_pending", 0),)]
            for kind, query in _QUERIES.items():
                with closing(reading.stream(query)) as rows:
                    yield kind, counted(kind, rows)

    with closing(parts()) as source:
        write_backup(file, source)
    return counts


def restore(place: Path | PostgresUrl, file: Path, *, replace: bool) -> Counter[str]:
    """Make the store hold only what the backup does. Count its rows by kind, and the `OWNED_SHARDS` taken."""
    # Check the whole file first, so that a bad one does not even pause the cluster's commits.
    counts: Counter[str] = Counter()
    for kind, rows in read_backup(file, _KINDS):
        counts[kind] += len(rows)
    with closing(open_database(place, KEY_STORE)) as database, database.transaction("long write") as writing:
        writing.exclude_writers(KEY_STORE.tables)
        if not replace:
            _check_has_no_keys(writing, place)
        [(counts[OWNED_SHARDS],)] = writing.run("SELECT count(owner) FROM keyed_shards")()
        # No replica can now commit on top of a state that it remembers from before.
        writing.run("UPDATE keyed_shards SET epoch = epoch + 1, owner = NULL")
        for table in KEY_STORE.tables:
            if table != "keyed_shards":
                writing.run(f"DELETE FROM {table}")
        for kind, rows in read_backup(file, _KINDS):
            _add(writing, kind, rows)
            writing.now()()  # Waiting for Postgres to answer keeps memory flat.
    return counts


def _check_has_no_keys(transaction: Transaction, place: Path | PostgresUrl) -> None:
    for table in "keyed_states", "keyed_lanes":
        for (name,) in transaction.run(f"SELECT deployment FROM {table} LIMIT 1")():
            raise ConfigError(
                f"{place} already has keys, such as those of {name}; give --replace to delete every key "
                "in it and keep only the backup's."
            )


def _add(transaction: Transaction, kind: str, rows: list[Row]) -> None:
    if kind == _LAST_ID:
        # A receipt may name the message that its turn handled, so a new message must not get that id.
        transaction.skip_ids("keyed_pending", rows[0][0])
    elif kind == MESSAGES:
        with changing_lanes(transaction, (row[:3] for row in rows)):
            transaction.run_each(ADD, rows)
    else:
        transaction.run_each(PUT_STATES if kind == STATES else PUT_RECEIPTS, rows)
