"""Restart policy: which children to stop and start after a death. No I/O and no clock."""

import enum
import itertools
from collections import deque
from collections.abc import Hashable
from random import Random
from typing import Generic, Literal, TypeAlias, TypeVar, get_args

from actors._base.causes import Cause, NodeLost, Stopped
from actors._base.quick_dataclass import dataclass

Strategy: TypeAlias = Literal["one_for_one", "one_for_all", "rest_for_one"]
"""Which children restart when one dies: only that one, all of them, or it and those started after it."""
Restart: TypeAlias = Literal["permanent", "transient", "temporary"]
"""When a child is restarted: after any death, only after a failure, or never. `actors.stop` is final."""
K = TypeVar("K", bound=Hashable)

FIRST_BACKOFF_SECONDS = 0.05
MAX_BACKOFF_SECONDS = 2.0
MOST_STOPPED_IN_TURN = 16
"""Under `one_for_one`, more than this many children of one class in a row stop together."""


def check_restart(restart: str) -> None:
    _check_choice("restart", restart, get_args(Restart))


def wants_restart(restart: Restart, cause: Cause) -> bool:
    if restart == "temporary" or cause == Stopped("request"):
        return False
    return restart == "permanent" or not isinstance(cause, Stopped)


def restart_backoff(earlier_failures: int, random: Random, cap: float = MAX_BACKOFF_SECONDS) -> float:
    """Seconds to wait before a restart: none the first time, then doubling, with jitter."""
    if earlier_failures == 0:
        return 0.0
    longest = min(cap, FIRST_BACKOFF_SECONDS * 2.0 ** min(earlier_failures - 1, 16))
    return longest * random.uniform(0.75, 1.0)


@dataclass(frozen=True)
class Start(Generic[K]):
    child: K
    delay: float


@dataclass(frozen=True)
class Stop(Generic[K]):
    child: K
    final: bool


@dataclass(frozen=True)
class Retire(Generic[K]):
    child: K


@dataclass(frozen=True)
class GiveUp(Generic[K]):
    child: K


Action: TypeAlias = Start[K] | Stop[K] | Retire[K] | GiveUp[K]


class _State(enum.Enum):
    RUNNING = enum.auto()
    TO_STOP = enum.auto()  # To be stopped when its turn comes.
    WAITING = enum.auto()  # Dead, and to be started when its turn comes.
    STARTING = enum.auto()


class RestartPlan(Generic[K]):
    """Turns events into actions. Children stop in reverse order, and restart in order."""

    def __init__(self, strategy: Strategy, max_restarts: int, within: float, random: Random) -> None:
        _check_choice("strategy", strategy, get_args(Strategy))
        if type(max_restarts) is not int or max_restarts < 0 or not within > 0:
            raise ValueError("max_restarts must be a whole number, at least 0, and within must be above 0")
        self.closing = False
        self._strategy = strategy
        self._max_restarts = max_restarts
        self._within = within
        self._random = random
        self._kinds: dict[K, Restart] = {}
        self._states: dict[K, _State] = {}
        self._to_stop: list[K] = []
        self._to_start: deque[K] = deque()
        self._classes: dict[K, Hashable] = {}
        self._stopping: set[K] = set()
        self._starting: K | None = None
        self._delay = 0.0
        self._restarts: list[tuple[float, K]] = []  # (when it leaves the window, the child)

    def add(self, child: K, restart: Restart, cls: Hashable = None) -> None:
        """Add a child whose first start has succeeded."""
        self._classes[child] = cls
        self._kinds[child] = restart
        self._states[child] = _State.RUNNING

    def discard(self, child: K) -> list[Action[K]]:
        """Retire a child that was cancelled from outside, and so must not be restarted."""
        self._stop_waiting_for(child)
        return [self._retire(child), *self._advance()]

    def restarted(self, child: K) -> list[Action[K]]:
        if self._states[child] is _State.STARTING:
            self._states[child] = _State.RUNNING
        if child == self._starting:
            self._starting = None
        return self._advance()

    def died(self, child: K, cause: Cause, now: float) -> list[Action[K]]:
        expected = self._states[child] is _State.TO_STOP
        stopped_by_us = child in self._stopping and cause != Stopped("request")
        self._stop_waiting_for(child)
        kind = self._kinds[child]
        if self.closing or not (kind != "temporary" if stopped_by_us else wants_restart(kind, cause)):
            return [self._retire(child), *self._advance()]
        self._states[child] = _State.WAITING
        delay = 0.0 if expected or isinstance(cause, NodeLost) else self._charge(child, now)
        if delay is None:
            return [GiveUp(child), *self.close()]
        if self._strategy == "one_for_one":
            self._states[child] = _State.STARTING
            return [Start(child, delay)]
        if not expected:
            self._delay = max(self._delay, delay)
            members = list(self._states)
            first = 0 if self._strategy == "one_for_all" else members.index(child)
            self._mark_to_stop(members[first:])
        return self._advance()

    def close(self) -> list[Action[K]]:
        self.closing = True
        waiting = [child for child, state in self._states.items() if state is _State.WAITING]
        retirements = [self._retire(child) for child in waiting]
        self._mark_to_stop(list(self._states))
        return [*retirements, *self._advance()]

    def _charge(self, child: K, now: float) -> float | None:
        """Count a restart against the budget. Return its backoff, or None if the budget is used up."""
        restarts = [(expiry, earlier) for expiry, earlier in self._restarts if expiry >= now]
        if len(restarts) >= self._max_restarts:
            return None
        delay = restart_backoff(sum(earlier == child for _, earlier in restarts), self._random)
        # Backoff time does not count towards the restart window. Otherwise a long backoff would let a child
        # crash for ever.
        together = self._strategy != "one_for_one"
        self._restarts = [
            (expiry + delay if together or earlier == child else expiry, earlier)
            for expiry, earlier in [*restarts, (now + self._within, child)]
        ]
        return delay

    def _stop_waiting_for(self, child: K) -> None:
        self._stopping.discard(child)
        self._starting = None if child == self._starting else self._starting

    def _mark_to_stop(self, children: list[K]) -> None:
        for child in children:
            if self._states[child] is not _State.WAITING:
                self._states[child] = _State.TO_STOP
        self._to_stop = [child for child, state in self._states.items() if state is _State.TO_STOP]
        self._to_start = deque(self._states)

    def _retire(self, child: K) -> Retire[K]:
        del self._kinds[child], self._states[child], self._classes[child]
        return Retire(child)

    def _take_others_like(self, child: K) -> list[K]:
        """The children that stop together with `child`. Many of one class are a pool, which has no order."""
        if self._strategy != "one_for_one" or (cls := self._classes[child]) is None:
            return []
        living = (each for each in reversed(self._to_stop) if each in self._states)
        others = list(itertools.takewhile(lambda each: self._classes[each] == cls, living))
        if len(others) < MOST_STOPPED_IN_TURN:
            return []
        del self._to_stop[self._to_stop.index(others[-1]) :]
        return others

    def _advance(self) -> list[Action[K]]:
        if self._stopping:
            return []
        while self._to_stop:
            child = self._to_stop.pop()
            if self._states.get(child) is _State.TO_STOP:
                children = [child, *self._take_others_like(child)]
                self._stopping.update(children)
                return [
                    Stop(each, final=self.closing or self._kinds[each] == "temporary") for each in children
                ]
        while self._to_start and self._starting is None:
            child = self._to_start.popleft()
            if self._states.get(child) is _State.WAITING:
                self._states[child] = _State.STARTING
                self._starting = child
                delay, self._delay = self._delay, 0.0
                return [Start(child, delay)]
        return []


def _check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}")
