"""Each target takes bytes, and raises only if it has found a fault."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.fuzz import values
from tests.fuzz.mutation import mutate_json, mutate_msgpack

FINDINGS = Path(__file__).with_name("findings")


class Target(NamedTuple):
    run: Callable
    seeds: Callable
    mutate: Callable
    prefix: int = 0
    """How many bytes come before those that `mutate` understands."""


TARGETS = {
    "payload": Target(values.payload, values.payload_seeds, mutate_msgpack, 1),
    "error": Target(values.error, values.error_seeds, mutate_msgpack),
    "json": Target(values.ingress_json, values.ingress_json_seeds, mutate_json, 1),
}


def starting_inputs(name):
    """Well-formed ones, and then each that has ever found a fault."""
    return [*TARGETS[name].seeds(), *(file.read_bytes() for file in sorted(FINDINGS.glob(f"{name}-*")))]
