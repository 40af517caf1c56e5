"""The actor that keeps the head's durable state, in SQLite or in Postgres."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

import trio

import actors
from actors import ActorError, Cause
from actors.wire import ValueCodec, tick
from runtime.base._errors import StoreUnavailable
from runtime.base._platform import return_free_memory
from runtime.base._settings import ConfigError
from runtime.head.storage._connection import StoreSetup, check_version, open_postgres, open_sqlite
from runtime.head.storage._events import Journal
from runtime.head.storage._transactions import LARGE_BYTES, Transact, Transactions
from runtime.model._bundle import Bundle
from runtime.model._gangs import ReservationSpec
from runtime.model._jobs import JobRecord, Output
from runtime.model._needs import Grant
from runtime.model._specs import ActorSpec
from runtime.model.serving._spec import DeploymentSpec
from runtime.model.serving._versions import Versions
from runtime.services._store import StoreService
from runtime.store import _head_records as records
from runtime.store._head_records import EndedActor, StoredActor, StoredReservation, bundles_of
from runtime.store._head_schema import key_of, raise_epoch
from runtime.store._sql import Row, Transaction, to_bytes, to_text

Statement: TypeAlias = tuple[str, *tuple[object, ...]]
"""Some SQL, and then its values."""

_UNUSED_BUNDLES_KEPT = 32
_KEPT_AFTER_ASKING_SECONDS = 60.0
_TRIM_SECONDS = 1.0
_NAMES_KEPT = 8192
_SAVES_PER_TRIM = 256
_ROWS_KEPT = {
    "head_ended_actors": 1024,
    "head_dead_nodes": 4096,
    "head_losses": 65536,
    "head_request_reports": 256,
}
_MAX_LOSSES_READ = 16
_EARLIER_VERSIONS_KEPT = 5
_EVENT_RETRY_SECONDS = 1.0
_LAST_EVENTS_SECONDS = 0.5

_ACTORS = """SELECT record, incarnation, place, has_run, death, ending
    FROM head_actors LEFT JOIN head_specs USING (key) ORDER BY id"""
_DEPLOYMENTS = "SELECT record, state FROM head_deployments"
_BUNDLES_IN_USE = " UNION ALL ".join(
    [f"SELECT bundles FROM head_{each}" for each in ("actors", "deployments", "earlier_versions", "jobs")]
    + ["SELECT canary_bundles FROM head_deployments"]
)


class Store(StoreService, concurrency=4096, grace=1):
    """A write is on disk when its call returns. One that a later head's epoch has fenced never returns.

    While Postgres is away, every call waits. If the database refuses writes, as a full one does, those that
    begin something new raise `ActorError`, and the others wait.
    """

    def __init__(self, setup: StoreSetup, epoch: int | None = None, journal: Journal | None = None) -> None:
        """`epoch` is from `raise_epoch`. Without one, `begin_epoch` raises it."""
        self._setup = setup
        self._keyring = setup.keyring
        self._given_epoch = epoch
        self._journal = journal
        self._asked_at: dict[str, float] = {}
        self._has_moved_code = False
        self._saves_of_names = 0

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with self._connect() as self._transact, actors.open_background() as nursery:
            self._transactions = Transactions(self._transact, await self._find_epoch())
            nursery.start_soon(self._transactions.run)
            nursery.start_soon(self._keep_memory_low)
            await self._prepare()
            if (journal := self._journal) is None:
                yield
                return
            stored = await self._select("SELECT record FROM head_events ORDER BY number")
            journal.load(records.decode_events(record for (record,) in stored))
            nursery.start_soon(self._keep_saving_events, journal)
            yield
            with trio.move_on_after(_LAST_EVENTS_SECONDS):
                await journal.wait_until_settled()

    async def begin_epoch(self) -> int:
        """Return the head's epoch, which is above any earlier head's."""
        if self._given_epoch is None:
            async with self._transactions.turn:
                self._transactions.epoch = await self._transact_at_start(raise_epoch)
        return self._transactions.epoch

    async def check_epoch(self) -> None:
        """Never return if a later head has taken over. A full disk does not hold this up."""
        with suppress(ActorError):
            await self._write(may_fail=True)

    async def add_dead_node(self, id: str) -> None:
        await self._write(*_append("head_dead_nodes", node=to_bytes(id)))

    async def read_dead_nodes(self) -> list[str]:
        return [to_text(id) for (id,) in await self._select("SELECT node FROM head_dead_nodes ORDER BY id")]

    async def put_expected_nodes(self, record: bytes) -> None:
        insert = "INSERT INTO head_expected_nodes VALUES (?)", record
        await self._write(("DELETE FROM head_expected_nodes",), insert, may_fail=True)

    async def read_expected_nodes(self) -> bytes:
        return b"".join(record for (record,) in await self._select("SELECT record FROM head_expected_nodes"))

    async def add_loss(self, actor: str, node: str) -> None:
        await self._write(
            ("DELETE FROM head_losses WHERE key = ? AND node = ?", key_of(actor), to_bytes(node)),
            *_append("head_losses", key=key_of(actor), node=to_bytes(node)),
        )

    async def read_losses(self, actor: str) -> list[str]:
        query = "SELECT node FROM head_losses WHERE key = ? ORDER BY id DESC LIMIT ?"
        return [to_text(node) for (node,) in await self._select(query, key_of(actor), _MAX_LOSSES_READ)]

    async def add_actor(self, spec: ActorSpec) -> None:
        key, name = key_of(spec.id), None if spec.name is None else key_of(spec.name)
        record = self._keyring.protect(records.ACTOR.encode(spec), spec.program)
        await self._write(
            _upsert(
                "head_actors", key, name=name, bundles=bundles_of(spec.program), incarnation=0, has_run=0
            ),
            _upsert("head_specs", key, record=record),
            may_fail=True,
        )

    async def update_actor(
        self,
        id: str,
        name: str | None,
        incarnation: int,
        grant: Grant | None,
        has_run: bool,
        death: Cause | None,
    ) -> None:
        update = "UPDATE head_actors SET incarnation = ?, place = ?, has_run = ?, death = ? WHERE key = ?"
        values = incarnation, records.PLACE.encode(grant), int(has_run), records.CAUSE.encode(death)
        await self._write((update, *values, key_of(id)), *self._save_name(name, incarnation))

    async def end_actor(self, id: str, cause: Cause) -> None:
        update = "UPDATE head_actors SET ending = coalesce(ending, ?) WHERE key = ?"
        await self._write((update, records.CAUSE.encode(cause), key_of(id)), may_fail=True)

    async def remove_actor(self, ended: EndedActor) -> None:
        await self._write(
            *_delete(ended.spec.id, "head_actors", "head_specs"),
            *_append("head_ended_actors", record=records.encode_ended(ended)),
        )

    async def read_actors(self) -> list[StoredActor]:
        return [self._to_actor(row) for row in await self._select(_ACTORS)]

    async def read_ended_actors(self) -> list[EndedActor]:
        return await self._read_records("head_ended_actors", records.ENDED)

    async def read_names(self) -> list[tuple[str, int]]:
        """Return the last incarnation under each recent name, oldest first."""
        rows = await self._select("SELECT name, incarnation FROM head_names ORDER BY id")
        return [(to_text(name), incarnation) for name, incarnation in rows]

    async def read_floor(self) -> int:
        """Return the highest incarnation under any name that is no longer in `read_names`."""
        return int((await self._select("SELECT floor FROM head_state"))[0][0])

    async def put_reservation(
        self, spec: ReservationSpec, grants: list[Grant] | None, has_been_held: bool
    ) -> None:
        record = records.RESERVATION.encode(StoredReservation(spec, grants, has_been_held))
        await self._write(_upsert("head_reservations", key_of(spec.id), record=record))

    async def remove_reservation(self, id: str) -> None:
        await self._write(*_delete(id, "head_reservations"))

    async def read_reservations(self) -> list[StoredReservation]:
        return await self._read_records("head_reservations", records.RESERVATION)

    async def put_deployment(self, versions: Versions) -> None:
        """Store a deployment. If its depth has risen, the version that was current becomes an earlier one."""
        spec, key, depth = versions.current, key_of(versions.current.name), versions.depth
        canary = versions.canary.program if versions.canary else None
        state = {
            each.name: getattr(versions, each.name) for each in fields(versions) if each.name != "current"
        }
        keep_current = """INSERT INTO head_earlier_versions SELECT key, ?, bundles, record
            FROM head_deployments WHERE key = ? AND depth < ? ON CONFLICT DO NOTHING"""
        trim = "DELETE FROM head_earlier_versions WHERE key = ? AND depth NOT BETWEEN ? AND ?"
        await self._write(
            (keep_current, depth - 1, key, depth),
            (trim, key, depth - _EARLIER_VERSIONS_KEPT, depth - 1),
            _upsert(
                "head_deployments",
                key,
                depth=depth,
                bundles=bundles_of(spec.program),
                canary_bundles=bundles_of(canary),
                state=self._keyring.protect(records.STATE.encode(state), canary),
                record=self._keyring.protect(records.DEPLOYMENT.encode(spec), spec.program),
            ),
            may_fail=True,
        )

    async def remove_deployment(self, name: str) -> None:
        await self._write(*_delete(name, "head_deployments", "head_earlier_versions"), may_fail=True)

    async def read_deployments(self) -> list[Versions]:
        return [self._to_versions(row) for row in await self._select(f"{_DEPLOYMENTS} ORDER BY id")]

    async def read_deployment(self, name: str) -> Versions | None:
        rows = await self._select(f"{_DEPLOYMENTS} WHERE key = ?", key_of(name))
        return self._to_versions(rows[0]) if rows else None

    async def read_earlier(self, name: str, depth: int) -> DeploymentSpec | None:
        query = "SELECT record FROM head_earlier_versions WHERE key = ? AND depth = ?"
        rows = await self._select(query, key_of(name), depth)
        return self._decode(records.DEPLOYMENT, rows[0][0]) if rows else None

    async def put_job(self, record: JobRecord, is_new: bool = False) -> None:
        encoded = self._keyring.protect(records.JOB.encode(record), record.runner)
        row = _upsert(
            "head_jobs", key_of(record.status.id), bundles=bundles_of(record.runner), record=encoded
        )
        await self._write(row, may_fail=is_new)

    async def remove_job(self, id: str) -> None:
        await self._write(*_delete(id, "head_jobs", "head_job_output"))

    async def read_jobs(self) -> list[tuple[JobRecord, int]]:
        """Return the jobs, oldest first, each with the size of its output."""
        size = "SELECT max(stop) FROM head_job_output WHERE key = head_jobs.key"
        rows = await self._select(f"SELECT record, ({size}) FROM head_jobs ORDER BY id")
        return [(self._decode(records.JOB, record), size or 0) for record, size in rows]

    async def add_job_output(self, id: str, output: Output, bytes_kept: int) -> None:
        key, stop = key_of(id), output.offset + len(output.data)
        insert = """INSERT INTO head_job_output VALUES (?, ?, ?)
            ON CONFLICT (key, stop) DO UPDATE SET data = excluded.data"""
        trim = "DELETE FROM head_job_output WHERE key = ? AND stop <= ?"
        await self._write((insert, key, stop, output.data), (trim, key, stop - bytes_kept))

    async def read_job_output(self, id: str, offset: int, bytes_wanted: int) -> Output:
        """Read from `offset`, or from the next byte that is still kept, and stop at any gap."""
        key, after = key_of(id), "FROM head_job_output WHERE key = ? AND stop > ?"

        def read(transaction: Transaction) -> Output:
            first = transaction.run(
                f"SELECT stop - length(data) {after} ORDER BY stop LIMIT 1", key, offset
            )()
            start, found = max(offset, first[0][0] if first else 0), bytearray()
            last = f"coalesce((SELECT min(stop) {after}), stop)"
            query = f"SELECT stop, data {after} AND stop <= {last} ORDER BY stop"
            for stop, data in transaction.run(query, key, start, key, start + bytes_wanted - 1)():
                if (overlap := start + len(found) - (stop - len(data))) < 0:
                    break
                found += data[overlap:]
            return Output(start, bytes(found))

        return await self._transactions.read(read)

    async def put_requests(
        self, forgotten: list[str], changed: dict[str, dict[int, bytes]], oldest: int, reports: bytes
    ) -> None:
        """Store the changed periods of each deployment's requests, and drop its periods before `oldest`."""
        statements = [each for name in forgotten for each in _delete(name, "head_requests")]
        insert = """INSERT INTO head_requests VALUES (?, ?, ?)
            ON CONFLICT (key, period) DO UPDATE SET record = excluded.record"""
        trim = "DELETE FROM head_requests WHERE key = ? AND period > 0 AND period < ?"
        for name, periods in changed.items():
            statements += [(insert, key_of(name), *each) for each in periods.items()]
            statements.append((trim, key_of(name), oldest))
        await self._write(*statements, *_append("head_request_reports", record=reports), may_fail=True)

    async def read_requests(self) -> tuple[list[dict[int, bytes]], list[bytes]]:
        """Return the periods of each deployment, and the latest `reports`, oldest first."""
        found: dict[bytes, dict[int, bytes]] = {}
        for key, period, record in await self._select("SELECT key, period, record FROM head_requests"):
            found.setdefault(key, {})[period] = record
        reports = await self._select("SELECT record FROM head_request_reports ORDER BY id")
        return list(found.values()), [record for (record,) in reports]

    async def has_code(self, digest: str) -> bool:
        self._asked_at[digest] = time.monotonic()
        return bool(await self._select("SELECT 1 FROM head_code WHERE key = ?", key_of(digest)))

    async def put_code(self, bundle: Bundle) -> None:
        self._has_moved_code = True
        since = time.monotonic() - _KEPT_AFTER_ASKING_SECONDS
        self._asked_at = {digest: when for digest, when in self._asked_at.items() if when > since}
        key, files = key_of(bundle.digest), records.FILES.encode(bundle.files)

        def put(transaction: Transaction) -> None:
            transaction.run("DELETE FROM head_code WHERE key = ?", key)
            transaction.run("INSERT INTO head_code (key, files) VALUES (?, ?)", key, files)
            used, stored = map(
                transaction.run, (_BUNDLES_IN_USE, "SELECT key FROM head_code ORDER BY id DESC")
            )
            digests = [*self._asked_at.copy(), *(each for (row,) in used() for each in row.split())]
            kept = set(map(key_of, digests))
            for unused in [each for (each,) in stored() if each not in kept][_UNUSED_BUNDLES_KEPT:]:
                transaction.run("DELETE FROM head_code WHERE key = ?", unused)

        await self._transactions.write(put, len(files), may_fail=True)
        self._has_moved_code = True

    async def read_code(self, digest: str) -> Bundle | None:
        rows = await self._select("SELECT files FROM head_code WHERE key = ?", key_of(digest))
        self._has_moved_code = True
        return Bundle(digest, records.FILES.decode(rows[0][0])) if rows else None

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[Transact]:
        if isinstance(place := self._setup.place, Path):
            opening = open_sqlite(place, self._setup, self._read_all, self._run_blocking)
        else:
            opening = open_postgres(place, is_prepared=self._given_epoch is not None)
        async with opening as transact:
            yield transact

    async def _find_epoch(self) -> int:
        """A store that starts again inside one head goes on with that head's epoch."""
        if self._given_epoch is not None:
            return self._given_epoch
        return await self._transact_at_start(lambda each: each.run("SELECT epoch FROM head_state")()[0][0])

    async def _transact_at_start(self, work: Callable[[Transaction], int]) -> int:
        try:
            return int(await self._transact("write", work))
        except StoreUnavailable as error:
            raise ConfigError(f"The head cannot write to its store: {error.reason}.") from None

    async def _prepare(self) -> None:
        """Being a write, this also waits for any write that this store left in doubt before it restarted."""
        refusals: list[ConfigError] = []

        def prepare(transaction: Transaction) -> None:
            try:
                if not isinstance(self._setup.place, Path):
                    check_version(transaction, self._setup.place)
                self._keyring.encrypt_again(transaction)
            except ConfigError as error:
                refusals.append(error)

        try:
            await self._transactions.write(prepare, LARGE_BYTES, may_fail=True)
        except ActorError as error:
            raise ConfigError(f"{str(error)[0].upper()}{str(error)[1:]}.") from None
        for refusal in refusals:
            raise refusal

    async def _keep_saving_events(self, journal: Journal) -> None:
        while True:
            new, forgotten = await journal.wait_for_unsaved()
            insert = "INSERT INTO head_events VALUES (?, ?) ON CONFLICT DO NOTHING"
            try:
                await self._write(
                    *((insert, each.number, records.encode_event(each)) for each in new),
                    *(("DELETE FROM head_events WHERE number = ?", number) for number in forgotten),
                    may_fail=True,
                )
            except ActorError:
                journal.note_unsavable()
                await trio.sleep(_EVENT_RETRY_SECONDS)
            else:
                journal.note_saved(new, forgotten)

    async def _keep_memory_low(self) -> None:
        """Return memory to the OS after a bundle's upload or download, whose copies would bloat the head."""
        while True:
            await tick(_TRIM_SECONDS)
            if self._has_moved_code:
                self._has_moved_code = False
                return_free_memory()

    def _save_name(self, name: str | None, incarnation: int) -> list[Statement]:
        if name is None:
            return []
        insert = "INSERT INTO head_names (key, name, incarnation) VALUES (?, ?, ?)"
        statements = [*_delete(name, "head_names"), (insert, key_of(name), to_bytes(name), incarnation)]
        self._saves_of_names += 1
        if self._saves_of_names % _SAVES_PER_TRIM == 1:
            old = "FROM head_names WHERE id <= (SELECT id FROM head_names ORDER BY id DESC LIMIT 1 OFFSET ?)"
            highest = f"(SELECT coalesce(max(incarnation), 0) {old})"
            statements.append((f"UPDATE head_state SET floor = {{greatest}}(floor, {highest})", _NAMES_KEPT))
            statements.append((f"DELETE {old}", _NAMES_KEPT))
        return statements

    async def _write(self, *statements: Statement, may_fail: bool = False) -> None:
        def run(transaction: Transaction) -> None:
            for statement in statements:
                transaction.run(*statement)

        size = sum(len(value) for each in statements for value in each if isinstance(value, bytes))
        await self._transactions.write(run, size, may_fail=may_fail)

    async def _select(self, query: str, *values: object) -> list[Row]:
        return await self._transactions.read(lambda transaction: transaction.run(query, *values)())

    async def _read_records(self, table: str, codec: ValueCodec) -> list[Any]:
        return [
            codec.decode(each) for (each,) in await self._select(f"SELECT record FROM {table} ORDER BY id")
        ]

    def _decode(self, codec: ValueCodec, record: bytes) -> Any:
        return codec.decode(self._keyring.reveal(record))

    def _to_actor(self, row: Row) -> StoredActor:
        spec, incarnation, place, has_run, death, ending = row
        grant = place and records.PLACE.decode(place)
        death, ending = death and records.CAUSE.decode(death), ending and records.CAUSE.decode(ending)
        return StoredActor(
            self._decode(records.ACTOR, spec), incarnation, grant, bool(has_run), death, ending
        )

    def _to_versions(self, row: Row) -> Versions:
        """A deployment that the first release stored has no state."""
        state = self._decode(records.STATE, row[1]) if row[1] else {}
        return Versions(self._decode(records.DEPLOYMENT, row[0]), **state)

    def _read_all(self, transaction: Transaction) -> None:
        """Read all that a head reads at start-up, to find damage that SQLite's own check cannot see."""
        for row in transaction.stream(_ACTORS):
            self._to_actor(row)
        for row in transaction.stream(_DEPLOYMENTS):
            self._to_versions(row)
        for table, codec in (
            ("head_ended_actors", records.ENDED),
            ("head_jobs", records.JOB),
            ("head_reservations", records.RESERVATION),
        ):
            for (record,) in transaction.stream(f"SELECT record FROM {table}"):
                self._decode(codec, record)
        if len(transaction.run("SELECT epoch FROM head_state")()) != 1:
            raise ValueError("it has no epoch")

    @actors.blocking
    def _run_blocking(self, function: Callable[[], Any]) -> Any:
        return function()


def _upsert(table: str, key: bytes, **row: object) -> Statement:
    changes = ", ".join(f"{column} = excluded.{column}" for column in row)
    insert = f"INSERT INTO {table} (key, {', '.join(row)}) VALUES (?{', ?' * len(row)})"
    return f"{insert} ON CONFLICT (key) DO UPDATE SET {changes}", *(key, *row.values())


def _delete(name: str, *tables: str) -> Sequence[Statement]:
    return [(f"DELETE FROM {table} WHERE key = ?", key_of(name)) for table in tables]


def _append(table: str, **row: object) -> Sequence[Statement]:
    return [
        (f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", *row.values()),
        (f"DELETE FROM {table} WHERE id <= (SELECT max(id) FROM {table}) - ?", _ROWS_KEPT[table]),
    ]
