"""How long a standby head takes to start new work: `python -m tests.benchmarks.takeover`, as root."""

import random
import tempfile
from pathlib import Path

import trio

from tests.storms.cluster import open_real_cluster
from tests.storms.database import open_database
from tests.storms.faults import Faults, describe_takeovers
from tests.storms.hosts import open_namespaces
from tests.storms.test_standby import CONFIG

_ROUNDS = 5


async def measure(hosts, database, folder):
    async with open_real_cluster(hosts, folder, database, CONFIG) as cluster:
        await cluster.add_witness(hosts[-1])
        faults = Faults(cluster, draw := random.Random(0))
        for _ in range(_ROUNDS):
            for fault in (
                faults.kill_leader,
                faults.pause_leader,
                faults.cut_leader_from_database,
                faults.hand_over,
            ):
                await trio.sleep(draw.uniform(1, 2))  # so that faults fall anywhere between two renewals
                await fault()
        print(*describe_takeovers(faults.takeovers), sep="\n")
        print("Meanwhile:", (await cluster.ask_witness())["outcomes"])


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        open_namespaces(4) as (*hosts, last),
        open_database(last, syncs=True) as database,
    ):
        trio.run(measure, hosts, database, Path(folder))
