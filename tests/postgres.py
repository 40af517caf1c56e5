"""A real Postgres server on loopback, for the fixtures `postgres`, `postgres_url` and `store_url`."""

import itertools
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

PASSWORD = "hunter2-secret"
# Postgres and PgBouncer refuse to run as root.
AS_USER = {"user": "nobody", "group": pwd.getpwnam("nobody").pw_gid} if os.geteuid() == 0 else {}


def find_program(name):
    folders = [os.environ["PATH"], "/usr/sbin", *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))]
    if (found := shutil.which(name, path=os.pathsep.join(folders))) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; see .ci/run")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Postgres:
    def __init__(self, folder, syncs):
        self.folder = folder
        self.port = free_port()
        self._numbers = itertools.count()
        (folder / "password").write_text(PASSWORD)
        self._run("initdb", "--no-sync", "--auth=password", "--username=admin", "--pwfile=password")
        settings = f"port = {self.port}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\n"
        if not syncs:  # The tests kill their servers, but not their machine.
            settings += "fsync = off\nshared_buffers = 32MB\n"
        (folder / "data/postgresql.auto.conf").write_text(settings)

    def url(self, user="admin"):
        return f"postgresql://{user}:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def new_store(self):
        """A role's tables go into the schema of its name, which is much quicker to make than a database."""
        user = f"user{next(self._numbers)}"
        self.sql(f"CREATE ROLE {user} LOGIN PASSWORD '{PASSWORD}'; CREATE SCHEMA AUTHORIZATION {user}")
        return self.url(user)

    def sql(self, statement, url=None):
        import psycopg

        with psycopg.connect(url or self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log=log")

    def stop(self, mode="immediate"):
        """The default is a crash. "fast" is an orderly stop."""
        self._run("pg_ctl", "stop", "--wait", f"--mode={mode}")

    def restart(self, mode="immediate"):
        self.stop(mode)
        self.start()

    def _run(self, program, *arguments):
        # Without our variables, so that a leak check does not take a restarted server for the test's own.
        command = [find_program(program), "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self.folder, env={}, check=True, capture_output=True, **AS_USER)


@contextmanager
def open_postgres(*, syncs=False):
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        if AS_USER:
            shutil.chown(folder, **AS_USER)
        server = Postgres(Path(folder), syncs)
        server.start()
        try:
            yield server
        finally:
            server.stop()
