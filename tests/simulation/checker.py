"""The promises, as checks of a history. Each yields a line for every breach that it finds."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from actors._calls.calling import MAX_RERUNS
from runtime.model._specs import split_worker_id
from tests.simulation.history import Began, Census, Crash, Ended, Event, GaveUp, Gone, Ran, Seated, Started
from tests.simulation.keyed_checker import check_keyed
from tests.simulation.site_checker import check_site


@dataclass(frozen=True)
class Breach:
    promise: str
    detail: str

    def __str__(self) -> str:
        return f"{self.promise}: {self.detail}"


def check(history: list[Event]) -> list[Breach]:
    """The history must end with a `Census`."""
    breaches = _apply(_OF_OPERATIONS, history) + [Breach(*each) for each in check_keyed(history)]
    breaches += [Breach(*each) for each in check_site(history)]
    censuses = _all(Census, history)
    if not censuses:
        return [*breaches, Breach("converged", "no census could be taken")]
    return breaches + check_census(history, censuses[-1])


def check_census(history: list[Event], census: Census) -> list[Breach]:
    """These breaches pass while a cluster settles, so take censuses until one is clean or time is up."""
    return _apply(_OF_THE_CENSUS, history, census)


def _apply(checks, *args) -> list[Breach]:
    return [Breach(promise, detail) for promise, find in checks.items() for detail in find(*args)]


def _all(kind, history):
    return [event for event in history if isinstance(event, kind)]


def _by_op(kind, history):
    return {event.op: event for event in _all(kind, history)}


def _unended(history) -> Iterator[str]:
    ended, gone = _by_op(Ended, history), {event.caller for event in _all(Gone, history)}
    for began in _all(Began, history):
        end = ended.get(began.op)
        if end is None and began.caller not in gone:
            yield f"{began.op}, a {began.kind} to {began.target}, never ended"
        elif end is not None and end.outcome == "untyped":
            yield f"{began.op}, a {began.kind} to {began.target}, ended with {end.detail}"


def _repeated(history) -> Iterator[str]:
    began = _by_op(Began, history)
    for op, runs in Counter(ran.op for ran in _all(Ran, history)).items():
        if runs > 1 + (MAX_RERUNS if began[op].idempotent else began[op].retries):
            yield f"{op} ran {runs} times"
    for end in _all(Ended, history):
        if end.items != list(range(len(end.items))) or len(set(end.workers)) > 1:
            yield f"the stream {end.op} gave {end.items}, from {sorted(set(end.workers))}"
    starts = _all(Started, history)
    for worker, count in Counter(start.worker for start in starts).items():
        if count > 1:
            yield f"the incarnation {worker} started {count} times"


def _untruthful(history) -> Iterator[str]:
    runs = defaultdict(set)
    for ran in _all(Ran, history):
        runs[ran.op].add(ran.worker)
    for end in _all(Ended, history):
        # That error says only that the turn did not commit, which `check_keyed` checks.
        if not end.may_have_run and runs[end.op] and not end.detail.startswith("StoreUnavailable"):
            yield f"{end.op} ran on {min(runs[end.op])}, and its caller was told: {end.detail}"
        if not set(end.workers) <= runs[end.op]:
            yield f"{end.op} has a result from {end.workers[0]}, where it never ran"


def _disordered(history) -> Iterator[str]:
    began = _by_op(Began, history)
    positions = {op: position for position, op in enumerate(began)}
    latest = {}
    for ran in _all(Ran, history):
        if (lane := began[ran.op].lane) is not None:
            before = latest.setdefault((lane, ran.worker), ran.op)
            if positions[ran.op] < positions[before]:
                yield f"{ran.op} started after {before} on {ran.worker}"
            else:
                latest[lane, ran.worker] = ran.op


def _unfenced(history) -> Iterator[str]:
    seen = defaultdict(dict)
    callers, seen_before = {}, {}
    for event in history:
        if isinstance(event, Began):
            callers[event.op], seen_before[event.op] = event.caller, dict(seen[event.caller])
        elif isinstance(event, Ended):
            newest = seen[callers[event.op]]
            for actor, incarnation in map(split_worker_id, event.workers):
                newest[actor] = max(incarnation, newest.get(actor, 0))
        elif isinstance(event, Ran):
            actor, incarnation = split_worker_id(event.worker)
            if incarnation < (floor := seen_before[event.op].get(actor, 0)):
                yield f"{event.op} reached {event.worker} after its caller had seen incarnation {floor}"


def _renumbered(history) -> Iterator[str]:
    """A number that two holders of a name share is no use for fencing."""
    names = {began.target for began in _all(Began, history) if began.kind == "spawn"}
    holders = {}
    for start in _all(Started, history):
        actor, incarnation = split_worker_id(start.worker)
        if start.target in names and holders.setdefault((start.target, incarnation), actor) != actor:
            yield f"two actors named {start.target} have had the number {incarnation}"


def _usurped(history) -> Iterator[str]:
    began = _by_op(Began, history)
    for end in _all(Ended, history):
        if began[end.op].kind == "usurp" and end.outcome == "ok":
            yield f"an actor was given the name of the deployment {began[end.op].target}"


def _split_gangs(history) -> Iterator[str]:
    for seen in _all(Seated, history):
        for placement, size, nodes in seen.gangs:
            wanted = {"separate": size, "together": 1}.get(placement, len(set(nodes)))
            if nodes and (len(nodes), len(set(nodes))) != (size, wanted):
                yield f"a gang of {size} with the placement {placement!r} was on {nodes}"
        for node, slots in Counter(node for *_, nodes in seen.gangs for node in nodes).items():
            if slots > seen.seats.get(node, slots):
                yield f"node {node} had {slots} slots, and {seen.seats[node]:g} seats"


def _given_up(history) -> Iterator[str]:
    return (event.what for event in _all(GaveUp, history))


def _crashed(history) -> Iterator[str]:
    return (event.what for event in _all(Crash, history))


def _unbalanced(history, census) -> Iterator[str]:
    held = Counter()
    for start in _all(Started, history):
        if start.worker in census.running:
            held[start.node] += start.cpus
    for node in sorted(held.keys() | census.used.keys()):
        if abs(held[node] - census.used.get(node, 0)) > 1e-6:
            yield f"node {node} has {census.used.get(node, 0):g} CPUs reserved, and {held[node]:g} in use"


def _orphaned(history, census) -> Iterator[str]:
    for worker in census.running:
        if worker not in census.listed:
            yield f"{worker} runs, unknown to the head"
        elif (owner := census.listed[worker]) is not None and owner not in census.running:
            yield f"{worker} has outlived its owner, {owner}"
    if census.reservations:
        yield f"{census.reservations} reservations have outlived their blocks"
    deployed = {began.target for began in _all(Began, history) if began.kind in ("deploy", "deploy keyed")}
    yield from (
        f"the pool {name} has outlived its block" for name in census.deployments if name not in deployed
    )


def _unsettled(history, census) -> Iterator[str]:
    if census.nodes_alive != census.nodes_up:
        yield f"{census.nodes_up} nodes are up, and the head counts {census.nodes_alive}"
    if census.waiting:
        yield f"{census.waiting} pieces of work wait for a place"
    yield from (
        f"{worker} is listed, and does not run" for worker in census.listed if worker not in census.running
    )
    yield from (f"{name} is {state}" for name, state in census.deployments.items() if state != "ready")
    for name, (allowed, canaries) in _versions_allowed(history).items():
        starts = (each for each in _all(Started, history) if each.target == name)
        versions = {start.version for start in starts if start.worker in census.running}
        current = versions - canaries or versions
        if len(current) != 1 or not current <= allowed:
            yield f"{name} runs versions {sorted(versions)}, and should run one of {sorted(allowed)}"


def _versions_allowed(history) -> dict[str, tuple[set[str], set[str]]]:
    """The last one that was acknowledged and any with no known outcome, and then the canaries since."""
    ended = _by_op(Ended, history)
    acknowledged, in_doubt, canaries = {}, defaultdict(set), defaultdict(set)
    for began in _all(Began, history):
        if began.kind == "canary":
            canaries[began.target].add(began.version)
        elif began.kind == "deploy":
            if began.op in ended and ended[began.op].outcome == "ok":
                acknowledged[began.target] = began.version
                in_doubt[began.target].clear()
                canaries[began.target].clear()
            else:
                in_doubt[began.target].add(began.version)
    return {name: ({version, *in_doubt[name]}, canaries[name]) for name, version in acknowledged.items()}


_OF_OPERATIONS = {
    "every call ends": _unended,
    "at most once": _repeated,
    "outcomes are true": _untruthful,
    "order": _disordered,
    "one current incarnation": _unfenced,
    "numbers are not reused": _renumbered,
    "a name has one holder": _usurped,
    "gangs are whole": _split_gangs,
    "converged": _given_up,
    "the runtime does not crash": _crashed,
}
_OF_THE_CENSUS = {"resources balance": _unbalanced, "no orphan": _orphaned, "converged": _unsettled}
