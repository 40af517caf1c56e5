"""Plain JSON values: which are valid, and what to call one in an error."""

import json
import math
from collections.abc import Collection
from typing import Any

from actors import EncodingError
from actors.wire import MAX_VALUE_DEPTH
from runtime.model.serving._json_paths import at, brief, key_step

LEAVES = frozenset({type(None), bool, int, str})
_FLOAT = frozenset({float})


def is_flat(items: Collection[Any]) -> bool:
    """Whether a quick look shows them all to be JSON scalars as they are."""
    types = set(map(type, items))
    return types <= LEAVES or (types == _FLOAT and math.isfinite(sum(items)))


def check_document(value: Any, depth: int = 0) -> None:
    """Refuses what Python's parser lets through, so that no reader has to."""
    cls = type(value)
    if cls is float and not math.isfinite(value):
        raise EncodingError("NaN and Infinity are not JSON; send a finite number")
    if cls is not list and cls is not dict:
        return
    if depth >= MAX_VALUE_DEPTH:
        raise EncodingError(f"the value is nested more than {MAX_VALUE_DEPTH} deep; flatten it")
    items = value if cls is list else value.values()
    if is_flat(items):
        return
    for key, item in enumerate(value) if cls is list else value.items():
        try:
            check_document(item, depth + 1)
        except EncodingError as error:
            raise at(key_step(key) if isinstance(key, str) else f"[{key}]", error) from None


def describe(value: Any) -> str:
    if type(value) is list:
        return f"an array of length {len(value)}"
    if type(value) is dict:
        return "an object"
    return brief(json.dumps(brief(value) if type(value) is str else value))


def wrong(expected: object, value: Any) -> EncodingError:
    return EncodingError(f"expected {expected}, found {describe(value)}")
