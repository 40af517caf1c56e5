"""The messages that explain the autoscaler's verdicts to users."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from runtime.base._resources import show_amount, show_resources
from runtime.base._text import closest
from runtime.head.autoscaler._plan import Node, types_for
from runtime.head.scheduling._scheduler import NodeLoad
from runtime.model._cluster_file import Policy
from runtime.model._gangs import GangShape, Shape
from runtime.model._needs import DEDICATED_LABEL, ResourceShape
from runtime.model._providers import labels_of

_NAMES_SHOWN = 5


def why_infeasible(policy: Policy, nodes: Sequence[Node], shape: Shape, *, is_waiting: bool = False) -> str:
    """Explain what the nearest node or node type lacks. At least one node or node type must exist."""
    # Each id here is the name that the message uses.
    candidates = [
        *(Node(f"node type {n!r}", t.resources, labels_of(t)) for n, t in policy.node_types.items()),
        *(Node(f"node {node.id}", node.resources, node.labels) for node in nodes),
    ]
    if isinstance(shape, GangShape):
        for piece in shape.pieces:
            if not any(piece.fits(each.resources, each.labels) for each in candidates):
                return (
                    f"{shape} can never fit, as {why_infeasible(policy, nodes, piece, is_waiting=is_waiting)}"
                )
        return _why_too_large(policy, nodes, shape, is_waiting)

    def distance(each: Node) -> float:
        lacking = sum(max(0, 1 - each.resources.get(name, 0) / amount) for name, amount in shape.resources)
        return lacking + sum(each.labels.get(name) != value for name, value in shape.labels)

    nearest = min(candidates, key=distance)
    problems, guesses = [], []
    for name, amount in shape.resources:
        if (has := nearest.resources.get(name, 0)) < amount:
            problems.append(f"only {show_amount(name, has)} {name}" if has else f"no {name}")
            known = {"CPU", "GPU", "memory"}.union(*(each.resources for each in candidates))
            guesses.append(_likely_meant(name, known))
    for name, value in shape.labels:
        if nearest.labels.get(name) != value:
            problems.append(f"no label {name}={value}")
            pairs = {f"{key}={text}" for each in candidates for key, text in each.labels.items()}
            guesses.append(_likely_meant(f"{name}={value}", pairs, cutoff=0.85))
    if DEDICATED_LABEL in nearest.labels and DEDICATED_LABEL not in dict(shape.labels):
        problems.append(f"the label {DEDICATED_LABEL}, which keeps away work that does not ask for it")
    if guess := next(filter(None, guesses), None):
        advice = f"did you mean {guess!r}?"
    else:
        source = "add a node type that has it to cluster.toml" if policy.node_types else "add such a node"
        advice = f"ask for less, {source}, or pass wait_for_node=True to wait for one"
        if is_waiting:
            advice = f"ask for less, or {source}"
    return (
        f"no node can hold {shape}: the nearest, {nearest.id} with {show_resources(nearest.resources)}, "
        f"has {' and '.join(problems)}; {advice}"
    )


def _why_too_large(policy: Policy, nodes: Sequence[Node], gang: GangShape, is_waiting: bool) -> str:
    """Explain a gang whose slots would each fit by themselves."""
    wanted = dict(gang.total.resources)

    def show(resources: Mapping[str, float]) -> str:
        relevant = {name: each for name, each in resources.items() if name in wanted}
        return f"with {show_resources(relevant or resources)}"

    lasting = [
        node
        for node in nodes
        if node.node_type not in policy.node_types
        and any(each.fits(node.resources, node.labels) for each in gang.pieces)
    ]
    parts = [some_of(f"a node {show(each.resources)}" for each in lasting)]
    parts += [f"up to {t.max} of type {n!r} {show(t.resources)}" for n, t in policy.node_types.items()]
    limit = "" if policy.max_nodes is None else f", under a max_nodes of {policy.max_nodes}"
    source = "raise the maximums in cluster.toml" if policy.node_types else "add nodes"
    advice = f"or {source}" if is_waiting else f"{source}, or pass wait_for_node=True to wait for more"
    return f"{gang} can never fit on {', '.join(filter(None, parts))}{limit}; ask for less, {advice}"


def why_capped(policy: Policy, counts: Counter[str], shape: Shape) -> str:
    if isinstance(shape, GangShape):
        return "the maximums allow too few new nodes for all of its slots"
    types = types_for(policy, shape)
    if all(counts[each.name] >= each.max for each in types):
        return " and ".join(f"node type {each.name!r} is at its max of {each.max}" for each in types)
    return f"the cluster is at its max_nodes of {policy.max_nodes}"


def who_blocks(loads: Sequence[NodeLoad], shape: ResourceShape) -> str | None:
    """Name the actors that hold what `shape` needs. Return None if it waits only for tasks, or for none."""
    wanted = dict(shape.resources)
    names = []
    for load in loads:
        if load.open and shape.fits(load.resources, load.labels):
            lasting = [each for each in load.holders if not each.is_task and each.resources.keys() & wanted]
            left = {
                name: round(load.resources[name] - sum(each.resources.get(name, 0) for each in lasting), 4)
                for name in wanted
            }
            if load.has_tasks and shape.fits(left, load.labels):
                return None
            names += [f"{each.label} ({show_resources(each.resources)})" for each in lasting]
    return some_of(names) or None


def who_blocks_gang(loads: Sequence[NodeLoad], gang: GangShape) -> str | None:
    """Name the actors and slots that hold any of what `gang` needs, on the nodes that it could use."""
    wanted = dict(gang.total.resources)
    usable = (x for x in loads if x.open and any(each.fits(x.resources, x.labels) for each in gang.pieces))
    lasting = (
        each for x in usable for each in x.holders if not each.is_task and each.resources.keys() & wanted
    )
    return some_of(f"{each.label} ({show_resources(each.resources)})" for each in lasting) or None


def some_of(names: Iterable[str]) -> str:
    counted = [name if count == 1 else f"{count} x {name}" for name, count in Counter(names).items()]
    more = f" and {len(counted) - _NAMES_SHOWN} more" if len(counted) > _NAMES_SHOWN else ""
    return ", ".join(counted[:_NAMES_SHOWN]) + more


def show_nodes(counts: Mapping[str, int]) -> str:
    return " and ".join(
        f"{count} {'node' if count == 1 else 'nodes'} of type {name!r}" for name, count in counts.items()
    )


def _likely_meant(name: str, known: Collection[str], cutoff: float = 0.7) -> str | None:
    if name in known:
        return None
    spellings = {each.lower(): each for each in sorted(known)}
    return spellings.get(closest(name, spellings, cutoff) or "")
