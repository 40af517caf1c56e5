"""The trials still run, and their checks of the replies pass. Nothing here judges a figure."""

from contextlib import nullcontext

import pytest

from tests.benchmarks.scale.__main__ import (
    GROWTH_TARGETS,
    TARGETS,
    TRIALS,
    over_limits,
    table_lines,
    target_lines,
)
from tests.benchmarks.scale.meter import Meter


@pytest.mark.parametrize("name", TRIALS)
async def test_trial(name, cluster):
    meter = Meter(0.002, lambda **settings: nullcontext(cluster))
    await TRIALS[name][0](meter, 2)
    assert any("CPU" in row and figure > 0 for row, figure in meter.rows.items())
    assert {row for trial, row, _ in TARGETS + GROWTH_TARGETS if trial == name} <= meter.rows.keys()


def test_limits():
    rows = {"an idle one: KB": 10.1, "an idle one that has been called: KB": 9.9, "other": 99}
    assert over_limits(rows) == ["an idle one: KB"]


def test_targets():
    usual = {row: 1.0 for _, row, _ in TARGETS + GROWTH_TARGETS}
    large = usual | {"kill one, all at once: head CPU, ms": 1.4}
    assert list(target_lines({"workers": (usual, large)})) == [
        "| workers: an idle one, each second: workers CPU, ms | 1 | 0.3 | missed |",
        "| workers: kill one, all at once: client CPU, ms | 1x | 1.3x | met |",
        "| workers: kill one, all at once: head CPU, ms | 1.4x | 1.3x | missed |",
        "| workers: kill one, all at once: node CPU, ms | 1x | 1.3x | met |",
    ]


def test_table():
    assert list(table_lines("calls", (1000, 10_000), {"a call": 80.0}, {"a call": 120.0})) == [
        "| **1,000 and 10,000 calls in flight** | | | |",
        "| a call | 80 | 120 | 1.5x |",
    ]
