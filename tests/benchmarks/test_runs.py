"""The benchmarks' own side still runs. Nothing here judges a time."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.benchmarks import counts, plan, transports
from tests.benchmarks.__main__ import ROOT, run_contestant
from tests.benchmarks.targets import OURS, TARGETS, is_met, measure_targets
from tests.libraries import needs_torch
from tests.runtime.node.envs.packages import make_wheel

needs_wrk = pytest.mark.skipif(
    not shutil.which("wrk") and not os.environ.get("CI"), reason="needs wrk, the HTTP client"
)


def test_calls(no_leaks):
    rows = run_contestant([sys.executable], "calls", "ours", {}, 0.05)
    assert {target.row for target in TARGETS if target.peer in ("xoscar", "Monarch")} < rows.keys()
    assert {"tasks, per s", "streamed items, per s", "in-process call, p50 µs"} < rows.keys()


@needs_torch
def test_values(no_leaks):
    rows = run_contestant([sys.executable], "values", "ours", {}, 0.05)
    assert {target.row for target in TARGETS if "as an argument" in target.row} < rows.keys()
    assert {"share 200 MB with 20 tasks, p50 ms", "share 200 MB with 20 tasks, added PSS MB"} < rows.keys()


def test_targets_are_judged_in_the_right_direction():
    figures = {OURS: [1, 2, 9], "xoscar": [4]}
    results = {"calls": {"actor call, p50 ms": figures, "actor calls, per s": figures}}
    judged = [(target.row, ratio, is_met(target, ratio)) for target, ratio in measure_targets(results)]
    assert judged == [("actor call, p50 ms", 0.5, True), ("actor calls, per s", 0.5, False)]


def test_environments(tmp_path, no_leaks):
    wheel = make_wheel(tmp_path, "emoji", source="def emojize(text): return '\\N{THUMBS UP SIGN}'")
    rows = run_contestant([sys.executable], "environments", "ours", {"BENCHMARK_WHEEL": str(wheel)}, 0.05)
    assert rows.keys() == {target.row for target in TARGETS if "environment" in target.row}


@needs_wrk
def test_embedding(embedding_model, no_leaks):
    variables = {"BENCHMARK_MODEL": str(embedding_model)}
    assert run_contestant([sys.executable], "embedding", "ours", variables, 0.05)[
        "embeddings over HTTP, per s"
    ]


@needs_wrk
def test_serving(no_leaks):
    rows = run_contestant([sys.executable], "serving", "ours", {}, 0.05)
    assert {row.split(",")[0] for row in rows} == {"handle", "HTTP", "gRPC", "killed replica"}
    assert rows["killed replica, failed calls"] == 0


@needs_wrk
def test_apps(no_leaks):
    rows = run_contestant([sys.executable], "apps", "ours", {}, 0.05)
    assert {target.row for target in TARGETS if target.row.startswith(("FastAPI", "WebSocket"))} < rows.keys()


async def test_transports(no_leaks):
    (_, library_turns), (_, our_turns), _ = (await transports.measure(0.02)).values()
    assert 0 < our_turns < library_turns


async def test_calls_in_flight_share_scheduler_turns(cluster):
    callee = await cluster.spawn(counts.Callee)
    alone, together = [await counts.count_turns(callee, 200, at_once) for at_once in (1, 100)]
    assert max(together) < 1 <= min(alone)


def test_endurance(no_leaks):
    command = [sys.executable, "-m", "tests.benchmarks.endurance", "2"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert "ran twice: 0" in done.stdout


def floors_of(module):
    command = [sys.executable, "-m", f"tests.benchmarks.{module}", "0.05"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True, timeout=100).splitlines()[2:]
    return [line.split(" | ")[0].removeprefix("| ") for line in lines]


def test_floors(no_leaks):
    *rows, idle, few_kills, many_kills = floors_of("floors")
    assert len(rows) == 6 and set(rows) < {target.row for target in TARGETS}
    assert "idle replica" in idle and "of 50:" in few_kills and "of 500:" in many_kills


@needs_wrk
def test_serving_floors(no_leaks):
    rows = floors_of("serving_floors")
    assert len(rows) == 5 and set(rows) < {target.row for target in TARGETS}


def test_plan(capsys):
    plan.main()
    assert "4000 launches" in capsys.readouterr().out
