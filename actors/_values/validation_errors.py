"""pydantic's `ValidationError`, which keeps its contents in compiled code and not in attributes."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_MAX_LINES = 1000
_FIELDS = "type", "loc", "msg", "input"


def is_validation_error(cls: type) -> bool:
    core = sys.modules.get("pydantic_core")
    return core is not None and issubclass(cls, core.ValidationError)


def split_validation_error(error: Any, encode: Callable[[Any], bytes]) -> list[dict[str, bytes]]:
    """Return a heading and then each line of `error.errors()`, with every value encoded by itself."""
    title, _, input_type, hide_input = sys.modules["pydantic_core"].ValidationError.__reduce__(error)[1]
    rows = [{"title": title, "input_type": input_type, "hide_input": hide_input}]
    for line in error.errors()[:_MAX_LINES]:
        context = line.get("ctx", {})
        rows.append(
            {
                f"ctx.{name}": str(each) if isinstance(each, Exception) else each
                for name, each in context.items()
            }
            | {name: line[name] for name in _FIELDS}
        )
    # The inputs go last, because they can be large and would use up the room.
    encoded = [{name: encode(value) for name, value in row.items() if name != "input"} for row in rows]
    for row, result in zip(rows[1:], encoded[1:], strict=True):
        result["input"] = encode(row["input"])
    return encoded


def join_validation_error(cls: Any, rows: list[dict[str, bytes]], decode: Callable[[bytes], Any]) -> Any:
    heading, *lines = ({name: decode(data) for name, data in row.items()} for row in rows)
    return cls.from_exception_data(line_errors=[_line(each) for each in lines], **heading)


def _line(row: dict[str, Any]) -> dict[str, Any]:
    core = sys.modules["pydantic_core"]
    context = {name.removeprefix("ctx."): value for name, value in row.items() if name.startswith("ctx.")}
    if wrapped := {"value_error": ValueError, "assertion_error": AssertionError}.get(row["type"]):
        context |= {"error": wrapped(context["error"])} if "error" in context else {}
    line = {"type": row["type"], "loc": tuple(row["loc"]), "input": row["input"]} | (
        {"ctx": context} if context else {}
    )
    with suppress(KeyError, TypeError):  # It is not one of pydantic's own kinds of error.
        core.PydanticKnownError(row["type"], context or None)
        return line
    return line | {"type": core.PydanticCustomError(row["type"], row["msg"], context or None)}
