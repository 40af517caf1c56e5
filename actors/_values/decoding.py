"""Turning trees of plain data back into values, and checking them against their annotations."""

import struct
from collections import OrderedDict, defaultdict, deque
from enum import Enum, Flag
from functools import cache, lru_cache, partial
from itertools import repeat
from typing import Any

from actors._values.arrays import check_dtype, join_array
from actors._values.classes import build_records, class_named, record_builder
from actors._values.columns import column_shape, convert_column, shape_of_rows
from actors._values.encoding import context_for_ref, ref_as_type, writer_for
from actors._values.extensions import COLLECTION_TAGS, DEFAULT_FACTORIES, EXTENSIONS, MAPPING_TAGS, Extension
from actors._values.formats import format_named
from actors._values.mismatches import Mismatch, WrongType, at, describe, malformed, missing_field, wrong_class
from actors._values.models import find_generic, load_model
from actors._values.packing import PLAIN_TYPES, Tag, tag_of
from actors._values.registrations import registration_named, registrations
from actors._values.segments import Segment
from actors._values.shapes import ANY, TypeShape, built_in_for, plain_types, shape_of, shape_of_class
from actors._values.shared import read_segment
from actors._values.walk import Hook, HookFactories, all_plain, convert_items, convert_pairs, descend, walk

_COLLECTIONS: dict[Tag | None, type] = {None: list, Tag.FLOATS: list, Tag.RECORDS: list}
_COLLECTIONS.update((tag, cls) for cls, tag in COLLECTION_TAGS.items())
_MAPPINGS: dict[Tag | None, type] = {tag: cls for cls, tag in MAPPING_TAGS.items()}
_MAPPINGS[Tag.STATE_DICT] = OrderedDict
_CLASSES = _COLLECTIONS | _MAPPINGS | {extension.tag: extension.cls for extension in EXTENSIONS}
_NAMED = (Tag.RECORD, Tag.ENUM, Tag.REGISTERED, Tag.DUMPED_MODEL)
_MAX_NAME_LENGTH = 200


def read_any(tree: Any) -> Any:
    cls = type(tree)
    if cls in PLAIN_TYPES:
        return tree
    if cls is dict:
        return _read_any_mapping(tree)
    if cls is list and (read := _READERS.get(tag_of(tree))):
        return read(tree)
    raise malformed(f"a stray {cls.__name__}")


def _describe(tree: Any) -> str:
    tag = tag_of(tree)
    if tag is None:
        return describe(tree)
    if tag in _NAMED:
        return _class_name(tree)[:_MAX_NAME_LENGTH].partition(":")[2]
    if tag is Tag.LIBRARY and len(tree) > 1 and type(tree[1]) is str:
        return tree[1][:_MAX_NAME_LENGTH].removeprefix("standard.")
    return _CLASSES[tag].__name__ if tag in _CLASSES else tag.name.lower()


def _class_name(tree: list[Any]) -> str:
    if len(tree) not in (3, 4) or type(name := tree[1]) is not str:
        raise malformed("a class is not named")
    return name


def _named_class(tree: list[Any], shape: TypeShape) -> type:
    name = _class_name(tree)
    cls = class_named(name, shape.cls)
    if len(tree) == 4 and cls is not shape.cls:
        cls = find_generic(read_any(tree[3]))
    if cls is None:
        raise Mismatch(
            f"the receiver has not imported {name[:_MAX_NAME_LENGTH]}",
            "Define the class at the top of a module that both ends import, and name it in the annotation.",
        )
    if not shape.admits(cls):
        raise WrongType(shape, name)
    return cls


def _read_record(tree: list[Any], shape: TypeShape = ANY) -> Any:
    return _fields_reader_for_class(_named_class(tree, shape))(tree[2])


def _read_dumped_model(tree: list[Any], shape: TypeShape = ANY) -> Any:
    cls = _named_class(tree, shape)
    if not shape_of_class(cls).is_model:
        raise malformed(f"{cls.__qualname__} is not a pydantic model")
    return load_model(cls, read_any(tree[2]))


def _read_columns(shape: TypeShape, tree: list[Any]) -> list[Any]:
    item_shape = shape.arguments[0]
    # The sender may have had no annotation, where this end has one that columns cannot check.
    members = item_shape.arguments if item_shape.kind == "union" else [item_shape]
    name = _class_name(tree)
    cls = next(filter(None, (class_named(name, member.cls) for member in members)), None)
    cls = cls or _named_class(tree, ANY)
    checked = shape_of_rows(item_shape, cls)
    rows = checked or shape_of_rows(ANY, cls)
    if rows is None or type(sent := tree[2]) is not dict:
        raise malformed("not a list of records")
    count, depth, columns = _count_rows(tree), descend(), {}
    for field in rows.fields:
        if field.name in sent:
            columns[field.name] = convert_column(
                reader_for(column_shape(field)), field.name, sent[field.name]
            )
        elif field.required:
            raise at(f"[0].{field.name}", missing_field(rows))
    walk.depth = depth
    if any(type(column) is not list or len(column) != count for column in columns.values()):
        raise malformed("the columns of a list of records differ in length")
    records = build_records(rows, columns, count)
    if checked is None:
        writer_for(shape)(records)
    return records


def _count_rows(column: Any) -> int:
    while tag_of(column) is Tag.RECORDS:
        column = next(iter(column[2].values()))
    return len(column[1]) // 8 if tag_of(column) is Tag.FLOATS else len(column)


@lru_cache(maxsize=1024)
def _fields_reader_for_class(cls: type) -> Hook:
    shape = shape_of_class(cls)
    if shape.kind != "record":
        raise malformed(f"{cls.__qualname__} is not a dataclass, an attrs class or a named tuple")
    return _fields_reader(shape)


def _fields_reader(shape: TypeShape) -> Hook:
    read_fields = _factories.for_fields(shape)
    builder = cache(lambda: record_builder(shape))

    def read(values: Any) -> Any:
        if type(values) is not dict:
            raise malformed("a record has no fields")
        return builder()(read_fields(values))

    return read


def _read_enum(tree: list[Any], shape: TypeShape = ANY) -> Enum:
    cls, key = _named_class(tree, shape), tree[2]
    if issubclass(cls, Flag) and type(key) is int:
        return cls(key)
    if issubclass(cls, Enum) and type(key) is str and key in cls.__members__:
        return cls[key]
    raise Mismatch(f"{cls.__name__} has no member for {describe(key)}", "Give both ends the same enum.")


def _read_registered(tree: list[Any]) -> Any:
    name = _class_name(tree)
    registration = registration_named(name)
    if registration is None:
        raise Mismatch(
            f"the receiver has not registered {name[:_MAX_NAME_LENGTH]}",
            "Call actors.register_type before you start its worker, or in a module that both ends import.",
        )
    depth = descend()
    value = registration.from_wire(read_any(tree[2]))
    walk.depth = depth
    return value


def _read_pickle(tree: list[Any]) -> Any:
    if not registrations.pickled:
        raise Mismatch(
            "the value is a pickle, and the receiver has not allowed those",
            "Call actors.allow_pickle there. For a worker, call it in the client before starting it.",
        )
    from actors._values.pickles import join_pickle

    return join_pickle(*map(_read_memoryview, tree[1:]))


def _read_library_value(tree: list[Any]) -> Any:
    if len(tree) < 2 or type(tree[1]) is not str:
        raise malformed("a format is not named")
    format = format_named(tree[1])
    depth = descend()
    value = format.join(*map(read_any, tree[2:]))
    walk.depth = depth
    return value


def _read_memoryview(tree: list[Any]) -> memoryview:
    _, data, *layout = tree
    return memoryview(data).cast(*layout) if layout else memoryview(data)


def _read_extension(extension: Extension, tree: list[Any]) -> Any:
    if len(tree) - 1 == len(extension.part_types):
        parts = [read_any(part) for part in tree[1:]]
        if all(map(isinstance, parts, extension.part_types)):
            return extension.join(*parts)
    raise malformed(f"not a {extension.cls.__name__}")


def _read_ref(tree: list[Any]) -> Any:
    return context_for_ref().restore([read_any(part) for part in tree[1:]])


def _read_array(tree: list[Any]) -> Any:
    _, description, dimensions, data = tree
    array = join_array(read_any(description), dimensions, data)
    if tree[0] is Tag.ARRAY:
        return array
    if array.ndim:
        raise malformed("a scalar has dimensions")
    return array[()]


def _read_shared(tree: list[Any], shape: TypeShape = ANY) -> Any:
    if len(tree) != 2 or type(tree[1]) is not Segment:
        raise malformed("a shared value is not named")
    return read_segment(tree[1], reader_for(shape))


def _read_instance(shape: TypeShape, tree: Any) -> Any:
    """Read a value of any class that `shape` admits. The shape's type arguments are not checked."""
    tag = tag_of(tree)
    if tag is Tag.SHARED:
        return _read_shared(tree, shape)
    if tag is Tag.RECORD:
        return _read_record(tree, shape)
    if tag is Tag.ENUM:
        return _read_enum(tree, shape)
    if tag is Tag.DUMPED_MODEL:
        return _read_dumped_model(tree, shape)
    # Refuse a wrong class before reading, so that each member of a union does not read the whole value.
    cls = type(tree) if tag is None else _CLASSES.get(tag)
    if cls is not None and not shape.admits(cls):
        raise WrongType(shape, _describe(tree))
    value = read_any(tree)
    if not shape.admits(type(value)):
        raise wrong_class(shape, value)
    return value


def _read_other_container(shape: TypeShape, tree: Any) -> Any:
    """Read a container that is not built in, such as a named tuple for `Sequence[int]`."""
    value = _read_instance(shape, tree)
    if tag_of(tree) is not Tag.SHARED:
        writer_for(shape)(value)  # checks the items
    return value


_factories = HookFactories(_describe, read_any)
reader_for = _factories.hook_for


@_factories.register("instance")
def _instance(shape: TypeShape) -> Hook:
    plain = plain_types(shape)
    return lambda tree: tree if type(tree) in plain else _read_instance(shape, tree)


@_factories.register("literal")
def _literal(shape: TypeShape) -> Hook:
    enums = [shape_of(cls) for cls, _ in shape.details if issubclass(cls, Enum)]
    read_member = reader_for(TypeShape("union", arguments=tuple(enums)))

    def read(tree: Any) -> Any:
        value = read_member(tree) if enums and tag_of(tree) is Tag.ENUM else tree
        if tag_of(tree) is Tag.ARRAY_SCALAR:
            value = _read_array(tree)
        if (built_in_for(type(value)), value) not in shape.details:
            raise WrongType(shape, _describe(tree))
        return value

    return read


@_factories.register("collection", "tuple")
def _collection(shape: TypeShape) -> Hook:
    hooks = [reader_for(argument) for argument in shape.arguments]
    fixed = shape.kind == "tuple"
    plain = frozenset() if fixed else plain_types(shape.arguments[0])
    accepted = {tag: cls for tag, cls in _COLLECTIONS.items() if shape.admits(cls)}
    takes_empty_list = None in accepted and not fixed

    def read(tree: Any) -> Any:
        if type(tree) is list and not tree and takes_empty_list:
            walk.depth = descend()
            return tree
        tag = tag_of(tree)
        if type(tree) is not list or tag not in accepted:
            return _read_other_container(shape, tree)
        if tag is Tag.RECORDS:
            return _read_columns(shape, tree)
        cls = accepted[tag]
        if is_packed := tag is not None and cls is list:
            items = list(struct.unpack(f"<{len(tree[1]) // 8}d", tree[1]))
        else:
            items = tree if tag is None else tree[2 if cls is deque else 1 :]
        if fixed:
            if len(items) != len(hooks):
                raise WrongType(shape, f"a tuple of length {len(items)}")
            items = convert_items(hooks, items)
        elif float in plain if is_packed else all_plain(items, plain):
            walk.depth = descend()
        else:
            items = convert_items(repeat(hooks[0]), items)
        if cls is list:
            return items
        return deque(items, tree[1]) if cls is deque else cls(items)

    return read


@_factories.register("mapping")
def _mapping(shape: TypeShape) -> Hook:
    read_key, read_value = map(reader_for, shape.arguments)
    plain_keys, plain_values = map(plain_types, shape.arguments)
    accepted = {tag: cls for tag, cls in _MAPPINGS.items() if shape.admits(cls)}
    accepts_dict = shape.admits(dict)

    def read(tree: Any) -> Any:
        if type(tree) is dict and accepts_dict:
            if plain_keys.issuperset(map(type, tree)) and plain_values.issuperset(map(type, tree.values())):
                walk.depth = descend()
                return tree
            return _paired(convert_pairs(read_key, read_value, tree.items()))
        cls = accepted.get(tag_of(tree))
        if cls is None:
            return _read_other_container(shape, tree)
        start = 2 if tree[0] in (Tag.DEFAULT_DICT, Tag.STATE_DICT) else 1
        pairs = zip(tree[start::2], tree[start + 1 :: 2], strict=True)
        values = _paired(convert_pairs(read_key, read_value, pairs))
        if tree[0] is Tag.STATE_DICT:
            state: Any = OrderedDict(values)
            depth = descend()
            state._metadata = read_any(tree[1])
            walk.depth = depth
            return state
        return defaultdict(DEFAULT_FACTORIES[tree[1]], values) if cls is defaultdict else cls(values)

    return read


def _paired(flat: list[Any]) -> dict[Any, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


@_factories.register("record")
def _record(shape: TypeShape) -> Hook:
    read_fields = _fields_reader(shape)

    def read(tree: Any) -> Any:
        if tag_of(tree) is Tag.RECORD and _named_class(tree, shape) is shape.cls:
            return read_fields(tree[2])
        return _read_instance(shape, tree)

    return read


@_factories.register("typed_dict")
def _typed_dict(shape: TypeShape) -> Hook:
    read = _factories.typed_dict(shape)
    return lambda tree: _read_shared(tree, shape) if tag_of(tree) is Tag.SHARED else read(tree)


@_factories.register("ref")
def _ref(shape: TypeShape) -> Hook:
    def read(tree: Any) -> Any:
        if tag_of(tree) is not Tag.REF:
            raise WrongType(shape, _describe(tree))
        return ref_as_type(_read_ref(tree), shape)

    return read


@_factories.register("array")
def _array(shape: TypeShape) -> Hook:
    def read(tree: Any) -> Any:
        array = _read_instance(shape, tree)
        check_dtype(shape, array)
        return array

    return read


_read_any_mapping = _mapping(TypeShape("mapping", object, (ANY, ANY)))
_READERS: dict[Tag | None, Hook] = {
    **dict.fromkeys(_COLLECTIONS, _collection(TypeShape("collection", object, (ANY,)))),
    **dict.fromkeys(_MAPPINGS, _read_any_mapping),
    **{extension.tag: partial(_read_extension, extension) for extension in EXTENSIONS},
    Tag.RECORD: _read_record,
    Tag.ENUM: _read_enum,
    Tag.REGISTERED: _read_registered,
    Tag.DUMPED_MODEL: _read_dumped_model,
    Tag.PICKLE: _read_pickle,
    Tag.LIBRARY: _read_library_value,
    Tag.MEMORYVIEW: _read_memoryview,
    Tag.REF: _read_ref,
    Tag.SHARED: _read_shared,
    Tag.ARRAY: _read_array,
    Tag.ARRAY_SCALAR: _read_array,
}
