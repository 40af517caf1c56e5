"""Refuses a large body at its first wrong type, before Python's parser builds all of it.

An outline is a type for msgspec that says where arrays, objects and each kind of scalar may appear. msgspec
stops at the first value that does not fit. An outline must admit every value that `Reader` accepts, so it
leaves unchecked whatever it cannot express. `Reader` still checks everything afterwards. The one exception is
a repeated key: Python's parser keeps only its last value, but msgspec checks the earlier ones too.
"""

import re
from codecs import BOM_UTF8
from collections import namedtuple
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from inspect import Signature
from pathlib import PurePath
from types import GenericAlias
from typing import Any, TypedDict, Union

import msgspec

from actors import EncodingError
from actors.wire import TypeShape, registration_of, shape_of
from runtime.model.serving.json._errors import brief, field_step, key_step
from runtime.model.serving.json._models import AnyScalar, is_open, is_stand_in, stand_in_for
from runtime.model.serving.json._reading import choices
from runtime.model.serving.json._scalars import FORMS, JSON_SCALARS

_CHECKED_LEVELS = 6  # The outline of a recursive type ends here.


class _AnyArray(msgspec.Struct, array_like=True):
    """msgspec skips the items of such an array without building them."""


class _AnyObject(TypedDict):
    """msgspec skips the fields of such an object without building them."""


def check_outline(body: bytes, signature: Signature, *, body_is_item: bool) -> None:
    """Raise an `EncodingError` for the first part of `body` whose JSON type does not fit the signature."""
    # The outline is made for each body, because `register_type` can change a class's JSON at any time.
    parameters = list(signature.parameters.values())
    if body_is_item:
        _check(body, _Outline(shape_of(parameters[0].annotation), 0, {}), parameters[0].name)
        return
    outline = _Outline(shape_of(dict), 0, {})
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    takes_more = any(each.kind is each.VAR_KEYWORD for each in parameters)
    outline.type = outline.struct(
        [(each.name, shape_of(each.annotation), each.default is each.empty) for each in named],
        forbid_unknown=not takes_more,
    )
    _check(body, outline)
    if takes_more:
        # A struct skips the arguments that it does not name, so check all of them again as one mapping.
        shapes = [shape_of(each.annotation) for each in parameters if each.kind is not each.VAR_POSITIONAL]
        _check(body, _Outline(_mapping_of(shapes), 0, {}))


def _check(body: bytes, outline: "_Outline", root: str = "") -> None:
    # Python's parser decides what is malformed. Unlike msgspec, it reads UTF-16 and lone surrogates.
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        try:
            msgspec.json.decode(body.removeprefix(BOM_UTF8), type=outline.type, dec_hook=_remember_key)
        except msgspec.ValidationError as error:
            if str(error).startswith(("Number", "Integer")):  # It is out of range, but not a wrong type.
                return
            problem, path = outline.explain(str(error))
            path = root + path if root else re.sub(r"^\.|^\['(\w+)'\]", r"\1", path)
            raise EncodingError(problem, path) from None


def _remember_key(key_class: Any, key: str) -> Any:
    """msgspec's errors leave out the keys of mappings, so each mapping's key class keeps the latest key."""
    key_class.latest = key
    return key_class()


class _Outline:
    """The msgspec type for one shape, and the outlines inside it, which are needed to explain an error."""

    def __init__(self, shape: TypeShape, level: int, made: dict[tuple[TypeShape, int], "_Outline"]) -> None:
        self._shape, self._level, self._made = shape, level, made
        self._record = shape
        self._key_class: Any = None
        self._children: dict[str, _Outline] = {}  # by msgspec's step, or by "[]" for every item of a list
        self._steps: dict[str, str] = {}  # our step for a field, by msgspec's step
        self.type: Any = self._union() if level < _CHECKED_LEVELS else msgspec.Raw

    def explain(self, message: str) -> tuple[str, str]:
        """Split a message such as "Expected `int`, got `str` - at `$.a[0][...]`" into problem and path."""
        problem, *where = message.rsplit(" - at `$", 1)
        outline, path = self, ""
        for step in re.findall(r"\.\w+|\[\d+\]|\[\.\.\.\]", "".join(where)):
            if (child := outline._children.get(step) or outline._children.get("[]")) is None:
                break
            path += key_step(outline._key_class.latest) if step == "[...]" else outline._steps.get(step, step)
            outline = child
        if field := re.fullmatch(r"Object .*?(unknown|missing) [a-z ]+`(.*)`", problem, re.DOTALL):
            return f"{field[1]} field", path + _field_step(outline._record, field[2])
        if found := re.fullmatch(r"Expected .*, got `(\w+)`", problem):
            return f"expected {outline._shape}, found a JSON {found[1]}", path
        return brief(problem), path

    def struct(self, fields: list[tuple[str, TypeShape, bool]], *, forbid_unknown: bool = True) -> Any:
        """Make the type of an object from each field's name, its shape and whether it is required."""
        if not all(re.fullmatch(r"\w+", name) for name, _, _ in fields):  # `explain` could not find it.
            return _AnyObject
        self._steps |= {f".{name}": _field_step(self._record, name) for name, _, _ in fields}
        members = [
            (f"field{index}", self._child(f".{name}", shape), msgspec.NODEFAULT if required else None)
            for index, (name, shape, required) in enumerate(fields)
        ]
        names = {f"field{index}": name for index, (name, _, _) in enumerate(fields)}
        return msgspec.defstruct(
            "Record", members, rename=names, kw_only=True, forbid_unknown_fields=forbid_unknown, gc=False
        )

    def _child(self, step: str, shape: TypeShape) -> Any:
        if (key := (shape, self._level + 1)) not in self._made:
            self._made[key] = _Outline(*key, self._made)
        self._children[step] = self._made[key]
        return self._made[key].type

    def _union(self) -> Any:
        members = [(member, _json_types(member)) for member in _members(self._shape)]
        if any(object in types for _, types in members):
            return msgspec.Raw
        options: list[Any] = [each for each in JSON_SCALARS if any(each in types for _, types in members)]
        # msgspec cannot choose between two arrays or two objects, so each kind is merged into one.
        if arrays := [member for member, types in members if list in types]:
            merged = TypeShape(
                "collection", list, (_union_of(each for one in arrays for each in _parts(one)),)
            )
            options.append(self._array(arrays[0] if len(arrays) == 1 else merged))
        if objects := [member for member, types in members if dict in types]:
            # Nor can it choose between two structs, and `_AnyArray` is one.
            options.append(_AnyObject if _AnyArray in options else self._object(objects))
        return Union[tuple(options)]  # noqa: UP007

    def _array(self, shape: TypeShape) -> Any:
        match shape.kind:
            case "collection" | "array":
                item = self._child("[]", *_parts(shape))
                return _AnyArray if item is msgspec.Raw else GenericAlias(list, item)
            case "tuple":
                items = [self._child(f"[{index}]", each) for index, each in enumerate(shape.arguments)]
                return GenericAlias(tuple, tuple(items))
            case "record":  # a named tuple
                row: Any = namedtuple("Row", shape.cls._fields, rename=True, defaults=shape.cls._fields)  # type: ignore[misc]
                for index, field in enumerate(shape.fields):
                    row.__annotations__[row._fields[index]] = self._child(f"[{index}]", field.shape)
                    self._steps[f"[{index}]"] = f".{field.name}"
                return row
        return _AnyArray

    def _object(self, shapes: list[TypeShape]) -> Any:
        if all(each.kind != "mapping" for each in shapes):
            self._record = shapes[0]
            return self.struct(
                _merged_fields(shapes), forbid_unknown=not any(is_open(each.cls) for each in shapes)
            )
        shape = shapes[0] if len(shapes) == 1 else _mapping_of(each for one in shapes for each in _parts(one))
        self._key_class = type("Key", (), {"latest": ""})
        item = self._child("[...]", shape.arguments[1])
        return _AnyObject if item is msgspec.Raw else GenericAlias(dict, (self._key_class, item))


def _field_step(record: TypeShape, name: str) -> str:
    return f".{brief(name)}" if is_stand_in(record.cls) else field_step(record, name)


def _merged_fields(records: list[TypeShape]) -> list[tuple[str, TypeShape, bool]]:
    """List the fields of an object that may be any of `records`, as `_Outline.struct` takes them."""
    tables = [{each.name: each for each in record.fields if each.keyword} for record in records]
    merged = []
    for name in dict.fromkeys(name for table in tables for name in table):
        shapes = [
            table[name].shape if name in table else shape_of(Any)
            for record, table in zip(records, tables, strict=True)
            if name in table or is_open(record.cls)
        ]
        merged.append((name, _union_of(shapes), all(name in each and each[name].required for each in tables)))
    return merged


def _parts(shape: TypeShape) -> list[TypeShape]:
    """List the shapes of what an array or an object may hold."""
    match shape.kind:
        case "collection" | "tuple":
            return list(shape.arguments)
        case "mapping":
            return [shape.arguments[1]]
        case "array":  # A row of a NumPy array holds either numbers or more rows.
            return [TypeShape("union", arguments=(shape, shape_of(float), shape_of(bool)))]
        case "record" | "typed_dict" if not is_open(shape.cls):
            return [each.shape for each in shape.fields]
    return [shape_of(Any)]


def _union_of(shapes: Iterable[TypeShape]) -> TypeShape:
    unique = tuple(dict.fromkeys(shapes)) or (shape_of(Any),)
    return unique[0] if len(unique) == 1 else TypeShape("union", arguments=unique)


def _mapping_of(shapes: Iterable[TypeShape]) -> TypeShape:
    return TypeShape("mapping", dict, (shape_of(str), _union_of(shapes)))


def _members(shape: TypeShape) -> list[TypeShape]:
    if shape.is_model and not registration_of(shape.cls):
        return _members(shape_of(stand_in_for(shape.cls)))
    if shape.kind == "union":
        return list(dict.fromkeys(each for member in shape.arguments for each in _members(member)))
    return _members(shape.target) if shape.kind == "alias" else [shape]


def _json_types(shape: TypeShape) -> tuple[type, ...]:
    """List the JSON types that `Reader` may accept for a shape. `object` stands for any of them."""
    if registration_of(shape.cls):
        return (object,)
    if shape.cls is AnyScalar:
        return tuple(JSON_SCALARS)
    if shape.kind in ("collection", "tuple", "array"):
        return (list,)
    if shape.kind in ("mapping", "typed_dict", "record"):
        return (list, dict) if issubclass(shape.cls, tuple) else (dict,)
    if form := FORMS.get(PurePath if issubclass(shape.cls, PurePath) else shape.cls):
        return form.json_types
    is_choice = shape.kind == "literal" or issubclass(shape.cls, Enum)
    if is_choice and all(type(form) in JSON_SCALARS for form, _ in choices(shape)):
        return tuple(JSON_SCALARS)
    return (object,)
