"""Nodes that freeze, are cut off, come back or leave."""

import gc

import pytest
import trio

import actors
from runtime import Settings
from runtime.services._observing import EventLogService
from tests.runtime.scripted import Tally, node_states, reached, scripted

QUICKER = Settings(heartbeat_interval=0.25, silence_timeout=1, node_timeout=4)


@pytest.mark.parametrize(
    ("settings", "fault", "load"),
    [
        (Settings(), "frozen", "idle"),
        (QUICKER, "cut off", "idle"),
        (QUICKER, "frozen", "busy"),
        (QUICKER, "agent frozen", "busy"),
    ],
)
@scripted
async def test_a_silent_node_gets_no_new_routed_traffic(stage, cluster, settings, fault, load):
    model = await cluster.deploy(Tally, replicas=2)

    async def who_answers():
        with trio.fail_after(0.1):
            return {await model.node() for _ in range(12)}

    async def keep_busy():
        while load == "busy":
            with trio.move_on_after(0.1):
                await model.node()
            await trio.sleep(0.1)

    async with actors.open_background() as nursery:
        nursery.start_soon(keep_busy)
        # So that the fault begins at different moments between heartbeats and probes.
        for phase in 0.1, 0.4, 0.7:
            await trio.sleep((1 + phase) * settings.silence_timeout)
            assert len(await who_answers()) == 2
            with stage.fault(fault, "a"):
                await trio.sleep(settings.silence_timeout)
                assert len(await who_answers()) == 1


@pytest.mark.parametrize("settings", [Settings(), QUICKER], ids=["default", "quicker"])
@scripted
async def test_a_silent_node_gets_no_new_actors_and_is_then_declared_dead(stage, cluster, settings):
    ref = await cluster.spawn(Tally, restart="permanent", max_restarts=0)
    lost, machine = await ref.node(), await stage.machine_of(ref)
    with stage.fault("frozen", machine):
        began = trio.current_time()
        await trio.sleep(settings.silence_timeout)
        with trio.fail_after(1):
            assert lost not in {await (await cluster.spawn(Tally)).node() for _ in range(3)}
        assert await actors.wait_dead(ref) == actors.NodeLost(lost)
        late = trio.current_time() - began - settings.node_timeout
        assert abs(late) <= settings.heartbeat_interval + 0.1
        assert await ref.node() != lost


@scripted
async def test_the_last_replica_is_not_withdrawn_and_a_node_that_speaks_again_gets_work_again(stage, cluster):
    model = await cluster.deploy(Tally)
    with stage.fault("cut from head", "a"), stage.fault("cut from head", "b"):
        await trio.sleep(6)
        with trio.fail_after(1):
            assert await model.add() == 1
    await cluster.undeploy("Tally")
    await trio.sleep(3)
    assert len({await (await cluster.spawn(Tally)).node() for _ in range(2)}) == 2


@pytest.mark.parametrize(
    ("fault", "restart"),
    [("frozen", "temporary"), ("agent frozen", "permanent"), ("cut from head", "temporary")],
)
@scripted
async def test_no_caller_that_has_seen_the_new_incarnation_reaches_the_old(stage, cluster, fault, restart):
    old = await cluster.spawn(Tally, name="t", restart=restart)
    machine, workers = await stage.machine_of(old), stage.workers()
    await old.add()

    async def call_old_ref():
        if restart == "permanent":
            return await old.add()
        with pytest.raises(actors.ActorDied, match="was lost"):
            await old.add()
        return None

    async with stage.connect("other") as other:
        with stage.fault(fault, machine):
            await trio.sleep(12)
            if restart == "temporary":
                await other.spawn(Tally, name="t")
            assert await (await cluster.lookup(Tally, "t")).add() == 1
            await call_old_ref()
        await call_old_ref()
        assert reached[0] == 1
        assert set(reached[1:]) == {2}
        await trio.sleep(8)
        assert not workers & stage.workers()
        assert await node_states(cluster) == ["alive", "alive", "dead"]


@scripted
async def test_a_stale_ref_from_another_process_does_not_lead_to_the_old_incarnation(stage, cluster):
    ref, holder = await cluster.spawn(Tally, name="t", restart="permanent"), await cluster.spawn(Tally)
    await holder.hold(ref)
    with stage.fault("cut from head", await stage.machine_of(ref)):
        await trio.sleep(12)
        # A later head must know as much, and so must a caller that has let go of its ref.
        await stage.restart_head()
        await trio.sleep(3)
        assert (await actors.info(ref)).incarnation == 2
        del ref
        gc.collect()
        await (await holder.give()).add()
    assert reached == [1, 2]


@scripted
async def test_a_replaced_incarnation_keeps_its_own_number_and_can_start_nothing(stage, cluster):
    old = await cluster.spawn(Tally, name="t", restart="permanent")
    with stage.fault("agent frozen", await stage.machine_of(old)):
        await trio.sleep(12)
        await stage.restart_head()
        async with stage.connect("other") as other:
            await (await other.lookup(Tally, "t")).add()
        await old.add()
        assert reached == [2, 1]
        with pytest.raises(actors.RemoteError, match="the actor that spawned it is dead"):
            await old.spawn_child()


@scripted
async def test_a_later_head_does_not_take_a_dead_node_back(stage, cluster):
    with stage.fault("frozen", "a"):
        await trio.sleep(12)
        [dead] = [node.id for node in (await cluster.status()).nodes if node.state == "dead"]
        await stage.restart_head()
    await trio.sleep(8)
    living = [node.id for node in (await cluster.status()).nodes if node.state == "alive"]
    assert len(living) == 2
    assert dead not in living


@scripted
async def test_a_later_head_learns_that_a_node_is_draining(stage, cluster):
    ref = await cluster.spawn(Tally)
    async with actors.open_background() as nursery:
        nursery.start_soon(ref.hang)
        await trio.sleep(0.1)
        stage.simulated.stop_requests[await stage.machine_of(ref)].set()
        await trio.sleep(0.1)
        await stage.restart_head()
        await trio.sleep(3)
        assert await node_states(cluster) == ["alive", "draining"]


@scripted
async def test_http_url_follows_a_living_node_and_an_orderly_exit_is_no_warning(stage, cluster):
    await cluster.spawn(Tally, restart="permanent")
    await cluster.deploy(Tally, replicas=2)
    assert cluster.http_url == "http://a.invalid"
    await stage.restart_head()
    await trio.sleep(3)
    assert cluster.http_url == "http://a.invalid"
    stage.simulated.stop_requests["a"].set()
    await trio.sleep(3)
    assert cluster.http_url == "http://b.invalid"

    session = cluster._session
    events = await EventLogService.at(session.endpoint, session.head).read(0, False)
    assert any("it left" in event.text for event in events)
    assert [event.text for event in events if event.level != "info"] == []

    stage.simulated.nodes["b"].kill()
    await trio.sleep(4)
    with pytest.raises(actors.ActorNotFound, match="no node"):
        cluster.http_url  # noqa: B018
    stage.simulated.start_node("a")
    await trio.sleep(1)
    assert cluster.http_url == "http://a.invalid"
