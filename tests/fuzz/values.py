"""Targets for the decoders of payloads, remote errors and the ingress's JSON."""

import enum
import inspect
import json
import traceback
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy
import numpy.typing

import actors
from actors.wire import SignatureCodec, decode_error, encode_error
from runtime.model.serving.json._codec import JsonCodec

_LONGEST_COMPLAINT = 4000


class Color(enum.Enum):
    RED = 1
    BLUE = "blue"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: float = 0.0


class Options(TypedDict, total=False):
    depth: int
    color: Color


@dataclass(frozen=True)
class Leaf:
    kind: Literal["leaf"]
    value: Decimal | None = None


@dataclass(frozen=True)
class Branch:
    kind: Literal["branch"]
    children: "list[Leaf | Branch]" = field(default_factory=list)


class Refused(Exception):
    def __init__(self, code):
        super().__init__(code)
        self.code = code


# An annotation, a value of it, and that value as JSON.
_CASES = [
    (int | str | None, 2**70, 7),
    (list[float], [0.5] * 20, [0.5, 1]),
    (dict[tuple[int, str], set[bytes]], {(1, "a"): {b"b"}}, {'[1, "a"]': ["Yg=="]}),
    (
        Leaf | Branch,
        Branch("branch", [Leaf("leaf")]),
        {"kind": "branch", "children": [{"kind": "leaf", "value": 1}]},
    ),
    (tuple[Color, Access, Point], (Color.RED, Access(3), Point(1)), ["blue", 3, [1, 2]]),
    (Options, {"depth": 1, "color": Color.BLUE}, {"depth": 1, "color": 1}),
    (
        tuple[datetime, date, time],
        (datetime.max, date.min, time(1, tzinfo=UTC)),
        ["2020-01-01T00:00+01:00", "2020-01-01", "01:02"],
    ),
    (
        tuple[timedelta, UUID, PurePosixPath],
        (timedelta(1), UUID(int=1), PurePosixPath("a")),
        [1.5, "0" * 32, "a"],
    ),
    (tuple[Decimal, Fraction, complex], (Decimal("1.5"), Fraction(1, 3), 1j), ["1.5", "1/3", [0, 1]]),
    (numpy.typing.NDArray[numpy.float32], numpy.ones((2, 1), "f4"), [[1.0], [2]]),
    (Counter[str] | deque[int], deque([1], 5), {"a": 1}),
    (
        Any,
        [OrderedDict(a=1), defaultdict(list, a=[]), range(3), bytearray(2), frozenset({1})],
        {"a": [None, True]},
    ),
    (
        Any,
        [numpy.zeros(2, [("a", "i2"), ("b", "S2")]), numpy.int8(1), ZoneInfo("UTC"), Point(1), Color.RED],
        "text",
    ),
]


def _signature(annotation):
    def method(value, /, count: int = 0, *, flag: bool = False): ...

    signature = inspect.signature(method)
    first, *rest = signature.parameters.values()
    return signature.replace(
        parameters=[first.replace(annotation=annotation), *rest], return_annotation=annotation
    )


_SIGNATURES = [_signature(annotation) for annotation, _, _ in _CASES]
_WIRE = [SignatureCodec("method", each) for each in _SIGNATURES]
_JSON = [JsonCodec("method", each, body_is_item=is_item) for each in _SIGNATURES for is_item in (False, True)]


def _choose(options, data):
    """By the first byte. Also returns the other bytes."""
    return options[int.from_bytes(data[:1]) % len(options)], data[1:]


def _check_complaint(error):
    assert len(str(error).encode()) < _LONGEST_COMPLAINT, "an error must not repeat all of its input"


def payload(data):
    """Bytes are refused with an EncodingError, or give a value that can be sent on."""
    codec, data = _choose(_WIRE, data)
    try:
        args, kwargs = codec.decode_arguments(data, None)
    except actors.EncodingError as error:
        _check_complaint(error)
    else:
        codec.decode_arguments(codec.encode_arguments(tuple(args), kwargs, None), None)
    with suppress(actors.EncodingError):
        codec.decode_result(data, None)


def payload_seeds():
    for index, (codec, (_, value, _)) in enumerate(zip(_WIRE, _CASES, strict=True)):
        yield bytes([index]) + codec.encode_arguments((value,), {}, None)
        yield bytes([index]) + codec.encode_arguments((value, 1), {"flag": True}, None)


def error(data):
    """Any bytes give a RemoteError that can be printed, and passed to the next caller."""
    first = decode_error(data, None)
    for each in first, decode_error(encode_error(first, None), None):
        assert isinstance(each, actors.RemoteError)
        str(each), repr(each), str(each.__cause__)
        traceback.format_exception(each)


def error_seeds():
    noted = Refused({"a": Point(1)})
    noted.add_note("a note")
    for each in (
        noted,
        FileNotFoundError(2, "gone", "name"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        SyntaxError("bad", ("file", 1, 2, "text")),
        NameError("unknown", name="x"),
        KeyError("key"),
        actors.ActorDied("actor", True, actors.ProcessExited(signal=9)),
        actors.ActorUnreachable("actor", False, "why"),
        actors.EncodingError("problem", "path"),
    ):
        yield encode_error(each, None)


def ingress_json(data):
    """A body is refused with an EncodingError, or gives arguments that fit their annotations."""
    codec, data = _choose(_JSON, data)
    try:
        args, kwargs = codec.decode_arguments(data, None)
    except actors.EncodingError as error:
        _check_complaint(error)
    else:
        _WIRE[_JSON.index(codec) // 2].encode_arguments(tuple(args), kwargs, None)
        json.loads(codec.encode_result(args[0], None))


def ingress_json_seeds():
    for index, (_, _, document) in enumerate(_CASES):
        yield bytes([2 * index]) + json.dumps({"value": document, "count": 1, "flag": True}).encode()
        yield bytes([2 * index + 1]) + json.dumps(document).encode()
