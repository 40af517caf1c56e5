"""How each scalar type of the standard library is read, written and described. Add a new one to `FORMS`."""

import base64
import ipaddress
import math
from collections.abc import Callable, Collection
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from pathlib import PurePath
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

from actors import EncodingError
from runtime.model.serving.json._errors import wrong

JSON_SCALARS = frozenset({NoneType, bool, int, float, str})
ALWAYS_VALID = JSON_SCALARS - {float}  # A float may be NaN or infinite.
_LARGEST_EXACT_INTEGER = 2**53


class Form(NamedTuple):
    expected: str  # what an error calls it
    json_types: tuple[type, ...]  # the types that `read` takes
    read: Callable[[Any], Any]  # raises ValueError or ArithmeticError for a bad value
    write: Callable[[Any], Any]
    schema: dict[str, Any]

    def read_checked(self, value: Any) -> Any:
        try:
            if type(value) in self.json_types:
                return self.read(value)
        except (ValueError, ArithmeticError):
            pass
        raise wrong(self.expected, value)


def all_json_scalars(items: Collection[Any]) -> bool:
    """A quick test that saves a call for each item of a long list. It may give False for valid floats."""
    types = set(map(type, items))
    return types <= ALWAYS_VALID or (types == {float} and math.isfinite(sum(items)))


def _read_int(value: float) -> int:
    if type(value) is float and not (value.is_integer() and abs(value) <= _LARGEST_EXACT_INTEGER):
        raise ValueError
    return int(value)


def _read_bytes(text: str) -> bytes:
    """Accept the standard and the URL-safe alphabet, with or without padding."""
    return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)


def _read_decimal(value: str | float) -> Decimal:
    if not (number := Decimal(str(value))).is_finite():
        raise ValueError
    return number


def _read_fraction(value: str | int) -> Fraction:
    # Fraction(text) would compute every digit of "1e999999999".
    numerator, _, denominator = str(value).partition("/")
    return Fraction(int(numerator), int(denominator or 1))


def _read_complex(value: list[Any] | float) -> complex:
    real, imaginary = value if isinstance(value, list) else (value, 0)
    if not {type(real), type(imaginary)} <= {int, float}:
        raise ValueError
    return complex(real, imaginary)


def _write_number(number: float | Decimal) -> float | str:
    if not (number.is_finite() if isinstance(number, Decimal) else math.isfinite(number)):
        raise EncodingError(f"JSON cannot hold {number}; return None in its place")
    return str(number) if isinstance(number, Decimal) else number


def _text(expected: str, read: Callable[[str], Any], write: Callable[[Any], str], **schema: str) -> Form:
    return Form(expected, (str,), read, write, {"type": "string", **schema})


_BYTES = _text(
    "bytes in base64", _read_bytes, lambda data: base64.b64encode(data).decode(), contentEncoding="base64"
)
FORMS: dict[type, Form] = {
    NoneType: Form("null", (NoneType,), lambda _: None, lambda _: None, {"type": "null"}),
    bool: Form("bool", (bool,), bool, bool, {"type": "boolean"}),
    int: Form("int", (int, float), _read_int, int, {"type": "integer"}),
    float: Form("float", (int, float), float, _write_number, {"type": "number"}),
    str: _text("str", str, str),
    bytes: _BYTES,
    bytearray: _BYTES._replace(read=lambda text: bytearray(_read_bytes(text))),
    datetime: _text("an ISO 8601 datetime", datetime.fromisoformat, datetime.isoformat, format="date-time"),
    date: _text("an ISO 8601 date", date.fromisoformat, date.isoformat, format="date"),
    time: _text("an ISO 8601 time", time.fromisoformat, time.isoformat, format="time"),
    UUID: _text("a UUID", UUID, str, format="uuid"),
    **{cls: _text("an IP address", cls, str) for cls in (ipaddress.IPv4Address, ipaddress.IPv6Address)},
    **{cls: _text("an IP network", cls, str) for cls in (ipaddress.IPv4Network, ipaddress.IPv6Network)},
    **{cls: _text("an IP interface", cls, str) for cls in (ipaddress.IPv4Interface, ipaddress.IPv6Interface)},
    PurePath: _text("a path", PurePath, str),
    Decimal: Form(
        "a finite decimal", (str, int, float), _read_decimal, _write_number, {"type": ["string", "number"]}
    ),
    Fraction: Form(
        'a fraction such as "1/3"', (str, int), _read_fraction, str, {"type": ["string", "integer"]}
    ),
    timedelta: Form(
        "a number of seconds",
        (int, float),
        lambda seconds: timedelta(seconds=seconds),
        timedelta.total_seconds,
        {"type": "number", "description": "seconds"},
    ),
    complex: Form(
        "complex as [real, imaginary]",
        (list, int, float),
        _read_complex,
        lambda number: [number.real, number.imag],
        {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2},
    ),
}


@lru_cache(maxsize=256)
def pydantic_adapter(cls: Any) -> Any:
    """What reads and writes a type that pydantic knows, such as `HttpUrl`, when it is not in a model."""
    from pydantic import TypeAdapter

    return TypeAdapter(cls)


def inherited_form(cls: type) -> Form | None:
    return next((FORMS[base] for base in cls.__mro__ if base in FORMS), None)
