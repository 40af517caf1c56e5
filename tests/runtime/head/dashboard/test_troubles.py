"""The charts' points, and what is put before someone on call."""

import pytest
from runtime.head.dashboard._history import History, Point

from actors.wire import TIMING_BUCKET_SECONDS
from runtime.head.dashboard._troubles import RECENT_SECONDS, find_troubles, fold_repeats
from runtime.head.observe._collector import Traffic
from runtime.model._status import Demand, DeploymentStatus, HeadStatus, Status
from runtime.model.serving._counts import Counts
from runtime.services._observing import Event


def buckets(counts):
    return [counts.get(bound, 0) for bound in (*TIMING_BUCKET_SECONDS, None)]


def traffic(counts, errors=0):
    return Traffic(Counts(sum(counts.values()) - errors, 0, errors, buckets=buckets(counts)), 3, 2)


def quantile(buckets, fraction):
    return Counts(buckets=buckets).quantile(fraction)


def test_quantiles():
    assert quantile(buckets({}), 0.5) is None
    assert quantile(buckets({0.1: 10}), 0.5) == pytest.approx(0.075)
    assert quantile(buckets({0.001: 98, 1.0: 2}), 0.99) == pytest.approx(0.75)
    assert quantile(buckets({None: 1}), 0.5) == TIMING_BUCKET_SECONDS[-1]


def test_a_point_is_what_happened_since_the_last_sample():
    history = History()
    history.add({"a": traffic({0.001: 1000}), "b": traffic({})}, 100)
    history.add({"a": traffic({0.001: 1000, 0.1: 10}, errors=5)}, 105)
    history.add({"a": traffic({0.001: 1})}, 110)
    assert {name: list(points) for name, points in history.points.items()} == {
        "a": [Point(105, 2, 1, 0.075, 0.0995, 3, 2)]
    }


def test_only_repeats_of_the_same_news_are_folded():
    texts = "a(00aa11) died: killed", "a(22bb33) died: killed", "a(44cc55) died: out of memory"
    folded = fold_repeats([Event(n, 0, "warning", "actor", "a", text) for n, text in enumerate(texts)])
    assert [(each["text"], each["earlier"]) for each in folded] == [(texts[1], 1), (texts[2], 0)]


def test_troubles_are_grouped_and_the_worst_come_first():
    now = 10_000
    happened = [
        (now - RECENT_SECONDS, "error", "actor", "Old(x)", "long ago", ""),
        (now - 9, "info", "node", "n1", "joined", ""),
        (now - 8, "warning", "actor", "A(a)", "first", "one"),
        (now - 7, "warning", "actor", "A(a)", "second", "two"),
        (now - 6, "warning", "actor", "broken", "crashed", "its traceback"),
        (now - 5, "error", "node", "n2", "silent", ""),
    ]
    deployments = [
        DeploymentStatus("broken", "degraded", "v", None, 2, [], "it crashed"),
        DeploymentStatus("erring", "ready", "v", None, 0, []),
        DeploymentStatus("fine", "ready", "v", None, 0, []),
    ]
    demands = [Demand({"GPU": 1}, 2, "infeasible", note="no GPU"), Demand({"CPU": 1}, 9, "busy")]
    history = {"erring": [Point(now - 1, 8, 2, 0, 0, 0, 0)], "fine": [Point(now - 100, 8, 8, 0, 0, 0, 0)]}
    status = Status(HeadStatus(1, ""), None, [], demands, deployments)
    found = find_troubles(status, [Event(n, *each) for n, each in enumerate(happened)], history, now)
    assert [(each.title, each.detail) for each in found] == [
        ("Deployment broken has 0 of 2 replicas", "its traceback"),
        ("Work that needs 1 GPU is stuck (2 waiting): infeasible", ""),
        ("Node n2 was lost", ""),
        ("Deployment erring is failing 25.0% of its requests", ""),
        ("A(a) died 2 times", "two"),
    ]
