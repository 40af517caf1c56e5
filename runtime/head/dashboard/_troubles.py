"""What someone on call should look at first. No I/O and no clock."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from actors.basics import dataclass
from runtime.head.dashboard._history import Point
from runtime.model._status import Status, shape_of_demand
from runtime.services._observing import Event, EventKind, Level

RECENT_SECONDS = 15 * 60
_FAILURES_SECONDS = 60
_MOST_SHOWN = 100
_WHICH_ONE = re.compile(r"\([0-9a-f]{6}\)|\(incarnation \d+\)")

_STUCK: dict[str, Level] = {"infeasible": "error", "provider_failing": "error", "capped": "warning"}
_TITLES: dict[EventKind, str] = {
    "head": "The head had trouble",
    "node": "Node {} was lost",
    "actor": "{} died",
    "deployment": "Deployment {} had trouble",
    "scaling": "Scaling failed for {}",
    "job": "Job {} failed",
}


@dataclass(frozen=True)
class Trouble:
    level: Level
    kind: EventKind
    subject: str
    title: str
    why: str
    detail: str = ""
    time: float | None = None
    """When the problem last happened, or None if it is still going on."""


def find_troubles(
    status: Status, events: Sequence[Event], history: Mapping[str, Sequence[Point]], now: float
) -> list[Trouble]:
    """List the problems: errors before warnings, and within each, current problems before recent ones."""
    recent: defaultdict[tuple[EventKind, str], list[Event]] = defaultdict(list)
    for event in events:
        if event.level != "info" and now - event.time < RECENT_SECONDS:
            recent[event.kind, event.subject].append(event)

    troubles = []
    for each in status.deployments:
        title = f"Deployment {each.name}"
        if each.state == "degraded":
            # The deaths of its replicas are part of this problem, and have the best details.
            deaths = recent.pop(("actor", each.name), [])
            running = sum(replica.state == "running" for replica in each.replicas)
            why = each.note or "Its missing replicas are starting, or waiting for a place."
            is_whole = running >= each.target and each.requests.server_errors
            title += " is failing its requests" if is_whole else f" has {running} of {each.target} replicas"
            troubles.append(Trouble("error", "deployment", each.name, title, why, _last_detail(deaths)))
        elif share := _share_failing(history.get(each.name, ()), now):
            title += f" is failing {share:.1%} of its requests"
            why = "Over the last minute. The errors are in the deployment's log and the Ingress log."
            level: Level = "error" if share >= 0.5 else "warning"
            troubles.append(Trouble(level, "deployment", each.name, title, why))
        elif each.note and each.state == "ready":
            troubles.append(Trouble("warning", "deployment", each.name, f"{title} is slow", each.note))
    troubles += _stuck_demands(status)
    for node in status.nodes:
        if node.state != "dead":
            recent.pop(("node", node.id), None)  # These are not of its loss.
        if node.set_aside is not None:
            title, why = f"Node {node.id} is set aside", f"It gets no new work, because {node.set_aside}."
            troubles.append(Trouble("error", "node", node.id, title, why))

    for (kind, subject), group in sorted(recent.items(), key=lambda item: -item[1][-1].number):
        last = group[-1]
        is_replica = kind == "actor" and any(each.name == subject for each in status.deployments)
        who = f"{'Replicas' if len(group) > 1 else 'A replica'} of {subject}" if is_replica else subject
        title = _TITLES[kind].format(who)
        title += f" {len(group)} times" if len(group) > 1 else ""
        troubles.append(Trouble(last.level, kind, subject, title, last.text, _last_detail(group), last.time))
    return sorted(troubles, key=lambda each: each.level != "error")[:_MOST_SHOWN]


def fold_repeats(events: Sequence[Event]) -> list[dict[str, object]]:
    """Keep the last of each run of events that differ only in ids and numbers, as in a crash loop."""
    runs = groupby(events, lambda each: (each.subject, each.level, _WHICH_ONE.sub("", each.text)))
    return [{**vars(run[-1]), "earlier": len(run) - 1} for run in (list(run) for _, run in runs)]


def _last_detail(events: Sequence[Event]) -> str:
    return events[-1].detail if events else ""


def _share_failing(points: Sequence[Point], now: float) -> float:
    latest = [point for point in points if now - point.time < _FAILURES_SECONDS]
    requests = sum(point.rate for point in latest)
    return requests and sum(point.error_rate for point in latest) / requests


def _stuck_demands(status: Status) -> Iterator[Trouble]:
    for each in status.demands:
        if each.verdict in _STUCK:
            shape, verdict = str(shape_of_demand(each)), each.verdict.replace("_", " ")
            title = f"Work that needs {shape} is stuck ({each.count} waiting): {verdict}"
            yield Trouble(_STUCK[each.verdict], "scaling", shape, title, each.note)
