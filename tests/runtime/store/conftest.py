from contextlib import asynccontextmanager

import pytest
import trio

import actors
from actors.wire import unwrap_actor_errors
from runtime.model._store_url import PostgresUrl
from runtime.model.keyed._keys import shard_of
from runtime.model.keyed._records import Batch, Commit, Load, Poll, Post, Receipt
from runtime.store._actors import PostgresKeyStore, SqliteKeyStore, SqliteSetup
from runtime.store._opening import open_database
from runtime.store._schema import KEY_STORE

NAME = "rooms"


class Owner:
    """Talks to the store as a replica does."""

    def __init__(self, store, id="me", living=(), deployment=NAME):
        self.store, self.id, self.living, self.deployment = store, id, list(living), deployment
        self.epochs = {}
        self._turns = 0

    async def send(self, *commits, **parts):
        with unwrap_actor_errors():
            outcome = await self.store.exchange(
                Batch(self.deployment, self.id, self.living, [*commits], **parts)
            )
        self.epochs |= outcome.claimed
        return outcome

    async def seize_all(self):
        await self.send(seizures=list(range(256)))
        return self

    def epoch(self, key):
        return self.epochs[shard_of(key)]

    def turn(self, key, **effects):
        self._turns += 1
        effects.setdefault("receipts", [Receipt(f"{self.id}{self._turns}".encode(), b"")])
        return Commit(key, self.epoch(key), **effects)

    async def commit(self, key, **effects):
        return (await self.send(self.turn(key, **effects))).verdicts[0]

    async def load(self, key, *receipts):
        return (await self.send(loads=[Load(key, self.epoch(key), True, [*receipts])])).loaded[0]

    async def poll(self, busy=(), limit=100):
        return (await self.send(poll=Poll(self.epochs, [*busy], limit))).polled


def post(key, arguments=b"", lane="sender", deployment=NAME, **more):
    return Post(deployment, key, lane, "receive", arguments, **more)


@asynccontextmanager
async def open_store(place, **setup):
    """The store's actor, in this process."""
    async with actors.open_supervisor() as supervisor:
        if isinstance(place, PostgresUrl):
            (await trio.to_thread.run_sync(open_database, place, KEY_STORE)).close()
            yield await supervisor.spawn(PostgresKeyStore, place, 1_000_000)
        else:
            yield await supervisor.spawn(
                SqliteKeyStore, SqliteSetup(place, **{"syncs": False, **setup}), 1_000_000
            )


@pytest.fixture
def place(store_url, tmp_path):
    return PostgresUrl(store_url) if store_url else tmp_path / "keys.sqlite"


@pytest.fixture
async def store(place):
    async with open_store(place) as opened:
        yield opened


@pytest.fixture
async def me(store):
    return await Owner(store).seize_all()


def run_sql(place, statement, *values):
    database = open_database(place, KEY_STORE)
    try:
        with database.transaction("write") as transaction:
            rows = transaction.run(statement, *values)
            return rows() if statement.startswith("SELECT") else None
    finally:
        database.close()
