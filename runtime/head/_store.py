"""What the head must not forget, in SQLite."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

import trio

import actors
from actors.wire import ValueCodec
from runtime._needs import Grant
from runtime._settings import ConfigError
from runtime._specs import ActorSpec
from runtime.code import Bundle
from runtime.jobs._records import JobRecord, Output
from runtime.serve._spec import DeploymentSpec

STORE = "store"

_SCHEMA_1 = """
CREATE TABLE actors (
    id TEXT PRIMARY KEY, bundle TEXT, incarnation INTEGER NOT NULL, place BLOB, has_run INTEGER NOT NULL
);
-- Apart from `actors`, so that a restart does not rewrite large constructor arguments.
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
"""
_MIGRATIONS = _SCHEMA_1, _SCHEMA_2
"""Each takes a store from the version before it to its own."""
SCHEMA_VERSION = len(_MIGRATIONS)

_UNUSED_BUNDLES_KEPT = 32
_NAMES_KEPT = 8192

_ACTOR = ValueCodec(ActorSpec, "actor")
_DEPLOYMENT = ValueCodec(DeploymentSpec, "deployment")
_JOB = ValueCodec(JobRecord, "job")
_PLACE = ValueCodec(Grant | None, "place")
_FILES = ValueCodec(dict[str, bytes], "files")


@dataclass(frozen=True)
class StoredActor:
    spec: ActorSpec
    incarnation: int
    grant: Grant | None
    """Where that incarnation was sent, unless it is known to be dead."""
    has_run: bool


class Store(actors.Actor):
    """A write has reached the operating system when its call returns, so it survives SIGKILL."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        await self._open()
        try:
            yield
        finally:
            with trio.move_on_after(5, shield=True):
                await self._close()

    @actors.blocking
    def add_actor(self, spec: ActorSpec) -> None:
        with self._db:
            self._db.execute(
                "INSERT INTO actors VALUES (?, ?, 0, NULL, 0)", (spec.id, spec.program.code.bundle)
            )
            self._db.execute("INSERT INTO specs VALUES (?, ?)", (spec.id, _ACTOR.encode(spec)))

    @actors.blocking
    def update_actor(
        self, id: str, name: str | None, incarnation: int, grant: Grant | None, has_run: bool
    ) -> None:
        with self._db:
            self._db.execute(
                "UPDATE actors SET incarnation = ?, place = ?, has_run = ? WHERE id = ?",
                (incarnation, _PLACE.encode(grant), has_run, id),
            )
            if name is not None:
                self._db.execute("REPLACE INTO names VALUES (?, ?)", (name, incarnation))
                # Of the old names the highest stays, as the floor for those that go.
                self._db.execute(
                    "DELETE FROM names WHERE rowid IN (SELECT rowid FROM names "
                    "WHERE rowid < last_insert_rowid() - ? ORDER BY incarnation DESC LIMIT -1 OFFSET 1)",
                    (_NAMES_KEPT,),
                )

    @actors.blocking
    def remove_actor(self, id: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM actors WHERE id = ?", (id,))
            self._db.execute("DELETE FROM specs WHERE id = ?", (id,))

    @actors.blocking
    def read_actors(self) -> list[StoredActor]:
        rows = self._db.execute(
            "SELECT spec, incarnation, place, has_run FROM actors JOIN specs USING (id) ORDER BY actors.rowid"
        )
        return [
            StoredActor(_ACTOR.decode(spec), number, place and _PLACE.decode(place), bool(ran))
            for spec, number, place, ran in rows
        ]

    @actors.blocking
    def read_names(self) -> list[tuple[str, int]]:
        return self._db.execute("SELECT name, incarnation FROM names ORDER BY rowid").fetchall()

    @actors.blocking
    def put_deployment(self, spec: DeploymentSpec) -> None:
        with self._db:
            self._db.execute(
                "REPLACE INTO deployments VALUES (?, ?, ?)",
                (spec.name, spec.program.code.bundle, _DEPLOYMENT.encode(spec)),
            )

    @actors.blocking
    def remove_deployment(self, name: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM deployments WHERE name = ?", (name,))

    @actors.blocking
    def read_deployments(self) -> list[DeploymentSpec]:
        return [_DEPLOYMENT.decode(spec) for (spec,) in self._db.execute("SELECT spec FROM deployments")]

    @actors.blocking
    def read_deployment(self, name: str) -> DeploymentSpec | None:
        row = self._db.execute("SELECT spec FROM deployments WHERE name = ?", (name,)).fetchone()
        return None if row is None else _DEPLOYMENT.decode(row[0])

    @actors.blocking
    def put_job(self, record: JobRecord) -> None:
        with self._db:
            self._db.execute(
                "INSERT INTO jobs VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET record = excluded.record",
                (record.status.id, _JOB.encode(record)),
            )

    @actors.blocking
    def remove_job(self, id: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM jobs WHERE id = ?", (id,))
            self._db.execute("DELETE FROM job_output WHERE job = ?", (id,))

    @actors.blocking
    def read_jobs(self) -> list[tuple[JobRecord, int]]:
        """Oldest first, each with the size of its output."""
        rows = self._db.execute(
            "SELECT record, (SELECT max(stop) FROM job_output WHERE job = id) FROM jobs ORDER BY rowid"
        )
        return [(_JOB.decode(record), size or 0) for record, size in rows]

    @actors.blocking
    def add_job_output(self, id: str, output: Output, bytes_kept: int) -> None:
        stop = output.offset + len(output.data)
        with self._db:
            self._db.execute("REPLACE INTO job_output VALUES (?, ?, ?)", (id, stop, output.data))
            self._db.execute("DELETE FROM job_output WHERE job = ? AND stop <= ?", (id, stop - bytes_kept))

    @actors.blocking
    def read_job_output(self, id: str, offset: int, bytes_wanted: int) -> Output:
        """From `offset` or the next byte that is kept, up to the next gap."""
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

    @actors.idempotent
    @actors.blocking
    def has_code(self, digest: str) -> bool:
        return self._db.execute("SELECT 1 FROM code WHERE digest = ?", (digest,)).fetchone() is not None

    @actors.idempotent
    @actors.blocking
    def put_code(self, bundle: Bundle) -> None:
        with self._db:
            self._db.execute("REPLACE INTO code VALUES (?, ?)", (bundle.digest, _FILES.encode(bundle.files)))
            self._db.execute(
                "DELETE FROM code WHERE digest IN (SELECT digest FROM code WHERE digest NOT IN ("
                "SELECT bundle FROM actors WHERE bundle NOT NULL UNION "
                "SELECT bundle FROM deployments WHERE bundle NOT NULL) "
                "ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
                (_UNUSED_BUNDLES_KEPT,),
            )

    @actors.idempotent
    @actors.blocking
    def read_code(self, digest: str) -> Bundle | None:
        row = self._db.execute("SELECT files FROM code WHERE digest = ?", (digest,)).fetchone()
        return None if row is None else Bundle(digest, _FILES.decode(row[0]))

    @actors.blocking
    def _open(self) -> None:
        advice = "move it away to start afresh, or set RUNTIME_HOME to another folder"
        try:
            self._db = sqlite3.connect(self._path)
        except sqlite3.Error as error:
            raise ConfigError(f"Cannot open {self._path} ({error}); {advice}.") from None
        try:
            problem = self._prepare()
        except sqlite3.Error as error:
            problem = f"is damaged ({error}); {advice}"
        if problem is not None:
            self._db.close()
            raise ConfigError(f"{self._path} {problem}.")

    def _prepare(self) -> str | None:
        """Make the database ready; or say what is wrong with it, having written nothing."""
        [version] = self._db.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            return f"has schema {version}, and this release reads up to {SCHEMA_VERSION}; upgrade trio-actors"
        [verdict] = self._db.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise sqlite3.DatabaseError(" ".join(verdict.split()))
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = NORMAL")
        if steps := "".join(_MIGRATIONS[version:]):
            self._db.executescript(f"BEGIN; {steps} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT;")
        return None

    @actors.blocking
    def _close(self) -> None:
        self._db.close()
