"""Copying the key store and the head's store to a backup and back.

The rows here are the backup's format. If a table changes, convert its rows, and keep reading these.
"""

import os
import secrets
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import field
from pathlib import Path

from actors.basics import dataclass
from runtime.base._home import Home
from runtime.base._settings import ConfigError
from runtime.model._store_url import PostgresUrl
from runtime.store import _head_backup, _lease
from runtime.store._backup_file import read_backup, write_backup
from runtime.store._exchange import PUT_RECEIPTS, PUT_STATES
from runtime.store._head_file import open_head_file, open_unchanged
from runtime.store._head_schema import HEAD_STORE
from runtime.store._messages import ADD, changing_lanes
from runtime.store._opening import open_database
from runtime.store._schema import KEY_STORE
from runtime.store._secrets import Keyring, keyring_of
from runtime.store._sql import Row, Transaction

STATES, MESSAGES, RECEIPTS, _LAST_ID = "key states", "key messages", "key receipts", "last message id"
_QUERIES = {
    STATES: "SELECT deployment, key, state FROM keyed_states",
    MESSAGES: """SELECT deployment, key, lane, place, due, attempts, timer, lane_name, method, receiver,
        error, arguments FROM keyed_pending ORDER BY id""",
    RECEIPTS: "SELECT deployment, key, id, expires, digest, result FROM keyed_receipts",
}
_KINDS = _LAST_ID, *_QUERIES, *_head_backup.QUERIES


@dataclass
class Restored:
    counts: Counter[str] = field(default_factory=Counter)
    """The backup's rows of each kind."""
    has_fenced_replicas: bool = False
    has_head: bool = False
    """Whether the head's store was restored too."""
    lacks_token: bool = False
    """Whether the head's store now has env_vars that this home cannot decrypt."""


def back_up(place: Path | PostgresUrl, file: Path, home: Home | None = None) -> Counter[str]:
    """Return how many rows of each kind were written. Without the head's `home`, write only keyed state."""
    counts: Counter[str] = Counter()

    def counted(kind: str, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            counts[kind] += 1
            yield row

    def parts() -> Generator[tuple[str, Iterable[Row]], None, None]:
        with ExitStack() as stack:
            sources, keys = [], None
            if isinstance(place, PostgresUrl) or place.exists():
                database = stack.enter_context(closing(open_database(place, KEY_STORE)))
                keys = stack.enter_context(database.transaction("long read"))
                sources.append((keys, _QUERIES))
            head = _begin_reading_head(stack, place, home, keys) if home else None
            if head is not None and _head_backup.has_been_used(head):
                sources.append((head, _head_backup.QUERIES))
            if keys is not None:
                yield _LAST_ID, [(keys.skip_ids("keyed_pending", 0),)]
            for transaction, queries in sources:
                for kind, query in queries.items():
                    with closing(transaction.stream(query)) as rows:
                        yield kind, counted(kind, rows)

    with closing(parts()) as source:
        write_backup(file, source)
    return counts


def restore(place: Path | PostgresUrl, file: Path, home: Home | None = None, *, replace: bool) -> Restored:
    """Make the store hold only what the backup does.

    The head's store is left alone without a `home`, if the backup has none, and if a head is using it.
    """
    # Check the whole file first, so that a bad one does not even pause the cluster's commits.
    restored = Restored()
    for kind, rows in read_backup(file, _KINDS):
        restored.counts[kind] += len(rows)
    if not restored.counts[_head_backup.STATE]:
        home = None
    with ExitStack() as stack:
        database = stack.enter_context(closing(open_database(place, KEY_STORE)))
        keys = stack.enter_context(database.transaction("long write"))
        head = _begin_writing_head(stack, place, home, keys) if home else None
        keys.exclude_writers(KEY_STORE.tables)
        if not replace:
            _check_has_no_keys(keys, place)
        if home is not None and head is not None:
            if not replace:
                _check_has_no_work(head, home.store if isinstance(place, Path) else place)
            _restore_head(head, file)
            restored.has_head, restored.lacks_token = True, not _keyring(home).can_read(head)
        restored.has_fenced_replicas = _restore_keys(keys, file)
    return restored


def bring_head_to_postgres(url: PostgresUrl, home: Home) -> None:
    """Copy in the head's store that an earlier release kept in `home`, while its keys were at `url`."""
    if not _has_head_beside(url, home):
        return
    with (
        open_unchanged(home.store, _keyring(home)) as file,
        file.transaction("long read") as reading,
        closing(open_database(url, HEAD_STORE)) as database,
        database.transaction("long write") as writing,
    ):
        writing.exclude_writers(["head_state"])
        is_in_use = _head_backup.has_been_used(writing) and (
            _head_backup.find_work(writing) or _has_heads(writing)
        )
        if not is_in_use:
            with _head_backup.replacing_rows(writing) as add:
                for kind, query in _head_backup.QUERIES.items():
                    for row in reading.stream(query):
                        add(kind, [row])
        elif kind_left := _head_backup.find_work(reading):
            raise ConfigError(
                f"Another head has used {url} first, so the {kind_left} in {home.store} cannot move there; "
                "stop the other heads and start this one first. If those have work of their own, move the "
                "file away and deploy again."
            )
    home.set_postgres(str(url))


def _has_head_beside(url: PostgresUrl, home: Home) -> bool:
    return home.postgres() == str(url) and not home.has_head_in_postgres() and home.store.exists()


def _begin_reading_head(
    stack: ExitStack, place: Path | PostgresUrl, home: Home, keys: Transaction | None
) -> Transaction | None:
    if isinstance(place, PostgresUrl) and keys is not None:
        open_database(place, HEAD_STORE).close()
        if _head_backup.has_been_used(keys) or not _has_head_beside(place, home):
            return keys
    if not home.store.exists():
        return None
    database = stack.enter_context(open_unchanged(home.store, _keyring(home)))
    return stack.enter_context(database.transaction("long read"))


def _begin_writing_head(
    stack: ExitStack, place: Path | PostgresUrl, home: Home, keys: Transaction
) -> Transaction | None:
    """Keep any head from starting until `stack` ends. Return None if one is running."""
    if isinstance(place, PostgresUrl):
        for format in HEAD_STORE, _lease.HEAD_LEASE:
            open_database(place, format).close()
        # Look before locking, as the lock would keep a leader from renewing its lease.
        if _has_heads(keys):
            return None
        keys.exclude_writers(_lease.HEAD_LEASE.tables)
        if _has_heads(keys):
            raise ConfigError(f"A head has just started on {place}; stop it, and restore again.")
        return keys
    if home.running():
        return None
    stack.enter_context(home.lock_head())
    database = stack.enter_context(closing(open_head_file(home.store, _keyring(home), lambda _: None)))
    return stack.enter_context(database.transaction("long write"))


def _has_heads(transaction: Transaction) -> bool:
    outlook = _lease.look(transaction)
    return bool(outlook.heads) or not outlook.lease.has_expired


def _keyring(home: Home) -> Keyring:
    """A home with no token is not given one, since its first start may bring its own."""
    token = home.read_token() or os.environ.get("RUNTIME_TOKEN", "").strip() or secrets.token_hex(32)
    return keyring_of(home, token)


def _restore_head(transaction: Transaction, file: Path) -> None:
    with _head_backup.replacing_rows(transaction) as add:
        for kind, rows in read_backup(file, _KINDS):
            if kind in _head_backup.QUERIES:
                add(kind, rows)
                transaction.now()()  # Waiting for Postgres to answer keeps memory flat.


def _restore_keys(transaction: Transaction, file: Path) -> bool:
    """Return whether any replica owned a shard."""
    [(owned,)] = transaction.run("SELECT count(owner) FROM keyed_shards")()
    # No replica can now commit on top of a state that it remembers from before.
    transaction.run("UPDATE keyed_shards SET epoch = epoch + 1, owner = NULL")
    for table in KEY_STORE.tables:
        if table != "keyed_shards":
            transaction.run(f"DELETE FROM {table}")
    for kind, rows in read_backup(file, _KINDS):
        if kind not in _head_backup.QUERIES:
            _add(transaction, kind, rows)
            transaction.now()()
    return bool(owned)


def _check_has_no_work(transaction: Transaction, place: Path | PostgresUrl) -> None:
    if kind := _head_backup.find_work(transaction):
        raise ConfigError(
            f"{place} already has {kind}; give --replace to keep only the backup's, or "
            "--keys-only to restore only keyed state."
        )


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
