"""The pure restart policy, driven by seeded random events."""

import random

import pytest

from actors import Crashed, Killed, NodeLost, Stopped
from actors._local.restart_policy import GiveUp, RestartPlan, Retire, Start, Stop

CAUSES = [Killed(), Crashed("Error", ""), Stopped("itself"), Stopped("request"), NodeLost("node")]


class World:
    """Carries out a plan's actions at random moments, and checks each of them."""

    def __init__(self, strategy, seed):
        self.random = random.Random(seed)
        self.budget = self.random.choice([0, 3, 1000])
        self.plan = RestartPlan(strategy, self.budget, 5.0, self.random)
        self.grouped = strategy != "one_for_one"
        self.states = {}
        self.kinds = {}
        self.stopping = None
        self.failures = 0
        self.now = 0.0

    def step(self):
        self.now += self.random.expovariate(2)
        living = [child for child, state in self.states.items() if state != "dead"]
        chance = self.random.random()
        if not self.plan.closing and (chance < 0.2 or not living):
            child = len(self.kinds)
            self.kinds[child] = self.random.choice(["permanent", "permanent", "transient", "temporary"])
            self.states[child] = "running"
            self.plan.add(child, self.kinds[child])
        elif living and chance < 0.45:
            self.die(self.random.choice(living), self.random.choice(CAUSES))
        elif living and chance < 0.48:
            child = self.random.choice(living)
            self.note_end(child)
            self.carry_out(self.plan.discard(child))
        else:
            self.make_progress()

    def make_progress(self):
        due = [child for child, state in self.states.items() if state == "starting" or child == self.stopping]
        if due and (child := self.random.choice(due)) == self.stopping:
            self.die(child, Stopped("supervisor"))
        elif due:
            self.states[child] = "running"
            self.carry_out(self.plan.restarted(child))
        return bool(due)

    def note_end(self, child):
        self.states[child] = "dead"
        self.stopping = None if child == self.stopping else self.stopping

    def die(self, child, cause):
        self.failures += child != self.stopping and not isinstance(cause, NodeLost)
        self.note_end(child)
        closing = self.plan.closing
        self.carry_out(self.plan.died(child, cause, self.now))
        if closing or self.kinds[child] == "temporary" or cause == Stopped("request"):
            assert child not in self.states
        elif self.kinds[child] == "permanent" and not self.plan.closing:
            assert child in self.states

    def carry_out(self, actions):
        for action in actions:
            child = action.child
            match action:
                case Start():
                    assert self.states[child] == "dead" and not self.plan.closing
                    assert 0 <= action.delay <= 2
                    if self.grouped:
                        assert self.stopping is None
                        assert all(
                            state == "running" for other, state in self.states.items() if other < child
                        )
                    self.states[child] = "starting"
                case Stop():
                    assert self.states[child] != "dead" and self.stopping is None
                    assert self.grouped or self.plan.closing
                    if self.plan.closing:
                        assert action.final and child == max(self.states)
                    self.stopping = child
                case Retire():
                    assert self.states.pop(child) == "dead"
                case GiveUp():
                    assert self.failures > self.budget and self.plan.closing


@pytest.mark.parametrize("strategy", ["one_for_one", "one_for_all", "rest_for_one"])
def test_any_history_settles_and_closes(strategy):
    for seed in range(300):
        world = World(strategy, seed)
        for _ in range(60):
            world.step()
        if seed % 2:
            while world.make_progress():
                pass
            assert set(world.states.values()) <= {"running"}, seed
        world.carry_out(world.plan.close())
        while world.make_progress():
            pass
        assert world.states == {}, seed


def test_lost_node_is_not_charged_to_the_budget():
    plan = RestartPlan("one_for_one", 0, 5.0, random.Random(0))
    plan.add("a", "transient")
    assert plan.died("a", NodeLost("node"), 0.0) == [Start("a", 0.0)]
    assert plan.restarted("a") == []
    assert plan.died("a", Killed(), 0.0) == [GiveUp("a"), Retire("a")]
