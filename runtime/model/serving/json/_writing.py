"""Turns results into the lists, dicts and scalars that `json.dumps` takes."""

import json
import math
import sys
from collections import deque
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any

from actors import EncodingError
from actors.wire import registration_of, shape_of_class
from runtime.model.serving.json._errors import at, key_step
from runtime.model.serving.json._scalars import (
    JSON_SCALARS,
    all_json_scalars,
    inherited_form,
    pydantic_adapter,
)


def to_json(value: Any, step: str | int = "") -> Any:
    """Convert a value that has no cycles, or raise an `EncodingError` whose path starts at `step`."""
    cls: type = type(value)
    if cls in JSON_SCALARS and (cls is not float or math.isfinite(value)):
        return value
    try:
        if registration := registration_of(cls):
            return to_json(registration.to_wire(value))
        if isinstance(value, Enum):
            return to_json(value.value)
        if isinstance(value, (set, frozenset)):
            with suppress(TypeError):  # Sort if possible, so that equal sets give equal replies.
                value = sorted(value)
        if isinstance(value, (list, tuple, deque, range, set, frozenset)):
            return list(value) if all_json_scalars(value) else list(map(to_json, value, range(len(value))))
        if isinstance(value, dict):
            return _object(value)
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
            # `tolist` alone would give bare integers for precise times, and leave long doubles as they are.
            plain_type = {"M": str, "f": float}.get(value.dtype.kind)
            return to_json((value.astype(plain_type) if plain_type else value).tolist())
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return to_json(value.tolist())
        if isinstance(value, SimpleNamespace):
            return _object(vars(value))
        if (shape := shape_of_class(cls)).is_model:
            return json.loads(value.model_dump_json(by_alias=True))
        if shape.kind == "record":
            names = [field.name for field in shape.fields if hasattr(value, field.name)]
            return {name: to_json(getattr(value, name), f".{name}") for name in names}
        if form := inherited_form(cls):
            return to_json(form.write(value))
        if hasattr(cls, "__get_pydantic_core_schema__"):
            return pydantic_adapter(cls).dump_python(value, mode="json")
        raise EncodingError(f"{cls.__name__} has no JSON form; add one with actors.register_type")
    except Exception as error:
        raise at(step, error)  # noqa: B904 (`at` sets the cause)


def _object(items: dict[Any, Any]) -> dict[str, Any]:
    converted = {}
    for key, value in items.items():
        if type(name := to_json(key)) is not str:
            name = json.dumps(name, separators=(",", ":"))
        if name in converted:
            raise EncodingError("two keys have the same JSON form; use keys of one type", key_step(name))
        converted[name] = to_json(value, key_step(name))
    return converted
