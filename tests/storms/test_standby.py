"""Two heads and three nodes in network namespaces, with Postgres behind PgBouncer in a fourth."""

import os
import random
from contextlib import nullcontext

import pytest

from tests.storms.cluster import open_real_cluster
from tests.storms.database import open_database
from tests.storms.faults import Faults
from tests.storms.hosts import loopback_hosts, open_namespaces, why_no_namespaces

pytestmark = [pytest.mark.usefixtures("no_leaks"), pytest.mark.timeout(400)]

# Otherwise a killed leader would be back before the standby was needed.
CONFIG = "[settings]\nrestart_daemons = false\n"


async def test_work_goes_on_untouched_through_every_kind_of_takeover(tmp_path):
    obstacle = None if os.environ.get("CI") else why_no_namespaces()
    kinds = ["hand_over", "kill_leader", "pause_leader", "stop_database"]
    kinds += [] if obstacle else ["cut_leader_from_database"]
    with (
        nullcontext(loopback_hosts(4)) if obstacle else open_namespaces(4) as (*hosts, last),
        open_database(last) as database,
    ):
        async with open_real_cluster(hosts, tmp_path, database, CONFIG) as cluster:
            first = before = await cluster.add_witness(hosts[-1])
            faults = Faults(cluster, random.Random(0))
            for kind in kinds:
                await getattr(faults, kind)()
                after = await cluster.ask_witness()
                assert after["epoch"] > before["epoch"] or kind == "stop_database", kind
                assert set(after["outcomes"]) == {"ref ok", "handle ok", "HTTP ok"}, kind
                assert (after["nodes"], after["job"]) == (first["nodes"], ["running", 1]), kind
                assert len(after["pids"]) == 2, kind
                before = after
            await cluster.dismiss_witness()
            assert cluster.crashes() == []
            assert cluster.count_in_head_log(" is gone: ") == 0
    if obstacle:
        pytest.skip(f"the rest passed on loopback, but {obstacle}")
