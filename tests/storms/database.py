"""The Postgres of a cluster with standby heads, on a host of its own and behind PgBouncer."""

from contextlib import contextmanager
from dataclasses import dataclass

from tests.postgres import Postgres, open_postgres
from tests.storms.hosts import Host


@dataclass(frozen=True)
class Database:
    host: Host
    server: Postgres
    url: str


@contextmanager
def open_database(host, *, syncs=False):
    with open_postgres(syncs=syncs, host=host) as server, server.open_bouncer() as url:
        yield Database(host, server, url)
