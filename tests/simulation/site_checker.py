"""The promises that only a simulation can check, as it records every process and whom each fault struck."""

from collections import defaultdict
from collections.abc import Iterator

from runtime.model._specs import split_worker_id
from tests.simulation.history import (
    ABORT_CODE,
    GPU_HOLDER,
    GPU_TASK,
    Began,
    Ended,
    Event,
    Exited,
    Finished,
    Harmed,
    JobEnded,
    Joined,
    Launched,
    Ran,
    Started,
    TornDown,
    Wrote,
)

_FATAL = ("killed", "cut off")
_OWNING = ("spawn", "spawn unnamed", "supervise", "pool", "reserve", "burst")
"""The actors of these operations end with their client."""
_UPDATES = ("deploy", "canary")


class Past:
    """What had happened before some event. Harm counts for ever, since its effects can come much later."""

    def __init__(self) -> None:
        self.began: dict[str, Began] = {}
        self.ended: dict[str, Ended] = {}
        self.starts: dict[str, Started] = {}
        self.machines: dict[str, str] = {}
        self.harm: dict[str, set[str]] = defaultdict(set)
        self.runs: dict[str, list[str]] = defaultdict(list)

    def replay(self, history: list[Event]) -> Iterator[Event]:
        """Yield each event, and then add it to the past."""
        for event in history:
            yield event
            match event:
                case Began():
                    self.began[event.op] = event
                case Ended():
                    self.ended[event.op] = event
                case Started():
                    self.starts[event.worker] = event
                case Launched():
                    self.machines[event.worker] = event.machine
                case Harmed():
                    self.harm[event.subject].add(event.how)
                case Ran():
                    self.runs[event.op].append(event.worker)

    def harm_to(self, *subjects: str) -> set[str]:
        """The harm to these machines, or to these workers and their machines."""
        return {
            how for each in subjects for name in (each, self.machines.get(each)) for how in self.harm[name]
        }

    def harm_to_nodes(self) -> set[str]:
        return self.harm_to(*(name for name in list(self.harm) if name and name.startswith("node")))

    def workers_of(self, target: str) -> list[str]:
        return [each.worker for each in self.starts.values() if each.target == target]

    def operations_on(self, target: str, *kinds: str) -> list[Began]:
        return [each for each in self.began.values() if each.target == target and each.kind in kinds]

    def has_succeeded(self, began: Began) -> bool:
        return began.op in self.ended and self.ended[began.op].outcome == "ok"

    def was_attacked(self, target: str) -> bool:
        """Whether the workload has itself asked one of the target's actors to die."""
        return bool(self.operations_on(target, "kill", "crash", "abort"))


def _restarted_needlessly(history) -> Iterator[str]:
    past = Past()
    for event in past.replay(history):
        if isinstance(event, Started) and not past.was_attacked(event.target):
            workers, updates = past.workers_of(event.target), past.operations_on(event.target, *_UPDATES)
            harm, actor = past.harm_to(*workers), split_worker_id(event.worker)[0]
            if updates or past.operations_on(event.target, "reserve"):
                # A gang moves when it loses any slot, and replicas spread to a node that comes back.
                harm |= past.harm_to_nodes()
            if harm & {*_FATAL, "drained"}:
                continue
            if any(split_worker_id(each)[0] == actor for each in workers):
                yield f"{event.worker}, of {event.target}, replaced an incarnation that nothing had harmed"
            elif updates and all(map(past.has_succeeded, updates)):
                yield f"{event.worker} joined {event.target}, whose replicas nothing had harmed or updated"
        elif isinstance(event, Ran) and past.began[event.op].kind == "job" and past.runs[event.op]:
            before = past.runs[event.op][-1]
            if Finished(event.op, before, 1) not in history and not past.harm_to(before) & {
                *_FATAL,
                "drained",
            }:
                yield f"the job {event.op} ran again, though nothing had harmed {before}"


def _skipped_teardowns(history) -> Iterator[str]:
    past, torn_down = Past(), {event.worker for event in history if isinstance(event, TornDown)}
    cut_short = {event.op for event in history if isinstance(event, Ended) and event.outcome != "ok"}
    for event in past.replay(history):
        if not isinstance(event, Exited) or event.worker in torn_down or event.worker not in past.starts:
            continue
        target = past.starts[event.worker].target
        targets = [target, *(each.target for each in past.began.values() if each.kind == "child" == target)]
        # An actor that is still starting is killed, and so is one whose block or start was cut short.
        has_served = any(event.worker in workers for workers in past.runs.values())
        owning = [each for name in targets for each in past.operations_on(name, *_OWNING)]
        was_abandoned = any(each.op in cut_short for each in owning)
        callers = {each.caller for each in past.began.values() if each.target in targets}
        harm = past.harm_to(*callers, *(each for name in targets for each in past.workers_of(name)))
        if has_served and not (was_abandoned or harm - {"drained"} or any(map(past.was_attacked, targets))):
            yield f"{event.worker}, of {target}, ended without its teardown, though nothing had harmed it"


def _failed_for_another(history) -> Iterator[str]:
    past = Past()
    for event in past.replay(history):
        if not isinstance(event, Ended) or event.outcome != "error" or not event.may_have_run:
            continue
        began, workers = past.began[event.op], past.runs[event.op]
        if began.kind == "bystander" and f"code={ABORT_CODE}" in event.detail:
            if not past.harm_to(began.caller, *workers):
                yield f"{event.op} failed because another call ended its process: {event.detail}"
        elif began.kind == "request" and workers:
            harm = past.harm_to_nodes() | past.harm_to(*past.machines)
            if harm <= {"drained"}:
                yield f"{event.op} was cut while it ran, though nothing had been harmed: {event.detail}"


def _taken_twice(history) -> Iterator[str]:
    """Only an actor that had the GPU before any task asked counts, as a new head forgets tasks' leases."""
    past, holders, is_asked_for = Past(), set(), False
    for event in past.replay(history):
        if isinstance(event, Started) and event.target == GPU_HOLDER and not is_asked_for:
            holders.add(event.worker)
        elif isinstance(event, Exited):
            holders.discard(event.worker)
        elif isinstance(event, Began):
            is_asked_for |= event.target == GPU_TASK
        elif isinstance(event, Ran) and past.began[event.op].target == GPU_TASK and holders:
            yield f"{event.op} was given the GPU that {min(holders)} holds"


def _in_wrong_environments(history) -> Iterator[str]:
    for event in history:
        if isinstance(event, Launched) and event.wanted != event.installed:
            yield f"{event.worker} asked for the packages {event.wanted}, and started with {event.installed}"


def _misreported_jobs(history) -> Iterator[str]:
    past, codes = Past(), defaultdict(list)
    for event in past.replay(history):
        if isinstance(event, Finished):
            codes[event.op].append(event.code)
        elif isinstance(event, JobEnded):
            is_unharmed = not past.harm_to(*past.runs[event.op]) & {*_FATAL, "drained"}
            if event.state == "succeeded" and not (0 in codes[event.op] and event.has_whole_output):
                yield f"the job {event.op} succeeded, and its command did not, or its output is not whole"
            elif event.state == "failed" and 0 in codes[event.op] and is_unharmed:
                yield f"the job {event.op} failed, and its command succeeded"
            elif event.state == "stopped" and not event.was_asked_to_stop:
                yield f"the job {event.op} was stopped, and nobody asked for that"


def _blamed(history) -> Iterator[str]:
    past, joined = Past(), set()
    for event in past.replay(history):
        if isinstance(event, Joined):
            if event.agent in joined and not past.harm_to(event.machine) & {*_FATAL}:
                yield f"{event.agent} was declared dead, though nothing had harmed it or cut it off"
            joined.add(event.agent)


def _written_too_late(history) -> Iterator[str]:
    for event in history:
        if isinstance(event, Wrote) and event.epoch != event.latest:
            yield f"{event.head} wrote in epoch {event.epoch}, after epoch {event.latest} had begun"


_OF_THE_SITE = {
    "nobody is blamed": _blamed,
    "a replaced leader writes nothing": _written_too_late,
    "no needless restart": _restarted_needlessly,
    "teardowns run": _skipped_teardowns,
    "a call fails alone": _failed_for_another,
    "a GPU has one holder": _taken_twice,
    "environments are whole": _in_wrong_environments,
    "jobs are truthful": _misreported_jobs,
}


def check_site(history: list[Event]) -> Iterator[tuple[str, str]]:
    """Yield the promise and the detail of each breach. A real cluster's history has too little for these."""
    checks = _OF_THE_SITE if any(isinstance(event, Joined) for event in history) else {}
    return ((promise, detail) for promise, find in checks.items() for detail in find(history))
