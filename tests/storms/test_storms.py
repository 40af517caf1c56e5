"""The simulation's checker, over real processes and a real network."""

import json
import os
import subprocess
import sys

import pytest

from tests.simulation.checker import check
from tests.simulation.history import Fault, Ran, Started
from tests.storms.cluster import open_real_cluster
from tests.storms.hosts import loopback_hosts, open_namespaces, why_no_namespaces
from tests.storms.levels import Gauge
from tests.storms.storm import audit, weather

pytestmark = [pytest.mark.usefixtures("no_leaks"), pytest.mark.timeout(400)]

needs_namespaces = pytest.mark.skipif(
    bool(why_no_namespaces()) and not os.environ.get("CI"), reason=str(why_no_namespaces())
)

TOUR = """
import json, os, trio, actors, runtime

class Guide(actors.Actor):
    async def describe(self, others: list["Guide"]) -> list[tuple[str, int]]:
        here = __file__, os.stat("/proc/self/ns/net").st_ino
        return [here, *(await others[0].describe(others[1:]) if others else [])]

async def main():
    async with runtime.connect() as cluster:
        first, *rest = [await cluster.spawn(Guide, resources={"CPU": 1}) for _ in range(3)]
        print(json.dumps(await first.describe(rest)))

if __name__ == "__main__":
    trio.run(main)
"""


async def assert_promises_hold(cluster, kinds):
    await weather(cluster, 1, kinds)
    history = await audit(cluster)
    assert check(history) == []
    assert cluster.count_in_head_log("it has been silent") >= 1
    first_fault = next(index for index, event in enumerate(history) if isinstance(event, Fault))
    assert {Started, Ran} <= {type(event) for event in history[first_fault:]}


async def test_the_promises_hold_under_sigkill_and_sigstop(tmp_path):
    async with open_real_cluster(loopback_hosts(2), tmp_path) as cluster:
        kinds = "kill_worker", "pause_worker", "pause_node_until_lost", "kill_node", "pause_head", "kill_head"
        await assert_promises_hold(cluster, kinds)


@needs_namespaces
async def test_three_hosts_join_ship_code_and_keep_the_promises_across_partitions(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "tour.py").write_text(TOUR)
    with open_namespaces(3) as hosts:
        async with open_real_cluster(hosts, tmp_path) as cluster:
            tour = json.loads(await cluster.run(hosts[2], sys.executable, "tour.py", cwd=project))
            # One call went through all three networks, and each ran the copy in its own state folder.
            assert {(file.rpartition("/code/")[0], network) for file, network in tour} == {
                (str(cluster.homes[host].path), os.stat(f"/run/netns/{host.namespace}").st_ino)
                for host in hosts
            }
            await assert_promises_hold(cluster, ("partition", "cut_from_head_until_lost"))
    assert not any(os.path.exists(f"/run/netns/{host.namespace}") for host in hosts)


@pytest.mark.parametrize(
    ("step", "grows"), [("None", False), ("b'x' * 2**22", True), ("[os.dup(0) for _ in range(5)]", True)]
)
def test_the_soak_tells_a_leak_from_none(step, grows):
    program = f"import os, sys\nkept = []\nfor _ in sys.stdin: kept.append({step}); print(flush=True)"
    gauge = Gauge()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-S", "-c", program], **pipes) as process:
        for _ in range(8):
            process.stdin.write(b"\n")
            process.stdout.readline()
            gauge.sample({"program": process.pid})
    assert [level.grows for level in gauge.levels()] == [grows]
