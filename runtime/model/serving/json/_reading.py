"""Turns parsed JSON, which is untrusted, into the values that annotations ask for."""

import json
import math
import sys
from collections import defaultdict
from contextlib import suppress
from enum import Enum, Flag
from functools import cache
from pathlib import PurePath
from types import NoneType
from typing import Any

from actors import EncodingError
from actors.wire import MAX_VALUE_DEPTH, TypeShape, registration_of, shape_of
from runtime.model.serving.json._errors import at, brief, field_step, key_step, wrong
from runtime.model.serving.json._models import quick_validator
from runtime.model.serving.json._scalars import (
    ALWAYS_VALID,
    FORMS,
    JSON_SCALARS,
    all_json_scalars,
    pydantic_adapter,
)

_MANY_ERRORS_BYTES = 16 * 1024


def check_document(value: Any, depth: int = 0) -> None:
    """Refuse NaN, infinity and deep nesting, all of which Python's parser accepts."""
    cls = type(value)
    if cls is float and not math.isfinite(value):
        raise EncodingError("NaN and Infinity are not JSON; send a finite number")
    if cls is not list and cls is not dict:
        return
    if depth >= MAX_VALUE_DEPTH:
        raise EncodingError(f"the value is nested more than {MAX_VALUE_DEPTH} deep; flatten it")
    if cls is dict or not all_json_scalars(value):
        for key, item in value.items() if cls is dict else enumerate(value):
            try:
                if type(item) not in ALWAYS_VALID:
                    check_document(item, depth + 1)
            except EncodingError as error:
                raise at(key_step(key) if isinstance(key, str) else key, error) from None


class Reader:
    """Reads one document. Make a new reader for each."""

    def __init__(self) -> None:
        # Similar members of a union would each read the same children, and so double the work at every
        # level. An entry also holds its value, which keeps the value's id from being reused.
        self._union_outcomes: dict[tuple[int, int], tuple[Any, Any]] = {}

    def read(self, shape: TypeShape, value: Any, step: str | int = "") -> Any:
        """Return `value` as the type of `shape`, or raise an `EncodingError` whose path starts at `step`."""
        if type(value) in shape.named_scalars or shape.kind == "any":
            return value
        try:
            if shape.cls is not object and (registration := registration_of(shape.cls)):
                return registration.from_wire(value)
            if form := FORMS.get(shape.cls):
                return form.read_checked(value)
            match shape.kind:
                case "instance":
                    return self._instance(shape, value)
                case "record" | "typed_dict":
                    return _model(shape, value) if shape.is_model else self._record(shape, value)
                case "collection" | "tuple":
                    return self._collection(shape, value)
                case "mapping":
                    return self._mapping(shape, value)
                case "union":
                    return self._union(shape, value)
                case "literal":
                    return _choice(shape, value)
                case "array":
                    return self._numpy_array(shape, value)
                case "alias":
                    return self.read(_target(shape), value)
                case "ref":
                    raise EncodingError(f"{shape} cannot be given as JSON; take a name, and look it up")
        except Exception as error:  # A user's constructor may raise anything.
            raise at(step, error)  # noqa: B904 (`at` sets the cause)

    def _instance(self, shape: TypeShape, value: Any) -> Any:
        cls = shape.cls
        if issubclass(cls, PurePath):
            return FORMS[PurePath]._replace(read=cls).read_checked(value)
        if issubclass(cls, Flag):
            # A flag class caches every combination that it is asked for, so unknown bits never reach it.
            if type(value) is not int or value & ~sum(member.value for member in cls):
                raise wrong(f"a combination of {shape}", value)
            return cls(value)
        if issubclass(cls, Enum):
            return _choice(shape, value)
        if (numpy := sys.modules.get("numpy")) and issubclass(cls, numpy.generic):
            if type(value) not in (bool, int, float):
                raise wrong(shape, value)
            return self._numpy_array(TypeShape("array", numpy.ndarray, (shape,)), [value])[0]
        if hasattr(cls, "__get_pydantic_core_schema__"):
            return _model(shape, value)
        if not shape.admits(type(value)):
            raise EncodingError(f"{shape} cannot be given as JSON; change the annotation")
        return value

    def _record(self, shape: TypeShape, value: Any) -> Any:
        """Always call the constructor, since it may validate the fields."""
        fields = _fields(shape)
        if type(value) is list and issubclass(shape.cls, tuple) and len(value) <= len(fields):
            value = dict(zip(shape.cls._fields, value, strict=False))
        if type(value) is not dict:
            raise wrong(shape, value)
        for name in value:
            if name not in fields:
                problem = f"unknown field; {shape} has {', '.join(fields) or 'none'}"
                raise EncodingError(problem, field_step(shape, name))
        keywords = {}
        for name, (field, step) in fields.items():
            if name in value:
                keywords[field.keyword] = self.read(field.shape, value[name], step)
            elif field.required:
                raise EncodingError(f"missing field; {shape} needs it", step)
        return shape.cls(**keywords)

    def _collection(self, shape: TypeShape, value: Any) -> Any:
        if type(value) is not list or (shape.kind == "tuple" and len(value) != len(shape.arguments)):
            raise wrong(shape, value)
        if shape.kind == "tuple":
            return tuple(self.read(each, value[index], index) for index, each in enumerate(shape.arguments))
        item_shape, types = shape.arguments[0], set(map(type, value))
        if item_shape.cls is float and types - {float} == {int}:  # JavaScript writes 1.0 as 1.
            with suppress(OverflowError):  # Reading each item then finds the one at fault.
                value, types = list(map(float, value)), {float}
        if not types <= item_shape.named_scalars:
            value = [self.read(item_shape, item, index) for index, item in enumerate(value)]
        return (list if issubclass(list, shape.cls) else set if shape.admits(set) else shape.cls)(value)

    def _mapping(self, shape: TypeShape, value: Any) -> Any:
        if type(value) is not dict:
            raise wrong(shape, value)
        key_shape, item_shape = shape.arguments
        items = {}
        for key, item in value.items():
            try:
                items[key if key_shape.cls is str else self._key(key_shape, key)] = self.read(
                    item_shape, item
                )
            except Exception as error:  # The key may also be unhashable.
                raise at(key_step(key), error)  # noqa: B904
        if shape.admits(dict):
            return items
        return defaultdict(None, items) if shape.cls is defaultdict else shape.cls(items)

    def _key(self, shape: TypeShape, text: str) -> Any:
        try:
            return self.read(shape, text)
        except EncodingError:
            # JSON has only string keys. Any other key is sent as its JSON, inside a string.
            with suppress(ValueError, RecursionError):
                check_document(key := json.loads(text))
                return self.read(shape, key)
            raise

    def _union(self, shape: TypeShape, value: Any) -> Any:
        if type(value) in JSON_SCALARS:
            outcome = self._try_members(shape, value)
        else:
            if (key := (id(shape), id(value))) not in self._union_outcomes:
                self._union_outcomes[key] = self._try_members(shape, value), value
            outcome, _ = self._union_outcomes[key]
        if isinstance(outcome, EncodingError):
            raise outcome
        return outcome

    def _try_members(self, union: TypeShape, value: Any) -> Any:
        """Return the value as the first member that fits, or else return the most useful error."""
        errors = []
        for member in union.arguments:
            try:
                return self.read(member, value)
            except EncodingError as error:
                errors.append(error)
        closest = max(errors, key=_progress)
        is_optional = len(errors) == 2 and NoneType in union.named_scalars
        return closest if closest.path or is_optional else wrong(union, value)

    def _numpy_array(self, shape: TypeShape, value: Any) -> Any:
        import numpy

        if type(value) is not list:
            raise wrong(shape, value)
        # If the annotation allows several dtypes, the items decide.
        scalar, found = shape.arguments[0].cls, _leaf_types(value)
        preferred = numpy.bool_ if found == {bool} else numpy.int64 if found == {int} else numpy.float64
        candidates = preferred, numpy.float64, numpy.int64, numpy.uint64, numpy.bool_
        dtype = numpy.dtype(next((each for each in candidates if issubclass(each, scalar)), scalar))
        if (leaf := {"f": float, "i": int, "u": int, "b": bool}.get(dtype.kind)) is None:
            raise EncodingError(f"{shape} cannot be given as JSON; use a numeric dtype")
        if found != {leaf}:
            value = self._leaves(shape_of(leaf), value, "")
        try:
            with numpy.errstate(over="raise"):
                return numpy.array(value, dtype)
        except ValueError:
            raise EncodingError(f"expected {shape}, found rows of different lengths") from None
        except ArithmeticError:
            raise EncodingError(f"a number is out of range for {dtype}") from None

    def _leaves(self, leaf: TypeShape, value: Any, step: str | int) -> Any:
        if type(value) is not list:
            return self.read(leaf, value, step)
        try:
            return [self._leaves(leaf, item, index) for index, item in enumerate(value)]
        except EncodingError as error:
            raise at(step, error) from None


def _choice(shape: TypeShape, value: Any) -> Any:
    for form, option in choices(shape):
        if value == form and (type(value) is bool) == (type(form) is bool):  # In Python, 1 == True.
            return option
    forms = ", ".join(json.dumps(form, default=repr) for form, _ in choices(shape))
    raise wrong(f"one of {brief(forms, 300)}", value)


def _model(shape: TypeShape, value: Any) -> Any:
    from pydantic import ValidationError

    try:
        text = json.dumps(value)
        if not shape.is_model:
            return pydantic_adapter(shape.cls).validate_json(text)
        if len(text) < _MANY_ERRORS_BYTES:
            return shape.cls.model_validate_json(text)
        return quick_validator(shape.cls)(text)
    except ValidationError as error:
        first = error.errors()[0]
        steps = (f"[{each}]" if type(each) is int else f".{brief(str(each))}" for each in first["loc"])
        raise EncodingError(brief(first["msg"], 300), "".join(steps)) from None


def _progress(error: EncodingError) -> tuple[int, int]:
    """Rank the error of a union's member. The member that got furthest is probably the one meant."""
    wrong_member = error.problem.startswith(("expected one of", "unknown field"))
    steps = error.path.count(".") + error.path.count("[")
    return steps, (not wrong_member) + (not error.problem.startswith("expected null"))


def _leaf_types(items: list[Any]) -> set[type]:
    types = set(map(type, items))
    if list in types:
        types.remove(list)
        types.update(*(_leaf_types(item) for item in items if type(item) is list))
    return types


@cache
def choices(shape: TypeShape) -> list[tuple[Any, Any]]:
    """List each option of a literal or an enum, with its JSON form first."""
    options = [value for _, value in shape.details] if shape.kind == "literal" else list(shape.cls)
    forms = [option.value if isinstance(option, Enum) else option for option in options]
    return list(zip([list(form) if type(form) is tuple else form for form in forms], options, strict=True))


# A recursive type makes new shapes at each level of a document. These two caches make equal shapes share
# their children, so that a client cannot grow a tree of shapes that is never freed.
@cache
def _target(alias: TypeShape) -> TypeShape:
    return alias.target


@cache
def _fields(record: TypeShape) -> dict[str, tuple[Any, str]]:
    # Literal fields come first, because they tell the members of a union apart.
    ordered = sorted(record.fields, key=lambda field: field.shape.kind != "literal")
    return {field.name: (field, field_step(record, field.name)) for field in ordered if field.keyword}
