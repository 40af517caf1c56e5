"""Matching the ACTOR argument of `runtime logs` and `runtime inspect` against actors."""

_SHORTEST_ID = 4
ACCESS_LOG_LABEL = "Ingress(access)"


def matches(query: str, label: str, id: str, class_name: str = "") -> bool:
    """Match a whole label, either half of `Class(name)` or `deployment(id)`, or the start of an id.

    A replica's label does not have its class, so that is given as `class_name`.
    """
    return (
        query == label
        or query == class_name.rpartition(".")[2] != ""
        or label.startswith(f"{query}(")
        or label.endswith(f"({query})")
        or (len(query) >= _SHORTEST_ID and id.startswith(query))
    )
