"""Values that are stored, and that other versions of the program will read.

A stored value is never a pickle and never names a shared value. It is read by its annotation, so its classes
may have been renamed. The fields that this version's classes lack are written back, for the version that has
them.
"""

import struct
from collections import deque
from collections.abc import Iterator
from typing import Any, TypeAlias

import msgpack

from actors._base.errors import EncodingError
from actors._values.classes import class_named, name_to_send
from actors._values.codec import ValueCodec
from actors._values.packing import TAG_MARKERS, Tag, pack_tree, tag_of, unpack_tree
from actors._values.references import RefContext
from actors._values.shapes import ANY, TypeShape, shape_of, shape_of_class

_Path: TypeAlias = tuple[Any, ...]

_PICKLE = msgpack.packb(TAG_MARKERS[Tag.PICKLE])
_FIRST_ITEM: dict[Tag | None, int] = {None: 0, Tag.TUPLE: 1, Tag.SET: 1, Tag.FROZENSET: 1, Tag.DEQUE: 2}
_FIRST_PAIR: dict[Tag | None, int] = {Tag.DICT: 1, Tag.ORDERED_DICT: 1, Tag.COUNTER: 1, Tag.DEFAULT_DICT: 2}


class StoredContext:
    """Stands in for an endpoint, so that refs work as they do there, and shared values are copied."""

    def __init__(self, endpoint: RefContext) -> None:
        self._endpoint = endpoint

    def restore(self, description: list[Any]) -> Any:
        return self._endpoint.restore(description)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._endpoint, name)


def refuse_pickles(data: bytes, path: str) -> bytes:
    """Return encoded data, unless it holds a pickle."""
    try:
        has_pickle = _PICKLE in data and _has_pickle(unpack_tree(data))
    except (ValueError, msgpack.UnpackException):
        raise EncodingError("the stored data is damaged", path) from None
    if has_pickle:
        problem = "a stored value cannot be pickled, even under allow_pickle. Use actors.register_type."
        raise EncodingError(problem, path)
    return data


def _has_pickle(tree: Any) -> bool:
    members = tree.values() if type(tree) is dict else tree if type(tree) is list else ()
    return tree is Tag.PICKLE or any(map(_has_pickle, members))


def _runs_checks(shape: TypeShape, seen: list[object]) -> bool:
    if shape.kind in ("alias", "record", "typed_dict"):
        if (name := shape.details[0] if shape.kind == "alias" else shape.cls) in seen:
            return any(_runs_checks(each, seen) for each in shape.arguments)
        seen.append(name)
        if hasattr(shape.cls, "__post_init__") or hasattr(shape.cls, "__attrs_attrs__"):
            return True
        members = [shape.target] if shape.kind == "alias" else [each.shape for each in shape.fields]
        return any(_runs_checks(each, seen) for each in members)
    return shape.kind != "array" and any(_runs_checks(each, seen) for each in shape.arguments)


class StoredCodec:
    """Reads and writes the stored values of one annotation. Paths in its errors start with `path`."""

    def __init__(self, annotation: Any, label: str, path: str, context: StoredContext | None) -> None:
        self.shape = shape_of(annotation)
        self.runs_checks = _runs_checks(self.shape, [])
        """Whether reading a value runs the program's own checks, which a change in place has skipped."""
        self._codec = ValueCodec(annotation, label, path)
        self._path = path
        self._context = context

    def encode(self, value: Any) -> bytes:
        return refuse_pickles(self._codec.encode(value, self._context), self._path)

    def decode(self, data: bytes) -> Any:
        return self._codec.decode(refuse_pickles(data, self._path), self._context)


class Document:
    """A stored value that has been read, and that may be changed in place. Raises `EncodingError`."""

    __slots__ = ("_codec", "_unchanged", "_unknown", "value")

    def __init__(self, codec: StoredCodec, stored: bytes) -> None:
        self._codec = codec
        self._unknown: _UnknownFields | None = None
        try:
            self.value = codec.decode(stored)
        except EncodingError as error:
            try:
                renamed = _pack(_as_annotated(_in_rows(unpack_tree(stored)), codec.shape))
            except Exception:  # Damaged bytes can fail in any way, and the first error describes them.
                raise error from None
            self.value = codec.decode(renamed)
        encoded = codec.encode(self.value)
        self._unchanged = stored if encoded == stored else encoded
        if encoded != stored and (unknown := _UnknownFields(_in_rows(unpack_tree(stored)), self.value)).found:
            self._unknown = unknown

    def is_changed(self) -> bool:
        return self._codec.encode(self.value) != self._unchanged

    def take_change(self) -> bytes | None:
        """Return what to store if the value has changed. If that is not stored, drop this document."""
        encoded = self._codec.encode(self.value)
        if encoded == self._unchanged:
            return None
        if self._codec.runs_checks:
            self._codec.decode(encoded)  # What cannot be read again must not be stored.
        self._unchanged = encoded
        if self._unknown is None:
            return encoded
        self._unknown.add_to(tree := _in_rows(unpack_tree(encoded)), self.value)
        self._unknown = _UnknownFields(tree, self.value)
        return _pack(tree)


class _UnknownFields:
    """The fields of a stored tree that the value read from it lacks.

    They stay with their object wherever the program moves it. If a new object takes its place, as after
    `dataclasses.replace`, they go to that one.
    """

    def __init__(self, tree: Any, value: Any) -> None:
        self.found: dict[int, dict[str, Any]] = {}
        self._objects: dict[int, object] = {}
        """Every object that has fields. They are kept, so that no new one has the same id."""
        self._at: dict[_Path, object] = {}
        for path, fields, holder in _holders(tree, value, ()):
            self._objects[id(holder)] = holder
            known = holder if type(holder) is dict else {each.name for each in _shape_for(holder).fields}
            if unknown := {name: each for name, each in fields.items() if name not in known}:
                self.found[id(holder)], self._at[path] = unknown, holder

    def add_to(self, tree: Any, value: Any) -> None:
        holders = list(_holders(tree, value, ()))
        present = {id(holder) for _, _, holder in holders}
        for path, fields, holder in holders:
            if id(holder) not in self._objects and type(earlier := self._at.get(path)) is type(holder):
                holder = holder if id(earlier) in present else earlier
            for name, each in self.found.get(id(holder), {}).items():
                fields.setdefault(name, each)


def _shape_for(value: object) -> TypeShape:
    cls: type = type(value)
    return shape_of_class(cls)


def _holders(tree: Any, value: Any, path: _Path) -> Iterator[tuple[_Path, dict[str, Any], Any]]:
    """Walk a tree beside its value, and yield each record and dict with its path and its map of fields."""
    tag, members = tag_of(tree), list[tuple[Any, Any, Any]]()
    if tag is Tag.RECORD and _shape_for(value).kind == "record":
        names = [each.name for each in _shape_for(value).fields if each.name in tree[2]]
        members = [(name, tree[2][name], getattr(value, name, None)) for name in names]
        yield path, tree[2], value
    elif type(tree) is dict and type(value) is dict:
        members = [(name, each, value[name]) for name, each in tree.items() if name in value]
        yield path, tree, value
    elif tag in _FIRST_PAIR and isinstance(value, dict):
        members = list(zip(value, tree[_FIRST_PAIR[tag] + 1 :: 2], value.values(), strict=False))
    elif type(tree) is list and tag in _FIRST_ITEM and isinstance(value, list | tuple | deque):
        # The length is part of the path, since an item's position says little once the list has changed.
        places = ((index, len(value)) for index in range(len(value)))
        members = list(zip(places, tree[_FIRST_ITEM[tag] :], value, strict=False))
    for step, member, held in members:
        if type(member) in (list, dict):
            yield from _holders(member, held, (*path, step))


def _in_rows(tree: Any) -> Any:
    """Return a tree in which each list of records has one record for each item, and no columns."""
    if type(tree) is dict:
        return {name: _in_rows(each) for name, each in tree.items()}
    if type(tree) is not list:
        return tree
    if tag_of(tree) is not Tag.RECORDS:
        return list(map(_in_rows, tree))
    columns = [
        struct.unpack(f"<{len(each[1]) // 8}d", each[1]) if tag_of(each) is Tag.FLOATS else _in_rows(each)
        for each in tree[2].values()
    ]
    return [[Tag.RECORD, tree[1], dict(zip(tree[2], row, strict=True))] for row in zip(*columns, strict=True)]


def _as_annotated(tree: Any, shape: TypeShape) -> Any:
    """Return a tree that names the annotation's classes, and has no keys that a `TypedDict` would refuse."""
    if shape.kind == "alias":
        return _as_annotated(tree, shape.target)
    if shape.kind == "union":
        return _as_annotated(tree, _member_for(tree, shape))
    tag = tag_of(tree)
    if tag in (Tag.RECORD, Tag.ENUM, Tag.DUMPED_MODEL):
        cls = class_named(tree[1], shape.cls)
        if cls is None or not shape.admits(cls):
            cls = shape.cls
        if cls is object or (tag is not Tag.ENUM and shape_of_class(cls).kind != "record"):
            return tree
        if tag is not Tag.RECORD:
            return [tag, name_to_send(cls), tree[2]]
        return [
            tag,
            name_to_send(cls),
            _annotated_fields(tree[2], shape if cls is shape.cls else shape_of_class(cls)),
        ]
    if type(tree) is dict and shape.kind == "typed_dict":
        return _annotated_fields(tree, shape)
    if type(tree) is dict and shape.kind == "mapping":
        return {name: _as_annotated(each, shape.arguments[1]) for name, each in tree.items()}
    first = _FIRST_PAIR.get(tag) if shape.kind == "mapping" else _FIRST_ITEM.get(tag)
    if (
        type(tree) is list
        and first is not None
        and shape.kind in ("mapping", "collection", "tuple")
        and shape.arguments
    ):
        shapes = shape.arguments
        return tree[:first] + [
            _as_annotated(each, shapes[n % len(shapes)]) for n, each in enumerate(tree[first:])
        ]
    return tree


def _annotated_fields(fields: dict[str, Any], shape: TypeShape) -> dict[str, Any]:
    shapes = {each.name: each.shape for each in shape.fields}
    return {name: _as_annotated(each, shapes[name]) for name, each in fields.items() if name in shapes}


def _member_for(tree: Any, union: TypeShape) -> TypeShape:
    """Return the member of a union that a tree belongs to, or `ANY` if that is not clear."""
    members = [each for each in union.arguments if each.cls is not type(None)]
    if tag_of(tree) is Tag.RECORD and len(members) > 1:
        members = [each for each in members if each.kind == "record"]
        members = [each for each in members if class_named(tree[1], each.cls) is each.cls] or members
    return members[0] if len(members) == 1 else ANY


def _pack(tree: Any) -> bytes:
    return pack_tree(_with_markers(tree))


def _with_markers(tree: Any) -> Any:
    if type(tree) is dict:
        return {name: _with_markers(each) for name, each in tree.items()}
    if type(tree) is list:
        return list(map(_with_markers, tree))
    return TAG_MARKERS[tree] if type(tree) is Tag else tree
