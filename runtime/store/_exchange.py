"""Carrying out a `Batch`: read all that decides it, decide in Python, and then write and load.

So a batch is two round trips to Postgres however large it is, and up to three more if it polls.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import field

from actors.basics import dataclass
from runtime.model.keyed._keys import shard_of
from runtime.model.keyed._records import (
    CALL_RECEIPT_SECONDS,
    IDEMPOTENCY_SECONDS,
    Batch,
    Commit,
    Epochs,
    Load,
    Loaded,
    Outcome,
    Pending,
    Receipt,
    Timer,
    Verdict,
)
from runtime.store import _messages
from runtime.store._messages import TIMERS, Lane, changing_lanes, to_row
from runtime.store._sql import ForEach, Row, Rows, Transaction, to_bytes

_MAX_ERROR = 4000
_PRUNED_AT_LEAST = 32

_SHARD = "deployment text, shard int"
_KEY = "deployment text, key bytea"
_ADD_SHARDS = ForEach(
    _SHARD,
    """INSERT INTO keyed_shards SELECT deployment, shard, 0, NULL FROM given WHERE true
    ON CONFLICT DO NOTHING""",
)
_SHARDS = "SELECT shard, epoch, owner FROM given JOIN keyed_shards USING (deployment, shard)"
_READ_SHARDS = ForEach(_SHARD, _SHARDS)
# A shared lock would fence as well. This one also keeps a batch from running beside its own repeat.
_LOCK_SHARDS = ForEach(_SHARD, _SHARDS + " {for_update}")
_ALL_SHARDS = "SELECT shard, epoch, owner FROM keyed_shards WHERE deployment = ?"
_SET_SHARDS = ForEach(
    f"{_SHARD}, epoch bigint, owner text",
    """INSERT INTO keyed_shards SELECT * FROM given WHERE true
    ON CONFLICT (deployment, shard) DO UPDATE SET epoch = excluded.epoch, owner = excluded.owner""",
)
_READ_HOLDS = ForEach(
    _KEY, "SELECT key, epoch, owner FROM given JOIN keyed_holds USING (deployment, key) {for_share}"
)
_ADD_HOLDS = ForEach(f"{_KEY}, epoch bigint, owner text", "INSERT INTO keyed_holds SELECT * FROM given")
_DROP_HOLDS = ForEach(
    f"{_KEY}, epoch bigint", "DELETE FROM keyed_holds WHERE (deployment, key, epoch) IN (SELECT * FROM given)"
)
_RECEIPTS = "FROM given JOIN keyed_receipts USING (deployment, key, id)"
_FIND_RECEIPTS = ForEach(f"{_KEY}, id bytea", f"SELECT key, id, expires {_RECEIPTS}")
_READ_RECEIPTS = ForEach(f"{_KEY}, id bytea", f"SELECT key, id, expires, result, digest {_RECEIPTS}")
PUT_RECEIPTS = ForEach(
    f"{_KEY}, id bytea, expires float8, digest bytea, result bytea",
    """INSERT INTO keyed_receipts SELECT * FROM given WHERE true ON CONFLICT (deployment, id, key)
    DO UPDATE SET expires = excluded.expires, digest = excluded.digest, result = excluded.result""",
)
_PRUNE_RECEIPTS = """DELETE FROM keyed_receipts WHERE {row} {among}
    SELECT {row} FROM keyed_receipts WHERE expires <= ? ORDER BY expires LIMIT ? {unless_locked}
{end}"""
_STATES = "FROM given JOIN keyed_states USING (deployment, key)"
_MEASURE_STATES = ForEach(_KEY, f"SELECT key, length(state) {_STATES}")
_READ_STATES = ForEach(_KEY, f"SELECT key, state {_STATES}")
PUT_STATES = ForEach(
    f"{_KEY}, state bytea",
    """INSERT INTO keyed_states SELECT * FROM given WHERE true
    ON CONFLICT (deployment, key) DO UPDATE SET state = excluded.state""",
)
_DROP_STATES = ForEach(_KEY, "DELETE FROM keyed_states WHERE (deployment, key) IN (SELECT * FROM given)")
_FIND_MESSAGES = ForEach(
    "id bigint", "SELECT id, deployment, key, lane, timer FROM given JOIN keyed_pending USING (id)"
)
_DROP_TIMERS = ForEach(
    f"{_KEY}, timer bytea",
    "DELETE FROM keyed_pending WHERE (deployment, key, timer) IN (SELECT * FROM given) AND timer IS NOT NULL",
)
_PUT_OFF = ForEach(
    "of_id bigint, new_attempts int, new_error bytea, new_due float8",
    """UPDATE keyed_pending SET attempts = new_attempts, error = new_error, due = new_due,
    place = CASE WHEN timer IS NULL THEN 0 ELSE new_due END FROM given WHERE id = of_id""",
)


def has_effects(commit: Commit) -> bool:
    changes = commit.receipts or commit.deletes or commit.timers or commit.posts
    return bool(changes) or commit.state is not None or commit.handles is not None


def lock_shards(
    transaction: Transaction, deployment: str, shards: Iterable[int], new: Iterable[int] = ()
) -> Rows:
    """Lock the shards in the order that everyone uses, after adding those of `new` that have no row."""
    transaction.run_each(_ADD_SHARDS, [(deployment, shard) for shard in sorted(new)])
    return transaction.run_each(_LOCK_SHARDS, [(deployment, shard) for shard in sorted(shards)])


def exchange(transaction: Transaction, batch: Batch, room: int) -> Callable[[], Outcome]:
    """Return a function to call once the transaction has ended.

    The states that are loaded fit in `room` bytes, unless there is only one. So do the messages that are due.
    """
    return _Exchange(transaction, batch).run(room)


@dataclass
class _Effects:
    """What the batch's commits come to. A key may have several, and the later ones win."""

    states: dict[bytes, bytes | None] = field(default_factory=dict)
    deleted: set[bytes] = field(default_factory=set)
    timers: dict[bytes, dict[str, Timer | None]] = field(default_factory=dict)
    posts: list[Row] = field(default_factory=list)
    handled: dict[int, Lane] = field(default_factory=dict)
    receipts: dict[tuple[bytes, bytes], Receipt] = field(default_factory=dict)


class _Exchange:
    def __init__(self, transaction: Transaction, batch: Batch) -> None:
        self._transaction = transaction
        self._batch = batch
        self._effects = _Effects()
        self._changed_shards: set[int] = set()
        self._read()

    def run(self, room: int) -> Callable[[], Outcome]:
        batch = self._batch
        verdicts = [self._commit(each) for each in batch.commits]
        claimed = self._move_shards()
        answers = self._admit_loads(room)
        self._write_ownership()
        self._write_messages()
        self._write_states_and_receipts()
        self._transaction.end_writes()
        fill = self._load(answers)
        polled = None
        if batch.poll is not None:
            lost = [shard for shard, epoch in batch.poll.shards.items() if not self._is_at(shard, epoch)]
            polled = _messages.poll(self._transaction, batch, batch.poll, lost, self._now, room)
        return lambda: Outcome(verdicts, claimed, fill(), polled() if polled else None)

    def _each(self, each: ForEach, rows: Iterable[Row]) -> Rows:
        """Run a statement whose first column is the deployment."""
        name = self._batch.deployment
        return self._transaction.run_each(each, [(name, *row) for row in rows])

    def _read(self) -> None:
        batch, transaction = self._batch, self._transaction
        wanted = {*batch.claims, *batch.seizures}
        to_lock = {shard_of(each.key) for each in batch.commits if has_effects(each)}
        to_lock |= wanted | {each.shard for each in batch.releases}
        keys = {each.key for each in batch.commits} | {each.key for each in batch.loads}
        locked = lock_shards(transaction, batch.deployment, to_lock, wanted)
        if batch.poll is not None:
            others = transaction.run(_ALL_SHARDS, batch.deployment)
        else:
            others = self._each(_READ_SHARDS, zip({shard_of(key) for key in keys} - to_lock))
        holds = self._each(_READ_HOLDS, zip(sorted({*keys, *batch.unholds})))
        firsts = ((each.key, each.receipts[0].id) for each in batch.commits if each.receipts)
        receipts = self._each(_FIND_RECEIPTS, firsts)
        ids = {each.handles for each in batch.commits} | {each.id for each in batch.failures}
        messages = transaction.run_each(_FIND_MESSAGES, [(id,) for id in ids if id is not None])
        sizes = self._each(_MEASURE_STATES, ((each.key,) for each in batch.loads if each.wants_state))
        self._now = transaction.now()()

        self._shards: dict[int, tuple[int, str | None]] = {
            shard: (epoch, owner) for shard, epoch, owner in others() + locked()
        }
        self._stored_holds = set(holds())
        self._holds: defaultdict[bytes, dict[int, str]] = defaultdict(dict)
        for key, epoch, owner in self._stored_holds:
            self._holds[key][epoch] = owner
        self._receipts = {(key, id) for key, id, expires in receipts() if expires > self._now}
        self._messages: dict[int, tuple[Lane, bytes | None]] = {
            id: ((name, key, lane), timer)
            for id, name, key, lane, timer in messages()
            if name == batch.deployment
        }
        self._sizes: dict[bytes, int] = dict(sizes())

    def _is_at(self, shard: int, epoch: int) -> bool:
        found, owner = self._shards.get(shard, (0, None))
        return found == epoch and owner is not None

    def _may_use(self, key: bytes, epoch: int) -> bool:
        return self._is_at(shard_of(key), epoch) or epoch in self._holds.get(key, ())

    def _is_pending(self, id: int) -> bool:
        effects = self._effects
        if id not in self._messages or id in effects.handled:
            return False
        (_, key, _), timer = self._messages[id]
        replaced = map(to_bytes, effects.timers.get(key, ()))
        return timer is None or not (key in effects.deleted or timer in replaced)

    def _commit(self, commit: Commit) -> Verdict:
        effects, key = self._effects, commit.key
        if commit.receipts:
            first = key, commit.receipts[0].id
            if first in self._receipts or first in effects.receipts:
                return "committed"
        if not self._may_use(key, commit.epoch):
            return "fenced"
        if commit.handles is not None:
            if not self._is_pending(commit.handles):
                return "withdrawn"
            effects.handled[commit.handles] = self._messages[commit.handles][0]
        if commit.deletes:
            effects.deleted.add(key)
            effects.states[key] = None
            effects.timers[key] = {}
        if commit.state is not None:
            effects.states[key] = commit.state
        if commit.timers:
            effects.timers.setdefault(key, {}).update(commit.timers)
        for post in commit.posts:
            message = Pending(0, post.key, post.lane, post.method, post.arguments, receiver=post.receiver)
            effects.posts.append(to_row(post.deployment, message, self._now))
        for receipt in commit.receipts:
            effects.receipts[key, receipt.id] = receipt
        return "committed"

    def _move_shards(self) -> Epochs:
        batch = self._batch
        for release in batch.releases:
            if self._is_at(release.shard, release.epoch):
                self._give(release.shard, None)
                for key in release.holds:
                    self._holds[key][release.epoch] = batch.owner
        for key in batch.unholds:
            self._holds[key] = {epoch: by for epoch, by in self._holds[key].items() if by != batch.owner}
        respected = set(batch.living) - {batch.owner}
        free = [shard for shard in batch.claims if self._shards[shard][1] not in respected]
        return {shard: self._give(shard, batch.owner) for shard in sorted({*free, *batch.seizures})}

    def _give(self, shard: int, owner: str | None) -> int:
        epoch = self._shards[shard][0] + 1
        self._shards[shard] = epoch, owner
        self._changed_shards.add(shard)
        return epoch

    def _admit_loads(self, room: int) -> list[tuple[Load, Loaded]]:
        answers: list[tuple[Load, Loaded]] = []
        for load in self._batch.loads:
            if load.wants_state:
                written = self._effects.states.get(load.key)
                room -= self._sizes.get(load.key, 0) if written is None else len(written)
            if answers and room < 0:
                break
            answers.append((load, self._admit(load)))
        return answers

    def _admit(self, load: Load) -> Loaded:
        if not self._may_use(load.key, load.epoch):
            return Loaded("fenced")
        holds = self._holds[load.key]
        earlier = {epoch: by for epoch, by in holds.items() if epoch < load.epoch and by != self._batch.owner}
        if any(by in self._batch.living for by in earlier.values()):
            return Loaded("held")
        for epoch in earlier:
            del holds[epoch]
        return Loaded("loaded")

    def _write_ownership(self) -> None:
        self._each(_SET_SHARDS, ((shard, *self._shards[shard]) for shard in sorted(self._changed_shards)))
        holds = {(key, epoch, by) for key, each in self._holds.items() for epoch, by in each.items()}
        self._each(_DROP_HOLDS, (hold[:2] for hold in sorted(self._stored_holds - holds)))
        self._each(_ADD_HOLDS, holds - self._stored_holds)

    def _write_messages(self) -> None:
        effects, transaction, name = self._effects, self._transaction, self._batch.deployment
        failures = [each for each in self._batch.failures if self._is_pending(each.id)]
        timers = [(key, *each) for key, named in effects.timers.items() for each in named.items()]
        added = [
            to_row(name, Pending(0, key, "", t.method, t.arguments, timer, seconds=t.seconds), self._now)
            for key, timer, t in timers
            if t is not None
        ]
        lanes = [
            *((name, key, TIMERS) for key in effects.timers),
            *(row[:3] for row in effects.posts),
            *effects.handled.values(),
            *(self._messages[each.id][0] for each in failures),
        ]
        if not lanes:
            return
        put_off = [
            (each.id, each.attempts, to_bytes(each.error[:_MAX_ERROR]), self._now + each.retry_seconds)
            for each in failures
        ]
        with changing_lanes(transaction, lanes):
            transaction.run_each(_messages.REMOVE, [(id,) for id in effects.handled])
            self._each(_messages.EMPTY_LANES, ((key, TIMERS) for key in effects.deleted))
            self._each(_DROP_TIMERS, ((key, to_bytes(timer)) for key, timer, _ in timers))
            transaction.run_each(_messages.ADD, added + effects.posts)
            transaction.run_each(_PUT_OFF, put_off)

    def _write_states_and_receipts(self) -> None:
        effects, now = self._effects, self._now
        self._each(_DROP_STATES, ((key,) for key, state in effects.states.items() if state is None))
        self._each(PUT_STATES, (each for each in effects.states.items() if each[1] is not None))
        if effects.receipts:
            self._each(
                PUT_RECEIPTS,
                (
                    (*id, now + _lifetime(each), each.digest, each.result)
                    for id, each in effects.receipts.items()
                ),
            )
            # Twice as many as were added, so that pruning catches up after a burst.
            self._transaction.run(_PRUNE_RECEIPTS, now, _PRUNED_AT_LEAST + 2 * len(effects.receipts))

    def _load(self, answers: list[tuple[Load, Loaded]]) -> Callable[[], list[Loaded]]:
        admitted = [(load, answer) for load, answer in answers if answer.status == "loaded"]
        found = self._each(_READ_RECEIPTS, {(load.key, id) for load, _ in admitted for id in load.receipts})
        stored = self._each(_READ_STATES, {(load.key,) for load, _ in admitted if load.wants_state})

        def fill() -> list[Loaded]:
            states: dict[bytes, bytes] = dict(stored())
            receipts = {
                (key, id): Receipt(id, result, digest)
                for key, id, expires, result, digest in found()
                if expires > self._now
            }
            for load, answer in admitted:
                answer.state = states.get(load.key) if load.wants_state else None
                answer.receipts = [
                    receipts[load.key, id] for id in load.receipts if (load.key, id) in receipts
                ]
            return [answer for _, answer in answers]

        return fill


def _lifetime(receipt: Receipt) -> float:
    return CALL_RECEIPT_SECONDS if receipt.digest is None else IDEMPOTENCY_SECONDS
