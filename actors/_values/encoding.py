"""Turning values into trees of plain data, and checking them against their annotations.

A tree can be read without an annotation, which only decides whether the value is refused.
"""

import struct
from collections import OrderedDict, defaultdict, deque
from enum import Enum, Flag
from functools import lru_cache, partial
from itertools import repeat
from operator import attrgetter, countOf
from typing import Any

from actors._values.arrays import check_dtype, is_array_scalar, split_array
from actors._values.classes import name_to_send
from actors._values.columns import MIN_COLUMN_LENGTH, column_shape, convert_column, shape_of_rows
from actors._values.extensions import COLLECTION_TAGS, DEFAULT_FACTORIES, EXTENSIONS, MAPPING_TAGS, Extension
from actors._values.formats import Format, format_for
from actors._values.mismatches import (
    Mismatch,
    TooDeep,
    Unsendable,
    WrongType,
    describe,
    unsendable,
    wrong_class,
)
from actors._values.models import describe_generic, dump_model
from actors._values.packing import PLAIN_TYPES, TAG_MARKERS, Tag
from actors._values.references import ActorBase, RefBase, RefContext
from actors._values.registrations import is_overridden, may_pickle_anything, registration_of
from actors._values.shapes import TypeShape, built_in_for, is_array, plain_types, shape_of_class
from actors._values.shared import is_shared, shared_ids, write_shared, write_view
from actors._values.walk import Hook, HookFactories, all_plain, convert_items, convert_pairs, descend, walk

_MIN_PACKED_FLOATS = 16
_EXTENSIONS = {extension.cls: extension for extension in EXTENSIONS}
_FACTORY_NAMES = {factory: name for name, factory in DEFAULT_FACTORIES.items()}
_TEXT = frozenset[type]({str})


def write_any(value: Any) -> Any:
    cls: type = type(value)
    if cls in PLAIN_TYPES:
        return value
    if shared_ids and is_shared(value):
        return write_shared(value, write_any)
    if is_overridden(cls):
        if (registration := registration_of(cls)) is None:
            return _write_pickle(value)
        depth = descend()
        tree = [TAG_MARKERS[Tag.REGISTERED], registration.name, write_any(registration.to_wire(value))]
        walk.depth = depth
        return tree
    return _writer_for_class(cls)(value)


@lru_cache(maxsize=1024)
def _writer_for_class(cls: Any) -> Hook:
    if issubclass(cls, RefBase):
        return _write_ref
    if issubclass(cls, ActorBase):
        raise _actor_itself(cls)
    if issubclass(cls, Enum):
        return _write_enum
    if cls in _EXTENSIONS:
        return partial(_write_extension, _EXTENSIONS[cls])
    if is_array(cls):
        return _write_any_array
    if is_array_scalar(cls):
        return partial(_write_array, Tag.ARRAY_SCALAR)
    shape = shape_of_class(cls)
    if cls is list or cls in COLLECTION_TAGS or cls in MAPPING_TAGS or shape.kind == "record":
        # Bypass the cache of `writer_for`, which is unbounded: a program can create any number of classes.
        return _factories.build(shape)
    if cls is memoryview:
        return _write_memoryview
    if found := format_for(cls):
        return partial(_write_library_value, *found)
    return lambda value: _pickle_or_raise(value, unsendable(value))


def _pickle_or_raise(value: Any, error: Unsendable) -> list[Any]:
    if not may_pickle_anything():
        raise error
    return _write_pickle(value)


def _write_pickle(value: Any) -> list[Any]:
    from actors._values.pickles import split_pickle

    if isinstance(value, ActorBase):
        raise _actor_itself(type(value))
    try:
        views = split_pickle(value)
    except Exception as error:
        problem = f"cannot pickle a value of type {type(value).__qualname__}: {error}"
        raise Mismatch(problem, "Send what it is made from instead.") from error
    return [TAG_MARKERS[Tag.PICKLE], *map(_write_memoryview, views)]


def _write_library_value(name: str, format: Format, value: Any) -> list[Any]:
    try:
        parts = (walk.takes_fingerprint and format.identify and format.identify(value)) or format.split(value)
    except Unsendable as error:
        return _pickle_or_raise(value, error)
    depth = descend()
    tree = [TAG_MARKERS[Tag.LIBRARY], name, *map(write_any, parts)]
    walk.depth = depth
    return tree


def _write_memoryview(view: memoryview) -> list[Any]:
    layout = [] if view.format == "B" and view.ndim == 1 else [view.format, list(view.shape or ())]
    return [TAG_MARKERS[Tag.MEMORYVIEW], write_view(view), *layout]


def _write_any_array(array: Any) -> list[Any]:
    if array.dtype.hasobject and (found := format_for(type(array))):
        return _write_library_value(*found, array)
    try:
        return _write_array(Tag.ARRAY, array)
    except Unsendable as error:
        return _pickle_or_raise(array, error)


def _actor_itself(cls: type) -> Mismatch:
    return Mismatch(f"cannot send the {cls.__name__} actor itself", "Pass its ref, `actors.current(self)`.")


def context_for_ref() -> RefContext:
    if walk.context is None:
        raise Mismatch("a ref cannot be carried here", "Use the actor's name, and look it up.")
    return walk.context


def ref_as_type(ref: RefBase, shape: TypeShape) -> RefBase:
    try:
        return ref.__as_type__(shape.cls)
    except TypeError as error:
        raise WrongType(shape, f"another ref ({error})") from None


def _write_ref(ref: RefBase) -> list[Any]:
    return [TAG_MARKERS[Tag.REF], *map(write_any, ref.__describe__(context_for_ref()))]


def _write_enum(member: Enum) -> list[Any]:
    # Send the name, because a member's value may not be sendable. A combination of flags has no name.
    key = member.value if isinstance(member, Flag) else member.name
    return [TAG_MARKERS[Tag.ENUM], name_to_send(type(member)), key]


def _write_extension(extension: Extension, value: Any) -> list[Any]:
    return [TAG_MARKERS[extension.tag], *map(write_any, extension.split(value))]


def _write_array(tag: Tag, value: Any) -> list[Any]:
    description, dimensions, data = split_array(value)
    return [TAG_MARKERS[tag], write_any(description), dimensions, data]


def _check_class(shape: TypeShape, value: Any) -> None:
    if not shape.admits(type(value)):
        raise wrong_class(shape, value)


_factories = HookFactories(describe, write_any)
writer_for = _factories.hook_for


@_factories.register("instance")
def _instance(shape: TypeShape) -> Hook:
    plain = plain_types(shape)

    def write(value: Any) -> Any:
        if type(value) in plain:
            return value
        _check_class(shape, value)
        return write_any(value)

    return write


@_factories.register("literal")
def _literal(shape: TypeShape) -> Hook:
    def write(value: Any) -> Any:
        for cls, allowed in shape.details:
            if built_in_for(type(value)) is cls and value == allowed:
                return write_any(value)
        raise WrongType(shape, describe(value))

    return write


@_factories.register("collection", "tuple")
def _collection(shape: TypeShape) -> Hook:
    hooks = [writer_for(argument) for argument in shape.arguments]
    fixed = shape.kind == "tuple"
    plain = frozenset() if fixed else plain_types(shape.arguments[0])
    accepted = {cls for cls in (list, *COLLECTION_TAGS) if shape.admits(cls)}

    def write_items(items: Any) -> list[Any]:
        if fixed and len(items) != len(hooks):
            raise WrongType(shape, f"a tuple of length {len(items)}")
        return convert_items(hooks if fixed else repeat(hooks[0]), items)

    def write(value: Any) -> Any:
        if shared_ids and is_shared(value):
            return write_shared(value, write)
        cls: type = type(value)
        if cls not in accepted or (cls is not list and is_overridden(cls)):
            _check_class(shape, value)
            tree = write_any(value)  # first, so that an iterator is refused before it is used up
            write_items(value)
            return tree
        if not value and not fixed:
            walk.depth, items = descend(), []
        elif fixed or type(next(iter(value))) not in plain:
            is_long = cls is list and len(value) >= MIN_COLUMN_LENGTH
            if is_long and (columns := _write_columns(shape.arguments[0], value)):
                return columns
            items = write_items(value)
        else:
            walk.depth = descend()
            if cls is list and _all_floats(value):
                return [TAG_MARKERS[Tag.FLOATS], struct.pack(f"<{len(value)}d", *value)]
            items = value if all_plain(value, plain) else write_items(value)
        if cls is list:
            return items
        if cls is deque:
            return [TAG_MARKERS[Tag.DEQUE], value.maxlen, *items]
        return [TAG_MARKERS[COLLECTION_TAGS[cls]], *items]

    return write


def _write_columns(item_shape: TypeShape, items: list[Any]) -> list[Any] | None:
    """Write a list of records of one class as a list for each field, or return None for any other list."""
    cls: type = type(items[0])
    shape = shape_of_rows(item_shape, cls)
    if shape is None or is_overridden(cls) or countOf(map(type, items), cls) != len(items):
        return None
    try:
        columns = [list(map(attrgetter(field.name), items)) for field in shape.fields]
    except AttributeError:
        return None
    depth = descend()
    written = {
        field.name: convert_column(writer_for(column_shape(field)), field.name, column)
        for field, column in zip(shape.fields, columns, strict=True)
    }
    walk.depth = depth
    return [TAG_MARKERS[Tag.RECORDS], name_to_send(cls), written]


def _all_floats(items: list[Any]) -> bool:
    """Whether to send the list as one buffer, which is twice as fast for an embedding."""
    is_worth_checking = len(items) >= _MIN_PACKED_FLOATS and type(items[0]) is float
    return is_worth_checking and countOf(map(type, items), float) == len(items)


@_factories.register("mapping")
def _mapping(shape: TypeShape) -> Hook:
    write_key, write_value = map(writer_for, shape.arguments)
    plain_keys, plain_values = map(plain_types, shape.arguments)
    accepted = set(filter(shape.admits, MAPPING_TAGS))

    def write(value: Any) -> Any:
        if shared_ids and is_shared(value):
            return write_shared(value, write)
        cls: type = type(value)
        if cls not in accepted or (cls is not dict and is_overridden(cls)):
            _check_class(shape, value)
            tree = write_any(value)
            convert_pairs(write_key, write_value, value.items())
            return tree
        is_map = cls is dict and _TEXT.issuperset(map(type, value))
        if is_map and str in plain_keys and plain_values.issuperset(map(type, value.values())):
            walk.depth = descend()
            return value
        if cls is defaultdict and value.default_factory not in _FACTORY_NAMES:
            convert_pairs(write_key, write_value, value.items())
            return _pickle_or_raise(value, Unsendable("this defaultdict's factory"))
        flat = convert_pairs(write_key, write_value, value.items())
        if is_map:
            return dict(zip(value, flat[1::2], strict=True))
        if cls is defaultdict:
            return [TAG_MARKERS[Tag.DEFAULT_DICT], _FACTORY_NAMES[value.default_factory], *flat]
        if cls is OrderedDict and hasattr(value, "_metadata"):  # PyTorch keeps its layers' versions there.
            return [TAG_MARKERS[Tag.STATE_DICT], write_any(value._metadata), *flat]
        return [TAG_MARKERS[MAPPING_TAGS[cls]], *flat]

    return write


@_factories.register("record")
def _record(shape: TypeShape) -> Hook:
    write_fields = _factories.for_fields(shape)
    unset = object()

    def write(value: Any) -> Any:
        if shared_ids and is_shared(value):
            return write_shared(value, write)
        cls: type = type(value)
        if cls is not shape.cls or is_overridden(shape.cls):
            _check_class(shape, value)
            return write_any(value)
        values = {f.name: item for f in shape.fields if (item := getattr(value, f.name, unset)) is not unset}
        if shape.is_model:
            values.pop("__pydantic_private__", None)
        return [TAG_MARKERS[Tag.RECORD], name_to_send(cls), write_fields(values)]

    def write_model(model: Any) -> Any:
        if shared_ids and is_shared(model):
            return write_shared(model, write_model)
        if is_overridden(shape.cls) or type(model) is not shape.cls:
            return write(model)
        depth = walk.depth
        try:
            tree = write(model)
        except Unsendable:
            walk.depth = depth
            if (dumped := _write_if_sendable(dump_model(model))) is None:
                raise
            tree = [TAG_MARKERS[Tag.DUMPED_MODEL], name_to_send(shape.cls), dumped]
        else:
            if model.__pydantic_private__ and (kept := _write_private_attributes(model)):
                tree[2]["__pydantic_private__"] = kept
        return tree if generic is None else [*tree, write_any(generic)]

    generic = describe_generic(shape.cls)
    return write_model if shape.is_model else write


def _write_private_attributes(model: Any) -> dict[str, Any]:
    """Write those that can be sent. The others, such as a lock or a link to a parent, get their defaults."""
    depth, owners = walk.depth, walk.private_owners
    if id(model) in owners:
        raise TooDeep
    kept = {}
    for name, value in model.__pydantic_private__.items():
        # The receiver finds the value two levels down: in a dict, which is a field of the model.
        walk.depth, walk.private_owners = depth + 1, (*owners, id(model))
        try:
            descend()
            kept[name] = write_any(value)
        except Exception as error:
            # Only the outermost model gives up on a cycle. Otherwise every path through it would be tried.
            if owners and isinstance(error, TooDeep):
                raise
        finally:
            walk.depth, walk.private_owners = depth, owners
    return kept


def _write_if_sendable(value: Any) -> Any:
    depth = walk.depth
    try:
        return write_any(value)
    except Mismatch:
        walk.depth = depth
        return None


@_factories.register("typed_dict")
def _typed_dict(shape: TypeShape) -> Hook:
    write = _factories.typed_dict(shape)
    return lambda value: write_shared(value, write) if shared_ids and is_shared(value) else write(value)


@_factories.register("ref")
def _ref(shape: TypeShape) -> Hook:
    def write(value: Any) -> Any:
        if issubclass(type(value), RefBase):
            return _write_ref(ref_as_type(value, shape))
        if isinstance(value, ActorBase):
            raise _actor_itself(type(value))
        raise WrongType(shape, describe(value))

    return write


@_factories.register("array")
def _array(shape: TypeShape) -> Hook:
    def write(value: Any) -> Any:
        _check_class(shape, value)
        check_dtype(shape, value)
        return write_any(value)

    return write
