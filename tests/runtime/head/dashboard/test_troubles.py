"""What is put before someone on call."""

from dataclasses import replace

import pytest

from runtime.head.dashboard._troubles import RECENT_SECONDS, find_troubles, fold_repeats
from runtime.head.observe._observation import Load, Observation, Requests, Sample, Traffic, read_sample
from runtime.model._jobs import JobStatus
from runtime.model._status import (
    BacklogStatus,
    Demand,
    DeploymentStatus,
    HeadStatus,
    NodeStatus,
    ReplicaStatus,
    Status,
    explain_silence,
)
from runtime.services._observing import Event

NOW = 10_000
REPLICA = ReplicaStatus("abcdef99", "running", "v", 1, "n1", 0)
READY = DeploymentStatus("m", "ready", "v", None, 1, [REPLICA])
STARTING = replace(READY, state="deploying", replicas=[replace(REPLICA, state="starting")])
NODE = NodeStatus("n1", "alive", 1, "", "", {}, {})
HELD = Demand({"CPU": 1}, 1, "busy", note="it is held by Hog(h)", waiting=["m(abcdef)"], is_stuck=True)


def troubles(
    deployment=READY, recent=None, sample=None, demands=(), events=(), jobs=(), node=NODE, store=None
):
    """Each event is its age in seconds, and then its fields from `level` on."""
    status = Status(HeadStatus(1, "", store), None, [node], list(demands), [deployment])
    seen = Observation({"m": Traffic(recent or Requests())}, {}, sample or Sample())
    happened = [Event(n, NOW - age, *rest) for n, (age, *rest) in enumerate(events)]
    found = find_troubles(status, happened, [JobStatus(id, [], 0, state) for id, state in jobs], seen, NOW)
    assert all(each.links for each in found)
    return found


def titles(**facts):
    return [f"{each.level}: {each.title}" for each in troubles(**facts)]


@pytest.mark.parametrize(
    "facts",
    [
        {},
        {"recent": Requests(client_errors=200)},
        {"recent": Requests(100, 5, abandoned=5)},
        {"recent": Requests(ok=1), "sample": Sample({"m": Load(waiting_seconds=60)})},
        {"deployment": STARTING},
        {"deployment": STARTING, "demands": [replace(HELD, verdict="launching", is_stuck=False)]},
        {"demands": [Demand({"CPU": 1}, 9, "busy")]},
        {
            "events": [
                (RECENT_SECONDS, "error", "actor", "A(a)", "long ago"),
                (1, "info", "node", "n", "joined"),
            ]
        },
        {"events": [(5, "warning", "job", "j", "will be run again")], "jobs": [("j", "succeeded")]},
    ],
)
def test_what_is_no_problem(facts):
    assert titles(**facts) == []


@pytest.mark.parametrize(
    ("facts", "title"),
    [
        ({"recent": Requests(150, 0, 280)}, "error: Deployment m is failing 65.1% of its requests"),
        ({"recent": Requests(9999, 0, 1)}, "warning: Deployment m is failing under 0.1% of its requests"),
        ({"recent": Requests(0, 3, abandoned=3)}, "error: Deployment m is too slow for its callers"),
        (
            {"sample": Sample({"m": Load(waiting_seconds=30)})},
            "error: Deployment m is not finishing its requests",
        ),
        (
            {"sample": Sample(silent_actors={REPLICA.id: "m(abcdef)"})},
            "error: Deployment m has a replica that is not answering",
        ),
        ({"sample": Sample(silent_actors={"123456": "A(a)"})}, "warning: A(a) is not answering"),
        ({"sample": Sample(silent_nodes=["n1"])}, "error: Node n1 is not answering"),
        ({"node": replace(NODE, set_aside="its disk is full")}, "error: Node n1 is set aside"),
        ({"deployment": STARTING, "demands": [HELD]}, "error: Deployment m has 0 of 1 replicas"),
        ({"deployment": replace(STARTING, state="degraded")}, "error: Deployment m has 0 of 1 replicas"),
        (
            {"deployment": replace(READY, state="degraded", note="no store")},
            "error: Deployment m is degraded",
        ),
        (
            {"deployment": replace(READY, backlog=BacklogStatus(overdue=3))},
            "warning: Deployment m is behind with its timers and posts",
        ),
        (
            {"deployment": replace(READY, state="degraded", backlog=BacklogStatus(failing=1))},
            "error: Deployment m has timers or posts that keep failing",
        ),
        (
            {"demands": [replace(HELD, waiting=["B(b)"])]},
            "warning: Work that needs 1 CPU is stuck (1 waiting): busy",
        ),
        (
            {"demands": [Demand({"GPU": 1}, 2, "infeasible")]},
            "error: Work that needs 1 GPU is stuck (2 waiting): infeasible",
        ),
        ({"store": "cannot start: it is damaged"}, "error: The store is failing"),
        (
            {"events": [(9999, "error", "head", "store", "the head cannot write to its store: full")]},
            "error: The store is failing",
        ),
        (
            {"events": [(5, "warning", "job", "j", "will be run again")], "jobs": [("j", "running")]},
            "warning: Job j failed, and is being tried again",
        ),
    ],
)
def test_what_is_one_problem(facts, title):
    assert titles(**facts) == [title]


def test_a_waiting_deployment_says_what_it_needs_and_who_has_that():
    [found] = troubles(STARTING, demands=[HELD])
    assert (found.state, found.why) == ("waiting", "A replica waits for 1 CPU: it is held by Hog(h).")


def test_a_failed_build_is_one_problem_with_no_link_to_a_log():
    events = [
        (9, "warning", "actor", "Job(j)", "died: no such package"),
        (8, "error", "job", "j", "Job j failed: no such package"),
        (7, "warning", "actor", "gone", "died: no such package"),
        (6, "error", "deployment", "gone", "failed to roll out: no such package"),
    ]
    found = troubles(events=events, jobs=[("j", "failed")])
    assert [(each.title, [link.page for link in each.links]) for each in found] == [
        ("Deployment gone had trouble", ["events"]),
        ("Job j failed", ["jobs", "events"]),
    ]


def test_what_goes_on_comes_first_and_failed_jobs_push_no_crash_out_of_sight():
    jobs = [(f"j{n}", "failed") for n in range(50)]
    events = [
        (90, "warning", "actor", "A(a)", "first", "one", "id1"),
        *((80, "error", "job", id, "failed") for id, _ in jobs),
        (70, "warning", "actor", "m", "crashed", "its traceback", "id2"),
        (60, "warning", "actor", "A(a)", "second", "two", "id3"),
    ]
    found = troubles(replace(STARTING, state="degraded"), events=events, jobs=jobs)
    assert [(each.title, each.detail, each.links[0].parameters) for each in found] == [
        ("Deployment m has 0 of 1 replicas", "its traceback", {"of": "id2", "at": "failure"}),
        ("A(a) died 2 times", "two", {"of": "id3", "at": "failure"}),
        ("50 jobs failed", "", {"id": "j0"}),
    ]


def test_a_replica_that_the_status_calls_silent_is_mentioned_once():
    replicas = [replace(REPLICA, is_answering=False)]
    blocked = replace(READY, state="degraded", replicas=replicas, note=explain_silence("m", replicas))
    [trouble] = troubles(deployment=blocked)
    assert (trouble.state, trouble.why.count("m(abcdef)")) == ("not answering", 1)


def test_a_queue_is_timed_while_every_sample_finds_it():
    sample = Sample()
    for waiting, expected in (1, 0), (2, 3), (1, 6), (0, 0), (1, 0):
        sample = read_sample({("waiting", "m"): [waiting], ("running", "m"): [1]}, ["m"], sample, 3)
        assert (sample.loads["m"].waiting_seconds, sample.loads["m"].ongoing) == (expected, waiting + 1)


def test_only_repeats_of_the_same_news_are_folded():
    texts = "a(00aa11) died: killed", "a(22bb33) died: killed", "a(44cc55) died: out of memory"
    folded = fold_repeats([Event(n, 0, "warning", "actor", "a", text) for n, text in enumerate(texts)])
    assert [(each.text, earlier) for each, earlier in folded] == [(texts[1], 1), (texts[2], 0)]
