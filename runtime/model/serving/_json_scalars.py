"""The standard library's scalar types, read from their JSON forms."""

import base64
from datetime import date, datetime, time, timedelta
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Any
from uuid import UUID

from runtime.model.serving._json_document import wrong
from runtime.model.serving._json_paths import Hook

_LARGEST_EXACT_INTEGER = 2**53


def _int(value: float) -> int:
    if type(value) is float and not (value.is_integer() and abs(value) <= _LARGEST_EXACT_INTEGER):
        raise ValueError
    return int(value)


def _bytes(text: str) -> bytes:
    """Either alphabet, padded or not."""
    return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)


def _decimal(value: str | float) -> Decimal:
    if not (number := Decimal(str(value))).is_finite():
        raise ValueError
    return number


def _fraction(value: str | int) -> Fraction:
    # Not Fraction(text), which would work out "1e999999999" in full.
    numerator, _, denominator = str(value).partition("/")
    return Fraction(int(numerator), int(denominator or 1))


def _complex(value: list[Any] | float) -> complex:
    real, imaginary = value if isinstance(value, list) else (value, 0)
    if not {type(real), type(imaginary)} <= {int, float}:
        raise ValueError
    return complex(real, imaginary)


# For each class: what to call it in an error, the JSON types it is made from, and how.
FORMS: dict[type, tuple[str, tuple[type, ...], Hook]] = {
    type(None): ("null", (type(None),), lambda value: None),
    bool: ("bool", (bool,), bool),
    int: ("int", (int, float), _int),
    float: ("float", (int, float), float),
    str: ("str", (str,), str),
    bytes: ("bytes in base64", (str,), _bytes),
    bytearray: ("bytes in base64", (str,), lambda text: bytearray(_bytes(text))),
    complex: ("complex as [real, imaginary]", (list, int, float), _complex),
    datetime: ("an ISO 8601 datetime", (str,), datetime.fromisoformat),
    date: ("an ISO 8601 date", (str,), date.fromisoformat),
    time: ("an ISO 8601 time", (str,), time.fromisoformat),
    timedelta: ("a number of seconds", (int, float), lambda seconds: timedelta(seconds=seconds)),
    UUID: ("a UUID", (str,), UUID),
    Decimal: ("a finite decimal", (str, int, float), _decimal),
    Fraction: ('a fraction such as "1/3"', (str, int), _fraction),
}


def scalar_reader(expected: str, types: tuple[type, ...], build: Hook) -> Hook:
    def read(value: Any, _: object = None) -> Any:
        if type(value) in types:
            try:
                return build(value)
            except (ValueError, OverflowError, ZeroDivisionError, InvalidOperation):
                pass
        raise wrong(expected, value)

    return read
