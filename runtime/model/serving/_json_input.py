"""Parsed JSON to the values that annotations ask for. The document is untrusted."""

import json
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, Flag
from functools import cache
from itertools import repeat
from pathlib import PurePath
from typing import Any

import cattrs

from actors import EncodingError
from actors.wire import TypeShape, registration_of, shape_of
from runtime.model.serving._json_document import LEAVES, check_document, wrong
from runtime.model.serving._json_paths import Hook, at, brief, convert_at, convert_items, key_step
from runtime.model.serving._json_scalars import FORMS, scalar_reader

_SCALARS = LEAVES | {float}

_request = threading.local()


@contextmanager
def reading() -> Iterator[None]:
    """The scope of one document, within which unions remember what they have tried."""
    outer = getattr(_request, "outcomes", None)
    _request.outcomes = {}
    try:
        yield
    finally:
        _request.outcomes = outer


def reader_for(shape: TypeShape) -> Hook:
    return _converter.get_structure_hook(shape)


def _same(value: Any, allowed: Any) -> bool:
    return bool(value == allowed) and (type(value) is bool) == (type(allowed) is bool)


def _instance(shape: TypeShape) -> Hook:
    cls = shape.cls
    if cls in FORMS:
        return scalar_reader(*FORMS[cls])
    if issubclass(cls, PurePath):
        return scalar_reader("a path", (str,), cls)
    if issubclass(cls, Flag):
        # Not cls(value) for any value: a flag class keeps every combination that it is asked for.
        known = sum(member.value for member in cls)
        return scalar_reader(f"a combination of {shape}", (int,), lambda value: _flag(cls, known, value))
    if issubclass(cls, Enum):
        return _choice(list(cls))
    if (numpy := sys.modules.get("numpy")) and issubclass(cls, numpy.generic):
        read_array = _array(TypeShape("array", numpy.ndarray, (shape,)))
        return scalar_reader(str(shape), (bool, int, float), lambda value: read_array([value])[0])
    return _as_it_is(shape)


def _flag(cls: Any, known: int, value: int) -> Any:
    if value & ~known:
        raise ValueError
    return cls(value)


def _as_it_is(shape: TypeShape) -> Hook:
    def read(value: Any, _: object = None) -> Any:
        if not shape.admits(type(value)):
            raise EncodingError(f"{shape} cannot be given as JSON; change the annotation")
        return value

    return read


def _choice(options: list[Any]) -> Hook:
    forms = [(option.value if isinstance(option, Enum) else option, option) for option in options]
    forms = [(list(form) if type(form) is tuple else form, option) for form, option in forms]
    expected = "one of " + brief(", ".join(json.dumps(form, default=repr) for form, _ in forms), 300)

    def read(value: Any, _: object = None) -> Any:
        for form, option in forms:
            if _same(value, form):
                return option
        raise wrong(expected, value)

    return read


def _union(shape: TypeShape) -> Hook:
    hooks = [reader_for(member) for member in shape.arguments]
    exact = {member.cls for member in shape.arguments} & _SCALARS

    def attempt(value: Any) -> tuple[Any, EncodingError | None]:
        errors = []
        for hook in hooks:
            try:
                return convert_at("", hook, value), None
            except EncodingError as error:
                errors.append(error)
        closest = max(errors, key=_progress)
        is_optional = len(hooks) == 2 and type(None) in exact
        return None, closest if closest.path or is_optional else wrong(shape, value)

    def read(value: Any, _: object = None) -> Any:
        if type(value) in exact:
            return value
        if type(value) in _SCALARS:
            result, error = attempt(value)
        else:
            # Members that look alike would each read the same children, doubling the work at every level.
            key = read, id(value)
            if key not in _request.outcomes:
                _request.outcomes[key] = value, attempt(value)  # the value is kept so that its id is too
            result, error = _request.outcomes[key][1]
        if error is not None:
            raise at("", error)
        return result

    return read


def _progress(error: EncodingError) -> tuple[int, int]:
    """Ranks the failures of a union's members: the one that got furthest says most."""
    wrong_member = error.problem.startswith(("expected one of", "unknown field"))
    steps = error.path.count(".") + error.path.count("[")
    return steps, (not wrong_member) + (not error.problem.startswith("expected null"))


def _collection(shape: TypeShape) -> Hook:
    hooks = [reader_for(argument) for argument in shape.arguments]
    fixed = shape.kind == "tuple"
    exact = {argument.cls for argument in shape.arguments} & _SCALARS
    cls = list if shape.admits(list) else set if shape.admits(set) else shape.cls

    def read(value: Any, _: object = None) -> Any:
        if type(value) is not list or (fixed and len(value) != len(hooks)):
            raise wrong(shape, value)
        if not fixed and exact.issuperset(map(type, value)):
            return cls(value)
        return cls(convert_items(hooks if fixed else repeat(hooks[0]), value))

    return read


def _mapping(shape: TypeShape) -> Hook:
    read_key, read_value = map(reader_for, shape.arguments)

    def key_from(text: str) -> Any:
        try:
            return read_key(text)
        except EncodingError:
            # A key is always a string, so any other is the JSON for it, quoted.
            with suppress(ValueError, RecursionError):
                check_document(key := json.loads(text))
                return read_key(key)
            raise

    def read(value: Any, _: object = None) -> Any:
        if type(value) is not dict:
            raise wrong(shape, value)
        converted = {}
        for key, item in value.items():
            try:
                converted[key_from(key)] = read_value(item)
            except Exception as error:
                raise at(key_step(key), error)  # noqa: B904 (`at` keeps the cause)
        if shape.admits(dict):
            return converted
        return defaultdict(None, converted) if shape.cls is defaultdict else shape.cls(converted)

    return read


def _record(shape: TypeShape) -> Hook:
    """A typed dict too. The constructor always runs, since it may be what validates the fields."""
    step = key_step if shape.kind == "typed_dict" else lambda name: f".{brief(name)}"

    @cache  # on first use, because a field may be of the class itself
    def fields() -> dict[str, tuple[str, bool, Hook]]:
        # Literals first: they tell the members of a union apart.
        ordered = sorted(shape.fields, key=lambda field: field.shape.kind != "literal")
        return {f.name: (f.keyword, f.required, reader_for(f.shape)) for f in ordered if f.keyword}

    def read(value: Any, _: object = None) -> Any:
        known = fields()
        if type(value) is list and issubclass(shape.cls, tuple) and len(value) <= len(known):
            value = dict(zip(shape.cls._fields, value, strict=False))
        if type(value) is not dict:
            raise wrong(shape, value)
        for name in value:
            if name not in known:
                raise EncodingError(f"unknown field; {shape} has {', '.join(known) or 'none'}", step(name))
        keywords = {}
        for name, (keyword, required, hook) in known.items():
            if name in value:
                keywords[keyword] = convert_at(step(name), hook, value[name])
            elif required:
                raise EncodingError(f"missing field; {shape} needs it", step(name))
        return shape.cls(**keywords)

    return read


def _model(shape: TypeShape) -> Hook:
    from pydantic import ValidationError

    def read(value: Any, _: object = None) -> Any:
        try:
            return shape.cls.model_validate_json(json.dumps(value))
        except ValidationError as error:
            first = error.errors()[0]
            path = "".join(
                f"[{step}]" if type(step) is int else f".{brief(str(step))}" for step in first["loc"]
            )
            raise EncodingError(brief(first["msg"], 300), path) from None

    return read


def _array(shape: TypeShape) -> Hook:
    import numpy

    scalar = shape.arguments[0]
    candidates = (numpy.float64, numpy.int64, numpy.uint64, numpy.bool_)
    dtypes = [dtype for dtype in candidates if issubclass(dtype, scalar.cls)] or [scalar.cls]
    leaf_classes = {"f": float, "i": int, "u": int, "b": bool}

    def leaves(read_leaf: Hook, value: Any) -> Any:
        if type(value) is list:
            return convert_items(repeat(lambda item: leaves(read_leaf, item)), value)
        return read_leaf(value)

    def read(value: Any, _: object = None) -> Any:
        if type(value) is not list:
            raise wrong(shape, value)
        # Where the annotation leaves a choice, the items make it.
        found = _leaf_types(value)
        preferred = numpy.bool_ if found == {bool} else numpy.int64 if found == {int} else numpy.float64
        dtype = numpy.dtype(preferred if preferred in dtypes else dtypes[0])
        if dtype.kind not in leaf_classes:
            raise EncodingError(f"{shape} cannot be given as JSON; use a numeric dtype")
        if found != {leaf := leaf_classes[dtype.kind]}:
            value = leaves(reader_for(shape_of(leaf)), value)
        try:
            with numpy.errstate(over="raise"):
                return numpy.array(value, dtype)
        except ValueError:
            raise EncodingError(f"expected {shape}, found rows of different lengths") from None
        except (OverflowError, FloatingPointError):
            raise EncodingError(f"a number is out of range for {dtype}") from None

    return read


def _leaf_types(items: list[Any]) -> set[type]:
    types = set(map(type, items))
    if list in types:
        types.remove(list)
        types.update(*(_leaf_types(item) for item in items if type(item) is list))
    return types


def _alias(shape: TypeShape) -> Hook:
    target = cache(lambda: reader_for(shape.target))
    return lambda value, _=None: target()(value)


def _ref(shape: TypeShape) -> Hook:
    def read(value: Any, _: object = None) -> Any:
        raise EncodingError(f"{shape} cannot be given as JSON; take a name, and look it up")

    return read


_FACTORIES: dict[str, Hook] = {
    "any": _as_it_is,
    "instance": _instance,
    "literal": lambda shape: _choice([value for _, value in shape.details]),
    "union": _union,
    "collection": _collection,
    "tuple": _collection,
    "mapping": _mapping,
    "typed_dict": _record,
    "record": _record,
    "ref": _ref,
    "array": _array,
    "alias": _alias,
}


def _reader(shape: TypeShape) -> Hook:
    built_in: Hook = _model(shape) if shape.is_model else _FACTORIES[shape.kind](shape)
    if shape.cls in _SCALARS or shape.cls is object:
        return built_in

    def read(value: Any, _: object = None) -> Any:
        registration = registration_of(shape.cls)  # asked each time, as it may come after the codec
        return registration.from_wire(value) if registration else built_in(value)

    return read


# Every hook is ours: the stock ones would read "false" as True, and "abc" as a list.
_converter = cattrs.BaseConverter()
_converter.register_structure_hook_factory(lambda shape: isinstance(shape, TypeShape), _reader)
