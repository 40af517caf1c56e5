"""What is wrong with one deployment at this moment. No I/O and no clock."""

from collections.abc import Iterator, Sequence
from dataclasses import field

from actors.basics import dataclass
from runtime.head.dashboard._evidence import Link, to_failure
from runtime.head.observe._observation import Load, Sample, Traffic
from runtime.model._status import Demand, DeploymentStatus, explain_silence, shape_of_demand
from runtime.model.keyed._contents import OVERDUE_SECONDS
from runtime.services._observing import Level

_STUCK_SECONDS = 30
_FEWEST_ABANDONED = 3


@dataclass(frozen=True)
class Finding:
    level: Level
    state: str
    """A word or two, which every page shows instead of "ready"."""
    predicate: str
    """What follows the deployment's name in a title."""
    why: str
    links: list[Link] = field(default_factory=list)


def examine(
    deployment: DeploymentStatus, demands: Sequence[Demand], traffic: Traffic, sample: Sample
) -> list[Finding]:
    """Return the findings, the most telling first."""
    findings = [
        *_of_replicas(deployment, demands, sample),
        *_of_requests(deployment.name, traffic, sample.loads.get(deployment.name, Load())),
        *_of_backlog(deployment),
    ]
    note, is_short = deployment.note or "", _running(deployment) < deployment.target
    is_explained = note == explain_silence(deployment.name, deployment.replicas)
    if deployment.state == "degraded" and not is_short and not is_explained:
        findings.append(Finding("error", "degraded", "is degraded", note))
    elif note and deployment.state == "ready":
        findings.append(Finding("warning", "slow", "is slow", note))
    return findings


def waiting_replicas(deployment: DeploymentStatus, demand: Demand) -> set[str]:
    return {f"{deployment.name}({each.id[:6]})" for each in deployment.replicas}.intersection(demand.waiting)


def _running(deployment: DeploymentStatus) -> int:
    return sum(each.state == "running" for each in deployment.replicas)


def _of_replicas(
    deployment: DeploymentStatus, demands: Sequence[Demand], sample: Sample
) -> Iterator[Finding]:
    running = _running(deployment)
    silent = [
        each for each in deployment.replicas if each.id in sample.silent_actors or not each.is_answering
    ]
    if silent:
        names = ", ".join(f"{deployment.name}({each.id[:6]})" for each in silent)
        why = f"{names} did not answer within 2 s. `runtime inspect {silent[0].id[:6]}` shows what blocks it."
        links = [Link("actors", "actors", {"filter": deployment.name})]
        level: Level = "error" if len(silent) >= running else "warning"
        yield Finding(level, "not answering", "has a replica that is not answering", why, links)

    has = f"has {running} of {deployment.target} replicas"
    is_degraded = deployment.state == "degraded" and running < deployment.target
    waits = [(each, len(found)) for each in demands if (found := waiting_replicas(deployment, each))]
    waits = [(each, count) for each, count in waits if is_degraded or each.verdict != "launching"]
    for demand, count in waits:
        who = "A replica waits for" if count == 1 else f"{count} replicas each wait for"
        why = f"{who} {shape_of_demand(demand)}: {demand.note or 'other work is using it'}."
        level = "error" if is_degraded or not running else "warning"
        predicate = has if running < deployment.target else "has new replicas that cannot start"
        yield Finding(level, "waiting", predicate, why, [Link("waiting work", "nodes", {"show": "waiting"})])
    if is_degraded and (deployment.note or not waits):
        yield Finding("error", "degraded", has, deployment.note or "Its missing replicas are starting.")


def _of_requests(name: str, traffic: Traffic, load: Load) -> Iterator[Finding]:
    recent = traffic.last_minute
    if failed := recent.server_errors:
        share = failed / recent.total
        links = [to_failure(name)]
        if any(each.server_errors for protocol, each in traffic.by_protocol.items() if protocol != "handle"):
            links.append(Link("failed requests", "logs", {"of": "access", "failed": name}))
        shown = f"{share:.1%}" if share >= 0.001 else "under 0.1%"
        why = f"{failed:,} of {recent.total:,} ended in a server error in the last minute."
        level: Level = "error" if share >= 0.5 else "warning"
        state = "failing" if level == "error" else "some errors"
        yield Finding(level, state, f"is failing {shown} of its requests", why, links)
    links = [Link("charts", "deployments", {"name": name})]
    if recent.abandoned >= max(_FEWEST_ABANDONED, recent.ok):
        why = f"{recent.abandoned:,} of {recent.total:,} callers left before any answer in the last minute."
        yield Finding("warning" if recent.ok else "error", "slow", "is too slow for its callers", why, links)
    if load.waiting_seconds >= _STUCK_SECONDS and not recent.total:
        why = f"Requests have waited for {load.waiting_seconds:.0f} s, and none ended in the last minute."
        yield Finding("error", "stuck", "is not finishing its requests", why, links)


def _of_backlog(deployment: DeploymentStatus) -> Iterator[Finding]:
    links = [Link("keys", "keys", {"of": deployment.name})]
    if (backlog := deployment.backlog) is not None and backlog.failing:
        why = f"Timers and posts whose handler has failed: {backlog.failing:,}."
        links.append(to_failure(deployment.name))
        yield Finding("error", "failing", "has timers or posts that keep failing", why, links)
    elif backlog is not None and backlog.overdue:
        why = f"Timers and posts that have been due for over {OVERDUE_SECONDS:g} s: {backlog.overdue:,}."
        yield Finding("warning", "behind", "is behind with its timers and posts", why, links)
