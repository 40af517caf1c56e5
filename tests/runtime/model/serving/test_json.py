import enum
import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict
from uuid import UUID

import attrs
import numpy as np
import numpy.typing as npt
import pytest

from actors import EncodingError, register_type
from actors._values.references import ActorBase, RefBase
from actors.wire import MAX_VALUE_DEPTH
from runtime.model.serving.json._codec import JsonCodec


@dataclass
class Point:
    x: int
    y: float = 0.0


@dataclass
class User:
    name: str
    is_admin: bool = field(init=False, default=False)


@attrs.define
class Order:
    count: int = attrs.field(validator=attrs.validators.gt(0))


@dataclass
class Add:
    operand: "Add | Subtract | int"


@dataclass
class Subtract:
    operand: "Add | Subtract | int"


class Span(NamedTuple):
    start: int
    end: int


class Cat(TypedDict):
    lives: NotRequired[int]
    kind: Literal["cat"]


class Dog(TypedDict):
    lives: NotRequired[int]
    kind: Literal["dog"]


class Colour(enum.Enum):
    RED = "red"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


def codec_for(annotation):
    def method(item: annotation) -> annotation: ...

    return JsonCodec("App.method", inspect.signature(method), body_is_item=True)


def read(annotation, body):
    [item], kwargs = codec_for(annotation).decode_arguments(body.encode(), None)
    assert kwargs == {}
    return item


@pytest.mark.parametrize(
    ("annotation", "value", "text"),
    [
        (Any, {"a": [1, 0.5, None, "é\n"]}, '{"a":[1,0.5,null,"é\\n"]}'),
        (str, "\ud800", '"\\ud800"'),
        (Point, Point(1, 2.5), '{"x":1,"y":2.5}'),
        (Order, Order(1), '{"count":1}'),
        (Span, Span(1, 2), "[1,2]"),
        (Cat | Dog, {"kind": "dog"}, '{"kind":"dog"}'),
        (Cat, {"lives": 9, "kind": "cat"}, '{"lives":9,"kind":"cat"}'),
        (Colour, Colour.RED, '"red"'),
        (Access, Access.READ | Access.WRITE, "3"),
        (int | float, 3.0, "3.0"),
        (float | int, 3, "3"),
        (tuple[int, str], (1, "a"), '[1,"a"]'),
        (set[str], {"b", "a"}, '["a","b"]'),
        (Sequence[Point | None], [None], "[null]"),
        (Mapping[int, bool], {1: True}, '{"1":true}'),
        (dict[Colour, int], {Colour.RED: 1}, '{"red":1}'),
        (dict[tuple[int, int], int], {(1, 2): 3}, '{"[1,2]":3}'),
        (datetime, datetime(2020, 1, 2, tzinfo=UTC), '"2020-01-02T00:00:00+00:00"'),
        (date, date(2020, 1, 2), '"2020-01-02"'),
        (timedelta, timedelta(seconds=1.5), "1.5"),
        (UUID, UUID(int=0), '"00000000-0000-0000-0000-000000000000"'),
        (Decimal, Decimal("1.10"), '"1.10"'),
        (Path, Path("a/b"), '"a/b"'),
        (bytes, b"\xff\xfe", '"//4="'),
        (np.float32, np.float32(0.5), "0.5"),
    ],
)
def test_values_have_their_natural_form(annotation, value, text):
    assert codec_for(annotation).encode_result(value, None) == text.encode()
    decoded = read(annotation, text)
    assert (type(decoded), decoded) == (type(value), value)


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (int, "3.0", 3),
        (float, "3", 3.0),
        (Decimal, "0.1", Decimal("0.1")),
        (bytes, '"__4"', b"\xff\xfe"),
        (datetime, '"2020-01-02T00:00:00Z"', datetime(2020, 1, 2, tzinfo=UTC)),
        (Span, '{"start":1,"end":2}', Span(1, 2)),
    ],
)
def test_other_spellings_are_accepted(annotation, text, value):
    decoded = read(annotation, text)
    assert (type(decoded), decoded) == (type(value), value)


@pytest.mark.parametrize(
    ("annotation", "dtype"), [(npt.NDArray[np.float32], np.float32), (np.ndarray, np.int64)]
)
def test_arrays_are_nested_lists(annotation, dtype):
    array = read(annotation, "[[1,2],[3,4]]")
    np.testing.assert_array_equal(array, np.array([[1, 2], [3, 4]], dtype), strict=True)
    assert json.loads(codec_for(annotation).encode_result(array, None)) == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("annotation", "text", "path"),
    [
        (int, "true", ""),
        (int, "3.5", ""),
        (int, '"3"', ""),
        (int, "", ""),
        (float, "1" + "0" * 400, ""),
        (bool, '"false"', ""),
        (str, "null", ""),
        (bytes, '"not base64!"', ""),
        (Decimal, '"NaN"', ""),
        (Literal[1], "true", ""),
        (Colour, '"RED"', ""),
        (Access, "4", ""),
        (list[str], '"abc"', ""),
        (list[float], "[1.0,NaN]", "[1]"),
        (Any, '{"a":[1e999]}', "['a'][0]"),
        (tuple[int, int], "[1]", ""),
        (set[Any], "[[]]", ""),
        (dict[int, int], '{"a":1}', "['a']"),
        (list[Point] | None, '[{"x":1},{"x":"a"}]', "[1].x"),
        (Point, "{}", ".x"),
        (Point, '{"x":1,"__class__":"os:system"}', ".__class__"),
        (User, '{"name":"a","is_admin":true}', ".is_admin"),
        (Order, '{"count":0}', ""),
        (Cat | Dog, '{"kind":"dog","lives":"a"}', "['lives']"),
        (npt.NDArray[np.float32], '[[1,"2"]]', "[0][1]"),
        (npt.NDArray[np.float32], "[[1],[2,3]]", ""),
        (npt.NDArray[np.float32], "[1e300]", ""),
        (npt.NDArray[np.uint8], "[256]", ""),
        (ActorBase, '["address",1]', ""),
    ],
    ids=lambda item: str(item)[:30],
)
def test_a_bad_value_is_named(annotation, text, path):
    with pytest.raises(EncodingError, match="App.method") as caught:
        read(annotation, text)
    assert caught.value.path == "item" + path


def search(query: str, /, limit: int = 10, *, exact: bool = False): ...


SEARCH = JsonCodec("App.search", inspect.signature(search), body_is_item=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_the_body_is_keyword_arguments_in_any_json_encoding(encoding):
    body = '{"query": "é", "exact": true}'.encode(encoding)
    assert SEARCH.decode_arguments(body, None) == (["é"], {"exact": True})


def test_an_empty_body_is_no_arguments_and_extra_keywords_are_checked():
    def method(**weights: float): ...

    codec = JsonCodec("App.method", inspect.signature(method), body_is_item=False)
    assert codec.decode_arguments(b"", None) == ([], {})
    assert codec.decode_arguments(b'{"a":1}', None) == ([], {"a": 1.0})
    for body in (b'{"a":"1"}', b'{"self":1}'):
        with pytest.raises(EncodingError):
            codec.decode_arguments(body, None)


@pytest.mark.parametrize(
    ("body", "path", "problem"),
    [
        (b"{}", "query", "missing"),
        (b'{"query":"a","limt":1}', "limt", "unknown argument; the arguments are query, limit, exact"),
        (b'{"query":1}', "query", "expected str, found 1"),
        (b"[]", "", "expected a JSON object"),
        (b"{", "", "not JSON"),
        (b"\xff", "", "not JSON"),
        (b"[" * 100_000, "", "nested"),
    ],
    ids=lambda item: str(item)[:30],
)
def test_a_bad_body_is_explained(body, path, problem):
    with pytest.raises(EncodingError, match=problem) as caught:
        SEARCH.decode_arguments(body, None)
    assert caught.value.path == path


def test_errors_do_not_echo_a_large_body():
    for body in ({"x" * 10**6: 1}, {"query": "a", "limit": "x" * 10**6}):
        with pytest.raises(EncodingError) as caught:
            SEARCH.decode_arguments(json.dumps(body).encode(), None)
        assert len(str(caught.value)) < 300


def test_nesting_is_allowed_up_to_the_limit():
    assert isinstance(read(Add, '{"operand":' * MAX_VALUE_DEPTH + "1" + "}" * MAX_VALUE_DEPTH), Add)
    with pytest.raises(EncodingError, match="nested"):
        read(Any, "[" * (MAX_VALUE_DEPTH + 1) + "]" * (MAX_VALUE_DEPTH + 1))


def test_a_union_of_lookalikes_does_not_take_exponential_time():
    with pytest.raises(EncodingError) as caught:
        read(Add, '{"operand":' * 60 + "null" + "}" * 60)
    assert caught.value.path == "item" + ".operand" * 60


@pytest.mark.parametrize(
    ("annotation", "value", "path"),
    [
        (int, "1", "return"),
        (list[Point], [Point(1, float("inf"))], "return[0].y"),
        (Any, {"k": np.array([0.0, np.nan])}, "return['k'][1]"),
        (Any, {1: 1, "1": 2}, "return['1']"),
        (Any, [object()], "return[0]"),
        (Any, RefBase(), "return"),
    ],
)
def test_a_bad_result_is_named(annotation, value, path):
    with pytest.raises(EncodingError, match="App.method") as caught:
        codec_for(annotation).encode_result(value, None)
    assert caught.value.path == path


def test_registered_types_use_their_wire_form():
    class Celsius:
        def __init__(self, degrees):
            self.degrees = degrees

    codec = codec_for(Celsius)
    register_type(Celsius, lambda value: value.degrees, Celsius)
    assert codec.encode_result(Celsius(20), None) == b"20"
    assert codec.decode_arguments(b"20", None)[0][0].degrees == 20
