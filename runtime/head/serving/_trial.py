"""Whether a new version fails clearly more often than the old one. No I/O and no clock.

A test of significance that is repeated twice a second is sure to fire by chance in the end. So this is a
sequential test, whose chance of ever firing wrongly is bounded, however long it runs (Ville's inequality).

The requests are cut into rounds, each with requests to both versions. As in Fisher's exact test, a round is
judged only by how its failures are divided between the versions, so a failure that both share says nothing,
whenever it begins. Each round multiplies the evidence by a likelihood ratio: how much likelier that division
is if the new version is worse. Each round also adds a small stake of its own, and all stakes sum to 1, so
that a version which turns bad late is not excused by its past.
"""

import math
from dataclasses import field, replace

from actors.basics import dataclass
from runtime.model.serving._counts import Counts

FALSE_ALARM_CHANCE = 0.001
_TOLERATED_ODDS = 1.5
"""A version whose odds of failing are up to this many times the old one's is not clearly worse."""
_WORSE_ODDS = 2.5, 6.0, 40.0, 1000.0
_MOST_PER_ROUND = 30.0
"""One death fails many requests at once, so one round must not be enough. With this limit it takes three."""
_DISCOUNT_PER_SUCCESS = 0.005
"""Evidence fades with each success, so that failures of well under 1% never add up."""
_FEWEST_FAILURES = 5
_FEWEST_IN_ROUND = 10
_FEWEST_OLD_IN_ROUND = 3
_SHORTEST_ROUND_SECONDS = 0.45

_MOST_DEATHS = 3

_SHORTEST_SECONDS = 2.0
_ENOUGH_REQUESTS = 100
_USUAL_SECONDS = 10.0
_LONGEST_SECONDS = 90.0
"""Longer than the default `request_timeout`, so that a version whose requests hang is seen to fail."""
_IDLE_SECONDS = 1.5
_IDLE_SECONDS_WHILE_BUSY = 5.0


@dataclass(frozen=True)
class Evidence:
    rounds: int = 0
    """How many rounds have had a failure."""
    scores: tuple[float, ...] = (0.0,) * len(_WORSE_ODDS)
    new: Counts = field(default_factory=Counts)
    """The new version's requests since the scores began to rise. `old` is the old version's."""
    old: Counts = field(default_factory=Counts)

    @property
    def is_clear(self) -> bool:
        is_strong = sum(self.scores) / len(self.scores) >= 1 / FALSE_ALARM_CHANCE
        return is_strong and self.new.server_errors >= _FEWEST_FAILURES


def weigh(evidence: Evidence, new: Counts, old: Counts) -> Evidence:
    """Add one round, in which the versions answered `new` and `old`, to the evidence."""
    has_failures = bool(new.server_errors or old.server_errors)
    rounds = evidence.rounds + has_failures
    stake = 1 / math.log2(rounds + 1) - 1 / math.log2(rounds + 2) if has_failures else 0.0
    if max(evidence.scores) < stake:
        evidence = Evidence(rounds, evidence.scores)
    baseline = _log_likelihood(_TOLERATED_ODDS, new, old) + _DISCOUNT_PER_SUCCESS * new.ok
    most = math.log(_MOST_PER_ROUND)
    ratios = [math.exp(min(_log_likelihood(odds, new, old) - baseline, most)) for odds in _WORSE_ODDS]
    scores = tuple((score + stake) * ratio for score, ratio in zip(evidence.scores, ratios, strict=True))
    return Evidence(rounds, scores, evidence.new + new, evidence.old + old)


def _log_likelihood(odds: float, new: Counts, old: Counts) -> float:
    """The log of the chance that the new version got its part of the failures, less a constant."""
    failed = new.server_errors + old.server_errors
    terms = [
        _log_choose(_served(new), count) + _log_choose(_served(old), failed - count) + count * math.log(odds)
        for count in range(max(0, failed - _served(old)), min(failed, _served(new)) + 1)
    ]
    top = max(terms)
    return new.server_errors * math.log(odds) - top - math.log(sum(math.exp(each - top) for each in terms))


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _served(counts: Counts) -> int:
    """Errors that are the client's say nothing about a version, so they count on neither side."""
    return counts.ok + counts.server_errors


def _failure_rate(counts: Counts) -> float:
    return counts.server_errors / max(1, _served(counts))


class Trial:
    """Follows the totals of two versions from the moment when both have traffic."""

    def __init__(self, new: str, old: str, totals: dict[str, Counts], old_lately: Counts, now: float) -> None:
        """`old_lately` stands in for the old version's requests if that has had to give up its replicas."""
        self.new, self.old = new, old
        self._began = self._round_began = now
        self._at_start = self._at_round = self._latest = self._read(totals)
        # One sample serves for many rounds, so assume that it was a lucky one.
        luck = min(old_lately.ok, round(3 + 2 * math.sqrt(old_lately.server_errors)))
        self._old_lately = Counts(old_lately.ok - luck, 0, old_lately.server_errors + luck)
        self._evidence = Evidence()
        self._deaths: list[float] = []
        self._has_old_died = False
        self.verdict: str | None = None
        """The evidence in words, once the new version has been found to be worse."""

    def observe(self, totals: dict[str, Counts], old_is_gone: bool, now: float) -> None:
        self._latest = self._read(totals)
        if now < self._round_began + _SHORTEST_ROUND_SECONDS:
            return
        new, old = self._since(self._at_round)
        if old_is_gone:
            old = self._old_lately
        has_both = _served(new) and _served(old) >= _FEWEST_OLD_IN_ROUND
        if self.verdict is None and has_both and _served(new + old) >= _FEWEST_IN_ROUND:
            self._at_round, self._round_began = self._latest, now
            self._evidence = weigh(self._evidence, new, old)
            if self._evidence.is_clear:
                new, old = self._evidence.new, self._old_lately if old_is_gone else self._evidence.old
                self.verdict = (
                    f"version {self.new} failed {_show(new)}, while version {self.old} "
                    f"{'had failed at most' if old_is_gone else 'failed'} {_show(old)}"
                )

    def note_death(self, version: str, cause: str, now: float) -> None:
        """An idempotent request that kills a replica is retried on the old version, and so is no failure.

        Once the old version has gone, it would be. So during a rollout, deaths are evidence too.
        """
        self._has_old_died |= version == self.old
        if version == self.new and all(now - each >= 1 for each in self._deaths):
            self._deaths.append(now)
            if len(self._deaths) >= _MOST_DEATHS and not self._has_old_died and self.verdict is None:
                self.verdict = (
                    f"replicas of version {self.new} died {len(self._deaths)} times as they served, and none "
                    f"of version {self.old} did; the last cause was: {cause}"
                )

    def has_passed(self, now: float, last_request: float, ongoing: dict[str, int]) -> bool:
        """Whether a rollout has seen enough of the new version, or all that it can, to drain the old one."""
        new, old = self._since(self._at_start)
        seconds, idle = now - self._began, now - last_request
        if self.verdict is not None or seconds >= _LONGEST_SECONDS:
            return self.verdict is None
        if self._deaths and now < self._deaths[-1] + _USUAL_SECONDS:
            return False
        if ongoing.get(self.new) and _served(old) and not _served(new):
            return False  # Its requests may be hanging.
        if _failure_rate(new) > _TOLERATED_ODDS * _failure_rate(old) + 0.01:
            return idle >= _USUAL_SECONDS
        if idle >= (_IDLE_SECONDS_WHILE_BUSY if any(ongoing.values()) else _IDLE_SECONDS):
            return True
        return seconds >= (_SHORTEST_SECONDS if _served(new) >= _ENOUGH_REQUESTS else _USUAL_SECONDS)

    def _read(self, totals: dict[str, Counts]) -> tuple[Counts, Counts]:
        return totals.get(self.new, Counts()), totals.get(self.old, Counts())

    def _since(self, then: tuple[Counts, Counts]) -> tuple[Counts, Counts]:
        # An open socket is a success for now, and may yet end in a failure.
        new, old = (now - before for now, before in zip(self._latest, then, strict=True))
        new, old = replace(new, ok=max(0, new.ok)), replace(old, ok=max(0, old.ok))
        if not _is_hanging(new, old):
            return replace(new, abandoned=0), replace(old, abandoned=0)
        return _blame_abandoned(new), _blame_abandoned(old)


def _is_hanging(new: Counts, old: Counts) -> bool:
    """Whether the new version answered nothing, though its callers waited longer than the old one needs."""
    usual = old.quantile(0.9) if new.abandoned and not new.ok and old.ok else None
    return usual is not None and new.seconds > usual * new.total


def _blame_abandoned(counts: Counts) -> Counts:
    return counts + Counts(client_errors=-counts.abandoned, server_errors=counts.abandoned)


def _show(counts: Counts) -> str:
    hung = f"; {counts.abandoned} hung until their callers gave up" if counts.abandoned else ""
    return f"{counts.server_errors} of {_served(counts)} requests ({_failure_rate(counts):.0%}{hung})"
