"""Telling work that has to wait from work that can never run."""

from collections.abc import Sequence

from runtime._resources import Resources, show_resources


def why_infeasible(wanted: Resources, nodes: Sequence[Resources]) -> str | None:
    """None if some node could hold `wanted`, or if there is no node yet to judge by."""

    def lacking(node: Resources) -> list[str]:
        return [name for name, amount in wanted.items() if node.get(name, 0) < amount]

    nearest = min(nodes, key=lambda node: len(lacking(node)), default=None)
    if nearest is None or not lacking(nearest):
        return None
    missing = lacking(nearest)[0]
    spellings = {name.lower(): name for node in nodes for name in node}
    meant = spellings.get(missing.lower(), missing)
    advice = f"did you mean {meant!r}?" if meant != missing else "ask for less, or add a node that has it"
    return (
        f"no node can hold {show_resources(wanted)}: the nearest has {show_resources(nearest)}, "
        f"which is too little {missing}; {advice}"
    )
