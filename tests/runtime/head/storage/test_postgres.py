"""What can go wrong between the head and Postgres."""

import time

import pytest
import trio

import actors
from runtime.model._jobs import JobRecord, JobStatus
from runtime.model._store_url import PostgresUrl
from tests.clusters import eventually
from tests.runtime.head.storage.stores import fill, read_everything, spawn_store, take_over
from tests.runtime.store.test_postgres import open_pgbouncer, open_proxy


async def test_a_write_whose_answer_is_lost_is_applied_once(postgres, postgres_url, supervisor):
    async with open_proxy(postgres, postgres_url) as proxy:
        store = await spawn_store(supervisor, proxy.url, take_over(PostgresUrl(postgres_url)))
        proxy.trigger, proxy.fault = b"COMMIT\0", "lose the answer"
        await store.add_dead_node("node")
        assert proxy.trigger is None
        assert await store.read_dead_nodes() == ["node"]


async def test_a_head_that_freezes_in_mid_send_holds_up_neither_its_successor_nor_its_own_end(
    postgres, postgres_url
):
    url = PostgresUrl(postgres_url)
    epoch = take_over(url)

    async def write_in_a_shield(store):
        with trio.fail_after(60, shield=True), pytest.raises(actors.ActorDied):
            await store.add_dead_node("halfway")

    async with open_proxy(postgres, postgres_url) as proxy:
        with trio.CancelScope() as tree:
            async with actors.open_supervisor() as supervisor, trio.open_nursery() as nursery:
                old = await spawn_store(supervisor, proxy.url, epoch)
                proxy.trigger, proxy.fault = b"halfway", "pause"
                nursery.start_soon(write_in_a_shield, old)
                await eventually(lambda: proxy.trigger is None)
                began = time.monotonic()
                epoch = await trio.to_thread.run_sync(take_over, url)
                tree.cancel()
        # Each of the two would otherwise take at least 3 s, which is the server's time-out for a lock.
        assert time.monotonic() - began < 2.5
    async with actors.open_supervisor() as supervisor:
        assert await (await spawn_store(supervisor, url, epoch)).read_dead_nodes() == []


async def test_calls_wait_for_a_server_that_is_away(postgres, postgres_url, supervisor):
    store = await spawn_store(supervisor, url := PostgresUrl(postgres_url), take_over(url))
    job = JobRecord(JobStatus("job", ["true"], 0.0), None)
    postgres.stop()
    async with trio.open_nursery() as nursery:
        try:
            nursery.start_soon(store.put_job, job, True)
            nursery.start_soon(store.read_names)
            await trio.sleep(0.3)
            assert len(nursery.child_tasks) == 2
        finally:
            postgres.start()
    assert await store.read_jobs() == [(job, 0)]


async def test_a_server_that_refuses_writes_fails_new_work_and_delays_the_rest(
    postgres, postgres_url, supervisor
):
    store = await spawn_store(supervisor, url := PostgresUrl(postgres_url), take_over(url))
    postgres.sql("REVOKE UPDATE ON head_state FROM CURRENT_USER", postgres_url)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.add_dead_node, "node")
        with pytest.raises(
            actors.RemoteError, match="cannot write to its store: Postgres .*permission denied"
        ):
            await store.put_job(JobRecord(JobStatus("job", ["true"], 0.0), None), True)
        assert await store.read_dead_nodes() == []
        postgres.sql("GRANT UPDATE ON head_state TO CURRENT_USER", postgres_url)
    assert (await store.read_dead_nodes(), await store.read_jobs()) == (["node"], [])


async def test_through_pgbouncer_it_keeps_what_sqlite_keeps(postgres, postgres_url, supervisor, tmp_path):
    async with open_pgbouncer(postgres, postgres_url) as url:
        stores = [
            await spawn_store(supervisor, place, take_over(place)) for place in (url, tmp_path / "file")
        ]
        for store in stores:
            await fill(store)
        assert await read_everything(stores[0]) == await read_everything(stores[1])


async def test_a_standby_refuses_tables_that_a_newer_head_has_upgraded(postgres, postgres_url, supervisor):
    epoch = take_over(url := PostgresUrl(postgres_url))
    postgres.sql("UPDATE runtime_formats SET version = version + 1", postgres_url)
    with pytest.raises(actors.SpawnFailed, match="upgrade trio-actors"):
        await spawn_store(supervisor, url, epoch)
