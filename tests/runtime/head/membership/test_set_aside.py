"""Nodes that cannot start workers, and replicas that spread again."""

import errno
import os
import resource
import tempfile
from collections import Counter
from contextlib import asynccontextmanager, contextmanager

import pytest
import trio

import actors
import runtime
from runtime.cli._status import describe_status
from runtime.client.session._session import current_session
from runtime.services._observing import EventLogService
from runtime.testing import open_simulated_cluster
from runtime.testing._machines import Launcher, current_process
from tests.clusters import open_rig


def this_node() -> str:
    return current_session().endpoint.address.node


async def machine() -> str:
    return current_process.get().machine


class Worker(actors.Actor, concurrency=100):
    async def machine(self, seconds: float = 0) -> str:
        await trio.sleep(seconds)
        return await machine()

    async def node(self) -> str:
        return this_node()


@pytest.fixture
def sick(monkeypatch):
    """`with sick(*machines)` makes those simulated machines fail their starts."""
    ways, launch = {}, Launcher.launch

    async def launch_or_fail(self, *args, **kwargs):
        if (way := ways.get(self._agent.machine)) == "cannot fork":
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        process = await launch(self, *args, **kwargs)
        if way == "exits":
            process.exit(1)
        return process

    @contextmanager
    def sicken(*machines, way="cannot fork"):
        ways.update(dict.fromkeys(machines, way))
        yield
        ways.clear()

    monkeypatch.setattr(Launcher, "launch", launch_or_fail)
    return sicken


async def reasons(cluster):
    return [node.set_aside for node in (await cluster.status()).nodes if node.set_aside]


async def events(cluster, words):
    session = cluster._session
    found = await EventLogService.at(session.endpoint, session.head).read(0, False)
    return [each.text for each in found if words in each.text]


async def spread(cluster):
    [deployment] = (await cluster.status()).deployments
    return sorted(Counter(each.node for each in deployment.replicas).values())


@pytest.mark.parametrize("way", ["cannot fork", "exits"])
async def test_actors_go_elsewhere_at_no_cost_until_the_node_is_taken_back(autojump_clock, sick, way):
    async with open_simulated_cluster(nodes=2) as cluster:
        with sick("node1", way=way):
            refs = [await cluster.spawn(Worker) for _ in range(4)]
            assert [await each.machine() for each in refs] == ["node0"] * 4
            assert [(await actors.info(each)).incarnation for each in refs] == [1] * 4
            await trio.sleep(2)
            [reason] = await reasons(cluster)
            assert ("Cannot allocate memory" if way == "cannot fork" else "code 1") in reason
            assert f"set aside, because {reason}" in "\n".join(describe_status(await cluster.status()))
        await trio.sleep(5)
        assert await (await cluster.spawn(Worker)).machine() == "node1"
        assert not await reasons(cluster)
        aside, back = await events(cluster, "start workers")
        assert aside.endswith(f"is set aside, because {reason}") and back.endswith("is taken back")
        assert not await events(cluster, "died")


@pytest.mark.parametrize("work", ["task", "deployment", "restart", "slots", "task in a slot"])
async def test_no_work_pays_for_any_number_of_such_nodes(autojump_clock, sick, work):
    async with open_simulated_cluster(nodes=6) as cluster:
        ref = await cluster.spawn(Worker, restart="permanent", max_restarts=1) if work == "restart" else None
        with sick(*cluster.nodes[:-1]):
            if work == "task":
                assert await cluster.run(machine) == "node5"
            elif work == "deployment":
                assert await (await cluster.deploy(Worker, replicas=2)).machine() == "node5"
            elif work == "restart":
                await actors.kill(ref)
                assert (await ref.machine(), (await actors.info(ref)).incarnation) == ("node5", 2)
            else:
                async with cluster.reserve([{"CPU": 1}] * 2, placement="spread") as slots:
                    for slot in slots:
                        if work == "slots":
                            assert await (await cluster.spawn(Worker, slot=slot)).machine() == "node5"
                        else:
                            assert await cluster.run(machine, slot=slot) == "node5"


async def test_with_no_other_node_new_work_fails_with_the_reason_and_a_restart_waits(autojump_clock, sick):
    async with open_simulated_cluster(nodes=1) as cluster:
        ref = await cluster.spawn(Worker, restart="permanent", max_restarts=1)
        with sick("node0"):
            await actors.kill(ref)
            for start, work in [(cluster.spawn, Worker), (cluster.run, machine), (cluster.deploy, Worker)]:
                with trio.fail_after(3), pytest.raises(actors.SpawnFailed, match=r"set aside, .* allocate"):
                    await start(work)
            await trio.sleep(5)
        assert (await ref.machine(), (await actors.info(ref)).incarnation) == ("node0", 2)


@pytest.mark.parametrize("error", [RuntimeError("can't start new thread"), LookupError("unforeseen")])
async def test_a_probe_that_cannot_finish_counts_as_failed(autojump_clock, sick, monkeypatch, error):
    def fail(*args, **kwargs):
        raise error

    async with open_simulated_cluster(nodes=2) as cluster:
        with sick("node1"):
            refs = [await cluster.spawn(Worker) for _ in range(2)]
        with monkeypatch.context() as patch:
            patch.setattr(tempfile, "TemporaryFile", fail)
            await trio.sleep(5)
            [reason] = await reasons(cluster)
            assert str(error) in reason
        await trio.sleep(20)
        assert not await reasons(cluster)
        assert [await each.machine() for each in refs] == ["node0"] * 2


class Raises(actors.Actor):
    def __init__(self):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")


class Exits(actors.Actor):
    @asynccontextmanager
    async def lifespan(self):
        current_process.get().exit(1)
        await trio.sleep_forever()
        yield


async def test_a_users_failing_start_is_not_held_against_the_node(autojump_clock):
    async with open_simulated_cluster(nodes=2) as cluster:
        for cls in [Raises, Exits] * 3:
            with pytest.raises(actors.SpawnFailed):
                await cluster.spawn(cls)
        assert not await events(cluster, "set aside")


@pytest.mark.parametrize("trouble", ["lost", "set aside"])
async def test_replicas_spread_again_and_lose_no_request(autojump_clock, sick, trouble):
    async def keep_calling():
        while True:
            await handle.machine(0.5)

    async with open_simulated_cluster(nodes=2) as cluster, actors.open_background() as nursery:
        with sick(*["node1"][: trouble == "set aside"]):
            handle = await cluster.deploy(Worker, replicas=4, drain_timeout=1)
            if trouble == "lost":
                cluster.kill("node1")
            await trio.sleep(4)
            assert await spread(cluster) == [4]
        nursery.start_soon(keep_calling)
        if trouble == "lost":
            cluster.restart("node1")
        async with trio.open_nursery() as long_calls:
            for key in range(16):
                long_calls.start_soon(runtime.with_key(handle, str(key)).machine, 25)
        await trio.sleep(5)
        assert await spread(cluster) == [2, 2]
        assert len(await events(cluster, "is moving")) == 2


class Fussy(Worker):
    def __init__(self):
        if current_process.get().machine in Fussy.refused:
            raise RuntimeError("no model here")


async def test_a_replica_stays_if_its_successor_fails(autojump_clock):
    Fussy.refused = set()
    async with open_simulated_cluster(nodes=2) as cluster:
        await cluster.deploy(Fussy, replicas=2)
        cluster.kill("node1")
        await trio.sleep(6)
        [before] = (await cluster.status()).deployments
        Fussy.refused = {"node1"}
        cluster.restart("node1")
        await trio.sleep(10)
        [after] = (await cluster.status()).deployments
        assert (after.state, after.replicas) == ("ready", before.replicas)
        assert len(await events(cluster, "is moving")) == 1


async def test_a_real_node_is_set_aside_and_taken_back(tmp_path, no_leaks):
    async with open_rig(tmp_path, {"CPU": 2}, {"CPU": 2}) as rig, rig.connect() as cluster:
        for env in {"PYTHONHASHSEED": "no number"}, {"PYTHONHOME": "/nowhere"}:
            with pytest.raises(actors.SpawnFailed):
                await cluster.spawn(Worker, env=runtime.Env(env_vars=env))
        assert not await events(cluster, "set aside")

        well, ill = (await cluster.status()).nodes
        limits = resource.prlimit(ill.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        handle = await cluster.deploy(Worker, replicas=2)
        assert await spread(cluster) == [2]
        assert await cluster.run(this_node) == await (await cluster.spawn(Worker)).node() == well.id
        [reason] = await reasons(cluster)
        assert os.strerror(errno.EFBIG) in reason

        resource.prlimit(ill.pid, resource.RLIMIT_FSIZE, limits)
        while await spread(cluster) != [1, 1]:
            await handle.node()
            await trio.sleep(0.1)
        assert not await reasons(cluster)
