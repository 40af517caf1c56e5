"""A quick batch of seeds, and proof that the simulation repeats itself and can fail."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.simulation.checker import check
from tests.simulation.sabotage import SABOTAGE
from tests.simulation.scenario import simulate, storm_and_calm

ROOT = Path(__file__).parents[2]


def digests_of(*arguments):
    command = [sys.executable, "-m", "tests.simulation", *arguments]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return dict(re.findall(r"seed (\d+): digest (\w+)", run.stdout))


@pytest.mark.timeout(400)
def test_a_batch_keeps_the_promises_and_a_seed_replays_alone():
    batch = digests_of("0:8", "--digests", "-j", "2")
    assert len(set(batch.values())) == 8
    assert digests_of("5") == {"5": batch["5"]}


@pytest.mark.parametrize(
    ("mechanism", "role", "fault", "promise"),
    [
        ("started_calls", "named", "kill_worker", "at most once"),
        ("reservations", "detached", "kill_worker", "resources balance"),
        ("ownership", "family", "kill_client", "no orphan"),
        ("gangs", "gangs", "kill_worker", "gangs are whole"),
        ("receipts", "keyed", "kill_owner", "a turn commits once"),
    ],
)
def test_a_broken_mechanism_is_found(mechanism, role, fault, promise, tmp_path):
    script = partial(storm_and_calm, roles=[role], kinds={fault: 1})
    with SABOTAGE[mechanism]():
        for seed in range(30):
            (folder := tmp_path / str(seed)).mkdir()
            if promise in {breach.promise for breach in check(simulate(seed, script, folder))}:
                return
    pytest.fail(f"no seed broke {promise!r}")
