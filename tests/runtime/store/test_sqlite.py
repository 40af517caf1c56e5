"""What is particular to the SQLite store: its file, its syncs, a full disk, and how its work grows."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest
import trio

import runtime
from runtime.model.keyed._keys import shard_of
from runtime.model.keyed._records import Batch, Commit, Failure, Load, Poll, Receipt, Timer
from runtime.store import _operating, _sqlite
from runtime.store._exchange import exchange
from runtime.store._schema import KEY_STORE
from runtime.store._sqlite import SqliteDatabase
from tests.runtime.store.conftest import NAME, Owner, open_store, post


@pytest.fixture
def connections(monkeypatch):
    """The connections that the test opens. The store's first is the one that writes."""
    opened, connect = [], _sqlite.connect

    def noting(path, mode, *options):
        connection = connect(path, mode, *options)
        opened.extend([connection] * (mode == "rw"))
        return connection

    monkeypatch.setattr(_sqlite, "connect", noting)
    return opened


async def test_commits_that_arrive_together_share_a_sync_and_reads_write_nothing(tmp_path, connections):
    async with open_store(tmp_path / "keys", syncs=True) as store:
        me, statements = await Owner(store).seize_all(), []
        assert connections[0].execute("PRAGMA synchronous").fetchone() == (2,)
        connections[0].set_trace_callback(statements.append)
        async with trio.open_nursery() as nursery:
            for number in range(50):
                nursery.start_soon(
                    me.send, me.turn(b"%d" % number, state=b"x", timers={"t": Timer(0, "", b"")})
                )
        assert statements.count("COMMIT") < 25
        assert len(await store.list_keys(NAME, b"", b"", 99)) == 50

        log = (tmp_path / "keys-wal").read_bytes()
        epoch = me.epoch(b"1")
        await me.send(
            Commit(b"1", epoch), loads=[Load(b"1", epoch, True, [b"x"])], poll=Poll(me.epochs, [], 9)
        )
        await Owner(store, "other", ["me"]).send(claims=[1], unholds=[b"1"])
        assert (tmp_path / "keys-wal").read_bytes() == log


async def test_a_full_disk_fails_only_the_batches_that_need_room(tmp_path, connections):
    async with open_store(tmp_path / "keys") as store:
        me = await Owner(store).seize_all()
        await me.commit(b"a", state=b"one")
        connections[0].execute("PRAGMA max_page_count = 1")

        async def write():
            with pytest.raises(runtime.StoreUnavailable, match="is full") as caught:
                await me.commit(b"a", state=bytes(100_000), posts=[post(b"b")])
            assert not caught.value.may_have_run

        async def read():
            assert (await me.load(b"a")).state == b"one"

        async with trio.open_nursery() as nursery:
            for each in [write, read] * 5:
                nursery.start_soon(each)
        connections[0].execute("PRAGMA max_page_count = 100000")
        assert (await me.poll()).due == []
        assert await me.commit(b"a", state=bytes(100_000)) == "committed"


def run_and_get_killed(path, statement):
    """Leave the file as a killed process would, with the statement's effect only in the log."""
    live = path.with_name("live")
    shutil.copy(path, live)
    with closing(sqlite3.connect(live, isolation_level=None)) as connection:
        connection.execute(statement)
        for suffix in "", "-wal":
            shutil.copy(f"{live}{suffix}", f"{path}{suffix}")


def lose_the_file(path):
    run_and_get_killed(path, "CREATE TABLE more (a)")
    path.write_bytes(b"")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda path: run_and_get_killed(path, "PRAGMA user_version = 99"),
            "version 99 .* upgrade trio-actors",
        ),
        (lambda path: run_and_get_killed(path, "PRAGMA application_id = 7"), "not a key store"),
        (lambda path: run_and_get_killed(path, "DROP TABLE keyed_states"), "damaged"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "damaged .* restore a backup"),
        (lambda path: path.write_text("some text " * 100), "damaged"),
        (lose_the_file, "its log is not"),
    ],
)
def test_an_unusable_file_is_refused_untouched(tmp_path, spoil, message):
    def contents():
        files = path, tmp_path / "keys-wal"
        return [each.read_bytes() if each.exists() else b"" for each in files]

    SqliteDatabase(path := tmp_path / "keys", KEY_STORE, syncs=False).close()
    assert path.stat().st_mode & 0o777 == 0o600
    spoil(path)
    before = contents()
    with pytest.raises(runtime.ConfigError, match=message):
        SqliteDatabase(path, KEY_STORE)
    assert contents() == before


def test_the_work_of_a_request_does_not_grow_with_the_keys_or_with_a_backlog(tmp_path, connections):
    def steps_with(count):
        def send(*commits, **parts):
            with database.transaction("write") as transaction:
                return exchange(transaction, Batch(NAME, "me", [], [*commits], **parts), 1000)()

        def turn(key, id, **effects):
            return Commit(key, 1, [Receipt(id, b"")], state=b"x", **effects)

        with closing(SqliteDatabase(tmp_path / str(count), KEY_STORE, syncs=False)) as database:
            epochs, later, steps = send(claims=list(range(256))).claimed, Timer(99, "", b""), []
            send(*(turn(b"%d" % n, b"first", timers={"t": later}) for n in range(count)))
            timers = dict.fromkeys(map(str, range(count)), later)
            send(turn(b"a", b"first", posts=[post(b"a"), post(b"b")] * count, timers=timers))

            connections[-1].set_progress_handler(lambda: steps.append(1), 10)
            first, second, *_ = send(poll=Poll(epochs, [(b"b", "sender")], 5)).polled.due
            send(
                turn(b"a", b"second", handles=first.id, timers={"5": later}, posts=[post(b"b")]),
                turn(b"7", b"second", deletes=True),
                failures=[Failure(second.id, 1, "boom", 9)],
                seizures=[shard_of(b"b")],
                loads=[Load(b"5", 1, True, [b"first"])],
                poll=Poll(epochs, [], 5),
            )
            with database.transaction("write") as transaction:
                _operating.seconds_until_due(transaction, NAME)
                _operating.list_keys(transaction, NAME, b"1", b"", 5)
                _operating.remove_pending(transaction, NAME, second.id)
                _operating.delete_key(transaction, NAME, b"5")
            return len(steps)

    assert steps_with(2000) < 1.1 * steps_with(50)
