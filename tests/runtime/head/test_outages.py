"""A head that is down, paused, restarted or superseded."""

import pytest
import trio

import actors
import runtime
from runtime.node._agent import Agent
from runtime.services._agent import Superseded
from runtime.testing._daemons import HEAD
from tests.clusters import open_rig
from tests.runtime.cast import Counter
from tests.runtime.scripted import Tally, node_states, scripted


async def agents_of(cluster):
    session = cluster._session
    nodes = (await cluster.status()).nodes
    addresses = [await session.endpoint.identify(node.address) for node in nodes]
    return [Agent.at(session.endpoint, address) for address in addresses]


@scripted
async def test_every_operation_works_on_actors_from_before_a_restart(stage, cluster):
    options = {"name": "shared", "detached": True, "get_existing": True, "restart": "permanent"}
    async with cluster.open_supervisor() as supervisor:
        refs = [
            await cluster.spawn(Tally, **options),
            await cluster.spawn(Tally, restart="permanent"),
            await supervisor.spawn(Tally),
        ]
        model = await cluster.deploy(Tally, name="model")
        workers = stage.workers()
        await stage.restart_head()

        assert await (await cluster.spawn(Tally, **options)).node() == await refs[0].node()
        assert await (await cluster.lookup(Tally, "model")).add() == 1
        for name in "shared", "model":
            with pytest.raises(actors.NameTaken):
                await cluster.spawn(Tally, name=name)
        await trio.sleep(12)
        assert stage.workers() == workers
        assert await model.add() == 2
        for ref in refs:
            await actors.tell(ref.add)
            assert await ref.add() == 2
            async with ref.count() as items:
                assert [item async for item in items] == [2]
            assert await actors.kill(ref) == await actors.wait_dead(ref, 1) == actors.Killed()
            assert (await actors.info(ref)).incarnation == 2
            await actors.stop(ref)
        await cluster.undeploy("model")
    assert stage.workers() == set()


@scripted
async def test_refs_and_handles_work_while_the_head_is_down_and_the_rest_fails_in_the_stated_time(
    stage, cluster
):
    ref, never_called = await cluster.spawn(Tally, name="t"), await cluster.deploy(Tally, name="model")
    machine = await stage.machine_of(ref)
    stage.simulated.head.kill()
    settings = stage.simulated.settings

    async def fails(operation, *args):
        with pytest.raises(actors.ActorUnreachable):
            await operation(*args)

    with trio.fail_after(settings.unreachable_timeout + settings.head_timeout + 1):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fails, cluster.status)
            nursery.start_soon(fails, cluster.lookup, Tally, "t")
            nursery.start_soon(fails, cluster.undeploy, "missing")
            nursery.start_soon(fails, actors.info, ref)
            # Long enough for the links to be given up.
            with stage.fault("cut from client", machine):
                await trio.sleep(settings.unreachable_timeout + 5)
    assert [await ref.add(), await never_called.add()] == [1, 1]

    stage.simulated.start_head()
    await trio.sleep(settings.lease_timeout + 5)
    assert await (await cluster.lookup(Tally, "t")).add() == 2


@scripted
async def test_a_head_that_is_killed_again_and_again_as_it_recovers_loses_nothing(stage, cluster):
    ref = await cluster.spawn(Tally, name="t", resources={"CPU": 1})
    model = await cluster.deploy(Tally, name="model", replicas=2, resources={"CPU": 1})
    await ref.add()
    workers = stage.workers()
    for seconds in 0, 0.03, 0.2, 0.4, 0.6, 12:
        await stage.restart_head()
        await trio.sleep(seconds)
    assert stage.workers() == workers
    assert [await (await cluster.lookup(Tally, "t")).add(), await model.add()] == [2, 1]
    assert (await cluster.status()).used["CPU"] == 3


async def test_a_real_head_killed_as_it_recovers_loses_nothing_and_a_second_is_refused(tmp_path, no_leaks):
    async with open_rig(tmp_path / "home", {"CPU": 1}) as rig, rig.connect() as cluster:
        await (await cluster.spawn(Counter, name="c")).add()
        for _ in range(2):
            await rig.kill_head()
            await rig.start_head()
        with pytest.raises(runtime.ConfigError, match=f"Another head .pid {rig.head.pid}."):
            await rig.start_head()
        assert await (await cluster.lookup(Counter, "c")).add() == 2


@scripted
async def test_a_head_that_was_paused_past_every_limit_declares_nobody_dead(stage, cluster):
    ref = await cluster.spawn(Tally, name="t")
    await cluster.deploy(Tally, name="model", replicas=2)
    workers = stage.workers()
    with stage.fault("frozen", HEAD):
        await trio.sleep(40)
        assert await ref.add() == 1
    await trio.sleep(15)
    assert await node_states(cluster) == ["alive", "alive"]
    assert stage.workers() == workers
    assert await (await cluster.lookup(Tally, "t")).add() == 2


@scripted
async def test_an_actor_that_ended_before_a_restart_is_still_known_to_be_dead(stage, cluster):
    stopped, killed = await cluster.spawn(Tally), await cluster.spawn(Tally)
    await actors.stop(stopped)
    await actors.kill(killed)
    await stage.restart_head()
    for ref, cause in (stopped, actors.Stopped()), (killed, actors.Killed()):
        with pytest.raises(actors.ActorDied) as caught:
            await ref.add()
        assert (caught.value.cause, caught.value.may_have_run) == (cause, False)
        assert await actors.wait_dead(ref) == await actors.kill(ref) == cause
        await actors.stop(ref)


@pytest.mark.parametrize("state", ["running", "between incarnations"])
@scripted
async def test_a_stop_that_anyone_has_heard_of_survives_the_head(stage, cluster, state):
    ref = await cluster.spawn(Tally, restart="permanent")
    machine = await stage.machine_of(ref)
    if state == "between incarnations":
        for _ in range(6):
            await actors.kill(ref)
    with stage.fault("cut from head", machine):
        async with actors.open_background() as nursery:
            nursery.start_soon(actors.stop, ref)
            await trio.sleep(0.0001)
            with pytest.raises(actors.ActorDied):
                await actors.info(ref)
        await stage.restart_head()
    await trio.sleep(15)
    assert stage.workers() == set()
    with pytest.raises(actors.ActorDied, match="stopped by request"):
        await ref.add()


@scripted
async def test_a_node_refuses_the_commands_of_an_earlier_head(stage, cluster):
    ref = await cluster.spawn(Tally)
    [worker], agents = stage.workers(), await agents_of(cluster)
    earlier = await agents[0].follow(0)
    await stage.restart_head()
    await trio.sleep(3)
    for agent in agents:
        assert await agent.follow(0) > earlier
        with pytest.raises(Superseded):
            await agent.halt(worker, actors.Killed(), earlier)
    assert await ref.add() == 1


@scripted
async def test_a_superseded_head_can_neither_kill_nor_start_nor_expel(stage, cluster):
    ref = await cluster.spawn(Tally)
    workers = stage.workers()
    for agent in await agents_of(cluster):
        await agent.follow(await agent.follow(0) + 1)
    with trio.move_on_after(1):
        await actors.kill(ref)
    with trio.move_on_after(1):
        await cluster.spawn(Tally)
    await trio.sleep(20)
    assert await node_states(cluster) == ["dead", "dead"]
    assert stage.workers() == workers
