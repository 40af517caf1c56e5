"""The path to the part of a JSON document, or of a result, that could not be converted."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from actors import EncodingError

Hook: TypeAlias = Callable[..., Any]


def brief(text: str, limit: int = 80) -> str:
    """Errors quote the client, and must not send a huge body back."""
    return text if len(text) <= limit else f"{text[:limit]}..."


def key_step(key: str) -> str:
    return f"[{brief(key)!r}]"


def at(step: str, error: Exception) -> EncodingError:
    """Any failure as an `EncodingError`, one step further from the root."""
    if isinstance(error, EncodingError):
        located = EncodingError(error.problem, step + error.path)
        located.__cause__ = error.__cause__
    else:
        located = EncodingError(f"invalid value: {brief(str(error) or type(error).__name__, 300)}", step)
        located.__cause__ = error
    return located


def convert_at(step: str, hook: Hook, value: Any) -> Any:
    try:
        return hook(value)
    except Exception as error:
        raise at(step, error)  # noqa: B904 (`at` keeps the cause)


def convert_items(hooks: Iterable[Hook], items: Iterable[Any]) -> list[Any]:
    converted = []
    try:
        for hook, item in zip(hooks, items, strict=False):
            converted.append(hook(item))
    except Exception as error:
        raise at(f"[{len(converted)}]", error)  # noqa: B904
    return converted
