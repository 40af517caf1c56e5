"""Sendable values in their natural JSON form."""

import base64
import json
import math
import sys
from collections import deque
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from itertools import repeat
from pathlib import PurePath
from typing import Any
from uuid import UUID

from actors import EncodingError
from actors.wire import TypeShape, registration_of, shape_of
from runtime.model.serving._json_document import LEAVES, is_flat
from runtime.model.serving._json_paths import convert_at, convert_items, key_step


def to_json(value: Any) -> Any:
    """Lists, dicts and scalars for a value that the wire would accept, and so is not cyclic."""
    cls: type = type(value)
    if cls in LEAVES:
        return value
    if cls is float:
        if not math.isfinite(value):
            raise EncodingError(f"JSON cannot hold {value}; return None in its place")
        return value
    if registration := registration_of(cls):
        return to_json(registration.to_wire(value))
    if isinstance(value, Enum):
        return to_json(value.value)
    if isinstance(value, list | tuple | deque | range):
        return _array(value)
    if isinstance(value, set | frozenset):
        with suppress(TypeError):  # sorted where possible, so that equal sets give equal replies
            value = sorted(value)
        return _array(value)
    if isinstance(value, dict):
        return _object(value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        return _numpy(value)
    if (shape := _shape_of_class(cls)).is_model:
        return _model(value)
    if shape.kind == "record":
        names = [field.name for field in shape.fields if hasattr(value, field.name)]
        return {name: convert_at(f".{name}", to_json, getattr(value, name)) for name in names}
    return _scalar(value)


@lru_cache(maxsize=1024)
def _shape_of_class(cls: Any) -> TypeShape:
    return shape_of(cls)


def _array(items: Any) -> list[Any]:
    return list(items) if is_flat(items) else convert_items(repeat(to_json), items)


def _object(values: dict[Any, Any]) -> dict[str, Any]:
    converted = {}
    for key, value in values.items():
        name = to_json(key)
        if type(name) is not str:
            name = json.dumps(name, separators=(",", ":"))
        if name in converted:
            raise EncodingError("two keys have the same JSON form; use keys of one type", key_step(name))
        converted[name] = convert_at(key_step(name), to_json, value)
    return converted


def _model(value: Any) -> Any:
    try:
        return json.loads(value.model_dump_json(by_alias=True))
    except ValueError as error:
        raise EncodingError(f"{type(value).__name__} has no JSON form: {error}") from error


def _numpy(value: Any) -> Any:
    if value.dtype.kind == "M":  # `tolist` would give bare integers for the finer units
        return value.astype(str).tolist()
    if value.dtype.kind == "f":  # and would leave a long double as it is
        return to_json(value.astype(float).tolist())
    return to_json(value.tolist())


def _scalar(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, complex):
        return _array((value.real, value.imag))
    if isinstance(value, Decimal) and not value.is_finite():
        raise EncodingError(f"JSON cannot hold {value}; return None in its place")
    if isinstance(value, UUID | Decimal | Fraction | PurePath):
        return str(value)
    raise EncodingError(f"{type(value).__name__} has no JSON form; add one with actors.register_type")
