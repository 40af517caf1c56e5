"""The tables of the head's store, and its epoch.

A `key` is a name or an id as `key_of` gives it, and an `id` keeps rows in the order of their arrival.
`bundles` has the digests of the code that a row needs, with spaces between them.
"""

import hashlib
import math

from runtime.store._sql import Format, Transaction, to_bytes

_MAX_KEY_BYTES = 512

_VERSION_5 = (
    # One row, which every write locks. `floor` is the highest incarnation of any name that has been dropped.
    "CREATE TABLE head_state (epoch BIGINT NOT NULL, last_write {bytes} NOT NULL, floor BIGINT NOT NULL)",
    "INSERT INTO head_state VALUES (0, {empty}, 0)",
    """CREATE TABLE head_actors (
        id {serial}, key {bytes} NOT NULL UNIQUE, name {bytes}, bundles TEXT NOT NULL,
        incarnation BIGINT NOT NULL, place {bytes}, has_run INTEGER NOT NULL, death {bytes}, ending {bytes}
    )""",
    # Apart from `head_actors`, so that a restart does not rewrite large constructor arguments.
    "CREATE TABLE head_specs (key {bytes} PRIMARY KEY, record {bytes} NOT NULL)",
    "CREATE TABLE head_ended_actors (id {serial}, record {bytes} NOT NULL)",
    """CREATE TABLE head_names (
        id {serial}, key {bytes} NOT NULL UNIQUE, name {bytes} NOT NULL, incarnation BIGINT NOT NULL
    )""",
    "CREATE TABLE head_reservations (id {serial}, key {bytes} NOT NULL UNIQUE, record {bytes} NOT NULL)",
    # `record` is the current version, and `state` is the rest of `Versions`, with any canary.
    """CREATE TABLE head_deployments (
        id {serial}, key {bytes} NOT NULL UNIQUE, depth BIGINT NOT NULL, bundles TEXT NOT NULL,
        canary_bundles TEXT NOT NULL, state {bytes}, record {bytes} NOT NULL
    )""",
    """CREATE TABLE head_earlier_versions (
        key {bytes} NOT NULL, depth BIGINT NOT NULL, bundles TEXT NOT NULL, record {bytes} NOT NULL,
        PRIMARY KEY (key, depth)
    )""",
    """CREATE TABLE head_jobs (
        id {serial}, key {bytes} NOT NULL UNIQUE, bundles TEXT NOT NULL, record {bytes} NOT NULL
    )""",
    """CREATE TABLE head_job_output (
        key {bytes} NOT NULL, stop BIGINT NOT NULL, data {bytes} NOT NULL, PRIMARY KEY (key, stop)
    )""",
    "CREATE TABLE head_code (id {serial}, key {bytes} NOT NULL UNIQUE, files {bytes} NOT NULL)",
    "CREATE TABLE head_dead_nodes (id {serial}, node {bytes} NOT NULL)",
    # The dead nodes on which an actor, by its name or else its id, may still be running.
    "CREATE TABLE head_losses (id {serial}, key {bytes} NOT NULL, node {bytes} NOT NULL, UNIQUE (key, node))",
    "CREATE TABLE head_events (number BIGINT PRIMARY KEY, record {bytes} NOT NULL)",
    "CREATE TABLE head_expected_nodes (record {bytes} NOT NULL)",
)

_VERSION_6 = (
    # A deployment's requests. `period` numbers a few seconds since 1970, and is 0 in the row of the totals.
    """CREATE TABLE head_requests (
        key {bytes} NOT NULL, period BIGINT NOT NULL, record {bytes} NOT NULL, PRIMARY KEY (key, period)
    )""",
    # Which callers' reports each of the latest writes to `head_requests` took in.
    "CREATE TABLE head_request_reports (id {serial}, record {bytes} NOT NULL)",
)

HEAD_STORE = Format(
    "head's store",
    application_id=int.from_bytes(b"TAhs"),
    # Only SQLite had the first four versions, and `_head_file.py` upgrades those.
    migrations=((), (), (), (), _VERSION_5, _VERSION_6),
    tables=(
        *("head_state", "head_actors", "head_specs", "head_ended_actors", "head_names", "head_reservations"),
        *("head_deployments", "head_earlier_versions", "head_jobs", "head_job_output", "head_code"),
        *("head_dead_nodes", "head_losses", "head_events", "head_expected_nodes"),
        *("head_requests", "head_request_reports"),
    ),
)


def raise_epoch(transaction: Transaction) -> int:
    """Return a new epoch. Once the transaction commits, no head of an earlier epoch can write.

    The epoch is no lower than the clock, so that it still rises if the store has been replaced.
    """
    # An earlier head may be frozen in the middle of a write, with the lock that we need.
    transaction.end_paused_lockers("head_state")
    now = math.ceil(transaction.now()())
    transaction.run("UPDATE head_state SET epoch = {greatest}(epoch + 1, ?)", now)
    [(epoch,)] = transaction.run("SELECT epoch FROM head_state")()
    return int(epoch)


def key_of(text: str) -> bytes:
    """An index of Postgres refuses long values, so those become a digest. No text has the byte 0xff."""
    data = to_bytes(text)
    return data if len(data) <= _MAX_KEY_BYTES else b"\xff" + hashlib.sha256(data).digest()
