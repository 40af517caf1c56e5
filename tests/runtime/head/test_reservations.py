"""`cluster.reserve` on a simulated cluster, whose nodes `a` and `b` have four CPUs each."""

from functools import partial

import pytest
import trio

import actors
import runtime
from runtime.cli._status import describe_status
from runtime.client.session._session import current_session
from tests.runtime.scripted import Tally, scripted

ONE, THREE, FOUR = {"CPU": 1}, {"CPU": 3}, {"CPU": 4}


class Leader(actors.Actor):
    async def lead(self) -> None:
        async with runtime.current_cluster().reserve([ONE] * 2) as slots:
            await runtime.current_cluster().spawn(Tally, slot=slots[0])
            await trio.sleep_forever()

    async def spawn_in(self, slot: runtime.Slot) -> Tally:
        return await runtime.current_cluster().spawn(Tally, slot=slot)


async def node_after(seconds: float) -> str:
    await trio.sleep(seconds)
    return current_session().endpoint.address.node


async def reserve_everything() -> int:
    async with runtime.current_cluster().reserve([FOUR] * 2) as slots:
        return len(slots)


async def used(cluster):
    return (await cluster.status()).used["CPU"]


async def reservations(cluster):
    return (await cluster.status()).reservations


async def states(cluster):
    return [each.state for each in await reservations(cluster)]


async def hold(cluster, slots, seconds, log=None, **options):
    async with cluster.reserve(slots, **options):
        began = trio.current_time()
        await trio.sleep(seconds)
        if log is not None:
            log.append((began, trio.current_time()))


def lose(stage, how, machine):
    if how == "drain":
        stage.simulated.stop_requests[machine].set()
    else:
        stage.simulated.nodes[machine].kill()


@pytest.mark.parametrize(
    ("placement", "nodes"), [("spread", 2), ("separate", 2), ("pack", 1), ("together", 1)]
)
@scripted
async def test_actors_run_on_their_slots_nodes_and_reserve_nothing_more(stage, cluster, placement, nodes):
    async with cluster.reserve([ONE] * 2, placement=placement) as slots:
        refs = [await cluster.spawn(Tally, name=f"t{slot.index}", slot=slot) for slot in slots]
        [status] = await reservations(cluster)
        assert [await each.node() for each in refs] == status.nodes
        assert len(set(status.nodes)) == nodes
        assert (status.id, status.state, status.slots) == (slots[0].reservation, "held", [ONE] * 2)
        assert status.actors == ["Tally(t0)", "Tally(t1)"]
        assert await used(cluster) == 2
    assert (await used(cluster), await reservations(cluster), stage.workers()) == (0, [], set())
    assert await actors.wait_dead(refs[0]) == actors.Stopped()


@scripted
async def test_gangs_run_one_after_the_other_and_a_waiting_one_holds_nothing(stage, cluster):
    log = []
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(hold, cluster, [ONE] * 5, 10, log)
        await trio.sleep(1)
        status = await cluster.status()
        assert sorted(each.state for each in status.reservations) == ["held", "waiting", "waiting"]
        assert status.demands == [runtime.Demand({"CPU": 5}, 2, "busy", {}, "", [ONE] * 5, "spread")]
        assert status.used == {"CPU": 5}
        text = "\n".join(describe_status(status))
        assert (
            "RESERVATION" in text and "a gang of 5 x (1 CPU)" in text and "5 x a slot of Reservation(" in text
        )
        with trio.fail_after(1):
            for ref in [await cluster.spawn(Tally, resources=ONE) for _ in range(3)]:
                await actors.stop(ref)
    assert len(log) == 3 and log[0][1] <= log[1][0] and log[1][1] <= log[2][0]


@pytest.mark.parametrize(
    ("slots", "options", "reason"),
    [
        ([ONE] * 9, {}, r"9 x \(1 CPU\) can never fit on 2 x a node with 4 CPU; ask for less"),
        ([THREE, THREE, {"CPU": 2}], {}, "can never fit on"),
        ([ONE] * 3, {"placement": "separate"}, "each on its own node can never fit"),
        ([ONE] * 5, {"placement": "together"}, "no node can hold 5 CPU"),
        ([ONE, {"gpu": 1}], {}, "did you mean 'GPU'"),
        ([ONE], {"labels": {"zone": "x"}}, "no label zone=x"),
    ],
)
@scripted
async def test_a_gang_that_can_never_fit_is_refused_within_two_seconds(
    stage, cluster, slots, options, reason
):
    with trio.fail_after(2), pytest.raises(runtime.Infeasible, match=reason):
        await hold(cluster, slots, 0, **options)
    assert await reservations(cluster) == []


@scripted
async def test_a_gang_can_wait_for_a_node_and_a_cancelled_wait_leaves_nothing(stage, cluster):
    with trio.move_on_after(5) as waited:
        await hold(cluster, [FOUR] * 3, 0, wait_for_node=True)
    status = await cluster.status()
    assert (waited.cancelled_caught, status.reservations, status.demands) == (True, [], [])
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: hold(cluster, [FOUR] * 3, 0, wait_for_node=True))
        await trio.sleep(5)
        assert [each.verdict for each in (await cluster.status()).demands] == ["infeasible"]
        stage.simulated.add_node("c", 4)


@pytest.mark.parametrize("rival", ["tasks", "gangs", "actors"])
@scripted
async def test_a_stream_of_smaller_work_does_not_starve_a_gang(stage, cluster, rival):
    async def keep_busy(offset):
        await trio.sleep(offset)
        while True:
            if rival == "tasks":
                await cluster.run(node_after, 1, resources=THREE)
            elif rival == "gangs":
                await hold(cluster, [THREE], 9)
            else:
                ref = await cluster.spawn(Tally, resources=THREE)
                await trio.sleep(9)
                await actors.stop(ref)

    async with actors.open_background() as nursery:
        for offset in 0, 4.5, 5, 6:
            nursery.start_soon(keep_busy, offset)
        await trio.sleep(7)
        with trio.fail_after(60):
            await hold(cluster, [FOUR] * 2, 0)


@scripted
async def test_a_gang_behind_an_actor_that_never_ends_delays_others_only_once(stage, cluster):
    first = await cluster.spawn(Tally, resources=ONE)
    async with actors.open_background() as nursery:
        nursery.start_soon(hold, cluster, [FOUR] * 2, 0)
        await trio.sleep(1)
        await cluster.spawn(Tally, resources=ONE)
        await actors.stop(first)
        for patience in 3, 0.5, 0.5:
            with trio.fail_after(patience):
                await actors.stop(await cluster.spawn(Tally, resources=ONE))


@scripted
async def test_a_slot_belongs_to_one_actor_through_its_restarts(stage, cluster):
    async with cluster.reserve([FOUR] * 2) as slots, actors.open_background() as nursery:
        tally = await cluster.spawn(Tally, name="first", restart="permanent", slot=slots[1])
        node = await tally.node()
        nursery.start_soon(lambda: cluster.spawn(Tally, resources=FOUR))
        for _ in range(3):
            await actors.kill(tally)
            with pytest.raises(actors.SpawnFailed, match=r"slot 1 of .* belongs to Tally\(first\)"):
                await cluster.spawn(Tally, slot=slots[1])
            assert await tally.node() == node
        with pytest.raises(actors.SpawnFailed, match="belongs to"):
            await cluster.run(node_after, 0, slot=slots[1])
        await actors.stop(tally)
        assert await (await cluster.spawn(Tally, slot=slots[1])).node() == node


@scripted
async def test_tasks_take_turns_in_a_slot_and_make_way_for_an_actor(stage, cluster):
    async with cluster.reserve([FOUR] * 2) as slots:
        [status] = await reservations(cluster)
        for slot, node in zip(slots, status.nodes, strict=True):
            began = trio.current_time()
            async with cluster.map(node_after, [1] * 3, slot=slot) as results:
                assert [each async for each in results] == [node] * 3
            assert trio.current_time() - began >= 3
        assert await (await cluster.spawn(Tally, slot=slots[1])).node() == status.nodes[1]
    assert await used(cluster) == 0
    for late in cluster.run(node_after, 0, slot=slots[0]), cluster.spawn(Tally, slot=slots[0]):
        with pytest.raises(actors.SpawnFailed, match="no longer reserved"):
            await late


@scripted
async def test_an_error_in_the_block_kills_what_others_spawned_in_its_slots(stage, cluster):
    leader = await cluster.spawn(Leader)
    with pytest.raises(KeyError):
        async with cluster.reserve([ONE]) as [slot]:
            tally = await leader.spawn_in(slot)
            raise KeyError
    assert (await actors.wait_dead(tally), await used(cluster)) == (actors.Killed(), 0)


@scripted
async def test_a_supervisor_that_outlasts_the_block_does_not_restart_its_children(stage, cluster):
    async with cluster.open_supervisor("one_for_all") as supervisor:
        async with cluster.reserve([ONE] * 2) as slots:
            for slot in slots:
                await supervisor.spawn(Tally, slot=slot)
        await trio.sleep(30)
        assert stage.workers() == set()


@scripted
async def test_a_task_lends_its_cpu_to_the_gang_that_it_reserves(stage, cluster):
    assert await cluster.run(reserve_everything) == 2


@pytest.mark.parametrize("restart_head", [False, True])
@scripted
async def test_a_reservation_ends_with_the_actor_that_owns_it(stage, cluster, restart_head):
    leader = await cluster.spawn(Leader)
    await actors.tell(leader.lead)
    await trio.sleep(2)
    if restart_head:
        await stage.restart_head()
        await trio.sleep(5)
    assert await used(cluster) == 2
    await actors.kill(leader)
    assert (await used(cluster), await reservations(cluster), stage.workers()) == (0, [], set())


@scripted
async def test_a_reservation_ends_with_the_client_that_owns_it(stage, cluster):
    async def main(process):
        async with stage.simulated.connect(process) as other:
            await hold(other, [FOUR] * 2, 1000)

    client = stage.world.start("other", main)
    await trio.sleep(2)
    assert await states(cluster) == ["held"]
    client.kill()
    with trio.fail_after(5):
        await hold(cluster, [FOUR] * 2, 0)


@scripted
async def test_held_and_waiting_gangs_survive_a_restart_of_the_head(stage, cluster):
    log = []
    async with trio.open_nursery() as nursery, cluster.reserve([THREE] * 2) as slots:
        tally = await cluster.spawn(Tally, slot=slots[0], restart="permanent")
        nursery.start_soon(hold, cluster, [THREE] * 2, 0, log)
        await trio.sleep(1)
        before = await reservations(cluster)
        await stage.restart_head()
        await trio.sleep(20)
        assert (await reservations(cluster), await used(cluster), log) == (before, 6, [])
        await actors.kill(tally)
        assert [await tally.node(), await (await cluster.spawn(Tally, slot=slots[1])).node()] == before[
            0
        ].nodes
    assert len(log) == 1
    await stage.restart_head()
    await trio.sleep(5)
    assert await reservations(cluster) == []


@pytest.mark.parametrize("how", ["kill", "drain"])
@scripted
async def test_a_lost_slot_moves_and_the_others_are_untouched(stage, cluster, how):
    async with cluster.reserve([ONE] * 2, placement="separate") as slots:
        refs = [await cluster.spawn(Tally, slot=slot, restart="permanent", max_restarts=0) for slot in slots]
        stage.simulated.add_node("c", 4)
        await trio.sleep(2)
        survivor = await stage.machine_of(refs[1])
        lose(stage, how, await stage.machine_of(refs[0]))
        await trio.sleep(15)
        assert [await stage.machine_of(each) for each in refs] == ["c", survivor]
        assert [(await actors.info(each)).incarnation for each in refs] == [2, 1]
        assert await used(cluster) == 2


@pytest.mark.parametrize("how", ["kill", "drain"])
@pytest.mark.parametrize("strategy", ["one_for_one", "one_for_all"])
@scripted
async def test_a_gang_that_cannot_replace_a_slot_holds_nothing_until_it_can(stage, cluster, how, strategy):
    async with (
        cluster.reserve([THREE] * 2) as slots,
        cluster.open_supervisor(strategy, max_restarts=0) as sup,
    ):
        refs = [await sup.spawn(Tally, slot=slot) for slot in slots]
        lose(stage, how, "b")
        await trio.sleep(15)
        assert (await states(cluster), await used(cluster), stage.workers()) == (["waiting"], 0, set())
        await stage.restart_head()
        await trio.sleep(15)
        stage.simulated.add_node("c", 4)
        await trio.sleep(5)
        assert {await stage.machine_of(each) for each in refs} == {"a", "c"}


@scripted
async def test_two_gangs_that_lose_a_node_do_not_deadlock(stage, cluster):
    async def use_after_the_loss():
        async with cluster.reserve([{"CPU": 2}] * 3) as slots:
            await trio.sleep(20)
            for slot in slots:
                await cluster.spawn(Tally, slot=slot)

    stage.simulated.add_node("c", 4)
    await trio.sleep(2)
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(use_after_the_loss)
        await trio.sleep(1)
        assert await states(cluster) == ["held", "held"]
        lose(stage, "kill", "c")
        await trio.sleep(15)
        assert sorted(await states(cluster)) == ["held", "waiting"]


@scripted
async def test_mistakes_are_explained(stage, cluster):
    for slots, options, message in [
        (ONE, {}, "takes a list"),
        ([1, 1], {}, "takes a list"),
        ([], {}, "from 1 to 4096 slots"),
        ([ONE] * 4097, {}, "from 1 to 4096 slots"),
        ([{"CPU": each} for each in range(33)], {}, "32 different sizes"),
        ([{"CPU": -1}], {}, "amount of CPU"),
        ([{"GPU": 1.5}], {}, "part of one GPU"),
        ([ONE], {"placement": "STRICT_PACK"}, "'together'"),
    ]:
        with pytest.raises(ValueError, match=message):
            cluster.reserve(slots, **options)
    async with cluster.reserve([ONE]) as slots:
        for options, message in [
            ({"detached": True}, "cannot be detached"),
            ({"resources": FOUR}, "too little for 4 CPU"),
            ({"labels": {"a": "b"}}, "already has its node"),
        ]:
            with pytest.raises(ValueError, match=message):
                await cluster.spawn(Tally, slot=slots[0], **options)
        with pytest.raises(TypeError, match="one of the slots"):
            await cluster.spawn(Tally, slot=slots)
        with pytest.raises(TypeError, match="no option 'slot'"):
            await cluster.deploy(Tally, slot=slots[0])


async def lead_later(slot: runtime.Slot) -> str:
    await trio.sleep(20)
    return await runtime.current_cluster().run(node_after, 0, slot=slot)


@scripted
async def test_a_task_that_waits_for_a_lost_slot_does_not_keep_its_gang_waiting_for_ever(stage, cluster):
    async def replace_the_other_node():
        await trio.sleep(2)
        lose(stage, "kill", "b" if stage.workers("a") else "a")
        await trio.sleep(15)
        stage.simulated.add_node("c", 4)

    async with cluster.reserve([THREE] * 2) as slots, trio.open_nursery() as nursery:
        nursery.start_soon(replace_the_other_node)
        with trio.fail_after(100):
            node = await cluster.run(lead_later, slots[1], slot=slots[0], retries=1)
        assert node == (await reservations(cluster))[0].nodes[1]


@scripted
async def test_a_task_in_a_gang_that_lost_a_node_finishes_if_nothing_waits_for_it(stage, cluster):
    async with cluster.reserve([THREE] * 2) as slots, trio.open_nursery() as nursery:
        nursery.start_soon(partial(cluster.run, node_after, 100, slot=slots[0]))
        await trio.sleep(2)
        lose(stage, "kill", "b" if stage.workers("a") else "a")
        await trio.sleep(90)
        assert await used(cluster) == 3
        await trio.sleep(15)
        assert await used(cluster) == 0
