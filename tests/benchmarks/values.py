"""The arguments of the `values` suite, and its timed loops. Peers import this too."""

from dataclasses import dataclass
from functools import partial

from tests.benchmarks import timing


@dataclass
class Reading:
    id: int
    value: float
    label: str


def make_readings():
    return [Reading(number, number / 2, f"sensor {number % 100}") for number in range(100_000)]


def make_frame():
    import numpy
    import pandas

    numbers = numpy.arange(312_500)
    return pandas.DataFrame({"a": numbers, "b": numbers / 2, "c": -numbers, "d": numbers.astype("M8[s]")})


def make_tensor():
    import torch

    return torch.rand(2500, 1000)


async def measure_values(length_of):
    """`length_of` sends a value to an actor, which returns its length."""
    for name, make in [
        ("100,000 small dataclasses", make_readings),
        ("10 MB DataFrame", make_frame),
        ("10 MB tensor", make_tensor),
    ]:
        value = make()
        await timing.measure_latency(f"{name} as an argument", partial(length_of, value), len(value))
