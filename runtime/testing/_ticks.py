"""Letting a cluster's periodic work sleep through a stretch in which nothing happens.

A simulated day has a million heartbeats, health checks and polls. Each of those loops waits with `wire.tick`,
and each detector of silence counts ticks. So if every tick comes late together, nothing times out, just as
when all machines are frozen at once. Calls, timers and the user's own sleeps are never late.
"""

import math
from weakref import WeakKeyDictionary, WeakSet

import trio
from trio.lowlevel import Task

_LONGEST_DELAY_SECONDS = 1e7

cluster_nurseries = WeakSet[trio.Nursery]()
"""Those of every simulated cluster and its client. Any other task is the test's."""


class Ticks(trio.abc.Instrument):
    """Ticks are on time for `patience` seconds after the test last ran, and then at doubling intervals."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._on_time_until = trio.current_time() + patience
        self._delayed = WeakKeyDictionary[trio.CancelScope, float]()
        self._ours: set[Task] = set()

    def next(self, seconds: float) -> trio.CancelScope:
        due = trio.current_time() + seconds
        if due <= self._on_time_until:
            return trio.move_on_at(due)
        doublings = math.ceil(math.log2((due - self._on_time_until) / self._patience + 1))
        round_at = self._on_time_until + self._patience * (2**doublings - 1)
        scope = trio.move_on_at(min(round_at, due + _LONGEST_DELAY_SECONDS))
        self._delayed[scope] = due
        return scope

    def stir(self, seconds: float = 0) -> None:
        """Keep ticks on time for this long, and then for `patience`."""
        self._on_time_until = max(self._on_time_until, trio.current_time() + seconds + self._patience)
        while self._delayed:
            scope, due = self._delayed.popitem()
            scope.deadline = due

    def before_task_step(self, task: Task) -> None:
        if task in self._ours:
            return
        ancestor: Task | None = task
        while ancestor is not None and (nursery := ancestor.parent_nursery) is not None:
            if nursery in cluster_nurseries:
                self._ours.add(task)
                return
            ancestor = nursery.parent_task
        self.stir()

    def task_exited(self, task: Task) -> None:
        self._ours.discard(task)
