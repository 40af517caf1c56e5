"""What can go wrong between a replica and Postgres."""

import threading
from contextlib import asynccontextmanager, closing, suppress

import pytest
import trio

import actors
import runtime
from runtime.model._store_url import PostgresUrl
from runtime.model.keyed._keys import shard_of
from runtime.model.keyed._records import Timer
from runtime.store import _pool, _postgres
from runtime.store._exchange import lock_shards
from runtime.store._opening import open_database
from runtime.store._schema import KEY_STORE
from tests.clusters import eventually
from tests.postgres import PASSWORD
from tests.runtime.store.conftest import NAME, Owner, open_store, post


class Proxy:
    """Passes bytes on until the client sends `trigger`, and then has its `fault`."""

    def __init__(self, server_port):
        self.trigger = self.fault = None
        self.round_trips = 0
        self._server_port = server_port

    async def serve(self, client):
        server = await trio.open_tcp_stream("127.0.0.1", self._server_port)
        is_cut = False

        async def send_on():
            nonlocal is_cut
            async for data in client:
                if self.trigger is not None and self.trigger in data:
                    before, self.trigger, is_cut = data.partition(self.trigger)[0], None, True
                    await server.send_all(data if self.fault == "lose the answer" else before)
                    await trio.sleep_forever()
                await server.send_all(data)
            nursery.cancel_scope.cancel()

        async with client, server, actors.open_background() as nursery:
            nursery.start_soon(send_on)
            with suppress(trio.BrokenResourceError):
                async for data in server:
                    self.round_trips += data.count(b"Z\0\0\0\5")
                    if not is_cut:
                        await client.send_all(data)
                    elif self.fault == "lose the answer" and b"COMMIT\0" in data:
                        break


@asynccontextmanager
async def open_proxy(postgres, url):
    proxy = Proxy(postgres.port)
    async with actors.open_background() as nursery:
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        nursery.start_soon(trio.serve_listeners, proxy.serve, listeners)
        port = listeners[0].socket.getsockname()[1]
        proxy.url = PostgresUrl(url.replace(str(postgres.port), str(port)))
        yield proxy


@pytest.fixture
def short_pauses(monkeypatch):
    limits = {"idle_in_transaction_session_timeout": "500ms", "lock_timeout": "1s"}
    monkeypatch.setattr(_postgres, "_LIMITS", limits)
    monkeypatch.setattr(
        _postgres, "_END_PAUSED_CLIENTS", _postgres._END_PAUSED_CLIENTS.replace("2 s", "0.5 s")
    )
    _postgres._settings_for.cache_clear()
    yield
    _postgres._settings_for.cache_clear()


async def test_a_commit_whose_answer_is_lost_may_have_run_and_its_repeat_finds_it(postgres, postgres_url):
    async with open_proxy(postgres, postgres_url) as proxy, open_store(proxy.url) as store:
        me = await Owner(store).seize_all()
        turn, before = me.turn(b"a", state=b"one", posts=[post(b"b")]), proxy.round_trips
        await me.send(*(me.turn(b"%d" % n, state=b"", timers={"t": Timer(9, "", b"")}) for n in range(50)))
        assert proxy.round_trips - before == 2

        proxy.trigger, proxy.fault = b"COMMIT\0", "lose the answer"
        with pytest.raises(runtime.StoreUnavailable) as caught:
            await me.send(turn)
        assert caught.value.may_have_run
        assert (await me.send(turn)).verdicts == ["committed"]
        assert len((await me.poll()).due) == 1


async def test_an_owner_that_pauses_in_mid_send_is_cut_off_and_gives_up(
    postgres, postgres_url, short_pauses, monkeypatch
):
    async with (
        open_proxy(postgres, postgres_url) as proxy,
        open_store(proxy.url) as slow,
        open_store(PostgresUrl(postgres_url)) as store,
    ):
        me = await Owner(slow).seize_all()
        proxy.trigger, proxy.fault = b"halfway", "pause"

        async def commit():
            with pytest.raises(runtime.StoreUnavailable):
                await me.commit(b"a", state=b"halfway")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(commit)
            await eventually(lambda: proxy.trigger is None)
            other = await Owner(store, "other").seize_all()
        assert (await other.load(b"a")).state is None

        monkeypatch.setattr(_pool, "TRANSACTION_SECONDS", 0.2)
        proxy.trigger = b"BEGIN"
        with pytest.raises(runtime.StoreUnavailable, match="did not answer"):
            await me.poll()
        monkeypatch.undo()
        assert len((await me.poll()).lost) == 256


async def test_a_takeover_waits_for_an_open_commit_and_a_paused_one_is_ended(postgres_url, short_pauses):
    url, locked, resume = PostgresUrl(postgres_url), threading.Event(), threading.Event()

    def pause_with_the_lock():
        with closing(open_database(url, KEY_STORE)) as database, pytest.raises(runtime.StoreUnavailable):  # noqa: SIM117
            with database.transaction("write") as transaction:
                lock_shards(transaction, NAME, [shard_of(b"a")])()
                locked.set()
                resume.wait(30)
                transaction.run("INSERT INTO keyed_states VALUES (?, ?, ?)", NAME, b"a", b"late")

    async with open_store(url) as store, trio.open_nursery() as nursery:
        me = await Owner(store).seize_all()
        nursery.start_soon(trio.to_thread.run_sync, pause_with_the_lock)
        await eventually(locked.is_set)
        await me.seize_all()
        resume.set()


async def test_a_server_that_is_away_fails_turns_and_one_that_restarts_goes_unnoticed(postgres, postgres_url):
    async with open_store(PostgresUrl(postgres_url)) as store:
        me = await Owner(store).seize_all()
        await me.commit(b"a", state=b"one")
        postgres.stop()
        try:
            with pytest.raises(runtime.StoreUnavailable, match=r"Postgres at 127\.0\.0\.1") as caught:
                await me.commit(b"a", state=b"two")
        finally:
            postgres.start()
        assert not caught.value.may_have_run
        assert PASSWORD not in str(caught.value)
        assert (await me.load(b"a")).state == b"one"

        user = postgres_url.split("/")[2].partition(":")[0]
        postgres.sql(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = '{user}'")
        assert await me.commit(b"a", state=b"three") == "committed"


async def test_a_full_server_stores_no_part_of_a_commit(postgres, postgres_url):
    async with open_store(PostgresUrl(postgres_url)) as store:
        me = await Owner(store).seize_all()
        postgres.sql(
            "CREATE FUNCTION full_disk() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';"
            "CREATE TRIGGER is_full BEFORE INSERT ON keyed_receipts EXECUTE FUNCTION full_disk()",
            postgres_url,
        )
        with pytest.raises(runtime.StoreUnavailable, match="disk_full") as caught:
            await me.commit(b"a", state=b"one", posts=[post(b"b")])
        assert not caught.value.may_have_run
        assert await store.list_keys(NAME, b"", b"", 9) == []
        postgres.sql("DROP TRIGGER is_full ON keyed_receipts", postgres_url)
        assert await me.commit(b"a", state=b"one") == "committed"


@asynccontextmanager
async def open_pgbouncer(postgres, postgres_url):
    with postgres.open_bouncer(postgres_url.split("/")[2].partition(":")[0], pool_size=2) as url:
        yield PostgresUrl(url)


async def test_it_works_through_pgbouncer_in_transaction_mode(postgres, postgres_url):
    async def work(owner):
        for number in range(7):
            assert await owner.commit(owner.id.encode(), state=b"%d" % number) == "committed"
            assert (await owner.load(owner.id.encode())).state == b"%d" % number

    async with (
        open_pgbouncer(postgres, postgres_url) as url,
        open_store(url) as store,
        trio.open_nursery() as nursery,
    ):
        for id in "abc":
            await (owner := Owner(store, id)).send(claims=[shard_of(id.encode())])
            nursery.start_soon(work, owner)
