"""Each target takes bytes, and raises only if it has found a fault."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.fuzz import links, values
from tests.fuzz.mutation import mutate_framed, mutate_json, mutate_msgpack

FINDINGS = Path(__file__).with_name("findings")


class Target(NamedTuple):
    run: Callable
    seeds: Callable
    mutate: Callable
    prefix: int = 0
    """How many bytes come before those that `mutate` understands."""


TARGETS = {
    "handshake": Target(links.handshake, links.handshake_seeds, mutate_msgpack, 1),
    "frame": Target(links.frame, links.frame_seeds, mutate_framed, 1),
    "envelope": Target(links.envelope, links.envelope_seeds, mutate_msgpack),
    "payload": Target(values.payload, values.payload_seeds, mutate_msgpack, 1),
    "error": Target(values.error, values.error_seeds, mutate_msgpack),
    "json": Target(values.ingress_json, values.ingress_json_seeds, mutate_json, 1),
}


def starting_inputs(name):
    """Well-formed ones, and then each that has ever found a fault."""
    return [*TARGETS[name].seeds(), *(file.read_bytes() for file in sorted(FINDINGS.glob(f"{name}-*")))]
