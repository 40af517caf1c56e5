"""The simulation's checker, over real processes and a real network."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext

import pytest

from tests.simulation.checker import check
from tests.simulation.history import Fault, Ran, Saw, Started, Stored
from tests.storms.cluster import open_real_cluster
from tests.storms.hosts import loopback_hosts, open_namespaces, why_no_namespaces
from tests.storms.levels import Gauge
from tests.storms.storm import audit, weather

pytestmark = [pytest.mark.usefixtures("no_leaks"), pytest.mark.timeout(400)]

PARTITIONS = "partition", "cut_from_head_until_lost"
# The daemons are killed last, so that a wait for a node's loss cannot be ended by an earlier one's.
SIGNALS = (
    *("kill_worker", "kill_owner", "pause_worker", "kill_store"),
    *("pause_node_until_lost", "pause_head", "kill_node", "kill_head"),
)

TOUR = """
import json, os, trio, actors, runtime

class Guide(actors.Actor):
    async def describe(self, others: list["Guide"]) -> list[tuple[str, int]]:
        here = __file__, os.stat("/proc/self/ns/net").st_ino
        return [here, *(await others[0].describe(others[1:]) if others else [])]

async def tour():
    async with runtime.connect() as cluster:
        needs = {"resources": {"CPU": 1}, "wait_for_node": True}
        first, *rest = [await cluster.spawn(Guide, **needs) for _ in range(3)]
        return json.dumps(await first.describe(rest))

async def main():
    # A busy machine can cost the cluster a node, under limits as short as a storm's.
    for _ in range(3):
        try:
            return print(await tour())
        except actors.ActorError as error:
            if "was lost" not in str(error):
                raise
    raise SystemExit("nodes keep being lost")

if __name__ == "__main__":
    trio.run(main)
"""


async def assert_a_call_crosses_every_host(cluster):
    """Each runs the copy of the code that was shipped to its own state folder."""
    (project := cluster.folder / "project").mkdir()
    (project / "tour.py").write_text(TOUR)
    # Only the client sees its files there, as on another machine. A node that has them uses the originals.
    (hidden := cluster.folder / "hidden").mkdir()
    script = 'mount --bind . "$1" && cd "$1" && exec "$2" tour.py'
    command = "unshare", "--mount", "sh", "-c", script, "sh", str(hidden), sys.executable
    tour = json.loads(await cluster.run(cluster.hosts[-1], *command, cwd=project))
    assert {(file.rpartition("/code/")[0], network) for file, network in tour} == {
        (str(home.path), os.stat(f"/run/netns/{host.namespace}").st_ino)
        for host, home in cluster.homes.items()
    }


async def test_real_hosts_join_ship_code_and_keep_the_promises_under_signals_and_partitions(tmp_path):
    """One cluster for all of it, as starting processes costs more than the faults do."""
    obstacle = None if os.environ.get("CI") else why_no_namespaces()
    kinds = SIGNALS if obstacle else PARTITIONS + SIGNALS
    with nullcontext(loopback_hosts(2)) if obstacle else open_namespaces(3) as hosts:
        async with open_real_cluster(hosts, tmp_path) as cluster:
            if not obstacle:
                await assert_a_call_crosses_every_host(cluster)
            await weather(cluster, 1, kinds)
            history = await audit(cluster)

    assert check(history) == []
    assert cluster.count_in_head_log("it has been silent") >= sum("until_lost" in kind for kind in kinds)
    faults = [index for index, event in enumerate(history) if isinstance(event, Fault)]
    assert Started in map(type, history[faults[0] :])
    assert {Ran, Saw} <= set(map(type, history[faults[-1] :]))
    assert sum(len(event.log) for event in history if isinstance(event, Stored)) > len(kinds)
    if obstacle:
        pytest.skip(f"the signals passed on loopback, but {obstacle}")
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
