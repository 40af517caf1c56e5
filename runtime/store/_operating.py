"""What the head and the commands ask of the key store. None of it needs a replica, or wakes a key."""

from runtime.model.keyed._contents import MAX_COUNTED, OVERDUE_SECONDS, Backlog, KeyContents
from runtime.model.keyed._keys import shard_of
from runtime.model.keyed._records import Pending
from runtime.store._exchange import lock_shards
from runtime.store._messages import COLUMNS, EMPTY_LANES, REMOVE, changing_lanes, to_pending
from runtime.store._sql import Rows, Transaction

_MESSAGES_SHOWN = 100
_ARGUMENTS_SHOWN_BYTES = 64 * 1024
_OF_KEY = "WHERE deployment = ? AND key = ?"


def seconds_until_due(transaction: Transaction, deployment: str) -> float | None:
    first = transaction.run(
        "SELECT due FROM keyed_lanes WHERE deployment = ? ORDER BY due LIMIT 1", deployment
    )
    now = transaction.now()
    return next((due - now() for (due,) in first()), None)


def backlog(transaction: Transaction, deployment: str) -> Backlog:
    now = transaction.now()()

    def count(condition: str, order: str, *values: object) -> Rows:
        rows = f"SELECT 1 FROM keyed_pending WHERE deployment = ? AND {condition} ORDER BY {order} LIMIT ?"
        return transaction.run(f"SELECT count(*) FROM ({rows}) AS counted", deployment, *values, MAX_COUNTED)

    kinds = "lane = {empty}", "timer IS NULL"
    counts = [count(kind, "due") for kind in kinds]
    counts += [count(f"{kind} AND due < ?", "due", now - OVERDUE_SECONDS) for kind in kinds]
    counts.append(count("attempts > 0", "id"))
    oldest = transaction.run(
        f"SELECT {COLUMNS}, {{empty}} FROM keyed_pending WHERE deployment = ? AND attempts > 0 "
        "ORDER BY id LIMIT 1",
        deployment,
    )
    timers, posts, late_timers, late_posts, failing = (each()[0][0] for each in counts)
    overdue = min(MAX_COUNTED, late_timers + late_posts)
    return Backlog(timers, posts, overdue, failing, next((to_pending(row, now) for row in oldest()), None))


def list_keys(
    transaction: Transaction, deployment: str, prefix: bytes, after: bytes, limit: int
) -> list[bytes]:
    # No key has the byte 0xff, which is not UTF-8. The key that follows `after` most closely ends with NUL.
    bounds = max(prefix, after + b"\0"), prefix + b"\xff"
    query = "SELECT DISTINCT key FROM {} WHERE deployment = ? AND key >= ? AND key < ? ORDER BY key LIMIT ?"
    tables = "keyed_states", "keyed_lanes"
    pages = [transaction.run(query.format(table), deployment, *bounds, limit) for table in tables]
    return sorted({key for page in pages for (key,) in page()})[:limit]


def read_key(transaction: Transaction, deployment: str, key: bytes) -> KeyContents:
    state = transaction.run(f"SELECT state FROM keyed_states {_OF_KEY}", deployment, key)
    arguments = f"CASE WHEN length(arguments) <= {_ARGUMENTS_SHOWN_BYTES} THEN arguments ELSE {{empty}} END"
    query = f"SELECT {COLUMNS}, {arguments} FROM keyed_pending {_OF_KEY} AND {{}} LIMIT {_MESSAGES_SHOWN + 1}"
    parts = [
        transaction.run(query.replace("{}", part), deployment, key)
        for part in (
            "lane = {empty} ORDER BY place, id",
            "lane > {empty} AND attempts > 0",
            "lane > {empty} ORDER BY lane, place, id",
        )
    ]
    now = transaction.now()()
    messages: dict[int, Pending] = {
        row[0]: to_pending(row, now) for part in parts for row in part()[:_MESSAGES_SHOWN]
    }
    has_more = any(len(part()) > _MESSAGES_SHOWN for part in parts)
    return KeyContents(next((each for (each,) in state()), None), list(messages.values()), has_more)


def remove_pending(transaction: Transaction, deployment: str, id: int) -> bool:
    find = "SELECT deployment, key, lane FROM keyed_pending WHERE id = ?"
    if not (lanes := [lane for lane in transaction.run(find, id)() if lane[0] == deployment]):
        return False
    # A commit that handles the message has this lock, so it is either finished or will be withdrawn.
    lock_shards(transaction, deployment, [shard_of(lanes[0][1])])
    with changing_lanes(transaction, lanes):
        still_there = transaction.run(find, id)
        transaction.run_each(REMOVE, [(id,)])
    transaction.end_writes()
    return bool(still_there())


def delete_key(transaction: Transaction, deployment: str, key: bytes) -> bool:
    shard = shard_of(key)
    lock_shards(transaction, deployment, [shard], new=[shard])
    state = transaction.run(f"SELECT 1 FROM keyed_states {_OF_KEY}", deployment, key)
    lanes = transaction.run(f"SELECT deployment, key, lane FROM keyed_lanes {_OF_KEY}", deployment, key)()
    fence = "UPDATE keyed_shards SET epoch = epoch + 1, owner = NULL WHERE deployment = ? AND shard = ?"
    transaction.run(fence, deployment, shard)
    transaction.run(f"DELETE FROM keyed_holds {_OF_KEY}", deployment, key)
    with changing_lanes(transaction, lanes):
        transaction.run_each(EMPTY_LANES, lanes)
    transaction.run(f"DELETE FROM keyed_states {_OF_KEY}", deployment, key)
    return bool(state() or lanes)
