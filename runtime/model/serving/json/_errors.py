"""Errors that name the faulty part of a body or a result, such as `order.parts[0].count`.

A path is a series of steps. As an error passes up through a container, the container prepends its step.
"""

import json
from typing import Any

from actors import EncodingError
from actors.wire import TypeShape


def at(step: str | int, error: Exception) -> EncodingError:
    """Return any exception as an `EncodingError` whose path starts with `step`. An int is an index."""
    step = f"[{step}]" if isinstance(step, int) else step
    if isinstance(error, EncodingError):
        located = EncodingError(error.problem, step + error.path)
        located.__cause__ = error.__cause__
    else:
        located = EncodingError(f"invalid value: {brief(str(error) or type(error).__name__, 300)}", step)
        located.__cause__ = error
    return located


def key_step(key: str) -> str:
    return f"[{brief(key)!r}]"


def field_step(record: TypeShape, name: str) -> str:
    return key_step(name) if record.kind == "typed_dict" else f".{brief(name)}"


def wrong(expected: object, value: Any) -> EncodingError:
    if type(value) is list:
        found = f"an array of length {len(value)}"
    elif type(value) is dict:
        found = "an object"
    else:
        found = brief(json.dumps(brief(value) if type(value) is str else value))
    return EncodingError(f"expected {expected}, found {found}")


def brief(text: str, limit: int = 80) -> str:
    """Shorten text from a client, so that an error does not send a huge body back."""
    return text if len(text) <= limit else f"{text[:limit]}..."
