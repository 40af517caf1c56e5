"""Amounts of named resources."""

from collections.abc import Mapping
from typing import TypeAlias

Resources: TypeAlias = dict[str, float]

SMALLEST_AMOUNT = 0.0001
_LARGEST_AMOUNT = 1e18
"""Room for memory in bytes, and far below what would overflow when counted in smallest amounts."""


def check_resources(resources: Mapping[str, float] | None) -> Resources:
    """A copy without zeros. Raises ValueError unless it maps names to amounts."""
    if resources is None:
        return {}
    if not isinstance(resources, Mapping):
        raise ValueError(f'resources must map names to amounts, as in {{"CPU": 1}}, not {resources!r}')
    for name, amount in resources.items():
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ValueError(f"a resource's name must be printable text, not {name!r}")
        is_number = isinstance(amount, int | float) and not isinstance(amount, bool)
        if not is_number or not (amount == 0 or SMALLEST_AMOUNT <= amount <= _LARGEST_AMOUNT):
            raise ValueError(
                f"the amount of {name} must be 0, or a number from {SMALLEST_AMOUNT} to "
                f"{_LARGEST_AMOUNT:g}, not {amount!r}"
            )
    return {name: float(amount) for name, amount in sorted(resources.items()) if amount}


def show_resources(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items()) or "nothing"
