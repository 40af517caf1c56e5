"""The counts of every deployment's requests. No I/O and no clock.

Status, automatic rollback, the metrics and the dashboard all read these counts, so they always agree.

The counts are stored together with the number of each caller's last report. So the next head goes on from
them, and knows which of the reports that callers send again are new.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import field, replace
from typing import TypeAlias, TypeVar

from actors.basics import dataclass
from actors.wire import BoundedDict, ChangeNotifier, ValueCodec
from runtime.head.observe._history import PERIOD_SECONDS, History, Point, oldest_period
from runtime.model._status import DeploymentStatus, RequestCounts
from runtime.model.serving._counts import NO_VERSION, CountedAs, Counts, Report

K = TypeVar("K")

RECENT_SECONDS = 60
_MAX_VERSIONS = 16
_SENDERS_REMEMBERED = 10_000
_KEPT_SECONDS = 900.0
"""How long the counts of a deployment that is gone stay in the metrics."""
_LATEST_REQUESTS = 20
"""Whether a version is failing is judged by about this many requests, so that it recovers quickly."""
_TOTALS_PERIOD = 0

_Changes: TypeAlias = tuple[list[str], dict[str, dict[int, bytes]], int, bytes]
"""The arguments of `Store.put_requests`."""


@dataclass(frozen=True)
class _Totals:
    """The stored form of a deployment's totals."""

    name: str
    by_protocol: dict[str, Counts]
    by_version: dict[str, dict[str, Counts]]


_TOTALS = ValueCodec(_Totals, "request totals")
_NUMBERS = ValueCodec(dict[str, int], "numbers of reports")


@dataclass
class _Version:
    by_protocol: dict[str, Counts] = field(default_factory=dict)
    by_second: dict[int, Counts] = field(default_factory=dict)

    @property
    def total(self) -> Counts:
        return _add_up(self.by_protocol)

    def add_recent(self, counts: Counts, when: float) -> None:
        _add_to(self.by_second, int(when), counts)
        if len(self.by_second) > RECENT_SECONDS:
            del self.by_second[min(self.by_second)]

    def recent(self, now: float) -> list[Counts]:
        """The counts of each second of the last minute that had any, newest first."""
        seconds = sorted(self.by_second, reverse=True)
        return [self.by_second[each] for each in seconds if each > now - RECENT_SECONDS]


@dataclass
class _Deployment:
    by_protocol: dict[str, Counts] = field(default_factory=dict)
    versions: dict[str, _Version] = field(default_factory=dict)
    """The version that was reported last comes last."""
    history: History = field(default_factory=History)
    reported: float = 0.0


class RequestLedger:
    def __init__(self) -> None:
        self.changes = ChangeNotifier()
        self._deployments: dict[str, _Deployment] = {}
        self._last_numbers: BoundedDict[str, int] = BoundedDict(_SENDERS_REMEMBERED)
        self._to_date = 0.0
        """What turns a `now` into seconds since 1970, which mean the same to the next head."""
        self._unsaved_names: set[str] = set()
        self._unsaved_numbers: dict[str, int] = {}
        self._forgotten: set[str] = set()

    def add_report(self, sender: str, report: Report, now: float) -> bool:
        """Add a report and return true, unless it has been added before."""
        if report.number <= (self._last_numbers.get(sender) or 0):
            return False
        self._last_numbers.put(sender, report.number)
        if len(self._unsaved_numbers) < _SENDERS_REMEMBERED:
            self._unsaved_numbers[sender] = report.number
        for key, counts in report.counts.items():
            self.add(*key, counts, now - report.age)
        return True

    def add(self, name: str, version: str, protocol: str, counts: Counts, when: float) -> None:
        deployment = self._deployments.get(name) or self._deployments.setdefault(name, _Deployment())
        deployment.versions[version] = kept = deployment.versions.pop(version, None) or _Version()
        if len(deployment.versions) > _MAX_VERSIONS:
            del deployment.versions[next(iter(deployment.versions))]
        _add_to(deployment.by_protocol, protocol, counts)
        _add_to(kept.by_protocol, protocol, counts)
        counts = _comparable(protocol, counts)
        kept.add_recent(counts, when)
        deployment.history.add(version, counts, when + self._to_date)
        deployment.reported = max(deployment.reported, when)
        self._unsaved_names.add(name)
        self.changes.notify()

    def note_queue(self, name: str, queued: int, ongoing: int, now: float) -> None:
        deployment = self._deployments.get(name) or self._deployments.setdefault(name, _Deployment())
        deployment.history.note_queue(queued, ongoing, now + self._to_date)

    def forget(self, name: str) -> None:
        """Start from zero, because a new deployment has taken this name."""
        if self._deployments.pop(name, None) is not None:
            self._unsaved_names.discard(name)
            self._forgotten.add(name)
            self.changes.notify()

    def sweep(self, deployed: Container[str], now: float) -> None:
        for name, deployment in list(self._deployments.items()):
            if name not in deployed and now > deployment.reported + _KEPT_SECONDS:
                self.forget(name)

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved_names or self._forgotten)

    @contextmanager
    def saving(self, now: float) -> Iterator[_Changes]:
        """Yield what the store lacks. If the block fails, that is still unsaved."""
        names, numbers, forgotten = self._unsaved_names, self._unsaved_numbers, self._forgotten
        self._unsaved_names, self._unsaved_numbers, self._forgotten = set(), {}, set()
        oldest = oldest_period(now + self._to_date)
        changed = {name: self._take_changes(name, oldest) for name in sorted(names)}
        try:
            yield sorted(forgotten), changed, oldest, _NUMBERS.encode(numbers)
        except BaseException:
            for name in names - self._forgotten:
                self._unsaved_names.add(name)
                self._deployments[name].history.unsaved |= changed[name].keys() - {_TOTALS_PERIOD}
            self._unsaved_numbers = numbers | self._unsaved_numbers
            self._forgotten |= forgotten
            raise

    def load(self, stored: list[dict[int, bytes]], numbers: list[bytes], now: float, date: float) -> None:
        """Go on from what earlier heads stored. `date` is the present, in seconds since 1970."""
        # The last head's clock may have been ahead of ours.
        self._to_date = max([date, *(max(periods) * PERIOD_SECONDS for periods in stored)]) - now
        for record in numbers:
            for sender, number in _NUMBERS.decode(record).items():
                self._last_numbers.put(sender, number)
        for periods in stored:
            totals: _Totals = _TOTALS.decode(periods.pop(_TOTALS_PERIOD))
            versions = {version: _Version(each) for version, each in totals.by_version.items()}
            history = History(periods)
            self._deployments[totals.name] = _Deployment(totals.by_protocol, versions, history, now)
            for end, version, counts in history.since(now + self._to_date - RECENT_SECONDS):
                if version in versions:
                    versions[version].add_recent(counts, min(now, end - self._to_date))

    def total(self, name: str) -> Counts:
        return _add_up(self._of(name).by_protocol)

    def totals(self, name: str) -> dict[str, Counts]:
        return {version: each.total for version, each in self._of(name).versions.items()}

    def by_protocol(self, name: str) -> dict[str, Counts]:
        return self._of(name).by_protocol

    def last_minute(self, name: str, now: float) -> dict[str, Counts]:
        """Return each version's counts for the last minute."""
        return {version: sum(each.recent(now), Counts()) for version, each in self._of(name).versions.items()}

    def lately(self, name: str, version: str, now: float) -> Counts:
        """Return a version's counts for the last ten seconds in which it had requests, within a minute."""
        kept = self._of(name).versions.get(version)
        return sum(kept.recent(now)[:10] if kept else (), Counts())

    def points(self, name: str, now: float, date: float) -> list[Point]:
        """Return the points of a chart. Their times are by the clock that now shows `date`."""
        own_date = now + self._to_date
        return self._of(name).history.points(own_date, date - own_date)

    def series(self) -> Iterator[tuple[CountedAs, Counts]]:
        for name, deployment in self._deployments.items():
            for version, kept in deployment.versions.items():
                for protocol, counts in kept.by_protocol.items():
                    yield (name, version, protocol), counts

    def failure_of(self, name: str, version: str, now: float) -> str | None:
        """If a version fails most of its latest requests, return the evidence.

        Lost requests are left out, as the state of the replicas already shows deaths, and recovers with them.
        """
        kept = self._of(name).versions.get(version)
        failed = served = 0
        for counts in kept.recent(now) if kept and version != NO_VERSION else ():
            if served < _LATEST_REQUESTS:
                failed += counts.server_errors - counts.lost
                served += counts.server_errors - counts.lost + counts.ok
        if failed == served >= 3 or (served >= 10 and failed > served / 2):
            return f"version {version} failed {failed} of its last {served} requests"
        return None

    def describe(self, status: DeploymentStatus, now: float) -> DeploymentStatus:
        """Add the counts to a deployment's status, which is not "ready" while a version of it is failing."""
        deployment = self._of(status.name)
        recent = self.last_minute(status.name, now)
        running = dict.fromkeys([status.version, *(each.version for each in status.replicas)])
        by_version = {
            version: _summarize(each.total, recent[version])
            for version, each in deployment.versions.items()
            if version != NO_VERSION and (version in running or recent[version].total)
        }
        requests = _summarize(self.total(status.name), sum(recent.values(), Counts()))
        status = replace(status, requests=requests, requests_by_version=by_version)
        failures = [text for version in running if (text := self.failure_of(status.name, version, now))]
        if failures and status.state == "ready":
            note = f"{'; '.join(failures)}; see `runtime logs {status.name}`"
            return replace(status, state="degraded", note=note)
        return status

    def _of(self, name: str) -> _Deployment:
        return self._deployments.get(name) or _Deployment()

    def _take_changes(self, name: str, oldest: int) -> dict[int, bytes]:
        deployment = self._deployments[name]
        by_version = {version: each.by_protocol for version, each in deployment.versions.items()}
        totals = _TOTALS.encode(_Totals(name, deployment.by_protocol, by_version))
        return {_TOTALS_PERIOD: totals, **deployment.history.take_unsaved(oldest)}


def _add_to(all_counts: dict[K, Counts], key: K, counts: Counts) -> None:
    all_counts[key] = all_counts[key] + counts if key in all_counts else counts


def _comparable(protocol: str, counts: Counts) -> Counts:
    """How long a socket stayed open is not a latency."""
    return replace(counts, seconds=0.0, latencies={}) if protocol == "websocket" else counts


def _add_up(by_protocol: dict[str, Counts]) -> Counts:
    return sum((_comparable(*each) for each in by_protocol.items()), Counts())


def _summarize(total: Counts, recent: Counts) -> RequestCounts:
    p50, p99 = recent.quantile(0.5), recent.quantile(0.99)
    return RequestCounts(total.ok, total.client_errors, total.server_errors, p50, p99)
