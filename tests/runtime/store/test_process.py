"""The process of the SQLite store: it starts at first need, outlives the head, and ends with the cluster."""

import trio

import runtime
from runtime.client.keyed._store import key_store_of
from runtime.client.observe._survey import survey
from runtime.model.keyed._keys import shard_of
from runtime.model.keyed._records import Batch, Commit, Receipt, Timer
from tests.clusters import eventually, is_alive, open_rig, sigkill, wait_gone, walk
from tests.runtime.scripted import scripted


async def write(store, key, state, **effects):
    claimed = (await store.exchange(Batch("rooms", "me", [], seizures=[shard_of(key)]))).claimed
    commit = Commit(key, claimed[shard_of(key)], [Receipt(state, b"")], state=state, **effects)
    assert (await store.exchange(Batch("rooms", "me", [], [commit]))).verdicts == ["committed"]


async def state_once_back(store, key):
    async def read():
        try:
            return (await store.read_key("rooms", key)).state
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


@scripted
async def test_a_simulated_store_follows_the_mock_clock_and_is_started_again(stage, cluster):
    store = await key_store_of(cluster._session)
    await write(store, b"a", b"one", timers={"t": Timer(60, "ring", b"")})
    await stage.restart_head()
    await trio.sleep(10)
    stage.simulated.keys.process.kill()
    assert await state_once_back(store, b"a") == b"one"
    assert 49 < await store.seconds_until_due("rooms") < 50
