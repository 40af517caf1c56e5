"""The trials still run, and their checks of the replies pass. Nothing here judges a figure."""

from contextlib import nullcontext

import pytest

from tests.benchmarks.scale.__main__ import TRIALS, over_limits, table_lines
from tests.benchmarks.scale.meter import Meter


@pytest.mark.parametrize("name", TRIALS)
async def test_trial(name, cluster):
    meter = Meter(0.002, lambda **settings: nullcontext(cluster))
    await TRIALS[name][0](meter, 2)
    assert any("CPU" in row and figure > 0 for row, figure in meter.rows.items())


def test_limits():
    rows = {"an idle one: KB": 10.1, "an idle one that has been called: KB": 9.9, "other": 99}
    assert over_limits(rows) == ["an idle one: KB"]


def test_table():
    assert list(table_lines("calls", (1000, 10_000), {"a call": 80.0}, {"a call": 120.0})) == [
        "| **1,000 and 10,000 calls in flight** | | | |",
        "| a call | 80 | 120 | 1.5x |",
    ]
