"""A real Postgres server on loopback, for the fixtures `postgres`, `postgres_url` and `store_url`."""

import itertools
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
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
    def __init__(self, folder, syncs, host=None):
        """`host` is one of `tests.storms.hosts`, for a server in a network namespace."""
        self.folder = folder
        self.address = host.address if host else "127.0.0.1"
        self._host = host
        self.port = free_port()
        self._numbers = itertools.count()
        (folder / "password").write_text(PASSWORD)
        self._run("initdb", "--no-sync", "--auth=password", "--username=admin", "--pwfile=password")
        settings = f"port = {self.port}\nlisten_addresses = '{self.address}'\nunix_socket_directories = ''\n"
        if not syncs:  # The tests kill their servers, but not their machine.
            settings += "fsync = off\nshared_buffers = 32MB\n"
        (folder / "data/postgresql.auto.conf").write_text(settings)
        (folder / "data/pg_hba.conf").write_text("host all all samenet password\n")

    def url(self, user="admin"):
        return f"postgresql://{user}:{PASSWORD}@{self.address}:{self.port}/postgres"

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

    @contextmanager
    def open_bouncer(self, user="admin", pool_size=20):
        """Yields the URL of a PgBouncer in transaction mode."""
        port, log = free_port(), self.folder / f"pgbouncer-{next(self._numbers)}.log"
        (config := self.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host={self.address} port={self.port} user={user} password={PASSWORD}\n"
            f"[pgbouncer]\nlisten_addr = {self.address}\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {pool_size}\n"
            f"server_round_robin = 1\nserver_login_retry = 1\nlogfile = {log}\n"
        )
        with subprocess.Popen(self._command("pgbouncer", "-q", config), env={}) as bouncer:
            try:
                while not (log.exists() and "process up" in log.read_text()):
                    assert bouncer.poll() is None, "PgBouncer did not start"
                    time.sleep(0.02)
                yield self.url(user).replace(f":{self.port}/", f":{port}/")
            finally:
                bouncer.kill()

    def _run(self, program, *arguments):
        # Without our variables, so that a leak check does not take a restarted server for the test's own.
        command = self._command(program, "--pgdata=data", *arguments)
        subprocess.run(command, cwd=self.folder, env={}, check=True, capture_output=True)

    def _command(self, program, *arguments):
        command = [find_program(program), *arguments]
        if AS_USER:
            user = f"--reuid={AS_USER['user']}", f"--regid={AS_USER['group']}", "--clear-groups"
            command = [find_program("setpriv"), *user, *command]
        if self._host is not None and self._host.namespace:
            command = [find_program("ip"), *self._host.command(*command)[1:]]
        return command


@contextmanager
def open_postgres(*, syncs=False, host=None):
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        if AS_USER:
            shutil.chown(folder, **AS_USER)
        server = Postgres(Path(folder), syncs, host)
        server.start()
        try:
            yield server
        finally:
            server.stop()
