"""Annotations and bodies for the tests of JSON, and a way to record what a codec does with them."""

import enum
import inspect
import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from typing import Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar, Union
from uuid import UUID

import attrs
import numpy as np
import numpy.typing as npt
import pydantic
from hypothesis import strategies as st

import actors
from runtime.model.serving.json._codec import JsonCodec

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    ONE = 1


class Corner(enum.Enum):
    ORIGIN = (0, 0)


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclass(frozen=True)
class Point:
    x: int
    y: float = 0.0
    seen: bool = field(init=False, default=False)


@attrs.define
class Order:
    _count: int = attrs.field(validator=attrs.validators.gt(0))


@dataclass
class Box(Generic[T]):
    content: T


@dataclass
class Tree:
    children: "list[Tree | int]"


class Span(NamedTuple):
    start: int
    end: int = 0


class Cat(TypedDict):
    lives: NotRequired[int]
    kind: Literal["cat"]


class Dog(TypedDict):
    lives: NotRequired[list[int]]
    kind: Literal["dog"]


Header = TypedDict("Header", {'a."b': int})


class Part(pydantic.BaseModel):
    count: int = pydantic.Field(gt=0, alias="n")


@dataclass
class Celsius:
    degrees: Any


# Each annotation that takes no arguments, with JSON values that it accepts.
SIMPLE = {
    "None": [None],
    "bool": [True, False],
    "int": [0, -7, 3.0, 2**70],
    "float": [0.5, 3, 1e16, -0.0],
    "str": ["", "a", "é\n", "\ud800", "1"],
    "bytes": ["//4=", "__4", ""],
    "bytearray": ["YQ=="],
    "complex": [[1, 0.5], 2],
    "datetime": ["2020-01-02T00:00:00Z", "2020-01-02", "20200102T03+0100"],
    "date": ["2020-01-02", "2020-W01-1"],
    "time": ["01:02", "01:02:03.5+01:00"],
    "timedelta": [1.5, -3],
    "UUID": ["0" * 32, "{12345678-1234-5678-1234-567812345678}"],
    "Decimal": ["1.10", 0.1, 7],
    "Fraction": ["1/3", 2],
    "Path": ["a/b"],
    "PureWindowsPath": ["c:/a"],
    "Any": [None, 1, {"a": [0.5, "b"]}],
    "Hashable": [1, "a"],
    "Colour": ["red", 1, 1.0],
    "Corner": [[0, 0]],
    "Access": [0, 3],
    "Literal[1, 'a', None]": [1, "a", None],
    "Literal[True]": [True],
    "Point": [{"x": 1}, {"y": 2, "x": 3.0}],
    "Order": [{"_count": 1}],
    "Tree": [{"children": [1, {"children": [{"children": [{"children": [2]}]}]}]}],
    "Span": [[1, 2], [1], {"start": 1}],
    "Cat": [{"kind": "cat", "lives": 9}],
    "Dog": [{"lives": [1], "kind": "dog"}],
    "Header": [{'a."b': 1}],
    "Part": [{"n": 1}, {"n": "2"}],
    "Celsius": [20, [1], {"a": 1}],
    "Counter[str]": [{"a": 1}],
    "np.float32": [0.5, 1],
    "np.int8": [5],
    "np.ndarray": [[[1, 2], [3, 4]], [True], [0.5, 1], []],
    "npt.NDArray[np.float32]": [[[1, 0.5]]],
    "npt.NDArray[np.unsignedinteger]": [[1, 2.0]],
}
KEYS = {
    "str": ["a", "b.c", ""],
    "int": ["1", "2.0"],
    "Colour": ["red", "1"],
    "date | None": ["2020-01-02", "null"],
    "tuple[int, str]": ['[1,"a"]'],
    "Any": ["1"],
}
# Text that is spliced into a body in place of one of its values.
INTRUDERS = [
    *("null", "true", "0", "4", "-1", "300", "2.5", "1e300", "1e999", "NaN", "1" + "0" * 400),
    *('"a"', '"NaN"', '"1/0"', '"\\udc00"', "[]", "[1]", "[[],1]", '["a",2,3]'),
    *("{}", '{"x":1}', '{"z":1}', '{"kind":"dog"}', '{"[1]":1}', "[" * 101 + "]" * 101, "tru", ""),
]
_NAMES = {
    each.__name__: each
    for each in (
        *(Counter, OrderedDict, defaultdict, deque, Hashable, Mapping, Sequence, Set),
        *(date, datetime, time, timedelta, Decimal, Fraction, Path, PureWindowsPath, UUID),
    )
} | {"npt": npt, "np": np, "Union": Union}


def annotation_named(text):
    return eval(text, globals() | _NAMES)


def _containers(children):
    """Each case is the text of an annotation, and a strategy for the JSON values that it accepts."""

    def collection(form, item):
        return form.format(item[0]), st.lists(item[1], max_size=3)

    def mapping(name, key, item):
        return f"{name}[{key}, {item[0]}]", st.dictionaries(st.sampled_from(KEYS[key]), item[1], max_size=2)

    def pair(first, second):
        return f"tuple[{first[0]}, {second[0]}]", st.tuples(first[1], second[1]).map(list)

    def union(first, second):
        return f"Union[{first[0]}, {second[0]}]", first[1] | second[1]

    def box(item):
        return f"Box[{item[0]}]", st.fixed_dictionaries({"content": item[1]})

    collections = ["list[{}]", "tuple[{}, ...]", "Sequence[{}]", "Set[{}]", "frozenset[{}]", "deque[{}]"]
    mappings = ["dict", "Mapping", "OrderedDict", "defaultdict"]
    return st.one_of(
        st.builds(collection, st.sampled_from(collections), children),
        st.builds(mapping, st.sampled_from(mappings), st.sampled_from(list(KEYS)), children),
        st.builds(pair, children, children),
        st.builds(union, children, children),
        st.builds(box, children),
    )


_simple = st.sampled_from([(name, st.sampled_from(values)) for name, values in SIMPLE.items()])
annotations = st.recursive(_simple, _containers, max_leaves=4)


def _with_marker(draw, value, changes):
    """Replace one part of a value, or all of it, with a marker. An object may instead gain or lose a key."""
    if not (value and type(value) in (list, dict) and draw(st.integers(0, 3))):
        return "MARKER"
    copy = value.copy()
    key = draw(st.sampled_from(range(len(value)) if type(value) is list else list(value)))
    change = draw(st.sampled_from(changes))
    if change == "remove":
        del copy[key]
    elif change == "add" and type(value) is dict:
        copy["extra"] = value[key]
    else:
        copy[key] = _with_marker(draw, value[key], changes)
    return copy


@st.composite
def requests(draw, changes=("descend", "descend", "descend", "remove", "add"), intruders=INTRUDERS):
    """An annotation, whether the body is the item, and a body that is valid or has one change."""
    annotation, values = draw(annotations)
    body_is_item = draw(st.booleans())
    value = draw(values) if body_is_item else {"item": draw(values), "count": 1}
    if draw(st.integers(0, 2)):
        value = _with_marker(draw, value, changes)
    return annotation, body_is_item, json.dumps(value).replace('"MARKER"', draw(st.sampled_from(intruders)))


# A missing item or a container as the intruder can make several faults at once. These make at most one.
requests_with_one_fault = requests(["descend"], ["null", "true", "4", "2.5", '"a"', "1e999", "NaN", "tru"])


def signature_for(annotation):
    def method(item: annotation, /, count: int = 0) -> annotation: ...

    return inspect.signature(method)


def outcome(annotation, body_is_item, body):
    """Read a body, and write its item back. Return the value and the reply, or the field at fault."""
    codec = JsonCodec("App.method", signature_for(annotation_named(annotation)), body_is_item=body_is_item)
    try:
        args, kwargs = codec.decode_arguments(body, None)
    except actors.EncodingError as error:
        return {"field": error.path}
    try:
        return {"value": describe([*args, kwargs]), "reply": codec.encode_result(args[0], None).decode()}
    except actors.EncodingError as error:
        return {"value": describe([*args, kwargs]), "reply_field": error.path}


def describe(value):
    """Like `repr`, but the same in every process and version of Python."""
    if isinstance(value, set | frozenset):
        parts = sorted(map(describe, value))
    elif isinstance(value, dict):
        parts = [f"{describe(key)}: {describe(item)}" for key, item in value.items()]
    elif isinstance(value, list | tuple | deque):
        parts = map(describe, value)
    elif isinstance(value, Box):
        parts = [describe(value.content)]
    elif isinstance(value, np.ndarray | np.generic):
        parts = [str(value.dtype), repr(value.tolist())]
    else:
        return repr(value)
    return f"{type(value).__name__}({', '.join(parts)})"
