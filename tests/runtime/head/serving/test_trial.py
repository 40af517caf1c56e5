"""The test that decides whether a new version fails clearly more often than the old one."""

import math
import random

import pytest
from scipy.stats import nchypergeom_fisher

from runtime.head.serving._course import Course
from runtime.head.serving._health import HealthWatch
from runtime.head.serving._rollout import Rollout
from runtime.head.serving._trial import Evidence, Trial, weigh
from runtime.model.serving._counts import Counts
from runtime.model.serving._versions import Versions
from runtime.services._serving import Health
from tests.runtime.head.serving.test_versions import spec_of


def draw(rng, requests, rate):
    failed = sum(rng.random() < rate for _ in range(requests))
    return Counts(ok=requests - failed, server_errors=failed)


def rounds_until_clear(rng, rates, new=10, old=30, evidence=None):
    """`rates` has the two versions' chances of failing in each round."""
    evidence = evidence or Evidence()
    for number, (new_rate, old_rate) in enumerate(rates, 1):
        evidence = weigh(evidence, draw(rng, new, new_rate), draw(rng, old, old_rate))
        if evidence.is_clear:
            return number
    return math.inf


def test_a_round_is_weighed_by_fishers_noncentral_distribution():
    def chance(odds):
        return nchypergeom_fisher.pmf(4, 40, 10, 7, odds)

    scores = weigh(Evidence(), Counts(ok=6, server_errors=4), Counts(ok=27, server_errors=3)).scores
    for score, odds in zip(scores, (2.5, 6, 40, 1000), strict=True):
        assert score / scores[0] == pytest.approx(chance(odds) / chance(2.5))


@pytest.mark.parametrize("rate", [0.02, 0.3])
def test_equal_versions_are_not_told_apart_in_an_hour(rate):
    assert rounds_until_clear(random.Random(0), [(rate, rate)] * 7200, 4, 8) == math.inf


def test_an_outage_of_both_versions_says_nothing_though_the_new_one_has_most_of_its_requests():
    evidence = Evidence()
    for _ in range(50):
        evidence = weigh(evidence, Counts(ok=5), Counts(ok=500))
        evidence = weigh(evidence, Counts(server_errors=500), Counts(server_errors=5))
        assert not evidence.is_clear


def test_deaths_now_and_then_do_not_add_up():
    evidence = Evidence()
    for _ in range(50):
        for new in Counts(server_errors=64), Counts(server_errors=8), Counts(ok=5000):
            evidence = weigh(evidence, new, Counts(ok=500))
            assert not evidence.is_clear


@pytest.mark.parametrize(("new", "old", "most"), [(1, 0, 3), (0.2, 0, 15), (0.05, 0, 60), (0.6, 0.2, 20)])
def test_a_worse_version_is_found_soon(new, old, most):
    for seed in range(10):
        assert 3 <= rounds_until_clear(random.Random(seed), [(new, old)] * most) <= most


def test_a_long_good_past_hardly_delays_the_verdict():
    assert rounds_until_clear(random.Random(0), [(1, 0)] * 10, evidence=Evidence(rounds=10**7)) <= 10


def seconds_on_trial(new, old, ongoing=0):
    """`new` and `old` are the counts of each half second."""
    totals = {"new": Counts(), "old": Counts()}
    trial = Trial("new", "old", totals, Counts(), 0)
    for tick in range(1, 1000):
        now = tick / 2
        totals = {"new": totals["new"] + new, "old": totals["old"] + old}
        trial.observe(totals, False, now)
        if trial.verdict or trial.has_passed(now, now if new.total + old.total else -60, {"new": ongoing}):
            return now, trial.verdict
    return None


@pytest.mark.parametrize(
    ("new", "old", "ongoing", "seconds"),
    [
        (Counts(), Counts(), 0, 0.5),
        (Counts(ok=500), Counts(ok=500), 4, 2),
        (Counts(ok=1), Counts(ok=1), 0, 10),
        (Counts(ok=50, client_errors=500), Counts(ok=500), 0, 2),
        (Counts(server_errors=50), Counts(server_errors=50), 0, 2),
        (Counts(), Counts(ok=5), 4, 90),
    ],
    ids=["idle", "busy", "quiet", "client errors", "both fail", "hanging"],
)
def test_how_long_the_old_replicas_are_kept(new, old, ongoing, seconds):
    assert seconds_on_trial(new, old, ongoing) == (seconds, None)


def test_a_trial_goes_on_while_few_requests_look_bad():
    seconds, verdict = seconds_on_trial(Counts(server_errors=1, client_errors=3), Counts(ok=1))
    assert (
        verdict
        == "version new failed 15 of 15 requests (100%), while version old failed 0 of 15 requests (0%)"
    )
    assert seconds == 7.5


def test_a_canary_that_fails_its_sockets_is_found_though_the_old_versions_never_end():
    versions = Versions(spec_of("old"), spec_of("new"), 0.5)
    old, new = (each.revision for each in versions.specs)
    rollout, health = Rollout(random.Random(0)), HealthWatch()
    for revision in old, new:
        rollout.added(revision, revision)
        rollout.replicas[revision].routed = True
    course = Course(versions, rollout, 0)
    for tick in range(8):
        health.latest = Health(10 * tick, 10 * tick, parked=10 * tick)
        course.judge({new: Counts(server_errors=10 * tick)}, [(old, health)], tick / 2)
    assert course.failing_canary
