"""What pydantic models need beyond other records: generic classes, and fields that only pydantic can copy."""

import functools
import operator
import types
import typing
from contextlib import suppress
from typing import Any, get_args, get_origin

from actors._values.classes import class_named, name_to_send
from actors._values.mismatches import Mismatch, Unsendable, malformed
from actors._values.shapes import generic_origin


def describe_generic(cls: Any) -> Any:
    """Describe a class such as `Page[Item]`, which a receiver may never have made, or return None."""
    with suppress(Unsendable):
        return _describe_type(cls) if generic_origin(cls) else None
    return None


def _describe_type(annotation: Any) -> list[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is None and (origin := generic_origin(annotation)):
        arguments = annotation.__pydantic_generic_metadata__["args"]
    if annotation is None or annotation is types.NoneType or annotation is ...:
        return ["constant", ... if annotation is ... else None]
    if origin is typing.Literal:
        return ["literal", *arguments]
    if origin is typing.Union or origin is types.UnionType:
        return ["union", *map(_describe_type, arguments)]
    if origin is not typing.Annotated and isinstance(cls := origin or annotation, type):
        return ["class", name_to_send(cls), *map(_describe_type, arguments)]
    raise Unsendable(f"the type {annotation}")


def find_generic(description: Any) -> Any:
    match description:
        case ["constant", constant]:
            return constant
        case ["literal", *values]:
            return typing.Literal[tuple(values)]
        case ["union", *members]:
            return functools.reduce(operator.or_, map(find_generic, members))
        case ["class", str(name), *arguments]:
            cls: Any = class_named(name)
            if cls is None:
                raise Mismatch(f"the receiver has not imported {name[:200]}", "Import it at both ends.")
            return cls[tuple(map(find_generic, arguments))] if arguments else cls
    raise malformed("not a generic class")


def dump_model(model: Any) -> Any:
    """Return pydantic's own form of a model, or None if pydantic would not read it back as an equal one."""
    for dump in model.model_dump_json, model.model_dump:
        for by_alias in True, False:
            with suppress(Exception):  # A user's serializer or validator may raise anything.
                data = dump(round_trip=True, by_alias=by_alias, warnings=False)
                dumped = dump == model.model_dump_json, data, model.model_fields_set
                if load_model(type(model), dumped) == model:
                    return dumped
    return None


def load_model(cls: Any, dumped: Any) -> Any:
    is_json, data, fields_set = dumped
    model = cls.model_validate_json(data) if is_json else cls.model_validate(data)
    object.__setattr__(model, "__pydantic_fields_set__", set(fields_set))
    return model
