"""Shared values with a killed owner, a lost node, too little memory, and a real network."""

import json
import os
import resource
import sys
from functools import partial

import pytest

import actors
import runtime
from actors import wire
from runtime.base import _platform
from tests.clusters import eventually, open_rig, sigkill, wait_gone
from tests.runtime.client.sharing import cast
from tests.runtime.client.sharing.cast import Keeper, Owner, files_held_by, ramp
from tests.storms.cluster import open_real_cluster
from tests.storms.hosts import open_namespaces, why_no_namespaces

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory"),
    pytest.mark.usefixtures("no_leaks"),
]

MIB = 1024**2
TOTAL = float(ramp().sum())
A, B, C = ({"resources": {name: 1}} for name in "abc")


async def test_a_value_outlives_its_owner_and_a_node_until_its_last_holder_is_gone(tmp_path):
    in_dev_shm = set(os.listdir("/dev/shm"))
    async with open_rig(tmp_path, {"a": 9}, {"b": 9}, {"c": 9}) as rig, rig.connect() as cluster:
        owner = await cluster.spawn(Owner, 100_000, **A)
        first, second = await cluster.spawn(Keeper, **B), await cluster.spawn(Keeper, **C)
        await owner.pass_to(first)
        _, file = await first.describe()
        waiter = await cluster.spawn(Keeper, **C)
        sigkill(pid := await owner.pid())
        await wait_gone(pid)
        await eventually(lambda: not files_held_by(rig.nodes[0].pid))
        sigkill(rig.nodes[0].pid)
        await first.pass_to(second)
        assert await second.describe() == (TOTAL, file)
        name = await first.name_of_value()
        sigkill(await second.pid())
        await eventually(lambda: not files_held_by(rig.nodes[2].pid))
        sigkill(rig.nodes[1].pid)
        lost = pytest.raises(runtime.SharedValueUnavailable, match=r"it is lost.*Keep the block open")
        with lost, wire.unwrap_actor_errors():
            await waiter.open_name(name)
        assert await waiter.get() is None
    assert not [each for each in set(os.listdir("/dev/shm")) - in_dev_shm if "actors" in each]


async def test_too_little_memory_on_a_node_is_a_clear_error_and_map_sends_copies(tmp_path):
    nodes = {"a": 9, "CPU": 1}, {"b": 9}
    settings = {"worker_memory_limit": 400 * MIB, "shared_memory": False}
    async with open_rig(tmp_path, *nodes, **settings) as rig, rig.connect() as cluster:
        keeper = await cluster.spawn(Keeper, **B)
        async with cluster.share(ramp()) as shared:
            # With shared memory off, a worker copies from its node.
            total, file = await keeper.describe(shared)
            assert (total, file in (None, cast.file_of(shared))) == (TOTAL, False)
            await cluster.run(cast.echo, 1)
            # The kernel then refuses the node's writes, as it does when it has no pages for them.
            for node in rig.nodes:
                resource.prlimit(node.pid, resource.RLIMIT_FSIZE, (500_000, 500_000))
            with pytest.raises(runtime.SharedValueUnavailable, match="too little memory"):
                await cluster.run(cast.total, shared)
        async with cluster.map(partial(cast.describe, ramp()), range(3)) as results:
            assert [each async for each in results] == [(TOTAL, None)] * 3

        async with cluster.share(ramp()) as shared:
            with pytest.raises(runtime.SharedValueUnavailable, match="too little memory"):
                await keeper.keep(shared)
            with pytest.raises(actors.SpawnFailed, match="too little memory"):
                await cluster.spawn(Keeper, shared)
        assert await keeper.get_log() == []


async def test_shared_values_count_towards_the_limit_of_a_node(tmp_path):
    async with open_rig(tmp_path, {}, worker_memory_limit=200 * MIB) as rig, rig.connect() as cluster:
        keeper = await cluster.spawn(Keeper)
        async with cluster.share(ramp(110 * MIB // 8)) as one, cluster.share(ramp(110 * MIB // 8)) as other:
            await keeper.keep(one)
            with pytest.raises(runtime.SharedValueUnavailable, match="worker_memory_limit"):
                await keeper.keep(other)
            with pytest.raises(actors.ActorDied, match="110 MiB of shared values") as raised:
                await keeper.eat(95 * MIB)
            assert isinstance(raised.value.cause, actors.OutOfMemory)


async def test_too_little_memory_in_the_owner_is_a_clear_error_and_map_sends_copies(cluster, monkeypatch):
    monkeypatch.setattr(_platform, "memory_levels", lambda: [(1000 * MIB, 1000 * MIB)])
    with pytest.raises(runtime.SharedValueUnavailable, match="too little memory for its 1 MiB"):
        async with cluster.share(ramp()):
            pass
    async with cluster.map(partial(cast.describe, ramp()), range(3)) as results:
        assert [each async for each in results] == [(TOTAL, None)] * 3


ACROSS_HOSTS = """
import json, os, signal, trio, actors, runtime
from tests.runtime.client.sharing.cast import Keeper, ramp

async def main():
    async with runtime.connect() as cluster:
        by_host = {}
        for _ in range(6):
            keeper = await cluster.spawn(Keeper)
            by_host.setdefault((await keeper.traffic())[0], []).append(keeper)
        before = {host: (await keepers[0].traffic())[1] for host, keepers in by_host.items()}
        async with cluster.share(ramp(2**22)) as shared:
            report = {}
            for host, keepers in by_host.items():
                for keeper in keepers:
                    await keeper.keep(shared)
                report[host] = [await keeper.describe() for keeper in keepers]
            for host, keepers in by_host.items():
                report[host] = [(await keepers[0].traffic())[1] - before[host], report[host]]
            print(json.dumps(report), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    trio.run(main)
"""


@pytest.mark.skipif(not os.environ.get("CI") and bool(why_no_namespaces()), reason=str(why_no_namespaces()))
async def test_it_crosses_a_network_once_for_each_node_and_is_freed_when_its_owner_is_killed(tmp_path):
    (tmp_path / "across.py").write_text(ACROSS_HOSTS)
    with open_namespaces(3) as hosts:
        async with open_real_cluster(hosts, tmp_path) as cluster:
            script = f"PYTHONPATH=. {sys.executable} {tmp_path / 'across.py'}; true"
            report = json.loads(await cluster.run(hosts[-1], "sh", "-c", script))
            agents = [cluster.daemon(host, "node").pid for host in hosts]
            await eventually(lambda: not any(map(files_held_by, agents)), 60)

    size, files = 8 * 2**22, set()
    for host, copies in zip(hosts, (1, 1, 0), strict=True):
        received, described = report[host.address]
        [(total, file)] = set(map(tuple, described))
        assert len(described) > 1
        assert total == ramp(2**22).sum()
        assert round(received / size, 1) == copies
        files.add(file)
    assert len(files - {None}) == 3
