"""Which replicas a deployment should start, route to and drain. No I/O and no clock."""

import math
import random as randomness
from collections import Counter
from collections.abc import Container
from typing import Literal, TypeAlias

from actors.basics import dataclass
from actors.wire import restart_backoff
from runtime.base._failure_count import FailureCount

PROBATION_SECONDS = 2.0
"""A new version's replica takes an old one's traffic once it passes a health check at this age."""
_SHORT_LIFE_SECONDS = 0.5
_LONGEST_START_BACKOFF_SECONDS = 20.0
"""Shorter than the default `restart_timeout`, so that a call made after the fault is fixed succeeds."""


@dataclass
class ReplicaState:
    revision: str
    state: Literal["starting", "running", "draining"] = "starting"
    node: str | None = None
    ready_at: float = math.inf
    past_probation: bool = False
    routed: bool = False
    failures_before: int = 0
    place: int | None = None


@dataclass(frozen=True)
class Goal:
    revision: str
    count: int
    max_unavailable: int = 0
    probation: bool = False
    """Whether this revision is replacing one that works."""
    on_trial: bool = False
    """Whether the old replicas must stay, until the requests have shown that the new ones are no worse."""
    canary: "Goal | None" = None
    rejected: frozenset[str] = frozenset()
    """Revisions that are to stop serving at once, provided that any other replica serves."""
    outgoing: str | None = None
    """The revision that is being replaced. While its replicas are needed, one that fails is replaced too."""


@dataclass(frozen=True)
class Start:
    count: int
    revision: str


@dataclass(frozen=True)
class Drain:
    id: str


Step: TypeAlias = Start | Drain


class Rollout:
    """Moves a deployment's replicas towards a `Goal`. A rollback is just the old revision as the goal."""

    def __init__(self, random: randomness.Random) -> None:
        self.replicas: dict[str, ReplicaState] = {}
        self._random = random
        self._failures = FailureCount()
        self._start_after = -math.inf
        self._outgoing: str | None = None
        self.displaced: set[int | None] = set()
        """The places whose replicas were started while a node was lost or set aside. Each may move once."""
        self.moving: str | None = None
        """The replica that serves only until its successor on another node does."""
        self._vacated: dict[str, list[int]] = {}
        """By revision, the places of the replicas that failed and have not yet been replaced."""

    @property
    def is_failing(self) -> bool:
        return self._failures.count > 0

    def take_places(self, revision: str, count: int) -> list[int]:
        """Choose places for new replicas: first those of failed replicas, and then the lowest free ones."""
        taken = {
            each.place
            for id, each in self.replicas.items()
            if each.revision == revision and each.state != "draining" and id != self.moving
        }
        candidates = dict.fromkeys([*self._vacated.pop(revision, []), *range(len(taken) + count)])
        return [place for place in candidates if place not in taken][:count]

    def added(self, id: str, revision: str, place: int | None = None) -> None:
        self.replicas[id] = ReplicaState(revision, failures_before=self._failures.count, place=place)

    def ready(self, id: str, node: str | None, now: float) -> None:
        replica = self.replicas[id]
        replica.node, replica.ready_at = node, now
        if replica.state == "starting":
            replica.state = "running"

    def passed_check(self, id: str, now: float) -> None:
        replica = self.replicas[id]
        if not replica.past_probation and now >= replica.ready_at + PROBATION_SECONDS:
            replica.past_probation = True
            self._failures.reset()

    def withdraw(self, id: str) -> None:
        self.replicas[id].state, self.replicas[id].routed = "draining", False

    def retire(self, id: str) -> None:
        """Have a replica replaced, but leave it in routing until `withdraw`."""
        self.vacate(id)
        self.replicas[id].state = "draining"

    def choose_to_move(self, goal: Goal, revision: str, destination: str) -> str | None:
        """Pick a displaced replica whose node has two more than `destination`, if all else is at rest."""
        live = {id: each for id, each in self.replicas.items() if each.state != "draining"}
        is_whole = all(map(self.is_serving, filter(None, (goal, goal.canary))))
        if self.moving or not (is_whole and all(each.past_probation for each in live.values())):
            return None
        crowding = Counter(each.node for each in live.values())
        movable = {
            id: crowding[each.node]
            for id, each in live.items()
            if each.place in self.displaced and each.revision == revision
        }
        id = max(movable, key=movable.__getitem__, default=None)
        return id if id is not None and movable[id] > crowding[destination] + 1 else None

    def move(self, id: str) -> None:
        self.moving = id
        self.displaced.discard(self.replicas[id].place)
        self.vacate(id)

    def on_their_way(self, revision: str) -> list[str]:
        """Return the replicas of a revision that have been started, and do not serve yet."""
        own = {id: each for id, each in self.replicas.items() if each.revision == revision}
        return [id for id, each in own.items() if each.state != "draining" and not each.routed]

    def vacate(self, id: str) -> None:
        """Keep a failing replica's place for its replacement."""
        replica = self.replicas[id]
        if replica.state != "draining" and replica.place is not None:
            self._vacated.setdefault(replica.revision, []).append(replica.place)

    def died(self, id: str, now: float) -> None:
        self.vacate(id)
        replica = self.replicas.pop(id)
        if replica.state == "draining":
            self.moving = None if id == self.moving else self.moving
            return
        self.moving = None  # If its successor has failed, it stays.
        if now - replica.ready_at >= _SHORT_LIFE_SECONDS:
            self._failures.reset()
        else:
            self._failures.add(replica.failures_before)
        earlier = self._failures.earlier
        if replica.state == "starting":
            self._start_after = now + restart_backoff(earlier, self._random, _LONGEST_START_BACKOFF_SECONDS)
        else:
            # One bad request may have killed the replica, and other requests must not wait long for that.
            self._start_after = now + restart_backoff(earlier, self._random)

    def reset_backoff(self) -> None:
        """Forget the failures, which should not delay the starts of another revision."""
        self._failures.reset()
        self._start_after = -math.inf

    def plan(self, goal: Goal, now: float) -> list[Step]:
        """Update which replicas are routed to, and return what to do. Report each start to `added`."""
        live = {id: each for id, each in self.replicas.items() if each.state != "draining"}
        surplus: list[str] = []
        starts: list[Step] = []
        for part in filter(None, (goal, goal.canary)):
            own = [id for id, each in live.items() if each.revision == part.revision]
            for each in map(live.__getitem__, own):
                each.routed |= each.past_probation if part.probation else each.state == "running"
            if self.moving in own:
                own.remove(self.moving)
                if sum(live[id].routed for id in own) >= part.count:
                    surplus.append(self.moving)
            surplus += self._choose_to_drain(own, len(own) - part.count)
            if len(own) < part.count and now >= self._start_after:
                starts.append(Start(part.count - len(own), part.revision))
        revisions = goal.revision, goal.canary and goal.canary.revision
        outdated = {id: each for id, each in live.items() if each.revision not in revisions}
        outgoing = {id: each for id, each in outdated.items() if each.revision == goal.outgoing}
        if goal.outgoing != self._outgoing:
            # What was failing before the rollout is not kept up, as it could take the new version's room.
            self._outgoing, outgoing = goal.outgoing, {}
            self._vacated.pop(goal.outgoing or "", None)
        for each in outgoing.values():
            each.routed |= each.state == "running"
        rejected = goal.rejected
        if not any(each.routed and each.revision not in rejected for each in live.values()):
            rejected = frozenset()
        still_serving = [id for id, each in outdated.items() if each.routed and each.revision not in rejected]
        still_serving += [id for id, each in outgoing.items() if not each.routed]
        surplus += sorted(outdated.keys() - still_serving)
        ready = min(goal.count, self.count_routed(goal.revision))
        # Use `max_unavailable` only while new replicas may be waiting for the old ones' resources.
        needed = max(0, goal.count - goal.max_unavailable) if ready < goal.count else goal.count
        if goal.on_trial:
            ready = 0
        succeeded = {each.place for each in live.values() if each.routed and each.revision == goal.revision}
        surplus += self._choose_to_drain(still_serving, len(still_serving) + ready - needed, succeeded)
        if goal.outgoing is not None and now >= self._start_after:
            failed = len(self._vacated.get(goal.outgoing, ()))
            if (missing := min(failed, needed - ready - len(still_serving))) > 0:
                starts.append(Start(missing, goal.outgoing))
        for id in surplus:
            self.withdraw(id)
        return [*map(Drain, surplus), *starts]

    def next_change(self, now: float) -> float:
        """When `plan` might next say something new, if nothing happens before."""
        return self._start_after if self._start_after > now else math.inf

    def is_serving(self, goal: Goal) -> bool:
        """Whether the goal's revision has all its replicas."""
        return self.count_routed(goal.revision) >= goal.count

    def count_routed(self, revision: str) -> int:
        return sum(each.routed and each.revision == revision for each in self.replicas.values())

    def _choose_to_drain(
        self, ids: list[str], count: int, succeeded: Container[int | None] = ()
    ) -> list[str]:
        """Choose replicas to drain: those not yet serving, then the newest on the most crowded nodes.

        Those whose places are in `succeeded` go before the crowded, as a new replica is there for their keys.
        """
        if count <= 0 or count >= len(ids):
            return ids[::-1] if count > 0 else []
        remaining = {id: self.replicas[id] for id in ids}
        crowding = Counter(each.node for each in remaining.values())

        def expendability(id: str) -> tuple[bool, bool, int, float]:
            each = remaining[id]
            return not each.routed, each.place in succeeded, crowding[each.node], each.ready_at

        chosen = []
        for _ in range(count):
            chosen.append(id := max(remaining, key=expendability))
            crowding[remaining.pop(id).node] -= 1
        return chosen
