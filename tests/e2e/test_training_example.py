"""examples/train.py, checked against the same training in plain Python."""

import re

import pytest

from tests.e2e.shell import EXAMPLES
from tests.libraries import needs_torch


def train_without_interruption():
    points = [-1 + 2 * each / 63 for each in range(64)]
    weight = bias = weight_speed = bias_speed = 0.0
    for _ in range(40):
        errors = [(weight * x + bias - (3 * x + 2), x) for x in points]
        weight_speed = 0.8 * weight_speed + sum(2 * error * x for error, x in errors) / 64
        bias_speed = 0.8 * bias_speed + sum(2 * error for error, _ in errors) / 64
        weight, bias = weight - 0.02 * weight_speed, bias - 0.02 * bias_speed
    return weight, bias


@needs_torch
def test_training_finishes_from_its_checkpoint_after_a_rank_is_killed(shell):
    output = shell.python(EXAMPLES / "train.py").succeeds()
    assert output.count("lost a rank") == 1
    results = re.findall(r"Trained steps 20 to 40: y = (\S+) x \+ (\S+)", output)
    assert [tuple(map(float, each)) for each in results] == [
        pytest.approx(train_without_interruption(), abs=2e-4)
    ] * 2
