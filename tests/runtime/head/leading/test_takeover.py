"""Standby heads in a simulated cluster, with the default settings."""

import gc
import itertools
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import pytest
import trio

import actors
import runtime
from actors.wire import Endpoint
from runtime.head.directory._directory import Directory
from runtime.services._election import ElectionService
from runtime.services._observing import EventLogService
from runtime.store._lease import HeadRecord, sign_in
from runtime.testing._daemons import HEAD, Daemons
from tests.runtime.scripted import Tally, node_states, scripted
from tests.simulation.database import DATABASE
from tests.simulation.standby import StandbyDaemons

with_standby = partial(scripted, daemons=StandbyDaemons)
started = []
"""The version behind each start of `SlowToStart`. Simulated workers share this process."""


class Unhurried(Tally):
    async def reconfigure(self, config: int) -> None:
        await trio.sleep(1)


class SlowToStart(Tally):
    def __init__(self, version: int):
        self.version = version

    @asynccontextmanager
    async def lifespan(self):
        started.append(self.version)
        await trio.sleep(3)
        yield


class Curious(Tally):
    @asynccontextmanager
    async def lifespan(self):
        await runtime.current_cluster().status()
        yield


class Account(actors.Actor, keyed=True):
    state: int

    async def add(self) -> int:
        self.state += 1
        return self.state


async def add_standby(stage, cluster, machine="standby"):
    stage.simulated.start_head(machine)
    await trio.sleep(1)
    assert f"ws://{machine}:7000" in (await cluster.status()).head.standbys


async def hand_over(cluster):
    session = cluster._session
    epoch = (await cluster.status()).head.epoch
    return await ElectionService.at(session.endpoint, session.head).hand_over(epoch)


async def events_of(cluster, level):
    session = cluster._session
    events = await EventLogService.at(session.endpoint, session.head).read(0, False)
    return [each.text for each in events if each.level == level]


@contextmanager
def losing(stage, machine, fault):
    daemons, links = stage.simulated, stage.world.links
    everything = [DATABASE, "client", "a", "b", *daemons.heads]
    pairs = links.sever(
        [machine], {"cut from database": [DATABASE], "machine lost": everything}.get(fault, [])
    )
    head = daemons.heads[machine]
    if fault == "frozen":
        head.pause()
    elif fault != "cut from database":
        head.kill()
    yield
    links.heal(pairs)
    if fault == "frozen":
        head.resume()
    elif not head.alive:
        daemons.start_head(machine)


@pytest.mark.parametrize("fault", ["killed", "frozen", "cut from database", "machine lost"])
@with_standby
async def test_a_standby_takes_new_work_within_five_seconds_and_restarts_nothing(stage, cluster, fault):
    parent = await cluster.spawn(Tally, name="parent")
    model = await cluster.deploy(Tally, name="model", replicas=2)
    await add_standby(stage, cluster)  # Nobody who is running has been given its address.
    for number, (old, new) in enumerate(itertools.pairwise([HEAD, "standby", HEAD, "standby"]), start=1):
        workers = stage.workers()
        with losing(stage, old, fault):
            with trio.fail_after(5):
                await trio.sleep(2.6 if fault == "cut from database" else 0)
                await parent.spawn_child()
                await cluster.deploy(Tally, name=f"model-{number}")
            assert (await cluster.status()).head.address == f"ws://{new}:7000"
        await trio.sleep(2.3)
        assert stage.simulated.leaders() == [new]
        assert (await cluster.status()).head.standbys == [f"ws://{old}:7000"]
        assert workers < stage.workers()
        assert await parent.add() == number
        await model.add()
    await trio.sleep(stage.simulated.settings.lease_timeout + 1)
    assert (await actors.info(parent)).incarnation == 1
    assert await node_states(cluster) == ["alive", "alive"]
    assert await events_of(cluster, "error") == []
    assert sum("has taken over" in each for each in await events_of(cluster, "info")) == 3


@with_standby
async def test_a_handover_takes_under_a_second_and_fails_no_operation(stage, cluster):
    assert not await hand_over(cluster)
    await add_standby(stage, cluster)
    await cluster.deploy(Unhurried, name="model", replicas=3, user_config=1)
    watched = await cluster.spawn(Tally)

    async def keep_spawning():
        while True:
            await actors.stop(await cluster.spawn(Tally))
            await trio.sleep(0.2)

    async def roll_out():
        await cluster.deploy(Unhurried, name="model", replicas=3, user_config=1, resources={"CPU": 0.1})

    async with actors.open_background() as background, trio.open_nursery() as nursery:
        background.start_soon(keep_spawning)
        nursery.start_soon(roll_out)
        nursery.start_soon(actors.wait_dead, watched)
        await trio.sleep(1.5)
        for new in ["standby", HEAD] * 2:
            with trio.fail_after(1):
                assert await hand_over(cluster)
                await cluster.spawn(Tally)
                assert (await cluster.status()).head.address == f"ws://{new}:7000"
            await trio.sleep(3)
        await actors.stop(watched)
    status = await cluster.status()
    assert ([each.state for each in status.deployments], status.used["CPU"]) == (["ready"], 0.3)

    stage.simulated.heads["standby"].kill()
    assert not await hand_over(cluster)
    assert (await cluster.status()).head.epoch == status.head.epoch


@with_standby
async def test_a_head_that_has_just_handed_over_takes_the_lead_back_at_once(stage, cluster):
    await add_standby(stage, cluster)
    for new in ["standby", HEAD] * 2:
        with trio.fail_after(1):
            assert await hand_over(cluster)
            assert (await cluster.status()).head.address == f"ws://{new}:7000"


@pytest.mark.parametrize("delays", [(0, 0), (0, 0.05), (0, 0.3), (0.3, 0), (0, 5), (5, 0)])
@with_standby
async def test_of_heads_that_are_all_stopped_exactly_one_stays_to_end_the_cluster(stage, cluster, delays):
    daemons, stayed = stage.simulated, []

    async def stop(machine, delay):
        await trio.sleep(delay)
        await daemons.candidates[machine].stays_until_the_end()
        await trio.sleep(1)  # Its node drains.
        if await daemons.candidates[machine].stays_until_the_end():
            stayed.append(machine)
            await trio.sleep(5)  # It terminates the provider's nodes.
        daemons.heads[machine].kill()

    await add_standby(stage, cluster)
    async with trio.open_nursery() as nursery:
        for machine, delay in zip([HEAD, "standby"], delays, strict=True):
            nursery.start_soon(stop, machine, delay)
    assert len(stayed) == 1


@with_standby
async def test_calls_go_on_while_the_database_is_down_and_nobody_is_blamed_afterwards(stage, cluster):
    await add_standby(stage, cluster)
    ref, model = await cluster.spawn(Tally), await cluster.deploy(Tally, name="model")
    workers = stage.workers()
    stage.simulated.database.outages = 1
    for number in range(1, 4):
        await trio.sleep(4)
        assert [await ref.add(), await model.add(), stage.simulated.leaders()] == [number, number, []]
    with pytest.raises(actors.ActorUnreachable, match=r"cannot use the database \(it is down\)"):
        await cluster.status()

    stage.simulated.database.outages = 0
    with trio.fail_after(2):
        await actors.stop(await cluster.spawn(Tally))
    await trio.sleep(stage.simulated.settings.lease_timeout + 1)
    assert (stage.workers(), await node_states(cluster)) == (workers, ["alive", "alive"])
    assert await events_of(cluster, "error") == []
    assert (
        sum("cannot use the database (it is down)" in each for each in await events_of(cluster, "warning"))
        == 1
    )


@with_standby
async def test_a_head_that_was_away_when_the_last_one_died_is_still_found(stage, cluster):
    daemons, ref = stage.simulated, await cluster.spawn(Tally)
    await add_standby(stage, cluster)
    daemons.heads["standby"].kill()
    await trio.sleep(5)
    assert (await cluster.status()).head.standbys == []
    daemons.heads[HEAD].kill()
    daemons.start_head("standby")
    with trio.fail_after(5):
        await ref.spawn_child()


@with_standby
async def test_a_node_joins_afresh_though_the_heads_no_longer_list_the_address_that_it_was_given(
    stage, cluster
):
    daemons = stage.simulated
    for old, new in itertools.pairwise([HEAD, *(f"head{number}" for number in range(5))]):
        await add_standby(stage, cluster, new)
        daemons.heads[old].kill()
        await trio.sleep(5)
    pairs = stage.world.links.sever(["a"], list(daemons.heads))
    await trio.sleep(daemons.settings.node_timeout + 2)
    stage.world.links.heal(pairs)
    await trio.sleep(10)
    assert await node_states(cluster) == ["alive", "alive", "dead"]


@with_standby
async def test_a_head_that_restarts_does_not_wait_for_its_own_lease(stage, cluster):
    stage.simulated.heads[HEAD].kill()
    stage.simulated.start_head()
    with trio.fail_after(runtime.Settings().leader_timeout / 2):
        await cluster.spawn(Tally)


@with_standby
async def test_a_term_that_has_ended_leaves_nothing_in_memory(stage, cluster):
    def count():
        gc.collect()
        return Counter(type(each) for each in gc.get_objects() if type(each) in (Endpoint, Directory))

    await add_standby(stage, cluster)
    await cluster.deploy(Tally, name="model")
    counts = []
    for _ in range(2):
        for _ in range(2):
            assert await hand_over(cluster)
            await trio.sleep(3.1)
        counts.append(count())
    assert counts[1] <= counts[0]


@pytest.mark.parametrize("delay", [1, 5, 8])
@with_standby
async def test_a_rollout_goes_on_under_a_new_leader_with_the_replicas_that_it_had_started(
    stage, cluster, delay
):
    await add_standby(stage, cluster)
    started.clear()
    for version in 1, 2:
        async with trio.open_nursery() as nursery:
            # There is room for one more replica, so the second version comes one replica at a time.
            options = {"name": "model", "replicas": 3, "resources": {"CPU": 2}}
            nursery.start_soon(partial(cluster.deploy, SlowToStart, version, **options))
            await trio.sleep(delay)
            assert await hand_over(cluster)
    assert started == [1, 1, 1, 2, 2, 2]
    assert len(stage.workers()) == 3


@with_standby
async def test_a_first_deploy_whose_caller_left_with_the_leader_is_undone(stage, cluster):
    await add_standby(stage, cluster)
    async with actors.open_background() as nursery:
        nursery.start_soon(partial(cluster.deploy, SlowToStart, 1, name="model"))
        await trio.sleep(1)
        stage.simulated.heads[HEAD].kill()
    await trio.sleep(10)
    assert (stage.workers(), (await cluster.status()).deployments) == (set(), [])


@with_standby
async def test_a_new_worker_finds_the_leader_though_its_nodes_first_head_is_gone(stage, cluster):
    await add_standby(stage, cluster)
    stage.simulated.heads[HEAD].kill()
    with trio.fail_after(5):
        await cluster.spawn(Curious)


@pytest.mark.parametrize("stranger", [Daemons, StandbyDaemons])
@with_standby
async def test_nobody_follows_a_head_with_another_store_at_a_stopped_heads_address(stage, cluster, stranger):
    daemons, ref = stage.simulated, await cluster.spawn(Tally)
    await add_standby(stage, cluster)
    daemons.heads[HEAD].kill()
    await ref.spawn_child()
    workers = stage.workers()
    (folder := daemons._folder / "stranger").mkdir()
    stranger(stage.world, daemons.settings, folder)

    daemons.heads["standby"].kill()
    await trio.sleep(5)
    daemons.start_head("standby")
    with trio.fail_after(2):
        await cluster.spawn(Curious)
    assert (await cluster.status()).head.address == "ws://standby:7000"
    assert (workers < stage.workers(), await node_states(cluster)) == (True, ["alive", "alive"])


@with_standby
async def test_the_addresses_from_before_tls_was_turned_on_or_off_are_not_offered(stage, cluster):
    for url in "wss://earlier:7000", "ws://away:7000":
        gone = partial(sign_in, head=HeadRecord(url, url, url, "", "", "", 0), seconds=0)
        await stage.simulated.database.transact(HEAD, "write", gone)
    await trio.sleep(1)
    assert cluster._session.all_heads == f"ws://{HEAD}:7000,ws://away:7000"


@with_standby
async def test_a_handle_stays_keyed_while_a_first_deploy_awaits_its_caller(stage, cluster):
    await add_standby(stage, cluster)
    async with stage.connect("other") as other, actors.open_background() as nursery:
        # There is room for only two of its replicas, so the deploy cannot finish.
        options = {"name": "bank", "replicas": 3, "resources": {"CPU": 4}, "wait_for_node": True}
        nursery.start_soon(partial(other.deploy, Account, **options))
        await trio.sleep(1)
        account = runtime.with_key(await cluster.lookup(Account, "bank"), "ann")
        pairs = stage.world.links.sever(["other"], ["standby"])

        async def let_the_caller_through():
            await trio.sleep(0.5)
            stage.world.links.heal(pairs)

        assert await hand_over(cluster)
        await trio.sleep(stage.simulated.settings.node_timeout + 1)  # The head waits for the third replica.
        nursery.start_soon(let_the_caller_through)
        with actors.use_idempotency_key("once"):
            assert [await account.add(), await account.add()] == [1, 1]
