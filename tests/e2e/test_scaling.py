import json
import os
import re
import time

import pytest
import trio

import runtime
from runtime.base._home import Home
from tests.clusters import eventually, is_alive, sigkill, wait_gone
from tests.e2e.shell import FREE_PORTS, live_nodes, wait_until
from tests.runtime.cast import Counter

CONFIG = """
[provider]
type = "local"

[autoscaler]
idle_timeout = {idle}

[node_types.small]
resources = {{ CPU = 1, memory = "2GiB" }}
labels = {{ zone = "a" }}
min = {least}
max = 3
"""

SPAWN = """
import sys
import trio
import runtime
from app import Hidden

async def main():
    async with runtime.connect() as cluster, trio.open_nursery() as nursery:
        try:
            await cluster.spawn(Hidden, resources={"gpu": 1})
        except runtime.Infeasible as error:
            print(error, flush=True)
        for _ in range(int(sys.argv[1])):
            nursery.start_soon(lambda: cluster.spawn(Hidden, resources={"CPU": 1}))

if __name__ == "__main__":
    trio.run(main)
"""


def launched_pids(status):
    return {each["pid"] for each in live_nodes(status) if "runtime/instance" in each["labels"]}


def test_a_laptop_tells_waiting_from_impossible(shell):
    (shell.folder / "spawn.py").write_text(SPAWN)
    shell.start("--cpus", "1")
    job = shell.python("spawn.py", "2")
    wait_until(lambda: "Tip: `runtime status`" in job.errors)
    assert re.search(r"no node can hold 1 gpu: the nearest, node .* did you mean 'GPU'\?", job.output)
    assert re.match(r"\[autoscaler\] Warning: work that needs 1 CPU waits: .* held by Hidden", job.errors)
    text = shell.runtime("status").succeeds()
    assert re.search(r"^In use +1/1 CPU, 0/[\d.]+ GiB memory", text, re.MULTILINE)
    assert re.search(r"alive .* runs Hidden", text)
    assert re.search(r"^1 CPU +1 +busy +what it needs is held by Hidden", text, re.MULTILINE)


def test_from_zero_nodes_to_three_and_back(shell):
    (shell.folder / "spawn.py").write_text(SPAWN)
    (shell.folder / "cluster.toml").write_text(CONFIG.format(idle=0.5, least=0))
    shell.start("--cpus", "0", "--config", "cluster.toml")
    watch = shell.runtime("status", "--watch", "--json")
    watch.wait_for("\n")
    job = shell.python("spawn.py", "4")
    wait_until(lambda: "Warning" in job.errors)
    assert "the nearest, node type 'small'" in job.output
    assert re.match(
        r"\[autoscaler\] Launching \d nodes? of type 'small' for work that needs 1 CPU", job.errors
    )
    assert "Added" in job.errors
    assert "node type 'small' is at its max of 3" in job.errors.splitlines()[-1]
    text = shell.runtime("status").succeeds()
    assert len(re.findall(r"alive .* 1/1 CPU, 0/2 GiB memory +small +zone=a +runs Hidden", text)) == 3
    assert re.search(r"^1 CPU +1 +capped", text, re.MULTILINE)

    def latest():
        return json.loads(watch.output.split("\n")[-2])

    pids = launched_pids(latest())
    assert len(pids) == 3
    job.ctrl_c()
    wait_until(lambda: not any(map(is_alive, pids)) and len(live_nodes(latest())) == 1)
    assert latest()["failed_nodes"] == latest()["pending_nodes"] == latest()["demands"] == []
    watch.ctrl_c()
    watch.succeeds()


def test_nodes_outlive_a_head_crash_are_replaced_and_end_with_stop(shell):
    (shell.folder / "cluster.toml").write_text(CONFIG.format(idle=60, least=1))
    shell.start("--cpus", "0", "--config", "cluster.toml")
    [first] = wait_until(lambda: launched_pids(shell.status()))
    sigkill(head := shell.status()["head"]["pid"])
    wait_until(lambda: not is_alive(head))
    shell.start("--cpus", "0", "--config", "cluster.toml")
    assert wait_until(lambda: launched_pids(shell.status())) == {first}

    sigkill(first)
    [second] = wait_until(lambda: launched_pids(shell.status()) - {first})
    assert re.search(
        r"^FAILED NODE.*\nsmall-\w+ +small +\d+ s ago", shell.runtime("status").succeeds(), re.MULTILINE
    )
    shell.runtime("stop").succeeds()
    assert not is_alive(second)
    assert (shell.home / "logs/head.log").read_text().count("launching instance") == 2


def test_in_the_foreground_sigterm_leaves_the_launched_nodes_and_ctrl_c_ends_them(shell):
    (shell.folder / "cluster.toml").write_text(CONFIG.format(idle=60, least=1))
    start = "start", *FREE_PORTS, "--cpus", "0", "--config", "cluster.toml", "--block"
    (job := shell.runtime(*start)).wait_for("Started")
    [launched] = wait_until(lambda: launched_pids(shell.status()))
    job.process.terminate()
    job.succeeds()
    assert [each.pid for each in Home(shell.home).running()] == [launched]

    (job := shell.runtime(*start)).wait_for("Started")
    assert wait_until(lambda: launched_pids(shell.status())) == {launched}
    job.ctrl_c()
    job.succeeds()
    assert not is_alive(launched)


def test_a_bad_file_starts_nothing(shell):
    (shell.folder / "cluster.toml").write_text(CONFIG.format(idle=60, least=4))
    line = shell.runtime("start", *FREE_PORTS, "--config", "cluster.toml").fails()
    assert "cluster.toml: [node_types.small] min (4) is above max (3); lower min or raise max." in line
    assert not shell.home.exists()


async def test_a_private_cluster_grows_for_requests_and_replicas_and_leaves_nothing(no_leaks, tmp_path):
    (config := tmp_path / "cluster.toml").write_text(CONFIG.format(idle=60, least=0))
    async with runtime.open_cluster(cpus=0, config=config) as cluster:

        async def grown():
            return [
                each for each in (await cluster.status()).nodes if each.note == "kept for requested capacity"
            ]

        with pytest.raises(runtime.Infeasible, match="no label zone=b"):
            async with cluster.request_capacity({"CPU": 1}, labels={"zone": "b"}):
                pass
        async with cluster.request_capacity({"CPU": 1}):
            await eventually(grown)
        began = time.monotonic()
        with pytest.raises(runtime.Infeasible, match="has only 1 CPU"):
            await cluster.run(os.getpid, resources={"CPU": 2})
        assert time.monotonic() - began < 2
        await cluster.deploy(Counter, replicas=2, resources={"CPU": 1})
        status = await cluster.status()
        assert status.used["CPU"] == status.resources["CPU"] == 2
    assert not any(is_alive(each.pid) for each in status.nodes)


async def test_a_private_cluster_whose_head_crashed_leaves_no_node(no_leaks, tmp_path):
    (config := tmp_path / "cluster.toml").write_text(CONFIG.format(idle=60, least=1))
    with trio.CancelScope() as scope:
        async with runtime.open_cluster(cpus=0, config=config) as cluster:

            async def grown():
                found = await cluster.status()
                return len(found.nodes) == 2 and found

            status = await eventually(grown)
            sigkill(status.head.pid)
            scope.cancel()
    await wait_gone(*(each.pid for each in status.nodes))
