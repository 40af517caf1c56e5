"""Checking a table, as read from TOML or JSON, against a dataclass or TypedDict that declares its keys."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_args, get_origin

from runtime.base._settings import ConfigError
from runtime.base._text import closest

if TYPE_CHECKING:
    import cattrs

T = TypeVar("T")

_ADVICE = {
    bool: "true or false, with no quotes",
    int: "a whole number with no quotes",
    float: "a number with no quotes or unit (times are in seconds)",
    str: "it in quotes",
}


def read_table(table: Mapping[str, Any], cls: type[T], also: Collection[str] = (), quote: bool = True) -> T:
    """Make a `cls` from a table that a user wrote, or raise a `ConfigError` about its first mistake.

    A key whose type is not in `_ADVICE` is declared as `Annotated[type, advice]`, and tests of its value may
    follow the advice. The keys in `also` are allowed and not checked. Errors show values if `quote` is set.
    """
    check_keys(table, [*cls.__annotations__, *also])
    from cattrs import ClassValidationError

    try:
        return _converter().structure(table, cls)
    except ClassValidationError as errors:
        from_keys, from_constructor = errors.group_exceptions()
    if from_constructor:
        raise from_constructor[0]
    _, key = from_keys[0]
    found = repr(table.get(key.name)) if quote else "not of the right kind"
    advice = _ADVICE.get(key.type) or get_args(key.type)[1]
    raise ConfigError(f"{key.name} is {found if key.name in table else 'missing'}; write {advice}.")


def check_keys(table: Mapping[str, Any], known: Collection[str], kind: str = "key") -> None:
    for key in table:
        if key not in known:
            close = closest(key, known, cutoff=0.6) or next((k for k in known if key.startswith(k)), None)
            fix = f"did you mean {close}?" if close else f"the {kind}s are {', '.join(known)}."
            raise ConfigError(f"there is no {kind} {key!r}; {fix}")


@contextlib.contextmanager
def within(place: str) -> Iterator[None]:
    """Put `place` before the message of any mistake that the block finds."""
    try:
        yield
    except (ConfigError, ValueError) as error:
        raise ConfigError(f"{place} {error}") from None


def _check_value(value: object, annotation: Any) -> object:
    """Refuse a value of another type. By default cattrs would convert it, and read "false" as true."""
    tests = []
    if get_origin(annotation) is Annotated:
        annotation, _, *tests = get_args(annotation)
    choices = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    types = (int, float) if annotation is float else [get_origin(each) or each for each in choices]
    if type(value) not in types or not all(test(value) for test in tests):
        raise ValueError(f"expected {annotation}")
    return value


@functools.cache
def _converter() -> "cattrs.Converter":
    import cattrs  # Most processes read no table.

    made = cattrs.Converter()
    made.register_structure_hook_func(lambda each: get_origin(each) in {Annotated, UnionType}, _check_value)
    for each in _ADVICE:
        made.register_structure_hook(each, _check_value)
    return made
