"""Finding the format of a library's class, by the class when sending and by its name when receiving."""

import importlib
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from actors._base.quick_dataclass import dataclass
from actors._values.mismatches import Mismatch, brief, malformed

# The file in `libraries` for each top-level package. A message can cause these imports and no others.
_LIBRARIES = {
    "PIL": "pillow",
    "dateutil": "dateutil",
    "google": "protobuf",
    "numpy": "numpy",
    "pandas": "pandas",
    "polars": "polars",
    "pyarrow": "pyarrow",
    "pydantic": "pydantic",
    "pydantic_core": "pydantic",
    "pytz": "pytz",
    "scipy": "scipy",
    "torch": "torch",
}
_STANDARD = "standard"


@dataclass(frozen=True, slots=True)
class Format:
    """How to send one class. `split` gives sendable parts, and `join` takes them as its arguments.

    A part that is a `memoryview` travels beside the message if it is large. `name` may be stored, so never
    change one.
    """

    name: str
    cls: type
    split: Callable[[Any], tuple[Any, ...]]
    join: Callable[..., Any]
    subclasses: bool = False
    identify: Callable[[Any], tuple[Any, ...] | None] | None = None
    """Where `split` copies, this gives parts that tell two values apart without copying, or else None."""


def format_for(cls: type) -> tuple[str, Format] | None:
    """Return the format of a class, with the name under which the receiver finds it."""
    for base in cls.__mro__[:-1]:
        package = str(base.__module__).partition(".")[0]
        if package == "google" and not base.__module__.startswith("google.protobuf"):
            continue
        library = _STANDARD if base is cls and package in sys.stdlib_module_names else _LIBRARIES.get(package)
        for name, format in _formats_of(library).items() if library else ():
            if format.cls is base and (base is cls or format.subclasses):
                return f"{library}.{name}", format
    return None


def format_named(name: str) -> Format:
    library, _, rest = name.partition(".")
    if library != _STANDARD and library not in _LIBRARIES.values():
        raise malformed(f"{brief(name)} is not a known format")
    try:
        return _formats_of(library)[rest]
    except KeyError:
        raise malformed(f"{brief(name)} is not a known format") from None
    except ImportError as error:
        raise Mismatch(
            f"the receiver needs {library} for this value, and cannot import it: {error}",
            "Install it there, or add it to the worker's environment.",
        ) from None


@cache
def _formats_of(library: str) -> dict[str, Format]:
    return {each.name: each for each in importlib.import_module(f"{__package__}.libraries.{library}").FORMATS}
