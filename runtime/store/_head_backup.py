"""The rows of the head's store in a backup. Records that are encrypted in the store stay so.

These rows are the backup's format. If a table changes, convert its rows, and keep reading these.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from runtime.store._head_schema import HEAD_STORE, raise_epoch
from runtime.store._sql import Row, Transaction

STATE, ACTORS, DEPLOYMENTS, JOBS = "head state", "head actors", "head deployments", "head jobs"

# The table of each kind, its columns, and the order of its rows. A restored row gets a new id.
_TABLES = {
    ACTORS: ("head_actors", "key, name, bundles, incarnation, place, has_run, death, ending", "id"),
    "head specs": ("head_specs", "key, record", "key"),
    "head ended actors": ("head_ended_actors", "record", "id"),
    "head names": ("head_names", "key, name, incarnation", "id"),
    "head reservations": ("head_reservations", "key, record", "id"),
    DEPLOYMENTS: ("head_deployments", "key, depth, bundles, canary_bundles, state, record", "id"),
    "head earlier versions": ("head_earlier_versions", "key, depth, bundles, record", "key, depth"),
    JOBS: ("head_jobs", "key, bundles, record", "id"),
    "head job output": ("head_job_output", "key, stop, data", "key, stop"),
    "head code": ("head_code", "key, files", "id"),
    "head dead nodes": ("head_dead_nodes", "node", "id"),
    "head losses": ("head_losses", "key, node", "id"),
    "head events": ("head_events", "number, record", "number"),
    "head expected nodes": ("head_expected_nodes", "record", "record"),
    "head requests": ("head_requests", "key, period, record", "key, period"),
    "head request reports": ("head_request_reports", "record", "id"),
}
QUERIES = {STATE: "SELECT epoch, floor FROM head_state"} | {
    kind: f"SELECT {columns} FROM {table} ORDER BY {order}"
    for kind, (table, columns, order) in _TABLES.items()
}


def has_been_used(transaction: Transaction) -> bool:
    return bool(transaction.run("SELECT 1 FROM head_state WHERE epoch > 0")())


def find_work(transaction: Transaction) -> str | None:
    """Name something in the store that its user would miss."""
    kinds = "deployments", "actors", "jobs"
    return next((each for each in kinds if transaction.run(f"SELECT 1 FROM head_{each} LIMIT 1")()), None)


@contextmanager
def replacing_rows(transaction: Transaction) -> Iterator[Callable[[str, list[Row]], None]]:
    """Empty the store, and yield what adds a backup's rows. The epoch and fencing numbers do not fall."""
    raise_epoch(transaction)  # A head that is only frozen must not write on top of the backup.
    [(floor,)] = transaction.run("SELECT floor FROM head_state")()
    names = transaction.run("SELECT key, name, incarnation FROM head_names ORDER BY id")()
    for table in HEAD_STORE.tables:
        if table != "head_state":
            transaction.run(f"DELETE FROM {table}")
    yield lambda kind, rows: _add(transaction, kind, rows)
    _keep_incarnations(transaction, floor, names)


def _add(transaction: Transaction, kind: str, rows: list[Row]) -> None:
    if kind == STATE:
        statement = "UPDATE head_state SET epoch = {greatest}(epoch, ?), floor = {greatest}(floor, ?)"
    else:
        table, columns, _ = _TABLES[kind]
        statement = f"INSERT INTO {table} ({columns}) VALUES (?{', ?' * columns.count(',')})"
    for row in rows:
        transaction.run(statement, *row)


def _keep_incarnations(transaction: Transaction, floor: int, names: list[Row]) -> None:
    """Raise the backup's numbers to those that the store has given out since."""
    reached = {key: incarnation for key, _, incarnation in names}
    for table, column in ("head_names", "key"), ("head_actors", "name"):
        query = f"SELECT key, {column}, incarnation FROM {table} WHERE {column} IS NOT NULL"
        for key, name, incarnation in transaction.run(query)():
            if incarnation < (highest := reached.get(name, floor)):
                transaction.run(f"UPDATE {table} SET incarnation = ? WHERE key = ?", highest, key)
    insert = """INSERT INTO head_names (key, name, incarnation)
        VALUES (?, ?, {greatest}(?, (SELECT floor FROM head_state))) ON CONFLICT DO NOTHING"""
    for row in names:
        transaction.run(insert, *row)
