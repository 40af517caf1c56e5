"""What encoding and decoding share: the walk through a value's items, and the hooks that suit both."""

import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from operator import countOf
from typing import Any, TypeAlias

from actors._values.mismatches import MAX_VALUE_DEPTH, Mismatch, TooDeep, WrongType, at, brief, missing_field
from actors._values.references import RefContext
from actors._values.shapes import ANY, Kind, TypeShape, plain_types

Hook: TypeAlias = Callable[[Any], Any]
HookFactory: TypeAlias = Callable[[TypeShape], Hook]


class _Walk(threading.local):
    # A hook takes only the value, so the rest of the state is kept for each thread.
    context: RefContext | None = None
    depth = 0
    buffers: list[bytes] | None = None
    """Where large buffers are set aside, if the payload may be a `MultipartPayload`."""
    written_in_full = 0
    """The `id` of the shared value that is being written out, and so must not be replaced by its name."""
    takes_fingerprint = False
    private_owners: tuple[int, ...] = ()
    """The `id` of each pydantic model whose private attributes are being written."""


walk = _Walk()


def descend() -> int:
    """Go one level deeper, and return the old depth. The caller restores it, or whoever catches an error."""
    depth = walk.depth
    if depth >= MAX_VALUE_DEPTH:
        raise TooDeep
    walk.depth = depth + 1
    return depth


def all_plain(items: Collection[Any], plain: frozenset[type]) -> bool:
    """Whether no item needs its hook. Skipping the hooks makes a long list of numbers four times as fast."""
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
            step = f"[{brief(key)}]" if len(converted) % 2 else f".keys()[{len(converted) // 2}]"
            raise at(step, error)  # noqa: B904
    walk.depth = depth
    return converted


class HookFactories:
    """Builds the hooks of one direction, by kind of shape. Its own methods suit both directions."""

    def __init__(self, describe: Callable[[Any], str], any_hook: Hook) -> None:
        self.hook_for: HookFactory = cache(self.build)
        self._describe = describe
        self._by_kind: dict[Kind, HookFactory] = {"any": lambda shape: any_hook}
        self._by_kind |= {"typed_dict": self.typed_dict, "union": self._union, "alias": self._alias}

    def register(self, *kinds: Kind) -> Callable[[HookFactory], HookFactory]:
        def add(factory: HookFactory) -> HookFactory:
            self._by_kind.update(dict.fromkeys(kinds, factory))
            return factory

        return add

    def build(self, shape: TypeShape) -> Hook:
        return self._by_kind[shape.kind](shape)

    def for_fields(self, shape: TypeShape) -> Hook:
        """Return a hook that converts a dict of a record's or typed dict's fields, and drops other keys."""
        step = "[{!r}]" if shape.kind == "typed_dict" else ".{}"

        @cache  # on first use, because a field may be of the class itself or of one defined later
        def hooks() -> list[tuple[str, bool, frozenset[type], Hook]]:
            # Literals first, so that a union rejects the wrong member before reading the rest of it.
            fields = sorted(shape.fields, key=lambda field: field.shape.kind != "literal")
            shapes = [ANY if shape.validates_itself else field.shape for field in fields]
            pairs = zip(fields, shapes, strict=True)
            return [(f.name, f.required, plain_types(s), self.hook_for(s)) for f, s in pairs]

        def convert(values: Mapping[str, Any]) -> dict[str, Any]:
            depth = descend()
            converted = {}
            for name, required, plain, hook in hooks():
                try:
                    if name in values:
                        # With the other shortcuts for records, this saves 4% of a keyed turn's instructions.
                        value = values[name]
                        converted[name] = value if type(value) in plain else hook(value)
                    elif required:
                        raise missing_field(shape)
                except Exception as error:
                    raise at(step.format(name), error)  # noqa: B904
            walk.depth = depth
            return converted

        return convert

    def typed_dict(self, shape: TypeShape) -> Hook:
        convert_fields = self.for_fields(shape)

        def convert(values: Any) -> dict[str, Any]:
            if type(values) is not dict:
                raise WrongType(shape, self._describe(values))
            converted = convert_fields(values)
            for key in values:
                if key not in converted:
                    raise at(f"[{brief(key)}]", Mismatch(f"{shape} has no such key"))
            return {key: converted[key] for key in values}

        return convert

    def _union(self, shape: TypeShape) -> Hook:
        plain = plain_types(shape)
        # Try `Any` last. It finds a class only by name, whereas another member may know the class itself.
        members = sorted(shape.arguments, key=lambda member: member.kind == "any")
        hooks = [self.hook_for(member) for member in members]

        def convert(value: Any) -> Any:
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
            raise closest or WrongType(shape, self._describe(value))

        return convert

    def _alias(self, shape: TypeShape) -> Hook:
        target = cache(lambda: self.hook_for(shape.target))
        return lambda value: target()(value)


def _progress(mismatch: Mismatch) -> tuple[bool, int]:
    wrong_member = isinstance(mismatch, WrongType) and mismatch.expected.kind == "literal"
    return not wrong_member, len(mismatch.path)
