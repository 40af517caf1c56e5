"""Faults that the simulation has found, each as a script that does not depend on a seed's luck."""

from contextlib import AsyncExitStack, suppress
from functools import partial

import pytest
import trio

import actors
from tests.simulation.cast import Parent, Scribe, chore
from tests.simulation.faults import be_a_stranger, crash_actor
from tests.simulation.history import MEMORY, Crash, Ran, Started, TornDown, read
from tests.simulation.scenario import simulate


@pytest.fixture
def play(tmp_path):
    """Run `script(cluster, connection)` as a client of a cluster of one node."""

    def play(script):
        async def run(cluster):
            async def main(process):
                async with cluster.connect(process) as connection:
                    await script(cluster, connection)

            cluster.add_node("node0", 4, GPU=1)
            with trio.fail_after(30):
                await cluster.world.start("client0", main).wait()

        crashes = [event.what for event in simulate(0, run, tmp_path) if isinstance(event, Crash)]
        assert not crashes, crashes[0]

    return play


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await trio.sleep(0.001)


def test_a_worker_outwaits_an_agent_that_is_paused_as_it_starts(play):
    async def script(cluster, connection):
        async def pause_the_agent():
            await until(cluster.world.workers)
            # The head too, or it would declare the node dead.
            for process in (paused := [cluster.nodes["node0"], cluster.head]):
                process.pause()
            await trio.sleep(cluster.settings.head_timeout + cluster.settings.heartbeat_interval)
            for process in paused:
                process.resume()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(pause_the_agent)
            with suppress(actors.ActorUnreachable):
                await connection.spawn(Scribe, MEMORY, "scribe", 0)

    play(script)


def test_a_cancelled_get_or_create_spares_an_actor_that_another_caller_has(play):
    async def script(cluster, connection):
        options = {"name": "shared", "detached": True, "get_existing": True}
        shared = []

        async def get(process):
            async with cluster.connect(process) as other:
                ref = await other.spawn(Scribe, MEMORY, "shared", 0, **options)
                shared.append((await actors.info(ref)).id)

        async with actors.open_background() as nursery:
            nursery.start_soon(partial(connection.spawn, Scribe, MEMORY, "shared", 0, **options))
            await until(cluster.world.workers)
            cluster.world.links.delays[frozenset(("client0", "head"))] = 0.3
            await cluster.world.start("client1", get).wait()
        await trio.sleep(1)
        assert [(await actors.info(await connection.lookup(Scribe, "shared"))).id] == shared

    play(script)


def test_a_task_whose_retry_never_starts_may_still_have_run(play):
    async def script(cluster, connection):
        async def kill_it_and_the_head():
            await until(lambda: any(isinstance(event, Ran) for event in read(MEMORY)))
            cluster.head.kill()
            cluster.world.workers()[0].kill()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(kill_it_and_the_head)
            with pytest.raises(actors.ActorUnreachable) as caught:
                await connection.run(chore, MEMORY, "op", 1, retries=1)
        assert caught.value.may_have_run

    play(script)


@pytest.mark.parametrize("crashed", ["Store", "Scheduler", "Directory"])
def test_a_head_whose_tree_restarts_gives_away_no_gpu_and_no_name(play, crashed):
    async def script(cluster, connection):
        await connection.spawn(Scribe, MEMORY, "holder", 0, resources={"GPU": 1})
        await connection.deploy(Scribe, MEMORY, "model", 0, name="model")

        async def covet_the_name():
            while True:
                with pytest.raises((actors.NameTaken, actors.ActorUnreachable)):
                    await connection.spawn(Scribe, MEMORY, "usurper", 0, name="model")

        async def covet_the_gpu():
            while True:
                with suppress(actors.ActorUnreachable):
                    await connection.run(chore, MEMORY, "op", 0, resources={"GPU": 1}, wait_for_node=True)

        async with actors.open_background() as nursery:
            nursery.start_soon(covet_the_name)
            nursery.start_soon(covet_the_gpu)
            await trio.sleep(0.1)
            cluster.disk_seconds = 0.3
            crash_actor(cluster.head, crashed)
            await trio.sleep(4)
            cluster.disk_seconds = 0
            await trio.sleep(1)
        status = await connection.status()
        assert [each.state for each in (*status.deployments, *status.nodes)] == ["ready", "alive"]
        assert not any(isinstance(event, Ran) for event in read(MEMORY))

    play(script)


def test_an_agent_that_crashes_while_the_head_is_down_starts_no_incarnation_twice(play):
    async def script(cluster, connection):
        ref = await connection.spawn(Scribe, MEMORY, "scribe", 0, restart="permanent")
        cluster.head.kill()
        crash_actor(cluster.nodes["node0"], "Agent")
        await trio.sleep(0.5)
        cluster.start_head()
        await until(lambda: cluster.world.workers())
        await ref.read("op", 0)
        assert [each.worker[-2:] for each in read(MEMORY) if isinstance(each, Started)] == [".1", ".2"]

    play(script)


@pytest.mark.parametrize(("greeting", "after"), [(b"", 0), (b"SSH-2.0\r\n", 0), (None, 0.2)])
def test_a_dead_client_loses_its_lease_though_another_program_takes_its_port(play, greeting, after):
    async def script(cluster, connection):
        async def own_an_actor(process):
            async with cluster.connect(process) as other:
                await other.spawn(Scribe, MEMORY, "scribe", 0)
                spawned.set()
                await trio.sleep_forever()

        world, spawned = cluster.world, trio.Event()
        client = world.start("client1", own_an_actor)
        await spawned.wait()
        await trio.sleep(1)
        [port] = [port for host, port in world.links.listeners if host == client.name]
        client.kill()
        await trio.sleep(after)
        world.start(client.name, partial(be_a_stranger, port, greeting))
        await trio.sleep(2 * cluster.settings.lease_timeout)
        assert world.workers() == []

    play(script)


@pytest.mark.parametrize("block", ["pool", "reservation", "supervisor"])
def test_a_block_that_ends_in_a_long_outage_of_the_head_still_runs_its_teardowns(play, block):
    async def script(cluster, connection):
        scribe = Scribe, MEMORY, "scribe", 0
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            if block == "pool":
                await enter(connection.open_pool(*scribe, drain_timeout=0.5))
            elif block == "reservation":
                [slot] = await enter(connection.reserve([{"CPU": 1}]))
                await connection.spawn(*scribe, slot=slot)
            else:
                await (await enter(connection.open_supervisor())).spawn(*scribe)
            cluster.head.kill()
        cluster.start_head()
        await until(lambda: not cluster.world.workers())
        assert any(isinstance(event, TornDown) for event in read(MEMORY))

    play(script)


def test_a_node_with_an_ingress_takes_work_again_at_once_after_its_agent_crashes(play):
    async def script(cluster, connection):
        cluster.has_ingresses = True
        cluster.add_node("node1", 1, port=1)
        options = {"resources": {"port": 1}, "wait_for_node": True}
        await connection.run(chore, MEMORY, "op", 0, **options)
        crash_actor(cluster.nodes["node1"], "Agent")
        with trio.fail_after(cluster.settings.restart_timeout / 2):
            await connection.spawn(Scribe, MEMORY, "scribe", 0, **options)

    play(script)


def test_the_child_of_an_actor_whose_node_drains_runs_its_teardown(play):
    async def script(cluster, connection):
        cluster.add_node("node1", 1, port=1, GPU=1)
        parent = await connection.spawn(
            Parent, MEMORY, "parent", 1, resources={"port": 1, "CPU": 1}, wait_for_node=True
        )
        child = await (await parent.child()).read("op", 0)
        assert [each.machine for each in cluster.world.workers() if each.worker == child] == ["node0"]
        cluster.stop_requests["node1"].set()
        await until(lambda: not cluster.world.workers())
        assert TornDown(child) in read(MEMORY)

    play(script)


def test_the_next_head_does_not_restart_an_actor_that_was_killed_with_its_owner(play):
    async def script(cluster, connection):
        async def own(process):
            async with cluster.connect(process) as theirs:
                await theirs.spawn(Scribe, MEMORY, "scribe", 0, restart="permanent")
                has_spawned.set()
                await trio.sleep_forever()

        has_spawned = trio.Event()
        owner = cluster.world.start("client1", own)
        await has_spawned.wait()
        [worker] = cluster.world.workers()
        worker.on_exit.append(cluster.head.kill)
        owner.kill()
        await cluster.head.wait()
        cluster.start_head()
        await trio.sleep(cluster.settings.lease_timeout)
        assert sum(isinstance(event, Started) for event in read(MEMORY)) == 1

    play(script)
