"""The pure decisions: rollout and scaling."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import Autoscale
from runtime.head.serving._rollout import PROBATION_SECONDS, Drain, Goal, Rollout, Start
from runtime.head.serving._scaling import ReplicaScaler


class World:
    """Carries out a rollout's steps at random, with room for only so many running replicas."""

    def __init__(self, seed, room):
        self.random, self.room, self.now = random.Random(seed), room, 0.0
        self.rollout = Rollout(self.random)
        self.ids = map(str, itertools.count())
        self.placed = set()

    def step(self, goal):
        for step in self.rollout.plan(goal, self.now):
            for _ in range(step.count if isinstance(step, Start) else 0):
                self.rollout.added(next(self.ids), goal.revision)
        id, replica = self.random.choice(list(self.rollout.replicas.items()))
        if replica.state == "draining":
            self.rollout.died(id, self.now)
            self.placed.discard(id)
        elif replica.state == "starting" and len(self.placed) < self.room:
            self.rollout.ready(id, self.random.choice("xy"), self.now)
            self.placed.add(id)
        elif replica.state == "running":
            self.rollout.passed_check(id, self.now)
        self.now += 0.25

    def available(self):
        return sum(each.routed for each in self.rollout.replicas.values())

    def settle(self, goal, least_available):
        for _ in range(2000):
            self.step(goal)
            assert self.available() >= least_available
            revisions = {each.revision for each in self.rollout.replicas.values()}
            if self.rollout.is_serving(goal) and revisions <= {goal.revision}:
                return
        pytest.fail("it did not converge")


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.integers(0, 999), st.integers(1, 5), st.integers(0, 2), st.integers(0, 5), st.integers(0, 40))
def test_a_rollout_and_its_reversal_converge_within_max_unavailable(
    seed, count, unavailable, spare, reverse_at
):
    world = World(seed, count + (spare or int(not unavailable)))
    old, new = Goal("old", count, unavailable), Goal("new", count, unavailable, probation=True)
    world.settle(old, 0)
    for _ in range(reverse_at):
        world.step(new)
        assert world.available() >= count - unavailable
    world.settle(old, count - unavailable)
    world.settle(new, count - unavailable)
    assert len(world.rollout.replicas) == count


def test_a_new_replica_takes_no_traffic_until_its_probation_is_over():
    rollout, goal = Rollout(random.Random(0)), Goal("new", 1, probation=True)
    for id in "old", "new":
        rollout.added(id, id)
        rollout.ready(id, "n", 10)
    rollout.replicas["old"].routed = True
    assert rollout.plan(goal, 10) == []
    rollout.passed_check("new", 11)
    assert rollout.plan(goal, 10 + PROBATION_SECONDS) == []
    rollout.passed_check("new", 10 + PROBATION_SECONDS)
    assert rollout.plan(goal, 10 + PROBATION_SECONDS) == [Drain("old")]


def test_replicas_that_fail_at_once_are_replaced_with_backoff_and_others_at_once():
    rollout, goal = Rollout(random.Random(0)), Goal("v", 1)
    for id in "abc":
        rollout.added(id, "v")
        rollout.died(id, 0)
    assert rollout.plan(goal, 0) == []
    assert rollout.plan(goal, rollout.next_change(0)) == [Start(1, goal.revision)]
    rollout.added("d", "v")
    rollout.ready("d", "n", 1)
    rollout.died("d", 2)
    assert rollout.plan(goal, 2) == [Start(1, goal.revision)]


def fail_rounds(rollout, count, rounds, *, get_ready=False):
    """The wait after each round of replicas that all fail."""
    for _ in range(rounds):
        for id in range(count):
            rollout.added(id, "v")
            if get_ready:
                rollout.ready(id, "n", 0)
        for id in range(count):
            rollout.died(id, 0)
        yield 0 if rollout.plan(Goal("v", count), 0) else rollout.next_change(0)


@pytest.mark.parametrize("count", [1, 16])
def test_replicas_that_cannot_start_are_tried_ever_more_rarely(count):
    waits = list(fail_rounds(Rollout(random.Random(0)), count, 30))
    assert waits[0] == 0 < waits[1] <= 0.05
    assert all(15 <= each <= 20 for each in waits[10:])
    assert max(fail_rounds(Rollout(random.Random(0)), count, 30, get_ready=True)) <= 2


def test_a_new_replica_that_lasts_ends_the_backoff_and_an_old_one_does_not():
    rollout = Rollout(random.Random(0))
    rollout.added("old", "other")
    rollout.ready("old", "n", -10)
    rollout.passed_check("old", 0)
    rollout.added("failed", "v")
    rollout.died("failed", 0)
    rollout.passed_check("old", 1)
    assert rollout.is_failing
    rollout.added("new", "v")
    rollout.ready("new", "n", 1)
    rollout.passed_check("new", 1 + PROBATION_SECONDS)
    assert not rollout.is_failing


def test_scaling_down_takes_from_the_most_crowded_node():
    rollout = Rollout(random.Random(0))
    for time, (id, node) in enumerate([("a", "x"), ("b", "x"), ("c", "y")]):
        rollout.added(id, "v")
        rollout.ready(id, node, time)
    assert rollout.plan(Goal("v", 2), 5) == [Drain("b")]


def counts(policy, demands, scaling=None):
    """The count after each half second."""
    scaling = scaling or ReplicaScaler(0, 0)
    for tick, demand in enumerate(demands):
        scaling.observe(demand, False, policy, tick / 2)
        yield scaling.count(policy)


def test_scaling_is_quick_upwards_and_does_not_flap():
    found = list(
        counts(Autoscale(0, 10, 2, down_after=10), [0] * 4 + [8] * 6 + ([0] * 8 + [8] * 6) * 5 + [0] * 30)
    )
    assert found[:4] == [0] * 4
    assert set(found[8:80]) == {4}
    assert found[80:] == sorted(found[80:], reverse=True)
    assert found[-1] == 0


def test_scaling_keeps_to_its_bounds():
    assert set(counts(Autoscale(2, 3, 1, down_after=1), [100] * 5 + [0] * 20)) == {2, 3}


def test_a_tiny_target_asks_for_the_most_replicas():
    assert list(counts(Autoscale(0, 3, 1e-320), [1])) == [3]


def test_a_dead_routers_demand_lapses():
    scaling = ReplicaScaler(0, 0)
    scaling.report_queue("router", 10, 0)
    found = list(counts(Autoscale(0, 5, 2, down_after=2), [0] * 40, scaling))
    assert found[0] == 5
    assert set(found[16:]) == {0}


def test_requests_too_short_to_be_sampled_keep_one_replica():
    scaling, policy = ReplicaScaler(1, 0), Autoscale(0, 5, 2, down_after=2)
    for second in range(10):
        scaling.observe(0, True, policy, second)
    assert scaling.count(policy) == 1


@pytest.mark.parametrize("args", [(-1, 1, 1), (2, 1, 1), (0, 0, 1), (0, 1, 0), (0, 1.5, 1), (0, 10**9, 1)])
def test_bad_autoscale_bounds_are_refused(args):
    with pytest.raises(ValueError, match="must be"):
        Autoscale(*args)
