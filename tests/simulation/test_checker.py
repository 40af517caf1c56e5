"""Each promise is found broken in a history that breaks just that one."""

from dataclasses import replace

import pytest

from tests.simulation.checker import check
from tests.simulation.history import (
    Began,
    Census,
    Crash,
    Ended,
    GaveUp,
    Gone,
    Ran,
    Seated,
    Started,
    read,
    record,
)

CENSUS = Census(1, ["a.2"], 1, {"a.2": None}, {"node": 1}, 0, {})
START = Started("a.2", "a", "node", 1, 1, "v1")
ONE, TWO = (Began(op, "client", "call", "a", lane="lane") for op in "12")
DEPLOY = Began("1", "client", "deploy", "a", version="v2")
FIRST = [Began("0", "client", "deploy", "a", version="v1"), Ended("0", "ok")]
CANARY = [Began("3", "client", "canary", "a", version="v2"), Ended("3", "ok")]
TWO_VERSIONS = [
    Started("b.1", "a", "node", 2, 0, "v2"),
    replace(CENSUS, running=["a.2", "b.1"], listed={"a.2": None, "b.1": None}),
]


def done(op, worker="a.2"):
    return [Ran(op, worker), Ended(op, "ok", workers=[worker])]


@pytest.mark.parametrize(
    ("promise", "events"),
    [
        (None, [ONE, *done("1", "a.1"), TWO, *done("2")]),
        (None, [ONE, Gone("client")]),
        (None, [replace(ONE, idempotent=True), Ran("1", "a.1"), *done("1")]),
        (None, [ONE, TWO, *done("2"), *done("1", "a.1")]),
        ("every call ends", [ONE]),
        ("every call ends", [ONE, Ended("1", "untyped")]),
        ("at most once", [ONE, Ran("1", "a.1"), *done("1")]),
        ("at most once", [replace(ONE, idempotent=True), *3 * [Ran("1", "a.1")], *done("1")]),
        ("at most once", [ONE, Ended("1", "ok", items=[0, 0])]),
        ("at most once", [replace(START, cpus=0)]),
        ("outcomes are true", [ONE, Ended("1", "error", may_have_run=False), Ran("1", "a.2")]),
        ("outcomes are true", [ONE, Ended("1", "ok", workers=["a.2"])]),
        ("order", [ONE, TWO, *done("2"), *done("1")]),
        ("one current incarnation", [ONE, *done("1"), TWO, *done("2", "a.1")]),
        (
            "numbers are not reused",
            [replace(ONE, kind="spawn"), Gone("client"), replace(START, worker="b.2")],
        ),
        ("resources balance", [replace(CENSUS, used={"node": 2})]),
        ("no orphan", [replace(CENSUS, listed={})]),
        ("no orphan", [replace(CENSUS, listed={"a.2": "client"})]),
        ("no orphan", [replace(CENSUS, reservations=1)]),
        (None, [Seated([("separate", 2, ["a", "b"]), ("pack", 3, [])], {"a": 1})]),
        ("gangs are whole", [Seated([("spread", 3, ["a", "b"])], {})]),
        ("gangs are whole", [Seated([("together", 2, ["a", "b"])], {})]),
        ("gangs are whole", [Seated([("pack", 1, ["a"]), ("pack", 1, ["a"])], {"a": 1})]),
        ("the runtime does not crash", [Crash("a")]),
        ("converged", [GaveUp("a")]),
        ("converged", [replace(CENSUS, nodes_up=2)]),
        ("converged", [replace(CENSUS, waiting=1)]),
        ("converged", [replace(CENSUS, listed={"a.2": None, "b.1": None})]),
        ("no orphan", [replace(CENSUS, deployments={"pool": "ready"})]),
        ("converged", [DEPLOY, Gone("client"), replace(CENSUS, deployments={"a": "degraded"})]),
        ("converged", [DEPLOY, Ended("1", "ok")]),
        (None, [*FIRST, *CANARY, DEPLOY, Gone("client"), *TWO_VERSIONS]),
        ("converged", [*FIRST, DEPLOY, Gone("client"), *TWO_VERSIONS]),
        ("converged", [*FIRST, *CANARY, DEPLOY, Ended("1", "ok"), *TWO_VERSIONS]),
    ],
)
def test_a_history_in_a_file(promise, events, tmp_path):
    journal = str(tmp_path / "journal")
    for event in [START, CENSUS, *events]:
        record(journal, event)
    assert {breach.promise for breach in check(read(journal))} == {promise} - {None}
