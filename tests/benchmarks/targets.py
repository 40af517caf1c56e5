"""What we aim at, each as a multiple of a peer's figure in the same run."""

import statistics
from typing import NamedTuple

OURS = "trio-actors"


class Target(NamedTuple):
    row: str
    peer: str
    multiple: float
    peer_row: str | None = None

    @property
    def more_is_better(self):
        return self.row.endswith("per s")


TARGETS = [
    Target("actor call, p50 ms", "Ray", 0.5),
    Target("actor call, p50 ms", "xoscar", 0.7),
    Target("actor calls, per s", "xoscar", 6),
    Target("in-process call, p50 µs", "xoscar", 0.4),
    Target("actor call under TLS, p50 ms", OURS, 1.3, "actor call, p50 ms"),
    Target("1 MB argument, p50 ms", "Monarch", 0.6),
    Target("10 MB argument, p50 ms", "Monarch", 0.6),
    Target("1 MB argument over TCP, p50 ms", "xoscar", 1.5, "1 MB argument, p50 ms"),
    Target("10 MB argument over TCP, p50 ms", "xoscar", 1.5, "10 MB argument, p50 ms"),
    Target("tasks, per s", "Ray", 10),
    Target("100,000 small dataclasses as an argument, p50 ms", "Ray", 1),
    Target("10 MB DataFrame as an argument, p50 ms", "Ray", 0.7),
    Target("10 MB tensor as an argument, p50 ms", "Ray", 0.7),
    Target("share 200 MB with 20 tasks, p50 ms", "Ray", 0.7),
    Target("new actor to first reply, p50 ms", "Ray", 0.03),
    Target("nothing running to first reply, ms", "Monarch", 1.5),
    Target("idle cluster with one actor, PSS MB", "Ray", 0.2),
    *(
        Target(row, peer, 0.2)
        for row in ("first start in an environment, ms", "repeated start in an environment, p50 ms")
        for peer in ("Ray, pip", "Ray, uv")
    ),
    Target("handle, empty, p50 ms", "Ray Serve, tuned", 0.25),
    Target("handle, max_ongoing default, per s", "Ray Serve, tuned", 15),
    Target("handle, max_ongoing 100, per s", "Ray Serve, tuned", 15),
    Target("HTTP, empty, p50 ms", "Ray Serve", 0.25),
    Target("HTTP, empty, p50 ms", "LitServe", 1),
    Target("HTTP, empty, p50 ms", "Ray Serve, HAProxy", 0.8),
    Target("HTTP, 1 MB, p50 ms", "Ray Serve, HAProxy", 1),
    Target("HTTP, max_ongoing default, per s", "Ray Serve, HAProxy", 4),
    Target("HTTP, max_ongoing 100, per s", "Ray Serve, HAProxy", 4),
    Target("FastAPI route, per s", "uvicorn", 0.5),
    Target("FastAPI route, per s", "Ray Serve, HAProxy", 1.5),
    Target("WebSocket echoes, per s", "Ray Serve", 3),
    *(
        Target(row, peer, multiple)
        for row, multiple in [
            ("gRPC, empty, p50 ms", 1 / 3),
            ("gRPC, max_ongoing default, per s", 3),
            ("gRPC, max_ongoing 100, per s", 3),
            ("killed replica, ms until its replacement answers", 0.03),
        ]
        for peer in ("Ray Serve", "Ray Serve, tuned")
    ),
    Target("keyed turns, per s", "Restate", 3),
    Target("keyed turn, p50 ms", "Restate", 0.5),
    *(
        Target(f"{name} with a million stored keys, p50 ms", OURS, 1, f"{name} with no stored keys, p50 ms")
        for name in ("start", "first call")
    ),
]

# The most that we allow in the rows that have no peer.
LIMITS = {
    "100,000 resident keys, replica's RSS MB": 250,
    "100,000 resident keys, longest pause ms": 100,
    "one of two replicas killed, ms until its keys answer": 1000,
    "the only replica killed, ms until its keys answer": 1000,
}


def measure_targets(results):
    """Each target that `results` has both sides of, with our median as a multiple of the peer's."""
    rows = {row: values for suite in results.values() for row, values in suite.items()}
    for target in TARGETS:
        ours = rows.get(target.row, {}).get(OURS)
        theirs = rows.get(target.peer_row or target.row, {}).get(target.peer)
        if ours and theirs:
            yield target, statistics.median(ours) / statistics.median(theirs)


def is_met(target, ratio):
    return ratio >= target.multiple if target.more_is_better else ratio <= target.multiple
