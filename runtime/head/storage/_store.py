"""The actor that keeps the head's durable state in SQLite."""

import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import trio

import actors
from actors import Cause
from actors.wire import ValueCodec, tick
from runtime.base._platform import return_free_memory
from runtime.head.storage._database import open_database
from runtime.model._bundle import Bundle
from runtime.model._gangs import ReservationSpec
from runtime.model._jobs import JobRecord, Output
from runtime.model._needs import Grant
from runtime.model._specs import ActorSpec, Exit
from runtime.model.serving._spec import DeploymentSpec
from runtime.model.serving._versions import Versions
from runtime.services._store import StoreService

_UNUSED_BUNDLES_KEPT = 32
_KEPT_AFTER_ASKING_SECONDS = 60.0
_TRIM_SECONDS = 1.0
_NAMES_KEPT = 8192
_ROWS_KEPT = {"ended_actors": 1024, "dead_nodes": 4096, "losses": 65536}
_MAX_LOSSES_READ = 16
_EARLIER_VERSIONS_KEPT = 5

_ACTOR = ValueCodec(ActorSpec, "actor")
_DEPLOYMENT = ValueCodec(DeploymentSpec, "deployment")
_STATE = ValueCodec(dict[str, DeploymentSpec | tuple[str, ...] | str | int | float | None], "deployment")
_JOB = ValueCodec(JobRecord, "job")
_PLACE = ValueCodec(Grant | None, "place")
_CAUSE = ValueCodec(Cause | None, "cause")
_FILES = ValueCodec(dict[str, bytes], "files")


@dataclass(frozen=True)
class StoredActor:
    spec: ActorSpec
    incarnation: int
    grant: Grant | None
    """Where the latest incarnation was placed, or None if it is known to be dead."""
    has_run: bool
    death: Cause | None = None
    """Why the latest incarnation died. While `grant` is set, this is about the incarnation before it."""
    ending: Cause | None = None
    """Why the actor must not be started again."""


@dataclass(frozen=True)
class EndedActor:
    """An actor that has ended for good. This class is stored, so any new field needs a default."""

    spec: ActorSpec
    incarnation: int
    has_run: bool
    ending: Cause
    exit: Exit | None


@dataclass(frozen=True)
class StoredReservation:
    """This class is stored, so any new field needs a default."""

    spec: ReservationSpec
    grants: list[Grant] | None
    """Where each slot is, or None while the reservation waits."""
    has_been_held: bool


_ENDED = ValueCodec(EndedActor, "ended actor")
_RESERVATION = ValueCodec(StoredReservation, "reservation")


class Store(StoreService):
    """A write has reached the operating system when its call returns, so it survives SIGKILL."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._asked_at: dict[str, float] = {}
        self._has_moved_code = False

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        await self._open()
        try:
            async with actors.open_background() as nursery:
                nursery.start_soon(self._keep_memory_low)
                yield
        finally:
            with trio.move_on_after(5, shield=True):
                await self._close()

    @actors.blocking
    def begin_epoch(self) -> int:
        """Return a number above any earlier head's. It uses the clock, in case the store was replaced."""
        self._write("UPDATE epoch SET number = max(number + 1, ?)", int(time.time()))
        return int(self._db.execute("SELECT number FROM epoch").fetchone()[0])

    @actors.blocking
    def add_dead_node(self, id: str) -> None:
        with self._db:
            self._append("dead_nodes", id)

    @actors.blocking
    def read_dead_nodes(self) -> list[str]:
        return [id for (id,) in self._db.execute("SELECT id FROM dead_nodes ORDER BY rowid")]

    @actors.blocking
    def add_loss(self, actor: str, node: str) -> None:
        with self._db:
            self._append("losses", actor, node)

    @actors.blocking
    def read_losses(self, actor: str) -> list[str]:
        query = "SELECT node FROM losses WHERE actor = ? ORDER BY rowid DESC LIMIT ?"
        return [node for (node,) in self._db.execute(query, (actor, _MAX_LOSSES_READ))]

    @actors.blocking
    def add_actor(self, spec: ActorSpec) -> None:
        bundles = " ".join(spec.program.bundles)
        with self._db:
            self._db.execute("INSERT INTO actors VALUES (?, ?, 0, NULL, 0, NULL, NULL)", (spec.id, bundles))
            self._db.execute("INSERT INTO specs VALUES (?, ?)", (spec.id, _ACTOR.encode(spec)))

    @actors.blocking
    def update_actor(
        self,
        id: str,
        name: str | None,
        incarnation: int,
        grant: Grant | None,
        has_run: bool,
        death: Cause | None,
    ) -> None:
        with self._db:
            self._db.execute(
                "UPDATE actors SET incarnation = ?, place = ?, has_run = ?, death = ? WHERE id = ?",
                (incarnation, _PLACE.encode(grant), has_run, _CAUSE.encode(death), id),
            )
            if name is not None:
                self._db.execute("REPLACE INTO names VALUES (?, ?)", (name, incarnation))
                # Keep the old name with the highest incarnation, as a lower bound for the deleted names.
                self._db.execute(
                    "DELETE FROM names WHERE rowid IN (SELECT rowid FROM names "
                    "WHERE rowid < last_insert_rowid() - ? ORDER BY incarnation DESC LIMIT -1 OFFSET 1)",
                    (_NAMES_KEPT,),
                )

    @actors.blocking
    def end_actor(self, id: str, cause: Cause) -> None:
        self._write("UPDATE actors SET ending = coalesce(ending, ?) WHERE id = ?", _CAUSE.encode(cause), id)

    @actors.blocking
    def remove_actor(self, ended: EndedActor) -> None:
        with self._db:
            self._db.execute("DELETE FROM actors WHERE id = ?", (ended.spec.id,))
            self._db.execute("DELETE FROM specs WHERE id = ?", (ended.spec.id,))
            self._append("ended_actors", _ENDED.encode(ended))

    @actors.blocking
    def read_actors(self) -> list[StoredActor]:
        return _read_actors(self._db)

    @actors.blocking
    def read_ended_actors(self) -> list[EndedActor]:
        return _read_column(self._db, "ended_actors", "record", _ENDED)

    @actors.blocking
    def read_names(self) -> list[tuple[str, int]]:
        return self._db.execute("SELECT name, incarnation FROM names ORDER BY rowid").fetchall()

    @actors.blocking
    def put_reservation(self, spec: ReservationSpec, grants: list[Grant] | None, has_been_held: bool) -> None:
        record = _RESERVATION.encode(StoredReservation(spec, grants, has_been_held))
        upsert = (
            "INSERT INTO reservations VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET record = excluded.record"
        )
        self._write(upsert, spec.id, record)

    @actors.blocking
    def remove_reservation(self, id: str) -> None:
        self._write("DELETE FROM reservations WHERE id = ?", id)

    @actors.blocking
    def read_reservations(self) -> list[StoredReservation]:
        return _read_column(self._db, "reservations", "record", _RESERVATION)

    @actors.blocking
    def put_deployment(self, versions: Versions) -> None:
        """Store a deployment. If its depth has risen, the version that was current becomes an earlier one."""
        spec, name = versions.current, versions.current.name
        state = {
            each.name: getattr(versions, each.name) for each in fields(versions) if each.name != "current"
        }
        bundles = " ".join(versions.canary.program.bundles if versions.canary else ())
        with self._db:
            self._db.execute(
                "INSERT OR IGNORE INTO earlier_versions SELECT name, ?1 - 1, deployments.bundle, spec "
                "FROM deployments LEFT JOIN deployment_states USING (name) "
                "WHERE name = ?2 AND coalesce(depth, 0) < ?1",
                (versions.depth, name),
            )
            self._db.execute(
                "DELETE FROM earlier_versions WHERE name = ? AND depth NOT BETWEEN ? AND ?",
                (name, versions.depth - _EARLIER_VERSIONS_KEPT, versions.depth - 1),
            )
            row = name, " ".join(spec.program.bundles), _DEPLOYMENT.encode(spec)
            self._db.execute("REPLACE INTO deployments VALUES (?, ?, ?)", row)
            state_row = name, versions.depth, bundles, _STATE.encode(state)
            self._db.execute("REPLACE INTO deployment_states VALUES (?, ?, ?, ?)", state_row)

    @actors.blocking
    def remove_deployment(self, name: str) -> None:
        with self._db:
            for table in "deployments", "deployment_states", "earlier_versions":
                self._db.execute(f"DELETE FROM {table} WHERE name = ?", (name,))

    @actors.blocking
    def read_deployments(self) -> list[Versions]:
        return _read_deployments(self._db, None)

    @actors.blocking
    def read_deployment(self, name: str) -> Versions | None:
        return next(iter(_read_deployments(self._db, name)), None)

    @actors.blocking
    def read_earlier(self, name: str, depth: int) -> DeploymentSpec | None:
        query = "SELECT spec FROM earlier_versions WHERE name = ? AND depth = ?"
        row = self._db.execute(query, (name, depth)).fetchone()
        return None if row is None else _DEPLOYMENT.decode(row[0])

    @actors.blocking
    def put_job(self, record: JobRecord) -> None:
        upsert = "INSERT INTO jobs VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET record = excluded.record"
        self._write(upsert, record.status.id, _JOB.encode(record))

    @actors.blocking
    def remove_job(self, id: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM jobs WHERE id = ?", (id,))
            self._db.execute("DELETE FROM job_output WHERE job = ?", (id,))

    @actors.blocking
    def read_jobs(self) -> list[tuple[JobRecord, int]]:
        """Return the jobs, oldest first, each with the size of its output."""
        query = "SELECT record, (SELECT max(stop) FROM job_output WHERE job = id) FROM jobs ORDER BY rowid"
        return [(_JOB.decode(record), size or 0) for record, size in self._db.execute(query)]

    @actors.blocking
    def add_job_output(self, id: str, output: Output, bytes_kept: int) -> None:
        stop = output.offset + len(output.data)
        with self._db:
            self._db.execute("REPLACE INTO job_output VALUES (?, ?, ?)", (id, stop, output.data))
            self._db.execute("DELETE FROM job_output WHERE job = ? AND stop <= ?", (id, stop - bytes_kept))

    @actors.blocking
    def read_job_output(self, id: str, offset: int, bytes_wanted: int) -> Output:
        """Read from `offset`, or from the next byte that is still kept, and stop at any gap."""
        found = bytearray()
        query = "SELECT stop, data FROM job_output WHERE job = ? AND stop > ? ORDER BY stop"
        with closing(self._db.execute(query, (id, offset))) as rows:
            for stop, data in rows:
                start = stop - len(data)
                if not found:
                    offset = max(offset, start)
                elif start > offset + len(found) or len(found) >= bytes_wanted:
                    break
                found += data[offset + len(found) - start :]
        return Output(offset, bytes(found))

    @actors.blocking
    def has_code(self, digest: str) -> bool:
        self._asked_at[digest] = time.monotonic()
        return self._db.execute("SELECT 1 FROM code WHERE digest = ?", (digest,)).fetchone() is not None

    @actors.blocking
    def put_code(self, bundle: Bundle) -> None:
        self._has_moved_code = True
        with self._db:
            self._db.execute("REPLACE INTO code VALUES (?, ?)", (bundle.digest, _FILES.encode(bundle.files)))
            in_use = self._code_in_use()
            newest_first = self._db.execute("SELECT digest FROM code ORDER BY rowid DESC")
            unused = [row for row in newest_first if row[0] not in in_use]
            self._db.executemany("DELETE FROM code WHERE digest = ?", unused[_UNUSED_BUNDLES_KEPT:])

    @actors.blocking
    def read_code(self, digest: str) -> Bundle | None:
        self._has_moved_code = True
        row = self._db.execute("SELECT files FROM code WHERE digest = ?", (digest,)).fetchone()
        return None if row is None else Bundle(digest, _FILES.decode(row[0]))

    async def _keep_memory_low(self) -> None:
        """Return memory to the OS after a bundle's upload or download, whose copies would bloat the head."""
        while True:
            await tick(_TRIM_SECONDS)
            if self._has_moved_code:
                self._has_moved_code = False
                return_free_memory()

    def _code_in_use(self) -> set[str]:
        since = time.monotonic() - _KEPT_AFTER_ASKING_SECONDS
        self._asked_at = {digest: when for digest, when in self._asked_at.items() if when > since}
        tables = "actors", "deployments", "deployment_states", "earlier_versions"
        rows = self._db.execute(" UNION ".join(f"SELECT bundle FROM {table}" for table in tables))
        runners = [job.runner for job in _read_column(self._db, "jobs", "record", _JOB)]
        return {
            *self._asked_at,
            *(digest for (digests,) in rows for digest in (digests or "").split()),
            *(digest for runner in runners if runner for digest in runner.bundles),
        }

    def _write(self, statement: str, *values: object) -> None:
        with self._db:
            self._db.execute(statement, values)

    def _append(self, table: str, *row: object) -> None:
        self._db.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row)
        self._db.execute(f"DELETE FROM {table} WHERE rowid <= last_insert_rowid() - ?", (_ROWS_KEPT[table],))

    @actors.blocking
    def _open(self) -> None:
        self._db = open_database(self._path, _read_all)

    @actors.blocking
    def _close(self) -> None:
        self._db.close()


def _read_actors(db: sqlite3.Connection) -> list[StoredActor]:
    found = []
    for spec, incarnation, place, has_run, death, ending in db.execute(
        "SELECT spec, incarnation, place, has_run, death, ending FROM actors LEFT JOIN specs USING (id) "
        "ORDER BY actors.rowid"
    ):
        grant = place and _PLACE.decode(place)
        death, ending = death and _CAUSE.decode(death), ending and _CAUSE.decode(ending)
        found.append(StoredActor(_ACTOR.decode(spec), incarnation, grant, bool(has_run), death, ending))
    return found


def _read_deployments(db: sqlite3.Connection, name: str | None) -> list[Versions]:
    """Read one deployment, or all of them. One that an earlier release stored has no state."""
    query = "SELECT spec, state FROM deployments LEFT JOIN deployment_states USING (name) "
    if name is None:
        rows = db.execute(query + "ORDER BY deployments.rowid")
    else:
        rows = db.execute(query + "WHERE name = ?", (name,))
    return [
        Versions(_DEPLOYMENT.decode(spec), **_STATE.decode(state) if state else {}) for spec, state in rows
    ]


def _read_column(db: sqlite3.Connection, table: str, column: str, codec: ValueCodec) -> list[Any]:
    return [codec.decode(value) for (value,) in db.execute(f"SELECT {column} FROM {table} ORDER BY rowid")]


def _read_all(db: sqlite3.Connection) -> None:
    """Read all that a head reads at start-up, to find damage that SQLite's own check cannot see."""
    _read_actors(db)
    _read_column(db, "ended_actors", "record", _ENDED)
    _read_deployments(db, None)
    _read_column(db, "jobs", "record", _JOB)
    _read_column(db, "reservations", "record", _RESERVATION)
    for table in "names", "code", "epoch", "dead_nodes", "losses", "job_output", "earlier_versions":
        db.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchall()
