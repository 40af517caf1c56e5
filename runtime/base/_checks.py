"""Checks on the options that users pass."""

import math
from typing import TypeGuard

_MAX_NAME_LENGTH = 200


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= _MAX_NAME_LENGTH:
        raise ValueError(f"a name must be 1 to {_MAX_NAME_LENGTH} printable characters, not {name!r}")


def check_count(option: str, value: object, least: int, most: float = math.inf) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"{option} must be a whole number, at least {least}, not {value!r}")
    if value > most:
        raise ValueError(f"{option} must be at most {most}, not {value!r}")


def check_amount(option: str, value: object) -> None:
    if not is_number(value) or not 0 < value < math.inf:
        raise ValueError(f"{option} must be a number above 0, not {value!r}")
