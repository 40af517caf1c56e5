"""Which actors the ACTOR of `runtime logs` and `runtime inspect` names."""

_SHORTEST_ID = 4


def matches(query: str, label: str, id: str) -> bool:
    """A label is `Class(name)` or `deployment(id)`, and either half will do."""
    return (
        query == label
        or label.startswith(f"{query}(")
        or label.endswith(f"({query})")
        or (len(query) >= _SHORTEST_ID and id.startswith(query))
    )
