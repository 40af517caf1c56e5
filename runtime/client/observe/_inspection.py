"""Finding an actor anywhere in the cluster, and what it is doing."""

from dataclasses import field, replace

import actors
from actors.basics import dataclass
from actors.wire import ActorActivity, ActorSummary, Address, RunningCall, ThreadStack
from runtime.base.logs._query import matches
from runtime.client.observe import _asking
from runtime.client.observe._asking import NODE_SECONDS
from runtime.client.session._session import ClusterSession
from runtime.services._membership import MembershipService
from runtime.services._observing import FoundActor, ObserverService


@dataclass(frozen=True)
class Inspection:
    """One actor, as `runtime inspect --json` prints it. A field is None if it could not be observed."""

    id: str
    label: str
    state: str
    pid: int | None = None
    node: str | None = None
    restarts: int | None = None
    last_death: str | None = None
    concurrency: int | None = None
    running: int | None = None
    mailbox_depth: int | None = None
    waiting: dict[str, int] = field(default_factory=dict)
    longest_wait_seconds: float | None = None
    unanswered: int | None = None
    """How many calls wait on a stuck actor. Its callers count them, so unread calls are included."""
    calls: list[RunningCall] = field(default_factory=list)
    threads: list[ThreadStack] = field(default_factory=list)
    children: list["Inspection"] = field(default_factory=list)
    """The user's other actors in the same process."""


async def inspect_actors(session: ClusterSession, query: str) -> list[Inspection]:
    """Inspect the actors whose name, class, label, id or deployment matches `query`."""
    endpoint = session.endpoint
    membership = MembershipService.at(endpoint, session.head)
    nodes = [info.address for info, state in await membership.nodes() if state != "dead"]
    observers = [ObserverService.at(endpoint, each) for each in nodes]
    scripts: list[Address] = [each for each in await session.cluster_info.clients() if each.node is None]
    others = [_asking.registry_at(endpoint, each) for each in (session.head, *scripts)]
    summaries = {
        each.summary.id: each.summary
        for each in await session.directory.overview()
        if matches(query, each.summary.label, each.summary.id)
    }
    answers = await _asking.ask_all(observers, lambda each: each.find_workers(query), NODE_SECONDS)
    located = [each for found in answers.values() for each in found]
    if not located and not summaries:
        answers = await _asking.ask_all(answers, lambda each: each.find_inner(query), NODE_SECONDS)
        located = [each for found in answers.values() for each in found]
        located += await _asking.find_in_processes(others, query)
    inspections = {each.id: _from_summary(each) for each in summaries.values()}
    inspections |= {each.id: _describe(each, summaries.get(each.id)) for each in located}
    if stuck := [each.id for each in located if each.state == "stuck"]:
        by_node = await _asking.ask_all(answers, lambda each: each.count_unanswered(stuck), NODE_SECONDS)
        counts = [*by_node.values(), await _asking.count_in_processes(others, stuck)]
        for id, column in zip(stuck, zip(*counts, strict=True), strict=True):
            inspections[id] = replace(inspections[id], unanswered=sum(column))
    if not inspections:
        raise actors.ActorNotFound(
            f"no living actor matches {query!r}; `runtime tree` lists them, and `runtime events` has deaths"
        )
    return sorted(inspections.values(), key=lambda each: (each.label, each.id))


def _from_summary(summary: ActorSummary) -> Inspection:
    state = "unreachable" if summary.state == "running" else summary.state
    pid, node = _asking.pid_and_node(summary)
    return Inspection(summary.id, summary.label, state, pid, node, summary.restarts, summary.last_death)


def _describe(actor: FoundActor, summary: ActorSummary | None) -> Inspection:
    found = Inspection(actor.id, actor.label, actor.state, actor.pid, actor.node)
    if summary is not None:
        found = replace(found, restarts=summary.restarts, last_death=summary.last_death)
    if (snapshot := actor.snapshot) is None:
        return found
    blocking = [call.stack for each in snapshot.actors for call in each.calls if call.blocks_loop]
    children = [
        _with_activity(Inspection(each.id, each.label, found.state, found.pid, found.node), each)
        for each in snapshot.actors
        if each.id != found.id
    ]
    threads = [each for each in snapshot.threads if each.stack not in blocking]
    found = replace(found, threads=threads, children=children)
    own = next((each for each in snapshot.actors if each.id == found.id), None)
    return found if own is None else _with_activity(found, own)


def _with_activity(inspection: Inspection, activity: ActorActivity) -> Inspection:
    return replace(
        inspection,
        concurrency=activity.concurrency,
        running=activity.running,
        mailbox_depth=sum(activity.waiting.values()),
        waiting=activity.waiting,
        longest_wait_seconds=activity.longest_wait_seconds,
        calls=activity.calls,
    )
