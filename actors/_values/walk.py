"""What encoding and decoding share: the depth limit, the path to a failure, and hooks that suit both."""

import reprlib
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from operator import countOf
from typing import Any, TypeAlias

from actors._base.class_names import printable
from actors._base.errors import EncodingError
from actors._values.packing import PLAIN_TYPES
from actors._values.references import RefContext
from actors._values.shapes import TypeShape

MAX_VALUE_DEPTH = 100

Hook: TypeAlias = Callable[..., Any]

_MAX_DETAIL_LENGTH = 500


class _Walk(threading.local):
    # cattrs passes only the value to a hook, so the rest of the state is kept for each thread.
    context: RefContext | None = None
    depth = 0
    buffers: list[bytes] | None = None
    """Where large buffers are set aside, if the payload may be a `MultipartPayload`."""


walk = _Walk()


class Mismatch(Exception):
    """A value could not be converted. Each enclosing container adds its step to `path` as this propagates."""

    def __init__(self, problem: str, advice: str = "Change the value or the annotation.") -> None:
        self.problem = problem
        self.advice = advice
        self.path = ""

    def for_caller(self, label: str, root: str = "") -> EncodingError:
        problem = f"{self.problem} (in {label}). {self.advice}".rstrip()
        return EncodingError(printable(problem), printable(root + self.path))


class WrongType(Mismatch):
    def __init__(self, expected: TypeShape, found: str) -> None:
        super().__init__("")
        self.expected = expected
        self.found = found

    def for_caller(self, label: str, root: str = "") -> EncodingError:
        # The text is built only now, because a union raises and discards many of these.
        self.problem = f"expected {self.expected}, found {self.found}"
        return super().for_caller(label, root)


class TooDeep(Mismatch):
    def __init__(self) -> None:
        super().__init__(f"the value is cyclic, or nested more than {MAX_VALUE_DEPTH} deep", "Flatten it.")


def malformed(what: str) -> Mismatch:
    return Mismatch(f"the data is malformed: {what}", "Check that both ends run the same release.")


def at(step: str, error: Exception) -> Mismatch:
    """Turn any error into a `Mismatch`, and put `step` at the front of its path."""
    if isinstance(error, Mismatch):
        mismatch = error
    elif isinstance(error, RecursionError):
        mismatch = TooDeep()
    elif isinstance(error, EncodingError):
        mismatch = Mismatch(str(error), "")
    else:
        detail = f"{type(error).__name__}: {str(error)[:_MAX_DETAIL_LENGTH]}".removesuffix(": ")
        mismatch = Mismatch(f"cannot convert the value: {detail}", "Check the value and its class.")
        mismatch.__cause__ = error
    mismatch.path = step + mismatch.path
    return mismatch


def describe(value: object) -> str:
    if value is None:
        return "None"
    return f"{type(value).__name__} {_brief(value)}" if type(value) in PLAIN_TYPES else type(value).__name__


def _brief(value: Any) -> str:
    if type(value) is int and value.bit_length() > 128:  # repr refuses the very long ones
        return "..."
    try:
        return reprlib.repr(value[:64] if type(value) is bytes else value)
    except ValueError:
        return "..."


def plain_types(shape: TypeShape) -> frozenset[type]:
    """The types that fit `shape` whatever their value, and that msgpack carries as they are."""
    if shape.kind == "union":
        return frozenset[type]().union(*map(plain_types, shape.arguments))
    if shape.kind in ("any", "instance"):
        return frozenset(filter(shape.admits, PLAIN_TYPES))
    return frozenset()


def descend() -> int:
    """Go one level deeper, and return the old depth. The caller restores it, or whoever catches an error."""
    depth = walk.depth
    if depth >= MAX_VALUE_DEPTH:
        raise TooDeep
    walk.depth = depth + 1
    return depth


def all_plain(items: Collection[Any], plain: frozenset[type]) -> bool:
    for first in items:
        if type(first) not in plain:
            return False
        return countOf(map(type, items), type(first)) == len(items) or plain.issuperset(map(type, items))
    return True


def convert_items(hooks: Iterable[Hook], items: Iterable[Any]) -> list[Any]:
    depth = descend()
    converted = []
    try:
        for hook, item in zip(hooks, items, strict=False):
            converted.append(hook(item))
    except Exception as error:
        raise at(f"[{len(converted)}]", error)  # noqa: B904 (`at` keeps the cause)
    walk.depth = depth
    return converted


def convert_pairs(key_hook: Hook, value_hook: Hook, pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
    """Convert a mapping's items into one flat list, in which keys and values alternate."""
    depth = descend()
    converted = []
    for key, value in pairs:
        try:
            converted.append(key_hook(key))
            converted.append(value_hook(value))
        except Exception as error:
            step = f"[{_brief(key)}]" if len(converted) % 2 else f".keys()[{len(converted) // 2}]"
            raise at(step, error)  # noqa: B904
    walk.depth = depth
    return converted


def fields_converter(shape: TypeShape, hook_for: Callable[[TypeShape], Hook]) -> Hook:
    """Return a hook that converts a dict of a record's or typed dict's fields, and drops other keys."""
    step = "[{!r}]" if shape.kind == "typed_dict" else ".{}"

    @cache  # on first use, because a field may be of the class itself or of one defined later
    def hooks() -> list[tuple[str, bool, Hook]]:
        # Literals first, so that a union rejects the wrong member before reading the rest of it.
        fields = sorted(shape.fields, key=lambda field: field.shape.kind != "literal")
        return [(field.name, field.required, hook_for(field.shape)) for field in fields]

    def convert(values: Mapping[str, Any]) -> dict[str, Any]:
        depth = descend()
        converted = {}
        for name, required, hook in hooks():
            try:
                if name in values:
                    converted[name] = hook(values[name])
                elif required:
                    raise Mismatch(f"{shape} lacks this field", "Supply it, or make it optional.")
            except Exception as error:
                raise at(step.format(name), error)  # noqa: B904
        walk.depth = depth
        return converted

    return convert


def register_hooks(
    register_factory: Callable[[Callable[[Any], bool], Hook], object],
    hook_for: Callable[[TypeShape], Hook],
    name: Callable[[Any], str],
    **own: Callable[[TypeShape], Hook],
) -> None:
    """Register a hook factory for each kind of shape: those in `own`, and those that suit both directions.

    cattrs's stock hooks are not used, because they coerce when they read and check nothing when they write.
    """
    factories: dict[str, Callable[[TypeShape], Hook]] = {
        **own,
        "tuple": own["collection"],
        "typed_dict": lambda shape: _typed_dict_hook(shape, hook_for, name),
        "union": lambda shape: _union_hook(shape, hook_for, name),
        "alias": lambda shape: _alias_hook(shape, hook_for),
    }
    register_factory(lambda shape: isinstance(shape, TypeShape), lambda shape: factories[shape.kind](shape))


def _typed_dict_hook(
    shape: TypeShape, hook_for: Callable[[TypeShape], Hook], name: Callable[[Any], str]
) -> Hook:
    convert_fields = fields_converter(shape, hook_for)

    def convert(values: Any, _: object = None) -> dict[str, Any]:
        if type(values) is not dict:
            raise WrongType(shape, name(values))
        converted = convert_fields(values)
        for key in values:
            if key not in converted:
                raise at(f"[{_brief(key)}]", Mismatch(f"{shape} has no such key"))
        return {key: converted[key] for key in values}

    return convert


def _union_hook(shape: TypeShape, hook_for: Callable[[TypeShape], Hook], name: Callable[[Any], str]) -> Hook:
    plain = plain_types(shape)
    # Try `Any` last. It finds a class only by name, whereas another member may know the class itself.
    hooks = [hook_for(member) for member in sorted(shape.arguments, key=lambda member: member.kind == "any")]

    def convert(value: Any, _: object = None) -> Any:
        if type(value) in plain:
            return value
        depth = walk.depth
        closest: Mismatch | None = None
        for hook in hooks:
            try:
                return hook(value)
            except TooDeep:
                raise
            except Mismatch as mismatch:
                walk.depth = depth
                informative = mismatch.path or not isinstance(mismatch, WrongType)
                if informative and (closest is None or _progress(mismatch) > _progress(closest)):
                    closest = mismatch
        raise closest or WrongType(shape, name(value))

    return convert


def _progress(mismatch: Mismatch) -> tuple[bool, int]:
    wrong_member = isinstance(mismatch, WrongType) and mismatch.expected.kind == "literal"
    return not wrong_member, len(mismatch.path)


def _alias_hook(shape: TypeShape, hook_for: Callable[[TypeShape], Hook]) -> Hook:
    target = cache(lambda: hook_for(shape.target))
    return lambda value, _=None: target()(value)
