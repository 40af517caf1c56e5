"""Classes that are sent by name: finding them, and building their instances."""

import dataclasses
import importlib
import weakref
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from itertools import repeat
from typing import Any

import attrs

from actors._base.annotations import signature_of
from actors._base.class_names import find_annotated_class, find_class, qualified_name
from actors._values.shapes import TypeShape
from actors._values.walk import walk

# The standard library's modules that have enums or named tuples, or common arguments of generic classes.
_IMPORTED_ON_DEMAND = frozenset(
    {
        *("calendar", "difflib", "http", "ipaddress", "plistlib", "shutil", "signal", "socket", "ssl"),
        *("statistics", "urllib.parse"),
    }
)

# A class that is defined inside a function cannot be found by name. This lets the process that sent it find
# it again.
_sent_classes = weakref.WeakValueDictionary[str, type]()


def name_to_send(cls: type) -> str:
    name, findable = _name_of(cls)
    if not findable:
        _sent_classes[name] = cls
    return name


@lru_cache(maxsize=1024)
def _name_of(cls: type) -> tuple[str, bool]:
    name = qualified_name(cls)
    return name, find_class(name) is cls


def class_named(name: str, expected: type = object) -> type | None:
    """Find the class that a message names. Only modules of a fixed list are imported for it."""
    expected_name, _ = _name_of(expected)
    if name == expected_name:
        return expected
    found = find_class(name) or _sent_classes.get(name)
    if found is None and (module := name.partition(":")[0]) in _IMPORTED_ON_DEMAND:
        importlib.import_module(module)
        found = find_class(name)
    if found is None and name.partition(":")[2] == expected.__qualname__:
        return expected  # it has moved to another module since the value was stored
    found = found or find_annotated_class(name)
    # A host of the test network shares the test's modules, and has to pretend that it lacks some.
    has_imported = getattr(walk.context, "has_imported", None)
    return None if found and has_imported and not has_imported(found) else found


def record_builder(shape: TypeShape) -> Callable[[dict[str, Any]], Any]:
    """Return a function that builds a record from its fields' values, with defaults for missing ones."""
    cls = shape.cls
    if issubclass(cls, tuple):
        return lambda values: _build_named_tuple(cls, values)
    if shape.is_model:
        return lambda values: _build_model(cls, values)
    keywords = {field.name: field.keyword for field in shape.fields if field.keyword}
    can_construct = _takes_own_fields(cls, list(keywords.values()))
    takes_names = all(field.keyword == field.name for field in shape.fields)

    def build(values: dict[str, Any]) -> Any:
        # Run the constructor if possible, since it may compute attributes that are not fields.
        record = None
        try:
            if can_construct and takes_names:
                record = cls(**values)
            elif can_construct:
                record = cls(**{keywords[name]: value for name, value in values.items() if name in keywords})
        except ValueError:
            if not shape.validates_itself:  # A validator may reject its own output.
                raise
        if not (is_constructed := record is not None):
            record = cls.__new__(cls)
        for name, value in values.items():
            object.__setattr__(record, name, value)
        if not is_constructed:
            _set_defaults(record, values)
        return record

    return build


def build_records(shape: TypeShape, columns: dict[str, list[Any]], count: int) -> list[Any]:
    """Build many records as `record_builder` would, from a list of values for each field."""
    cls = shape.cls
    names = [field.name for field in shape.fields]
    if columns.keys() == set(names) and issubclass(cls, tuple):
        return list(map(tuple.__new__, repeat(cls), zip(*map(columns.__getitem__, names), strict=True)))
    if columns.keys() == set(names) and _takes_fields_in_order(shape):
        records = list(map(cls, *map(columns.__getitem__, names)))
        for name in names:
            deque(map(object.__setattr__, records, repeat(name), columns[name]), maxlen=0)
        return records
    build = record_builder(shape)
    return [build({name: column[row] for name, column in columns.items()}) for row in range(count)]


@lru_cache(maxsize=1024)
def _takes_fields_in_order(shape: TypeShape) -> bool:
    keywords = [field.keyword or "" for field in shape.fields]
    if not keywords or not _takes_own_fields(shape.cls, keywords):
        return False
    parameters = signature_of(shape.cls).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD] == keywords


def _build_named_tuple(cls: Any, values: dict[str, Any]) -> Any:
    values = cls._field_defaults | values
    return tuple.__new__(cls, [values[name] for name in cls._fields])


def _build_model(cls: Any, values: dict[str, Any]) -> Any:
    """Build a pydantic model without validating it, because a validator may reject its own output."""
    model = cls.model_construct(**{name: value for name, value in values.items() if name in cls.model_fields})
    if private := values.pop("__pydantic_private__", None):
        object.__setattr__(model, "__pydantic_private__", (model.__pydantic_private__ or {}) | private)
    for name, value in values.items():
        if getattr(model, name, None) is not value:  # a root model has no room for extra fields
            object.__setattr__(model, name, value)
    return model


def _takes_own_fields(cls: type, keywords: list[str]) -> bool:
    if attrs.has(cls) and any(attribute.converter for attribute in attrs.fields(cls)):
        return False  # a converter may reject its own output
    try:
        signature_of(cls).bind(**dict.fromkeys(keywords))
    except (TypeError, ValueError):
        return False
    return True


def _set_defaults(record: Any, present: dict[str, Any]) -> None:
    if attrs.has(type(record)):
        for attribute in attrs.fields(type(record)):
            default = attribute.default
            if attribute.name not in present and default is not attrs.NOTHING:
                if hasattr(default, "takes_self"):
                    default = default.factory(record) if default.takes_self else default.factory()
                if callable(attribute.converter):
                    default = attribute.converter(default)
                object.__setattr__(record, attribute.name, default)
        return
    for field in dataclasses.fields(record):
        if field.name not in present and field.default is not dataclasses.MISSING:
            object.__setattr__(record, field.name, field.default)
        elif field.name not in present and field.default_factory is not dataclasses.MISSING:
            object.__setattr__(record, field.name, field.default_factory())
