"""The benchmarks' own side still runs. Nothing here judges a time."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.benchmarks.__main__ import ROOT, run_contestant


def test_calls(no_leaks):
    rows = run_contestant([sys.executable], "calls", "ours", {}, 0.05)
    assert list(rows) == ["actor call, p50 ms", "actor call, p99 ms", "actor calls, per s"]


def test_tasks(no_leaks):
    assert list(run_contestant([sys.executable], "tasks", "ours", {}, 0.05)) == ["tasks, per s"]


@pytest.mark.skipif(not shutil.which("wrk") and not os.environ.get("CI"), reason="needs wrk, the HTTP client")
def test_serving(no_leaks):
    rows = run_contestant([sys.executable], "serving", "ours", {}, 0.05)
    assert {row.split(",")[0] for row in rows} == {"handle", "HTTP", "gRPC", "killed replica"}
    assert rows["killed replica, failed calls"] == 0


def test_endurance(no_leaks):
    command = [sys.executable, "-m", "tests.benchmarks.endurance", "2"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert "ran twice: 0" in done.stdout
