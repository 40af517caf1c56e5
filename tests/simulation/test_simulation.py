"""A quick batch of seeds, and proof that the simulation repeats itself and can fail."""

import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import trio

from runtime.base._waiting import first_of
from tests.simulation.checker import check
from tests.simulation.history import MEMORY, read
from tests.simulation.sabotage import SABOTAGE
from tests.simulation.scenario import simulate, site_for, storm_and_calm
from tests.simulation.site_checker import check_site

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tests.simulation", "--digests"]


def digests_in(output):
    return dict(re.findall(r"seed (\d+): digest (\w+)", output))


@pytest.mark.timeout(400)
def test_a_batch_keeps_the_promises_a_seed_replays_and_an_interrupted_run_gives_its_totals():
    batch = subprocess.run([*COMMAND, "0:8", "-j", "2"], cwd=ROOT, capture_output=True, text=True)
    assert batch.returncode == 0, batch.stdout + batch.stderr
    assert len(set(digests_in(batch.stdout).values())) == 8

    longer = [*COMMAND, "5:30"]
    with subprocess.Popen(longer, cwd=ROOT, stdout=subprocess.PIPE, text=True, process_group=0) as run:
        first = run.stdout.readline()
        os.killpg(run.pid, signal.SIGINT)
        *_, totals, failures = run.stdout.read().splitlines()
    assert digests_in(first) == {"5": digests_in(batch.stdout)["5"]}
    assert re.match(r"interrupted after [1-9]\d* seeds, [1-9]\d* operations, .* faults, 0 breaches", totals)
    assert (failures, run.returncode) == ("none failed", 130)


@pytest.mark.parametrize(
    ("mechanism", "role", "fault", "promise"),
    [
        ("started_calls", "named", "kill_worker", "at most once"),
        ("reservations", "detached", "kill_worker", "resources balance"),
        ("ownership", "family", "kill_client", "no orphan"),
        ("gangs", "gangs", "kill_worker", "gangs are whole"),
        ("receipts", "keyed", "kill_owner", "a turn commits once"),
        ("adoption", "gpu", "restart_head", "no needless restart"),
        ("adoption", "gpu", "hand_over", "no needless restart"),
        ("grace", "named", "pause_head", "teardowns run"),
        ("drain", "http", "drain_node", "a call fails alone"),
        ("kept_replies", "neighbours", "pause_head", "a call fails alone"),
        ("withdrawal", "gpu", "crash_head_actor", "a GPU has one holder"),
        ("environments", "envs", "pause_head", "environments are whole"),
        ("exit_codes", "jobs", "pause_head", "jobs are truthful"),
        ("epoch", "tasks", "cut_leader_from_database", "a replaced leader writes nothing"),
        ("silence", "gpu", "stop_database", "nobody is blamed"),
    ],
)
def test_a_broken_mechanism_is_found(mechanism, role, fault, promise, tmp_path):
    async def wait_for_the_breach():
        """A broken cluster may never settle, and the checker's patience is most of what a seed then costs."""
        while promise not in dict(check_site(read(MEMORY))):  # noqa: ASYNC110
            await trio.sleep(0.5)

    async def script(cluster):
        await first_of(partial(storm_and_calm, cluster, [role], {fault: 1}), wait_for_the_breach)

    with SABOTAGE[mechanism]():
        for seed in range(30):
            (folder := tmp_path / str(seed)).mkdir()
            history = simulate(seed, script, folder, site_for(0, fault))
            if promise in {breach.promise for breach in check(history)}:
                return
    pytest.fail(f"no seed broke {promise!r}")
