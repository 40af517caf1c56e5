"""Amounts of named resources. `memory` is in bytes."""

from collections.abc import Mapping
from typing import TypeAlias

from runtime.base._checks import is_number
from runtime.base._settings import ConfigError, to_bytes

Resources: TypeAlias = dict[str, float]

SMALLEST_AMOUNT = 0.0001
_LARGEST_AMOUNT = 1e18
"""Large enough for memory in bytes, and far too small to overflow when divided by `SMALLEST_AMOUNT`."""


def check_resources(resources: Mapping[str, float | str] | None) -> Resources:
    """Return a sorted copy without the zeros. Raise ValueError unless `resources` maps names to amounts."""
    if resources is None:
        return {}
    if not isinstance(resources, Mapping):
        raise ValueError(f'resources must map names to amounts, as in {{"CPU": 1}}, not {resources!r}')
    amounts = {name: _check_amount(name, amount) for name, amount in resources.items()}
    return {name: amount for name, amount in sorted(amounts.items()) if amount}


def show_amount(name: str, amount: float) -> str:
    return f"{amount / 1024**3:.3g} GiB" if name == "memory" else f"{amount:g}"


def show_resources(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{show_amount(name, amount)} {name}" for name, amount in resources.items()) or "nothing"


def _check_amount(name: object, amount: object) -> float:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise ValueError(f"a resource's name must be printable text, not {name!r}")
    if name == "memory" and isinstance(amount, str):
        try:
            return float(to_bytes(name, amount))
        except ConfigError as error:
            raise ValueError(str(error).rstrip(".")) from None
    if not is_number(amount) or not (amount == 0 or SMALLEST_AMOUNT <= amount <= _LARGEST_AMOUNT):
        raise ValueError(
            f"the amount of {name} must be 0, or a number from {SMALLEST_AMOUNT} to "
            f"{_LARGEST_AMOUNT:g}, not {amount!r}"
        )
    return round(float(amount), 4)
