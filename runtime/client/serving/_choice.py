"""Which replica a request goes to, and whether a failed one may go again. No I/O and no clock."""

import hashlib
import random as randomness
from collections.abc import Sequence
from functools import partial
from typing import Generic, Protocol, TypeVar

from runtime.model.serving._spec import Member

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Placed(Protocol):
    @property
    def place(self) -> bytes:
        """What keys are hashed on. A replacement has the place of the replica that it replaces."""


class Candidate(Placed, Protocol):
    near: bool
    max_ongoing: int

    def load(self) -> float:
        """Return the replica's known running and waiting requests, or infinity if it cannot be reached."""

    def keeps_up_with(self, count: float) -> bool:
        """Whether the replica answers fast enough to hold `count` requests, which is over `max_ongoing`."""


C = TypeVar("C", bound=Candidate)
P = TypeVar("P", bound=Placed)


class Chooser(Generic[C]):
    """Chooses among fixed replicas in constant time. A new one is made whenever the replicas change."""

    def __init__(self, replicas: Sequence[C], at_once: int, random: randomness.Random) -> None:
        self.replicas = replicas
        near = [each for each in replicas if each.near]
        self._near = near if len(near) < len(replicas) else []
        self._at_once = at_once
        self._random = random.random

    def choose(self) -> C | None:
        """Pick the less loaded of two random replicas. Prefer one on this node if it can start at once."""
        if self._near:
            replica, load = self._better_of_two(self._near)
            if load < min(self._at_once, replica.max_ongoing):
                return replica
        if not self.replicas:
            return None
        replica, load = self._better_of_two(self.replicas)
        if load >= replica.max_ongoing and not replica.keeps_up_with(load + 1):
            return min(filter(has_room, self.replicas), key=lambda each: each.load(), default=None)
        return replica

    def _better_of_two(self, replicas: Sequence[C]) -> tuple[C, float]:
        count = len(replicas)
        if count == 1:
            return replicas[0], replicas[0].load()
        first = int(self._random() * count)
        one, other = replicas[first], replicas[(first + 1 + int(self._random() * (count - 1))) % count]
        one_load, other_load = one.load(), other.load()
        return (one, one_load) if one_load <= other_load else (other, other_load)


def place_of(member: Member) -> bytes:
    return (member.id if member.place is None else str(member.place)).encode()


def owner_of(key: str, replicas: Sequence[P]) -> P | None:
    """Pick a key's replica by rendezvous hashing, so that a change of replicas moves few keys.

    In a rollout, two replicas may have one place. The later one, which is of the new version, gets its keys.
    """
    encoded = key.encode(errors="surrogatepass")
    hash_key = partial(hashlib.blake2b, encoded, digest_size=8)
    return max(reversed(replicas), key=lambda each: hash_key(key=each.place).digest(), default=None)


def point_of_key(key: str) -> float:
    """Map a key to a number from 0 to 1, the same in every process. A canary gets those below its share."""
    return int.from_bytes(hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=6).digest()) / 2**48


def point_of_request(number: int, offset: float) -> float:
    """Like `point_of_key`, for a request with no key.

    Steps of the golden ratio cover the range evenly, so even a short run of requests is divided in the right
    proportion. They also have no period, with which a pattern in the requests could fall in step.
    """
    return (offset + number * _GOLDEN_RATIO) % 1


def has_room(replica: Candidate) -> bool:
    load = replica.load()
    return load < replica.max_ongoing or replica.keeps_up_with(load + 1)


class RetryBudget:
    """Limits reruns, so that they cannot multiply the load. Time and ordinary requests refill the budget."""

    PER_REQUEST = 0.2
    PER_SECOND = 10.0

    def __init__(self, now: float) -> None:
        self._owed = 0.0
        self._requests = 0
        self._time = now

    def spend(self, requests: int, burst: int, now: float, longest: float) -> float | None:
        """Take one rerun, and return the seconds that it must wait. Return None if that is over `longest`.

        It waits and does not fail, because another request's crashes may have used up the budget. `requests`
        is the total so far, and `burst` the capacity.
        """
        earned = (requests - self._requests) * self.PER_REQUEST + (now - self._time) * self.PER_SECOND
        self._owed, self._requests, self._time = max(0.0, self._owed - earned), requests, now
        if (pause := max(0.0, self._owed + 1 - burst) / self.PER_SECOND) > longest:
            return None
        self._owed += 1
        return pause
