"""What someone on call should look at first. No I/O and no clock.

A problem is about one thing, such as a deployment or a job. Whatever the status and the recent events say
about that thing goes into the same problem, so that one cause is not listed twice.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from itertools import groupby
from typing import TypeAlias

from actors.basics import dataclass
from runtime.head.dashboard._deployment_troubles import examine, waiting_replicas
from runtime.head.dashboard._evidence import Link, links_of, to_events, to_output
from runtime.head.observe._observation import Observation, Sample, Traffic
from runtime.model._jobs import JobStatus
from runtime.model._status import Status, shape_of_demand
from runtime.services._observing import Event, EventKind, Level

RECENT_SECONDS = 15 * 60
_MOST_SHOWN = 100
_MOST_FAILED_JOBS = 2
"""More failed jobs than this become one problem, so that they push no other out of sight."""
_NAMES_SHOWN = 5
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

_Recent: TypeAlias = dict[tuple[EventKind, str], list[Event]]
"""The recent warnings and errors about each thing."""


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
    links: list[Link] = field(default_factory=list)
    state: str = ""
    """What the pages show as the subject's state, while the problem is going on."""


def find_troubles(
    status: Status, events: Sequence[Event], jobs: Sequence[JobStatus], seen: Observation, now: float
) -> list[Trouble]:
    """List the problems that are going on, errors first, and then those that happened, newest first."""
    recent, sample = _group_recent(events, status, jobs, now), seen.sample or Sample()
    current = [
        *_of_the_store(status, events, recent),
        *_of_nodes(status, sample, recent),
        *_of_deployments(status, seen, recent),
        *_of_silent_actors(status, sample),
        *_of_demands(status),
    ]
    past = list(_of_jobs(jobs, recent))
    past += [_of_events(*key, group) for key, group in recent.items()]
    current.sort(key=lambda each: each.level != "error")
    past.sort(key=lambda each: -(each.time or 0))
    return [*current, *past][:_MOST_SHOWN]


def fold_repeats(events: Sequence[Event]) -> list[tuple[Event, int]]:
    """Return the last of each run of events that differ only in ids, with how many came before it."""
    runs = groupby(events, lambda each: (each.subject, each.level, _WHICH_ONE.sub("", each.text)))
    return [(run[-1], len(run) - 1) for run in (list(run) for _, run in runs)]


def _group_recent(events: Sequence[Event], status: Status, jobs: Sequence[JobStatus], now: float) -> _Recent:
    deployments = {each.name for each in status.deployments}
    deployments |= {each.subject for each in events if each.kind == "deployment"}
    runners = {f"Job({each.id})" for each in jobs}
    recent: _Recent = defaultdict(list)
    for event in events:
        # The job's own event repeats what happened to its runner.
        if event.level != "info" and now - event.time < RECENT_SECONDS and event.subject not in runners:
            is_replica = event.kind == "actor" and event.subject in deployments
            recent["deployment" if is_replica else event.kind, event.subject].append(event)
    return recent


def _of_the_store(status: Status, events: Sequence[Event], recent: _Recent) -> Iterator[Trouble]:
    why = status.head.store if (status.head.store or "").startswith("cannot start") else None
    for event in reversed([each for each in events if each.kind == "head"]):
        if event.text.startswith(("the head has started", "the head can write")):
            break
        if event.text.startswith("the head cannot write"):
            why = why or event.text
    if why is not None:
        recent.pop(("head", "store"), None)
        yield Trouble("error", "head", "store", "The store is failing", why, links=[to_events("store")])


def _of_nodes(status: Status, sample: Sample, recent: _Recent) -> Iterator[Trouble]:
    for node in status.nodes:
        if node.state == "dead":
            continue
        recent.pop(("node", node.id), None)  # These are not of its loss.
        if node.id in sample.silent_nodes:
            state, why = "not answering", "The requests that it serves may be missing from the counts."
            links = [Link("nodes", "nodes"), to_events(node.id)]
        elif node.set_aside is not None:
            state, why = "set aside", f"It gets no new work, because {node.set_aside}."
            links = [Link("logs", "logs", {"of": node.id}), to_events(node.id)]
        else:
            continue
        yield Trouble("error", "node", node.id, f"Node {node.id} is {state}", why, links=links, state=state)


def _of_deployments(status: Status, seen: Observation, recent: _Recent) -> Iterator[Trouble]:
    for each in status.deployments:
        traffic = seen.traffic.get(each.name, Traffic())
        if not (findings := examine(each, status.demands, traffic, seen.sample or Sample())):
            continue
        lines = [finding.why for finding in findings]
        links = [link for finding in findings for link in finding.links]
        levels = {finding.level for finding in findings}
        detail = ""
        if group := recent.pop(("deployment", each.name), None):
            past = _of_events("deployment", each.name, group)
            if (
                not group[-1].text.startswith(f"deployment {each.name} is failing")
                and each.state != "degraded"
            ):
                lines.append(f"Earlier: {past.why}")
            detail = past.detail
            links += [link for link in past.links[:-1] if link.text not in {known.text for known in links}]
            levels.add(past.level)
        links = [*{link.text: link for link in links}.values(), to_events(each.name)]
        first, level = findings[0], _worst(levels)
        title, why = f"Deployment {each.name} {first.predicate}", "\n".join(filter(None, lines))
        yield Trouble(level, "deployment", each.name, title, why, detail, None, links, first.state)


def _of_silent_actors(status: Status, sample: Sample) -> Iterator[Trouble]:
    replicas = {replica.id for each in status.deployments for replica in each.replicas}
    for id, label in sample.silent_actors.items():
        if id not in replicas:
            why = f"It did not answer within 2 s. `runtime inspect {id[:6]}` shows what blocks it."
            links = [Link("actors", "actors", {"filter": id})]
            yield Trouble("warning", "actor", label, f"{label} is not answering", why, links=links)


def _of_demands(status: Status) -> Iterator[Trouble]:
    for each in status.demands:
        level = _STUCK.get(each.verdict, "warning" if each.is_stuck else None)
        replicas = {label for found in status.deployments for label in waiting_replicas(found, each)}
        if level is None or len(replicas) >= each.count:
            continue
        shape, verdict = str(shape_of_demand(each)), each.verdict.replace("_", " ")
        title = f"Work that needs {shape} is stuck ({each.count} waiting): {verdict}"
        why = "\n".join(filter(None, [_say_who_waits(each.waiting), each.note]))
        links = [Link("waiting work", "nodes", {"show": "waiting"})]
        yield Trouble(level, "scaling", shape, title, why, links=links)


def _of_jobs(jobs: Sequence[JobStatus], recent: _Recent) -> Iterator[Trouble]:
    states = {each.id: each.state for each in jobs}
    failed = []
    for kind, id in [key for key in recent if key[0] == "job"]:
        last = recent.pop((kind, id))[-1]
        trouble = _of_events(kind, id, [last])
        if states.get(id) == "failed":
            failed.append(trouble)
        elif states.get(id) in ("pending", "running"):
            yield replace(trouble, title=f"Job {id} failed, and is being tried again")
    if len(failed) <= _MOST_FAILED_JOBS:
        yield from failed
    else:
        latest = max(failed, key=lambda each: each.time or 0)
        links = [to_output(latest.subject), Link("jobs", "jobs")]
        yield replace(
            latest, title=f"{len(failed)} jobs failed", why=f"The latest: {latest.why}", links=links
        )


def _of_events(kind: EventKind, subject: str, group: Sequence[Event]) -> Trouble:
    """The link to the subject's events comes last."""
    last, title = group[-1], _TITLES[kind].format(subject)
    if kind == "deployment" and all(each.kind == "actor" for each in group):
        title = f"{'Replicas' if len(group) > 1 else 'A replica'} of {subject} died"
    if len(group) > 1 and len({each.kind for each in group}) == 1:
        title += f" {len(group)} times"
    # A rollout's failure comes just after the death that caused it, and only the death names a log.
    links = links_of(last) or (links_of(group[-2]) if len(group) > 1 and group[-2].kind == "actor" else [])
    level = _worst({each.level for each in group})
    detail = next((each.detail for each in reversed(group) if each.detail), "")
    return Trouble(level, kind, subject, title, last.text, detail, last.time, [*links, to_events(subject)])


def _worst(levels: set[Level]) -> Level:
    return "error" if "error" in levels else "warning"


def _say_who_waits(names: list[str]) -> str:
    others = " and others" if len(names) > _NAMES_SHOWN else ""
    return f"Waiting: {', '.join(names[:_NAMES_SHOWN])}{others}" if names else ""
