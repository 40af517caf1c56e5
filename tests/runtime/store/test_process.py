"""The process of the SQLite store: it starts at first need, outlives the head, and ends with the cluster."""

import pytest
import trio

import runtime
from runtime.client.keyed._store import key_store_of
from runtime.client.observe._survey import survey
from runtime.model.keyed._keys import shard_of
from runtime.model.keyed._records import Batch, Commit, Receipt, Timer
from runtime.services._key_store import StoreKeeperService
from tests.certificates import issue
from tests.clusters import eventually, is_alive, open_rig, sigkill, wait_gone, walk
from tests.runtime.scripted import scripted


async def write(store, key, state, **effects):
    claimed = (await store.exchange(Batch("rooms", "me", [], seizures=[shard_of(key)]))).claimed
    commit = Commit(key, claimed[shard_of(key)], [Receipt(state, b"")], state=state, **effects)
    assert (await store.exchange(Batch("rooms", "me", [], [commit]))).verdicts == ["committed"]


async def state_once_back(store, key, default=None):
    async def read():
        try:
            return (await store.read_key("rooms", key)).state or default
        except runtime.StoreUnavailable:
            return None

    return await eventually(read)


async def store_pids(cluster):
    return [branch.pid for branch in await survey(cluster._session) if branch.label == "store"]


async def test_the_store_starts_at_first_need_and_survives_the_head_and_its_own_death(tmp_path, no_leaks):
    async with open_rig(tmp_path) as rig, rig.connect() as cluster:
        store = await key_store_of(cluster._session)
        assert not rig.home.running("store")
        await write(store, b"a", b"one")
        [first] = await store_pids(cluster)
        assert "SqliteKeyStore(key-store)" in [each.label for each in walk(await survey(cluster._session))]

        await rig.kill_head()
        await write(store, b"a", b"two")
        await rig.start_head()
        assert await store_pids(cluster) == [first]

        for _ in "adopted", "the head's own child":
            [pid] = await store_pids(cluster)
            sigkill(pid)
            await wait_gone(pid)
            assert await state_once_back(store, b"a") == b"two"
        [last] = await store_pids(cluster)
    assert not is_alive(last)


async def test_a_store_whose_head_was_killed_ends_with_the_launcher(tmp_path, no_leaks):
    async with open_rig(tmp_path) as rig:
        async with rig.connect() as cluster:
            await write(await key_store_of(cluster._session), b"a", b"one")
            [pid] = await store_pids(cluster)
        await rig.kill_head()
    await wait_gone(pid)


async def test_a_damaged_store_is_reported_until_it_is_moved_away(tmp_path, no_leaks):
    async with open_rig(tmp_path) as rig, rig.connect() as cluster:
        rig.home.key_store.write_text("some text " * 100)
        with pytest.raises(runtime.StoreUnavailable, match=r"unavailable: \S+keys.sqlite is damaged"):
            await cluster.delete_key("rooms", "a")
        assert "is damaged" in (await cluster.status()).head.store
        rig.home.key_store.unlink()

        async def is_running():
            return (await cluster.status()).head.store == "SQLite"

        await eventually(is_running)
        assert await state_once_back(await key_store_of(cluster._session), b"a", b"none") == b"none"


async def test_the_store_of_a_private_cluster_speaks_tls_and_ends_with_it(tmp_path, no_leaks):
    files = issue(tmp_path)
    async with runtime.open_cluster(tls=runtime.TlsFiles(files.ca, files.cert, files.key)) as cluster:
        await write(await key_store_of(cluster._session), b"a", b"one")
        place = await StoreKeeperService.at(cluster._session.endpoint, cluster._session.head).peek()
        assert place.address.url.startswith("wss://")
    assert not is_alive(place.pid)


@scripted
async def test_a_simulated_store_follows_the_mock_clock_and_is_started_again(stage, cluster):
    store = await key_store_of(cluster._session)
    await write(store, b"a", b"one", timers={"t": Timer(60, "ring", b"")})
    await stage.restart_head()
    await trio.sleep(10)
    stage.simulated.keys.process.kill()
    assert await state_once_back(store, b"a") == b"one"
    assert 49 < await store.seconds_until_due("rooms") < 50
