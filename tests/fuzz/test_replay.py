"""The fuzzer's starting inputs, which include all that it has found, run without it."""

import pytest

from tests.fuzz.targets import TARGETS, starting_inputs


@pytest.mark.parametrize("name", TARGETS)
def test_starting_inputs_and_findings(name):
    for data in starting_inputs(name):
        TARGETS[name].run(data)
