"""Upgrading a head's store of versions 1 to 4. Those had tables of their own, and only SQLite had them."""

import contextlib
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runtime.base.logs._files import open_log
from runtime.services._observing import EVENTS_KEPT
from runtime.store import _head_records as records
from runtime.store._head_schema import HEAD_STORE, key_of
from runtime.store._secrets import Keyring
from runtime.store._sql import to_bytes
from runtime.store._sqlite import translate

_SCHEMA_1 = """
CREATE TABLE actors (
    id TEXT PRIMARY KEY, bundle TEXT, incarnation INTEGER NOT NULL, place BLOB, has_run INTEGER NOT NULL
);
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
CREATE TABLE losses (actor TEXT NOT NULL, node TEXT NOT NULL, PRIMARY KEY (actor, node));
"""
_SCHEMA_3 = """
CREATE TABLE reservations (id TEXT PRIMARY KEY, record BLOB NOT NULL);
"""
_SCHEMA_4 = """
CREATE TABLE deployment_states (
    name TEXT PRIMARY KEY, depth INTEGER NOT NULL, bundle TEXT NOT NULL, state BLOB NOT NULL
);
CREATE TABLE earlier_versions (
    name TEXT NOT NULL, depth INTEGER NOT NULL, bundle TEXT, spec BLOB NOT NULL, PRIMARY KEY (name, depth)
);
"""
_OLD_MIGRATIONS = _SCHEMA_1, _SCHEMA_2, _SCHEMA_3, _SCHEMA_4
LAST_OLD_VERSION = len(_OLD_MIGRATIONS)

_COPY_ROWS = """
UPDATE head_state SET epoch = (SELECT max(number) FROM epoch);
-- The old table kept the last 8,192 saves, and one row before those as a bound for the names that it dropped.
UPDATE head_state SET floor = (
    SELECT coalesce(max(incarnation), 0) FROM names WHERE rowid < (SELECT max(rowid) FROM names) - 8192
);
INSERT INTO head_names SELECT NULL, key_of(name), to_bytes(name), incarnation FROM names ORDER BY rowid;
INSERT INTO head_actors
    SELECT NULL, key_of(id), name_in(spec), coalesce(bundle, ''), incarnation, place, has_run, death, ending
    FROM actors LEFT JOIN specs USING (id) ORDER BY actors.rowid;
INSERT INTO head_specs SELECT key_of(id), protect_actor(spec) FROM specs;
INSERT INTO head_ended_actors SELECT NULL, strip_ended(record) FROM ended_actors ORDER BY rowid;
INSERT INTO head_reservations SELECT NULL, key_of(id), record FROM reservations ORDER BY rowid;
INSERT INTO head_deployments
    SELECT NULL, key_of(name), coalesce(depth, 0), coalesce(deployments.bundle, ''),
        coalesce(deployment_states.bundle, ''), protect_state(state), protect_deployment(spec)
    FROM deployments LEFT JOIN deployment_states USING (name) ORDER BY deployments.rowid;
INSERT INTO head_earlier_versions
    SELECT key_of(name), depth, coalesce(bundle, ''), protect_deployment(spec) FROM earlier_versions;
INSERT INTO head_jobs
    SELECT NULL, key_of(id), bundles_in(record), protect_job(record) FROM jobs ORDER BY rowid;
INSERT INTO head_job_output SELECT key_of(job), stop, data FROM job_output;
INSERT INTO head_code SELECT NULL, key_of(digest), files FROM code ORDER BY rowid;
INSERT INTO head_dead_nodes SELECT NULL, to_bytes(id) FROM dead_nodes ORDER BY rowid;
INSERT INTO head_losses SELECT NULL, key_of(actor), to_bytes(node) FROM losses ORDER BY rowid;
"""
_OLD_TABLES = (
    *("actors", "specs", "names", "deployments", "code", "jobs", "job_output", "ended_actors", "epoch"),
    *("dead_nodes", "losses", "reservations", "deployment_states", "earlier_versions"),
)


def upgrade_old_store(database: sqlite3.Connection, version: int, home: Path, keyring: Keyring) -> None:
    """Move it to version 5 in one transaction, with what those versions kept in other files of `home`."""
    # Plain values of env_vars must be left in no page: neither one that was free, nor one that is freed now.
    database.execute("PRAGMA secure_delete = ON")
    database.execute("VACUUM")
    _add_functions(database, keyring)
    new_tables = ";".join(map(translate, HEAD_STORE.migrations[LAST_OLD_VERSION]))
    drop = "".join(f"DROP TABLE {table};" for table in _OLD_TABLES)
    with database:
        database.executescript(
            f"BEGIN; {''.join(_OLD_MIGRATIONS[version:])} {new_tables}; {_COPY_ROWS} {drop}"
        )
        with contextlib.suppress(OSError):
            database.execute(
                "INSERT INTO head_expected_nodes VALUES (?)", [(home / "nodes.json").read_bytes()]
            )
        with contextlib.suppress(OSError), open_log(home / "logs/events.log") as log:
            offset = log.offset_of_last(EVENTS_KEPT)
            events = records.decode_events(log.read(offset, log.end - offset).splitlines())
            rows = [(each.number, records.encode_event(each)) for each in events]
            database.executemany("REPLACE INTO head_events VALUES (?, ?)", rows)
        database.execute(f"PRAGMA application_id = {HEAD_STORE.application_id}")
        database.execute(f"PRAGMA user_version = {LAST_OLD_VERSION + 1}")
    database.execute("VACUUM")
    database.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _add_functions(database: sqlite3.Connection, keyring: Keyring) -> None:
    def name_in(spec: bytes) -> bytes | None:
        name = records.ACTOR.decode(spec).name
        return None if name is None else key_of(name)

    def protect_state(state: bytes | None) -> bytes | None:
        if state is None:
            return None
        canary = records.STATE.decode(state).get("canary")
        return keyring.protect(state, canary and canary.program)

    functions: dict[str, Callable[[Any], str | bytes | None]] = {
        "key_of": key_of,
        "to_bytes": to_bytes,
        "name_in": name_in,
        "bundles_in": lambda job: records.bundles_of(records.JOB.decode(job).runner),
        "strip_ended": lambda ended: records.encode_ended(records.ENDED.decode(ended)),
        "protect_actor": lambda spec: keyring.protect(spec, records.ACTOR.decode(spec).program),
        "protect_deployment": lambda spec: keyring.protect(spec, records.DEPLOYMENT.decode(spec).program),
        "protect_job": lambda job: keyring.protect(job, records.JOB.decode(job).runner),
        "protect_state": protect_state,
    }
    for name, function in functions.items():
        database.create_function(name, 1, function)
