"""Adding, removing and polling pending messages, and keeping the table of lanes in step with them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from runtime.model.keyed._keys import SHARDS, shard_of
from runtime.model.keyed._records import Batch, Pending, Poll, Polled
from runtime.store._sql import ForEach, Row, Transaction, to_bytes, to_text

Lane: TypeAlias = tuple[str, bytes, bytes]
"""A deployment, a key, and the result of `lane_id`."""
TIMERS = b""

_SMALL_ARGUMENTS_BYTES = 16 * 1024

COLUMNS = "id, key, lane_name, method, timer, receiver, attempts, error, due"
"""What `to_pending` needs, but for the arguments, which come last."""

ADD = ForEach(
    "deployment text, key bytea, lane bytea, place float8, due float8, attempts int, timer bytea, "
    "lane_name bytea, method bytea, receiver bytea, error bytea, arguments bytea",
    """INSERT INTO keyed_pending (
        deployment, key, lane, place, due, attempts, timer, lane_name, method, receiver, error, arguments
    ) SELECT * FROM given""",
)
REMOVE = ForEach("id bigint", "DELETE FROM keyed_pending WHERE id IN (SELECT id FROM given)")

_LANE = "deployment text, key bytea, lane bytea"
EMPTY_LANES = ForEach(
    _LANE, "DELETE FROM keyed_pending WHERE (deployment, key, lane) IN (SELECT * FROM given)"
)
_LOCK_LANES = ForEach(
    f"{_LANE}, shard int",
    """INSERT INTO keyed_lanes (deployment, key, lane, shard) SELECT * FROM given WHERE true
    ON CONFLICT (deployment, key, lane) DO UPDATE SET due = NULL WHERE false""",
)
_UPDATE_LANES = ForEach(
    _LANE,
    """UPDATE keyed_lanes AS l SET due = (
        SELECT due FROM keyed_pending p
        WHERE p.deployment = l.deployment AND p.key = l.key AND p.lane = l.lane ORDER BY place, id LIMIT 1
    ) WHERE (deployment, key, lane) IN (SELECT * FROM given)""",
)
_DROP_EMPTY_LANES = ForEach(
    _LANE,
    "DELETE FROM keyed_lanes WHERE (deployment, key, lane) IN (SELECT * FROM given) AND (due + 0) IS NULL",
)
_LANES_IN_SHARDS = """SELECT key, lane, due FROM keyed_lanes
    WHERE deployment = ? AND due {} ? AND substr(?, shard + 1, 1) = '1'{} ORDER BY due LIMIT ?"""
_LATER_LANES = _LANES_IN_SHARDS.format(">", "")
_FIRST_OF_LANES = ForEach(
    "of_deployment text, of_key bytea, of_lane bytea",
    f"""SELECT lane, place, length(arguments), {COLUMNS},
        CASE WHEN length(arguments) <= {_SMALL_ARGUMENTS_BYTES} THEN arguments END
    FROM given CROSS JOIN keyed_pending WHERE id {{among}}
        SELECT id FROM keyed_pending WHERE deployment = of_deployment AND key = of_key AND lane = of_lane
        ORDER BY place, id LIMIT ?
    {{end}}""",
)
_ARGUMENTS = ForEach("id bigint", "SELECT id, arguments FROM given JOIN keyed_pending USING (id)")
_HELD_SECONDS = 0.1
"""How soon a replica polls again while another holds one of its keys."""


def lane_id(name: str) -> bytes:
    return hashlib.blake2b(to_bytes(name), digest_size=16).digest() if name else TIMERS


def to_row(deployment: str, message: Pending, now: float) -> Row:
    """Make a row for `ADD`, which gives the message a new id."""
    due = now + message.seconds
    timer, error = (None if each is None else to_bytes(each) for each in (message.timer, message.error))
    position = deployment, message.key, lane_id(message.lane), 0.0 if timer is None else due, due
    names = timer, to_bytes(message.lane), to_bytes(message.method)
    return *position, message.attempts, *names, message.receiver, error, message.arguments


def to_pending(row: Row, now: float) -> Pending:
    id, key, lane, method, timer, receiver, attempts, error, due, arguments = row
    timer, error = (None if each is None else to_text(each) for each in (timer, error))
    return Pending(
        id, key, to_text(lane), to_text(method), arguments, timer, receiver, attempts, error, due - now
    )


@contextmanager
def changing_lanes(transaction: Transaction, lanes: Iterable[Lane]) -> Iterator[None]:
    """Every change of messages goes in this block.

    Without the lock, a receiver could drop a lane as empty while a sender added to it. Everyone locks in
    the same order, so two replicas that post to each other do not deadlock.
    """
    ordered = sorted(set(lanes))
    transaction.run_each(_LOCK_LANES, [(*lane, shard_of(lane[1])) for lane in ordered])
    yield
    transaction.run_each(_UPDATE_LANES, ordered)
    transaction.run_each(_DROP_EMPTY_LANES, ordered)


def poll(
    transaction: Transaction, batch: Batch, asked: Poll, lost: list[int], now: float, room: int
) -> Callable[[], Polled]:
    """Return a function to call once the transaction has ended. Only the first message may exceed `room`."""
    deployment = batch.deployment
    holds = transaction.run("SELECT key, owner FROM keyed_holds WHERE deployment = ?", deployment)
    owned = asked.shards.keys() - lost
    mask = "".join("1" if shard in owned else "0" for shard in range(SHARDS))
    busy = {(key, lane_id(name)) for key, name in asked.busy_lanes}
    crowded = *asked.crowded_keys, *map(lane_id, asked.crowded_lanes)
    others = " AND key <> ?" * len(asked.crowded_keys) + " AND lane <> ?" * len(asked.crowded_lanes)
    query = _LANES_IN_SHARDS.format("<=", others)
    due = transaction.run(query, deployment, now, mask, *crowded, asked.limit + len(busy))
    later = transaction.run(_LATER_LANES, deployment, now, mask, 1)
    lanes = [(key, lane) for key, lane, _ in due() if (key, lane) not in busy][: asked.limit]
    times = [time for _, _, time in later()]
    # The turn that holds a key may be handling one of its messages, or may cancel one.
    held = {key for key, owner in holds() if owner in batch.living and shard_of(key) in owned}
    if held:
        lanes = [each for each in lanes if each[0] not in held]
        times.append(now + _HELD_SECONDS)
    # Each lane gets an equal share. One more row tells when a key's next timer is due.
    share = asked.limit // max(1, len(lanes))
    queues: dict[tuple[bytes, bytes], list[Row]] = {lane: [] for lane in lanes}
    for row in transaction.run_each(_FIRST_OF_LANES, [(deployment, *lane) for lane in lanes], share + 1)():
        queues[row[4], row[0]].append(row)
    messages: list[Pending] = []
    for queue in queues.values():
        for number, row in enumerate(sorted(queue, key=lambda row: (row[1], row[3]))):
            message = to_pending(row[3:], now)
            if message.seconds > 0:
                times.append(now + message.seconds)
            if message.seconds > 0 or number == share or (messages and row[2] > room):
                break
            messages.append(message)
            room -= row[2]
    large = transaction.run_each(_ARGUMENTS, [(each.id,) for each in messages if each.arguments is None])

    def finish() -> Polled:
        arguments: dict[int, bytes] = dict(large())
        for each in messages:
            each.arguments = arguments.get(each.id, each.arguments)
        # In Postgres, a message can be removed between the two reads.
        whole = [each for each in messages if each.arguments is not None]
        return Polled(whole, min(times) - now if times else None, lost)

    return finish
