"""Our side of the keyed suites still runs, on a few keys. Nothing here judges a time."""

import sys

from tests.benchmarks.__main__ import run_contestant
from tests.benchmarks.targets import LIMITS, TARGETS
from tests.benchmarks.test_runs import needs_wrk


@needs_wrk
def test_keyed(no_leaks):
    rows = run_contestant([sys.executable], "keyed", "our_keyed", {}, 0.05)
    assert {target.row for target in TARGETS if target.peer == "Restate"} < rows.keys()
    assert rows["keyed turn, 5 MB state, p50 ms"]


def test_keys(no_leaks):
    rows = run_contestant([sys.executable], "keys", "our_keyed", {"BENCHMARK_SHARE_OF_KEYS": "0.002"}, 0.05)
    own = [row for target in TARGETS if "stored keys" in target.row for row in (target.row, target.peer_row)]
    assert rows.keys() == {*own, *LIMITS}
