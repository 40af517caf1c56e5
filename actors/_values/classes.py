"""Classes that are sent by name: finding them, building their instances, and `register_type`."""

import dataclasses
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import attrs

from actors._base.annotations import signature_of
from actors._base.class_names import find_annotated_class, find_class, qualified_name
from actors._values.packing import PLAIN_TYPES
from actors._values.shapes import TypeShape
from actors._values.walk import walk

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Registration:
    name: str
    to_wire: Callable[[Any], Any]
    from_wire: Callable[[Any], Any]


registered_classes: dict[type, Registration] = {}
registered_names: dict[str, Registration] = {}
registration_of = registered_classes.get

# A class that is defined inside a function cannot be found by name. This lets the process that sent it find
# it again.
_sent_classes = weakref.WeakValueDictionary[str, type]()


def register_type(cls: type[T], to_wire: Callable[[T], Any], from_wire: Callable[[Any], T]) -> None:
    """Teach the codec to send instances of `cls`, but not of its subclasses.

    `to_wire` turns an instance into any value that can be sent, and `from_wire` turns that value back. Both
    ends must call this, so put it in a module that both import:

        actors.register_type(IPv4Address, str, IPv4Address)
    """
    if not isinstance(cls, type) or cls in PLAIN_TYPES or cls in (list, dict, tuple, set, frozenset):
        raise TypeError(f"register_type takes a class that is not already built in, not {cls!r}")
    name = qualified_name(cls)
    registered_classes[cls] = registered_names[name] = Registration(name, to_wire, from_wire)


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
    """Find the class that a message names, without importing anything."""
    expected_name, _ = _name_of(expected)
    if name == expected_name:
        return expected
    found = find_class(name) or _sent_classes.get(name)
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

    def build(values: dict[str, Any]) -> Any:
        # Run the constructor if possible, since it may compute attributes that are not fields.
        if can_construct:
            record = cls(**{keywords[name]: value for name, value in values.items() if name in keywords})
        else:
            record = cls.__new__(cls)
        for name, value in values.items():
            object.__setattr__(record, name, value)
        if not can_construct:
            _set_defaults(record, values)
        return record

    return build


def _build_named_tuple(cls: Any, values: dict[str, Any]) -> Any:
    values = cls._field_defaults | values
    return tuple.__new__(cls, [values[name] for name in cls._fields])


def _build_model(cls: Any, values: dict[str, Any]) -> Any:
    """Build a pydantic model without validating it, because a validator may reject its own output."""
    model = cls.model_construct(**{name: value for name, value in values.items() if name in cls.model_fields})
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
