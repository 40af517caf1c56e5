"""The counts of every deployment's requests. No I/O and no clock.

Status, automatic rollback, the metrics and the dashboard all read these counts, so they always agree.
"""

from collections import deque
from collections.abc import Container, Iterator
from dataclasses import field, replace

from actors.basics import dataclass
from actors.wire import ChangeNotifier
from runtime.model._status import DeploymentStatus, RequestCounts
from runtime.model.serving._counts import NO_VERSION, CountedAs, Counts

RECENT_SECONDS = 60
_MAX_VERSIONS = 16
_KEPT_SECONDS = 900.0
"""How long the counts of a deployment that is gone stay in the metrics."""
_LATEST_REQUESTS = 20
"""Whether a version is failing is judged by about this many requests, so that it recovers quickly."""


@dataclass
class _Version:
    total: Counts = field(default_factory=Counts)
    by_protocol: dict[str, Counts] = field(default_factory=dict)
    by_second: deque[tuple[int, Counts]] = field(default_factory=lambda: deque(maxlen=RECENT_SECONDS))

    def recent(self, now: float) -> list[Counts]:
        """The counts of each second of the last minute that had any, newest first."""
        return [counts for second, counts in reversed(self.by_second) if second > now - RECENT_SECONDS]


@dataclass
class _Deployment:
    total: Counts = field(default_factory=Counts)
    versions: dict[str, _Version] = field(default_factory=dict)
    """The version that was reported last comes last."""
    reported: float = 0.0


class RequestLedger:
    def __init__(self) -> None:
        self.changes = ChangeNotifier()
        self._deployments: dict[str, _Deployment] = {}

    def add(self, name: str, version: str, protocol: str, counts: Counts, now: float) -> None:
        deployment = self._deployments.setdefault(name, _Deployment())
        deployment.versions[version] = kept = deployment.versions.pop(version, None) or _Version()
        if len(deployment.versions) > _MAX_VERSIONS:
            del deployment.versions[next(iter(deployment.versions))]
        kept.by_protocol[protocol] = kept.by_protocol.get(protocol, Counts()) + counts
        if protocol == "websocket":
            # How long a socket stayed open is not a latency.
            counts = replace(counts, seconds=0.0, buckets=Counts().buckets)
        deployment.total += counts
        deployment.reported = now
        kept.total += counts
        if kept.by_second and kept.by_second[-1][0] == int(now):
            counts += kept.by_second.pop()[1]
        kept.by_second.append((int(now), counts))
        self.changes.notify()

    def forget(self, name: str) -> None:
        """Start from zero, because a new deployment has taken this name."""
        self._deployments.pop(name, None)

    def sweep(self, deployed: Container[str], now: float) -> None:
        for name, deployment in list(self._deployments.items()):
            if name not in deployed and now > deployment.reported + _KEPT_SECONDS:
                del self._deployments[name]

    def total(self, name: str) -> Counts:
        return self._of(name).total

    def totals(self, name: str) -> dict[str, Counts]:
        """Return each version's counts since the head started."""
        return {version: each.total for version, each in self._of(name).versions.items()}

    def lately(self, name: str, version: str, now: float) -> Counts:
        """Return a version's counts for the last ten seconds in which it had requests, within a minute."""
        kept = self._of(name).versions.get(version)
        return sum(kept.recent(now)[:10] if kept else (), Counts())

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
        recent = {version: sum(each.recent(now), Counts()) for version, each in deployment.versions.items()}
        running = dict.fromkeys([status.version, *(each.version for each in status.replicas)])
        by_version = {
            version: _summarize(each.total, recent[version])
            for version, each in deployment.versions.items()
            if version != NO_VERSION and (version in running or recent[version].total)
        }
        requests = _summarize(deployment.total, sum(recent.values(), Counts()))
        status = replace(status, requests=requests, requests_by_version=by_version)
        failures = [text for version in running if (text := self.failure_of(status.name, version, now))]
        if failures and status.state == "ready":
            note = f"{'; '.join(failures)}; see `runtime logs {status.name}`"
            return replace(status, state="degraded", note=note)
        return status

    def _of(self, name: str) -> _Deployment:
        return self._deployments.get(name) or _Deployment()


def _summarize(total: Counts, recent: Counts) -> RequestCounts:
    p50, p99 = recent.quantile(0.5), recent.quantile(0.99)
    return RequestCounts(total.ok, total.client_errors, total.server_errors, p50, p99)
