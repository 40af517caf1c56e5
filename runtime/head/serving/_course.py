"""Which versions a deployment should run, with how many replicas and what traffic. No I/O and no clock."""

import math
from collections import Counter
from dataclasses import replace
from typing import TypeAlias

import actors
from actors.basics import dataclass
from runtime.head.serving._configuring import ReplicaConfig
from runtime.head.serving._health import HealthWatch
from runtime.head.serving._rollout import Goal, Rollout
from runtime.head.serving._scaling import ReplicaScaler
from runtime.head.serving._trial import Trial
from runtime.model._specs import Exit
from runtime.model.serving._counts import Counts
from runtime.model.serving._spec import Autoscale, DeploymentSpec, Split, UserConfig
from runtime.model.serving._versions import Failure, Versions

Loads: TypeAlias = list[tuple[str, HealthWatch]]
"""Each replica's revision, and what its health checks have found."""


@dataclass
class Attempt:
    """A rollout in progress. Its versions are stored only once their replicas are serving."""

    versions: Versions
    subjects: frozenset[str]
    """The revisions that it is about. A canary's is not held up by trouble in the current version."""
    is_judged: bool
    on_trial: bool
    old_lately: Counts
    progressed_at: float
    share: float
    """The new version's part of the traffic. It never falls, so that a routing key never moves back."""
    failure: Failure | None = None
    is_accepted: bool = False


class Course:
    """Follows the stored versions, or those of an attempt until that fails."""

    def __init__(self, stored: Versions | None, rollout: Rollout, now: float) -> None:
        self.stored = stored
        self.attempt: Attempt | None = None
        self.last_request = -math.inf
        self._rollout = rollout
        self._trial: Trial | None = None
        self._rejected: set[str] = set()
        self._slack_for_return = 0
        canary = stored.canary.revision if stored and stored.canary else None
        canaries = sum(each.revision == canary for each in rollout.replicas.values())
        self._scaler = ReplicaScaler(len(rollout.replicas) - canaries, now)
        self._canary_scaler = ReplicaScaler(canaries, now)

    @property
    def wanted(self) -> Versions | None:
        return self.attempt.versions if self.attempt and self.attempt.failure is None else self.stored

    @property
    def revisions(self) -> frozenset[str]:
        return frozenset(_by_revision(self.wanted))

    @property
    def rivals(self) -> tuple[str, str] | None:
        """The new version and the old one whose requests are to be compared."""
        wanted, stored = self.wanted, self.stored
        if wanted is None or stored is None:
            return None
        if wanted.canary is not None:
            return wanted.canary.revision, wanted.current.revision
        if self.attempt and self.attempt.is_judged and wanted.current.revision != stored.current.revision:
            return wanted.current.revision, stored.current.revision
        return None

    @property
    def failing_canary(self) -> tuple[str, str] | None:
        trial, canary = self._trial, self.stored and self.stored.canary
        if trial and trial.verdict and canary and canary.revision == trial.new:
            return trial.new, trial.verdict
        return None

    def begin(self, versions: Versions, is_judged: bool, old_lately: Counts, now: float) -> Attempt:
        stored, current = self.stored, versions.current
        is_new = stored is not None and stored.current.revision != current.revision
        subjects = {versions.newest.revision}
        if stored is None or is_new or stored.current.user_config != current.user_config:
            subjects.add(current.revision)
        is_promotion = stored and stored.canary and stored.canary.revision == current.revision
        share = stored.share if stored and is_promotion else 0.0
        on_trial = is_judged and is_new
        self.attempt = Attempt(versions, frozenset(subjects), is_judged, on_trial, old_lately, now, share)
        if stored is not None and isinstance(stored.current.replicas, int):
            self._scaler = ReplicaScaler(stored.current.replicas, now)
        if versions.canary is not None and versions.canary.revision not in _by_revision(stored):
            self._canary_scaler = ReplicaScaler(0, now)
        # If there was no room for both versions on the way there, there is none on the way back.
        self._slack_for_return = max(each.max_unavailable for each in _by_revision(stored, versions).values())
        self._rollout.reset_backoff()
        self._forget_old_trial()
        return self.attempt

    def fail(self, failure: Failure) -> bool:
        attempt = self.attempt
        if attempt is None or attempt.is_accepted:
            return False
        attempt.failure = attempt.failure or failure
        return True

    def store(self, versions: Versions | None) -> None:
        self._note_canary()
        self.stored = versions
        self._forget_old_trial()

    def end(self) -> None:
        self.attempt = None
        self._rollout.reset_backoff()
        self._forget_old_trial()

    def note_progress(self, revision: str, now: float) -> None:
        if self.attempt is not None and revision in self.attempt.subjects:
            self.attempt.progressed_at = now

    def note_death(self, revision: str, exit: Exit, now: float) -> None:
        if self._trial is not None and self.attempt is not None and self.attempt.on_trial:
            self._trial.note_death(revision, str(exit.cause), now)

    def spec_of(self, revision: str) -> DeploymentSpec:
        return _by_revision(self.stored, self.wanted)[revision]

    def is_attempting(self, revision: str) -> bool:
        return self.attempt is not None and self.attempt.failure is None and revision in self.attempt.subjects

    def has_arrived(self, attempt: Attempt) -> bool:
        goal = self.goal()
        parts = [each for each in (goal, goal.canary) if each and each.revision in attempt.subjects]
        return not attempt.on_trial and all(map(self._rollout.is_serving, parts))

    def goal(self) -> Goal:
        if (wanted := self.wanted) is None:
            return Goal("", 0)
        self._note_canary()
        running = {each.revision for each in self._rollout.replicas.values()}
        self._rejected &= running
        attempt, spec, stored = self.attempt, wanted.current, self.stored
        is_attempt = attempt is not None and wanted is attempt.versions
        is_new = stored is None or stored.current.revision != spec.revision
        count = spec.replicas
        if isinstance(count, Autoscale):
            # Even if it may scale to zero, one replica must show that a change works, or face a canary.
            needs_one = is_new or wanted.canary or (stored and stored.current.user_config != spec.user_config)
            count = max(self._scaler.count(count), int(bool(needs_one)))
        is_judged = attempt is not None and is_attempt and attempt.is_judged
        goal = Goal(
            spec.revision,
            count,
            spec.max_unavailable if is_judged else max(spec.max_unavailable, self._slack_for_return),
            probation=is_new and stored is not None,
            on_trial=attempt is not None and is_attempt and attempt.on_trial,
            rejected=frozenset(self._rejected - self.revisions),
            outgoing=stored.current.revision if is_new and stored is not None else None,
        )
        if (canary := wanted.canary) is None:
            return goal
        if isinstance(policy := canary.replicas, Autoscale):
            canaries = self._canary_scaler.count(replace(policy, min=_part_of(policy.min, wanted.share)))
        else:
            canaries = _part_of(policy, wanted.share)
        is_known = canary.revision in _by_revision(stored)
        count = max(1, count - min(canaries, canary.max_unavailable))
        return replace(goal, count=count, canary=Goal(canary.revision, canaries, probation=not is_known))

    def split(self) -> Split | None:
        wanted, attempt = self.wanted, self.attempt
        if wanted is not None and wanted.canary is not None:
            return Split(wanted.canary.revision, wanted.share)
        if wanted is None or attempt is None or wanted is not attempt.versions:
            return None
        new = self._rollout.count_routed(wanted.current.revision)
        routed = sum(each.routed for each in self._rollout.replicas.values())
        if new in (0, routed):
            return None
        attempt.share = max(attempt.share, new / routed)
        canary = self.stored.canary if self.stored else None
        is_promotion = canary is not None and canary.revision == wanted.current.revision
        return Split(wanted.current.revision, attempt.share, by_place=not is_promotion)

    def assign_configs(self, replicas: list[tuple[str, ReplicaConfig]]) -> None:
        """A new configuration goes to one replica first, and to the others once that has accepted it."""
        stored, wanted = _by_revision(self.stored), _by_revision(self.wanted)
        for revision, spec in (stored | wanted).items():
            configs = [config for version, config in replicas if version == revision]
            is_accepted = any(each.holds(spec.user_config) for each in configs)
            for number, config in enumerate(configs):
                config.want((spec if is_accepted or number == 0 else stored.get(revision, spec)).user_config)

    def refuse(self, revision: str, config: UserConfig | None, refusal: Exit) -> bool:
        """Fail the attempt if a configuration that a replica refused is its own. Return whether it was."""
        if self.attempt is None or config is None:
            return False
        old, new = (_by_revision(each).get(revision) for each in (self.stored, self.attempt.versions))
        if new is None or new.user_config != config or (old and old.user_config == config):
            return False
        summary = f"refused the user_config, and nothing was changed: {refusal.cause}"
        return self.fail(Failure(refusal, summary))

    def report_queue(self, router: str, queued: int, now: float) -> None:
        if queued:
            self.last_request = now
        share = self.wanted.share if self.wanted else 0.0
        self._scaler.report_queue(router, math.ceil(queued * (1 - share)), now)
        self._canary_scaler.report_queue(router, round(queued * share), now)

    def is_changing_with_time(self) -> bool:
        """Whether the goal may change with no event: it is being tried, or autoscaled above its minimum."""
        specs = zip(
            self.wanted.specs if self.wanted else (), (self._scaler, self._canary_scaler), strict=False
        )
        return self.attempt is not None or any(
            isinstance(spec.replicas, Autoscale) and scaler.count(spec.replicas) > spec.replicas.min
            for spec, scaler in specs
        )

    def needs_samples(self) -> bool:
        """Whether a version scales by itself, or is being compared with another."""
        specs = self.wanted.specs if self.wanted else ()
        return self.rivals is not None or any(isinstance(each.replicas, Autoscale) for each in specs)

    def observe_demand(self, loads: Loads, now: float) -> None:
        """Take a sample for each version that scales by itself."""
        if (wanted := self.wanted) is None:
            return
        canary = wanted.canary and wanted.canary.revision
        for spec, scaler in zip(wanted.specs, (self._scaler, self._canary_scaler), strict=False):
            if isinstance(spec.replicas, Autoscale):
                own = [health for version, health in loads if (version == canary) == (spec is wanted.canary)]
                busy = self.attempt is not None or any(each.latest.served_lately for each in own)
                scaler.observe(sum(each.latest.ongoing for each in own), busy, spec.replicas, now)

    def judge(self, totals: dict[str, Counts], loads: Loads, now: float) -> None:
        """Compare the rivals' requests. Fail the attempt, or end its trial, if that shows enough."""
        attempt = self.attempt
        if (rivals := self.rivals) is None:
            return
        new, old = rivals
        # A socket is counted when it ends, so a version whose sockets stay open would show no success.
        totals = dict(totals)
        for version, health in loads:
            totals[version] = totals.get(version, Counts()) + Counts(ok=health.latest.parked)
        if self._trial is None and self._rollout.count_routed(new):
            self._trial = Trial(new, old, totals, attempt.old_lately if attempt else Counts(), now)
        if (trial := self._trial) is None:
            return
        has_canary = self.wanted is not None and self.wanted.canary is not None
        states = self._rollout.replicas.values()
        old_remains = any(each.revision == old and each.state != "draining" for each in states)
        trial.observe(totals, not (has_canary or old_remains), now)
        if trial.verdict is not None:
            self._rejected.add(new)
            if self.is_attempting(new):
                summary = f"was rolled back by itself, because {trial.verdict}"
                self.fail(Failure(Exit(actors.Crashed("RuntimeError", trial.verdict)), summary))
        elif attempt is not None and attempt.on_trial:
            ongoing = Counter[str]()
            for version, health in loads:
                ongoing[version] += health.latest.ongoing
            attempt.progressed_at = now
            attempt.on_trial = not trial.has_passed(now, self.last_request, ongoing)

    def _note_canary(self) -> None:
        """A canary that is no longer wanted stops at once, as it would otherwise get more than its share."""
        for versions in self.stored, self.wanted:
            if versions is not None and versions.canary is not None:
                self._rejected.add(versions.canary.revision)

    def _forget_old_trial(self) -> None:
        if self._trial is not None and (self._trial.new, self._trial.old) != self.rivals:
            self._trial = None
        if self.attempt is None and self.stored is not None:
            self._rejected.discard(self.stored.current.revision)


def _by_revision(*versions: Versions | None) -> dict[str, DeploymentSpec]:
    return {spec.revision: spec for each in versions if each is not None for spec in each.specs}


def _part_of(replicas: int, share: float) -> int:
    return max(1, math.ceil(round(replicas * share, 6)))
