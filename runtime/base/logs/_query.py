"""Matching the ACTOR argument of `runtime logs` and `runtime inspect` against actors."""

_SHORTEST_ID = 4


def matches(query: str, label: str, id: str) -> bool:
    """Match a whole label, either half of `Class(name)` or `deployment(id)`, or the start of an id."""
    return (
        query == label
        or label.startswith(f"{query}(")
        or label.endswith(f"({query})")
        or (len(query) >= _SHORTEST_ID and id.startswith(query))
    )
