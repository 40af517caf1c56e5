"""Stalled workers, and clients, agents and heads that die."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import trio

import actors
from tests.clusters import eventually, is_alive, open_rig, sigkill, wait_gone
from tests.runtime.cast import Counter, Diarist, events, pids, used

pytestmark = pytest.mark.usefixtures("no_leaks")

# Short, but long enough that a busy machine does not trip them.
QUICK_LINKS = {"heartbeat_interval": 0.25, "silence_timeout": 1, "unreachable_timeout": 4, "node_timeout": 4}


async def test_a_deadline_holds_against_a_worker_frozen_before_first_contact(cluster, shared_cluster):
    pid = await (await cluster.spawn(Counter, name="frozen")).pid()
    async with shared_cluster.connect() as stranger:
        os.kill(pid, signal.SIGSTOP)
        try:
            # The outer deadline would be missed only if the inner one were held up by a wait.
            with trio.fail_after(2), trio.move_on_after(0.2) as deadline:
                counter = await stranger.lookup(Counter, "frozen")
                await counter.add()
        finally:
            os.kill(pid, signal.SIGCONT)
        assert deadline.cancelled_caught


async def test_a_handler_that_holds_the_gil_is_stalled_and_not_dead(tmp_path):
    async with open_rig(tmp_path / "home", {"CPU": 1}, **QUICK_LINKS) as rig, rig.connect() as cluster:
        counter = await cluster.spawn(Counter)
        assert await counter.hold_gil(7, tmp_path / "flag") == "done"
        assert (await actors.info(counter)).incarnation == 1
        assert [node.state for node in (await cluster.status()).nodes] == ["alive"]


@pytest.mark.parametrize("method", ["block_for_ever", "hold_gil"])
async def test_a_cancelled_handler_that_runs_on_gets_its_stack_logged_and_its_worker_replaced(
    tmp_path, capfd, method
):
    flag = tmp_path / "flag"
    async with (
        open_rig(tmp_path / "home", {"CPU": 1}, stall_timeout=1, **QUICK_LINKS) as rig,
        rig.connect() as cluster,
    ):
        counter = await cluster.spawn(Counter, restart="permanent")
        async with actors.open_background() as nursery:
            nursery.start_soon(getattr(counter, method), *([600] if method == "hold_gil" else []), flag)
            await eventually(flag.exists)
        assert isinstance(await actors.wait_dead(counter, 1), actors.Stalled)
        assert await counter.add() == 1
    assert f"in {method}" in capfd.readouterr().err


async def test_a_worker_that_never_becomes_ready(tmp_path):
    async with open_rig(tmp_path / "home", {"CPU": 1}, start_timeout=4) as rig, rig.connect() as cluster:
        with pytest.raises(actors.SpawnFailed, match="(?s)not ready within 4 s.*my last words"):
            await cluster.spawn(Diarist, tmp_path / "diary", "a", "never", resources={"CPU": 1})
        assert not any(map(is_alive, pids(tmp_path / "diary")))
        assert await used(cluster) == 0


CLIENT = """
import sys, pathlib, trio, runtime
from tests.runtime.cast import Counter

async def main():
    async with runtime.connect() as cluster, cluster.open_pool(Counter) as pool:
        counter = await cluster.spawn(Counter)
        print(await counter.pid(), await counter.start_subprocess(), await pool.pid(), flush=True)
        await counter.hold_gil(600, pathlib.Path(sys.argv[1]))

trio.run(main)
"""


async def test_a_killed_client_takes_its_actors_along_though_they_hold_the_gil(shared_cluster, tmp_path):
    environment = {**os.environ, "RUNTIME_HOME": str(shared_cluster.home.path)}
    command = [sys.executable, "-c", CLIENT, tmp_path / "flag"]
    root = Path(__file__).parents[3]
    client = await trio.lowlevel.open_process(command, stdout=subprocess.PIPE, env=environment, cwd=root)
    async with client.stdout:
        try:
            await eventually((tmp_path / "flag").exists)
            owned = [int(pid) for pid in (await client.stdout.receive_some()).split()]
            assert len(owned) == 3
        finally:
            client.kill()
            await client.wait()
    await wait_gone(*owned)


async def test_a_killed_agent_takes_its_workers_along_and_they_restart_elsewhere(tmp_path):
    async with open_rig(tmp_path / "home", {"CPU": 1}) as rig, rig.connect() as cluster:
        async with cluster.open_supervisor(max_restarts=0) as supervisor:
            counter = await supervisor.spawn(Counter)
            before = await actors.info(counter)
            owned = [before.pid, await counter.start_subprocess()]
            await rig.add_node({"CPU": 1})

            async def kill_agent():
                await eventually((tmp_path / "flag").exists)
                rig.nodes[0].kill()

            async with actors.open_background() as nursery:
                nursery.start_soon(kill_agent)
                with pytest.raises(actors.ActorDied) as caught:
                    await counter.hold_gil(600, tmp_path / "flag")
            assert (caught.value.cause, caught.value.may_have_run) == (actors.NodeLost(before.node), True)
            await wait_gone(*owned)
            # A budget of no restarts is not charged for a node.
            assert await counter.add() == 1
            assert (await actors.info(counter)).node != before.node
        assert [node.state for node in (await cluster.status()).nodes] == ["alive", "dead"]


async def test_a_draining_node_stops_its_actors_gracefully_and_they_go_on_elsewhere(tmp_path):
    diary = tmp_path / "diary"
    async with open_rig(tmp_path / "home", {"CPU": 1}) as rig, rig.connect() as cluster:
        diarist = await cluster.spawn(Diarist, diary, "a", restart="transient", max_restarts=0)
        await rig.add_node({"CPU": 1})
        rig.nodes[0].terminate()
        assert isinstance(await actors.wait_dead(diarist, 1), actors.NodeLost)
        assert (await actors.info(diarist)).incarnation == 2
        assert events(diary) == ["a starting", "a stopped", "a starting"]
        assert await rig.nodes[0].wait() == 0


async def test_a_node_that_was_declared_dead_ends_its_old_workers_and_joins_afresh(tmp_path):
    async with open_rig(tmp_path / "home", {"CPU": 1}, **QUICK_LINKS) as rig, rig.connect() as cluster:
        counter = await cluster.spawn(Counter, restart="permanent")
        before = await actors.info(counter)
        rig.nodes[0].send_signal(signal.SIGSTOP)
        try:
            assert await actors.wait_dead(counter) == actors.NodeLost(before.node)
        finally:
            rig.nodes[0].send_signal(signal.SIGCONT)
        assert (await actors.info(counter)).node != before.node
        await wait_gone(before.pid)


async def test_the_head_comes_back_from_its_store_and_adopts_what_is_running(tmp_path):
    async with open_rig(tmp_path / "home", {"CPU": 4}) as rig, rig.connect() as cluster:
        async with cluster.open_supervisor() as supervisor:
            supervised = await supervisor.spawn(Counter, resources={"CPU": 1})
            named = await cluster.spawn(
                Counter, name="n", detached=True, restart="permanent", resources={"CPU": 1}
            )
            unlucky = await cluster.spawn(Counter, restart="permanent")
            model = await cluster.deploy(Counter, name="model", resources={"CPU": 1})
            refs = [supervised, named, model]
            before = [await ref.pid() for ref in refs]

            await rig.kill_head()
            assert [await ref.add() for ref in refs] == [1, 1, 1]
            sigkill(await unlucky.pid())
            await rig.start_head()

            assert await unlucky.add() == 1
            assert await (await cluster.lookup(Counter, "n")).add() == 2
            assert await (await cluster.lookup(Counter, "model")).add() == 2
            assert [await ref.pid() for ref in refs] == before
            assert await used(cluster) == 3
            for ref in supervised, named:
                assert await actors.kill(ref) == actors.Killed()
                assert (await actors.info(ref)).incarnation == 2
        await cluster.undeploy("model")
        await actors.stop(named)
        assert await used(cluster) == 0


async def test_workers_outlive_an_idle_spell(cluster):
    counter = await cluster.spawn(Counter)
    pid = await counter.pid()
    await trio.sleep(15)  # Trio's idle threads exit after ten seconds, and must take no process with them.
    assert await counter.pid() == pid


async def test_descriptors_and_tables_level_off_over_cycles_of_spawn_call_cancel_and_kill(tmp_path):
    async def cycle(times):
        for _ in range(times):
            counter = await cluster.spawn(Counter)
            with trio.move_on_after(0.005):
                await counter.wait_for_ever(tmp_path / "flag")
            await counter.add()
            await actors.kill(counter)

    def sizes():
        processes = [psutil.Process(pid) for pid in (os.getpid(), rig.head.pid, rig.nodes[0].pid)]
        tasks = trio.lowlevel.current_statistics().tasks_living
        return [*(each.num_fds() for each in processes), tasks, len(cluster._session.endpoint._reconnectors)]

    async with open_rig(tmp_path / "home", {"CPU": 1}) as rig, rig.connect() as cluster:
        await cycle(5)
        before = sizes()
        await cycle(40)
        await eventually(lambda: all(now <= then for now, then in zip(sizes(), before, strict=True)))
        assert not await cluster._session.directory.overview()
