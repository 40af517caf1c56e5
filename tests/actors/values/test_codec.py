import dataclasses
import enum
import inspect
import subprocess
import sys
import tracemalloc
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import InitVar, dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath, PureWindowsPath
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Protocol,
    TypedDict,
    TypeVar,
)
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgpack
import numpy as np
import numpy.typing as npt
import pytest

from actors._base.causes import Cause, Crashed, Killed, OutOfMemory
from actors._base.errors import EncodingError
from actors._values.codec import SignatureCodec, ValueCodec
from actors._values.mismatches import MAX_VALUE_DEPTH
from actors._values.references import ActorBase, RefBase
from actors._values.registrations import register_type

T = TypeVar("T")
Number = TypeVar("Number", int, float)
UserId = NewType("UserId", int)
Pair = namedtuple("Pair", "left right")
Json = int | list["Json"] | dict[str, "Json"]


@dataclass(frozen=True, slots=True)
class Point:
    x: int
    y: int = 0


@dataclass(frozen=True, slots=True)
class Point3(Point):
    z: int = 0


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class IntBox(Box[int]):
    pass


@dataclass
class Tree:
    children: "list[Tree]"
    note: "Json" = 0


@dataclass
class Derived:
    size: int
    total: int = field(init=False, default=0)

    def __post_init__(self):
        self.size *= 2
        self.label = "derived"


@dataclass
class Hashed:
    secret: InitVar[str]
    length: int = field(init=False)

    def __post_init__(self, secret):
        self.length = len(secret)


@attrs.frozen(cache_hash=True)
class Account:
    _owner: str
    tags: tuple[str, ...] = ()


@attrs.define
class Words:
    words: list[str] = attrs.field(converter=str.split)


class Span(NamedTuple):
    start: int
    end: int = 0


class Movie(TypedDict):
    title: str
    year: "NotRequired[int]"


class Colour(enum.Enum):
    RED = object()
    GREEN = 2


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Greeter(Protocol):
    def greet(self) -> str: ...


ROUND_TRIPS = [
    (None, None),
    (float, 3),
    (int, -(2**200)),
    (int, 2**64),
    (int, Level.LOW),
    (complex, 1 - 2j),
    (str, "a\ud800"),
    (bytes, b"\0"),
    (bytearray, bytearray(b"a")),
    (range, range(1, 9, 2)),
    (list[float], [index / 3 for index in range(100)]),
    (list[float], [0.5] * 99 + [1]),
    (list[int], list(range(5000))),
    (tuple[int, str], (1, "a")),
    (tuple[()], ()),
    (tuple[int, ...], (1, 2)),
    (tuple[int, int], Span(1, 2)),
    (set[tuple[int, int]], {(1, 2)}),
    (frozenset[Point], frozenset({Point(1)})),
    (deque[int], deque([1], maxlen=3)),
    (OrderedDict[str, int], OrderedDict(b=1, a=2)),
    (Counter[str], Counter("aab")),
    (dict[str, list[int]], defaultdict(list, a=[1])),
    (dict[tuple[int, str], Colour], {(1, "a"): Colour.RED}),
    (Sequence[int], (1, 2)),
    (Sequence[str], "ab"),
    (Iterable[int], {1}),
    (Collection[str], {"a": 1}),
    (Mapping[int, str], {1: "a"}),
    (datetime, datetime(2020, 1, 2, 3, 4, 5, 6)),
    (datetime, datetime(2020, 1, 2, tzinfo=UTC)),
    (datetime, datetime(2020, 1, 2, tzinfo=timezone(timedelta(hours=2), "two"))),
    (datetime, datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))),
    (date, date.min),
    (time, time(1, 2, fold=1, tzinfo=UTC)),
    (timedelta, timedelta.max),
    (UUID, UUID(int=5)),
    (Decimal, Decimal("1.10")),
    (Fraction, Fraction(1, 3)),
    (Path, Path("/a/b")),
    (PurePath, PureWindowsPath("C:/a")),
    (Point, Point(1, 2)),
    (Point, Point3(1, 2, 3)),
    (Box[Point], Box(Point(1))),
    (IntBox, IntBox(1)),
    (Tree, Tree([Tree([], {"a": [1]})])),
    (Hashed, Hashed("abc")),
    (set[Account], {Account("me", ("a",))}),
    (Words, Words("a b")),
    (Span, Span(1, 2)),
    (Pair, Pair(1, "a")),
    (Movie, {"title": "a"}),
    (Movie, {"year": 1, "title": "a"}),
    (Access, Access.READ | Access.WRITE),
    (Access, Access(0)),
    (Literal["a", 1, Colour.RED], Colour.RED),
    (UserId, UserId(1)),
    (Annotated[int, {"unhashable": []}], 1),
    (Number, 1.5),
    (Greeter, Point(1)),
    (list[Cause], [Killed(), OutOfMemory(), Crashed("E", "m")]),
    (list[int] | list[str] | None, ["a"]),
    (Point | Movie | str, {"title": "a"}),
    (np.float32, np.float32(1.5)),
    (float, np.float64(1.5)),
    (np.datetime64, np.datetime64("2020-01-02")),
]


@pytest.mark.parametrize(
    ("annotation", "value"), ROUND_TRIPS, ids=lambda item: ascii(item)[:24].split(" at")[0]
)
def test_values_come_back_equal_and_of_the_same_type(annotation, value):
    typed, untyped = ValueCodec(annotation), ValueCodec(Any)
    data = typed.encode(value)
    assert data == untyped.encode(value)
    for codec in (typed, untyped):
        decoded = codec.decode(bytearray(data))
        assert (type(decoded), decoded, repr(decoded)) == (type(value), value, repr(value))


@pytest.mark.parametrize(
    ("annotation", "value", "path"),
    [
        (int, True, ""),
        (int, 1.0, ""),
        (float, False, ""),
        (bool, "false", ""),
        (str, None, ""),
        (bytes, 5, ""),
        (list[str], "abc", ""),
        (list[int], (1,), ""),
        (list[int], [0.5] * 20, "[0]"),
        (list[float], [0.5] * 20 + [True], "[20]"),
        (Sequence[int], "abc", "[0]"),
        (tuple[int, int], (1,), ""),
        (tuple[int, str], Span(1, 2), "[1]"),
        (dict[str, int], {"k": "v"}, "['k']"),
        (dict[int, int], {"k": 1}, ".keys()[0]"),
        (Literal[1], True, ""),
        (Level, 1, ""),
        (Colour, Level.LOW, ""),
        (datetime, date.min, ""),
        (Point, {"x": 1}, ""),
        (Point3, Point(1), ""),
        (Box[int], Box("a"), ".item"),
        (list[Box[int]] | None, [Box(1), Box("a")], "[1].item"),
        (Movie, {}, "['title']"),
        (Movie, {"title": "a", "yaer": 1}, "['yaer']"),
        (Number, "a", ""),
        (Cause, Point(1), ""),
        (npt.NDArray[np.float32], np.zeros(1), ""),
        (np.ndarray, [1], ""),
    ],
)
def test_a_wrong_type_is_refused_at_both_ends(annotation, value, path):
    codec = ValueCodec(annotation)
    with pytest.raises(EncodingError) as sending:
        codec.encode(value)
    with pytest.raises(EncodingError) as receiving:
        codec.decode(ValueCodec(Any).encode(value))
    assert sending.value.path == receiving.value.path == "value" + path


@pytest.mark.parametrize(
    ("value", "path"), [(IntBox("a"), "value.item"), (Tree([], {"a": [None]}), "value.note['a'][0]")]
)
def test_a_record_is_held_to_its_own_annotations(value, path):
    with pytest.raises(EncodingError) as caught:
        ValueCodec(Any).encode(value)
    assert caught.value.path == path


@pytest.mark.parametrize("value", [object(), len, int, iter([]), type("Text", (str,), {})()])
def test_an_unsendable_value_says_how_to_send_it(value):
    with pytest.raises(EncodingError, match="actors.register_type.*actors.allow_pickle"):
        ValueCodec(Any).encode([value])


def test_the_constructor_derives_state_but_does_not_change_fields():
    value = Derived(2)
    value.total = 7
    codec = ValueCodec(Derived)
    assert vars(codec.decode(codec.encode(value))) == {"size": 4, "total": 7, "label": "derived"}


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs the type statement")
def test_type_aliases_may_be_generic_and_recursive():
    names = {}
    exec("type Nested[T] = T | list[Nested[T]]", names)
    codec = ValueCodec(names["Nested"][int])
    assert codec.decode(codec.encode([1, [2]])) == [1, [2]]
    with pytest.raises(EncodingError) as caught:
        codec.encode([1, ["a"]])
    assert caught.value.path == "value[1][0]"


def versions(*fields):
    return dataclasses.make_dataclass("Stored", fields)


def test_records_stay_readable_when_a_field_is_added():
    old, new = (
        versions(("a", int)),
        versions(("b", list, field(default_factory=list, kw_only=True)), ("a", int)),
    )
    assert ValueCodec(new).decode(ValueCodec(old).encode(old(1))) == new(1)
    assert ValueCodec(old).decode(ValueCodec(new).encode(new(1, b=[2]))) == old(1)
    with pytest.raises(EncodingError, match="value.c: Stored lacks"):
        ValueCodec(versions(("c", int))).decode(ValueCodec(old).encode(old(1)))


def test_the_stored_format_does_not_change():
    data = b"\x93\xc7\x00\x02\x93\xc7\x00\x0b\xadactors:Killed\x80\xc7\x09\x00\x01" + bytes(8)
    assert ValueCodec(Any).encode((Killed(), 2**64)) == data
    assert ValueCodec(Any).decode(data) == (Killed(), 2**64)
    with_old_path = data.replace(b"\xadactors:Killed", b"\xb5actors._causes:Killed")
    assert ValueCodec(Any).decode(with_old_path) == (Killed(), 2**64)


def record(name, **fields):
    return msgpack.packb([msgpack.ExtType(11, b""), name, fields])


def test_a_class_that_moved_is_read_as_the_annotated_one():
    assert ValueCodec(Point).decode(record("old.home:Point", x=1)) == Point(1)


def test_a_message_cannot_import_or_call_what_it_names():
    with pytest.raises(EncodingError, match="has not imported this:Zen"):
        ValueCodec(Any).decode(record("this:Zen"))
    assert "this" not in sys.modules
    with pytest.raises(EncodingError, match="not a dataclass"):
        ValueCodec(Any).decode(record("decimal:Decimal", value="1"))


@pytest.mark.parametrize(
    "array",
    [
        np.arange(12, dtype=np.float32).reshape(3, 4)[:, ::2],
        np.arange(10_000).reshape(100, 100),
        np.arange(10_000).reshape(100, 100).T,
        np.array(3, ">i2"),
        np.zeros((0, 3)),
        np.array(["a", "bc"]),
        np.arange(5000).astype("M8[s]"),
        np.ones(2, np.dtype([("a", "i1"), ("b", "f8", (2,))], align=True)),
    ],
)
def test_arrays_come_back_writable(array):
    codec = ValueCodec(np.ndarray)
    decoded = codec.decode(codec.encode(array))
    np.testing.assert_array_equal(decoded, array, strict=True)
    assert decoded.flags.writeable


def test_an_array_of_objects_is_never_read_from_raw_bytes():
    with pytest.raises(EncodingError, match="malformed"):
        ValueCodec(Any).decode(msgpack.packb([msgpack.ExtType(15, b""), "|O", [1], bytes(8)]))


def test_numpy_is_not_imported_until_an_array_is_seen():
    script = "import sys; from actors.wire import *; ValueCodec(object).encode([{1}]); print(*sys.modules)"
    assert "numpy" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_a_type_can_be_registered_after_its_codec_was_built():
    class Money:
        def __init__(self, amount):
            self.amount = amount

    typed, untyped = ValueCodec(list[Money]), ValueCodec(Any)
    with pytest.raises(EncodingError):
        typed.encode([Money(1)])
    register_type(Money, lambda money: money.amount, Money)
    for codec in (typed, untyped):
        [decoded] = codec.decode(codec.encode([Money(Decimal(2))]))
        assert (type(decoded), decoded.amount) == (Money, Decimal(2))


def test_a_registration_overrides_a_record_and_its_failures_have_a_path():
    cls = dataclasses.make_dataclass("Inverse", [("n", int)])
    codec = ValueCodec(list[cls])
    codec.encode([cls(0)])
    register_type(cls, lambda value: 1 / value.n, lambda wire: cls(round(1 / wire)))
    assert codec.decode(codec.encode([cls(4)])) == [cls(4)]
    with pytest.raises(EncodingError, match=r"value\[0\]: .*ZeroDivisionError"):
        codec.encode([cls(0)])


def nested(wrap, depth):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {"k": v}, lambda v: {1: v}, Box])
def test_nesting_is_allowed_up_to_the_limit(wrap):
    codec = ValueCodec(Any)
    assert codec.decode(codec.encode(nested(wrap, MAX_VALUE_DEPTH))) == nested(wrap, MAX_VALUE_DEPTH)
    with pytest.raises(EncodingError, match="nested more than"):
        codec.encode(nested(wrap, MAX_VALUE_DEPTH + 1))


def test_cycles_and_deep_data_are_refused():
    tree = Tree([])
    tree.children += [tree, tree]
    with pytest.raises(EncodingError, match="cyclic"):
        ValueCodec(Tree | None).encode(tree)
    for depth in (MAX_VALUE_DEPTH + 1, 100_000):
        with pytest.raises(EncodingError):
            ValueCodec(Any).decode(b"\x91" * depth + b"\0")


def test_claimed_lengths_are_not_allocated():
    data = b"\xdd\x00\x10\x00\x00" * 500 + bytes(2**20)
    tracemalloc.start()
    try:
        with pytest.raises(EncodingError):
            ValueCodec(Any).decode(data)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(data)
    finally:
        tracemalloc.stop()


def test_no_buffer_is_kept_after_a_large_value():
    value = bytes(16 * 2**20)
    codec = ValueCodec(bytes)
    tracemalloc.start()
    try:
        assert codec.decode(codec.encode(value)) == value
        assert tracemalloc.get_traced_memory()[0] < 2**20
    finally:
        tracemalloc.stop()


def test_threads_can_share_a_codec():
    codec = ValueCodec(Any)
    values = [[Point(index), 2**70 + index] * 20 for index in range(400)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda value: codec.decode(codec.encode(value)), values)) == values


def call_codec(function):
    return SignatureCodec("Shop.order", inspect.signature(function))


def order(
    item: str, /, count: int = 1, *points: Point, rush: bool = False, **extra: float
) -> dict[str, int]: ...


def anything(*args, **kwargs): ...


@pytest.mark.parametrize("sender", [order, anything])
@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        (("a",), {}),
        (("\ud800", 2**70), {}),
        (("a", 2, Point(1), Point(2)), {"rush": True}),
        (("a",), {"count": 2, "tip": 0.5, "other": 1}),
    ],
)
def test_arguments_arrive_as_given_with_or_without_annotations(sender, args, kwargs):
    data = call_codec(sender).encode_arguments(args, kwargs, None)
    assert call_codec(order).decode_arguments(data, None) == (list(args), kwargs)


@pytest.mark.parametrize(
    ("args", "kwargs", "path"),
    [
        ((1,), {}, "item"),
        (("a", True), {}, "count"),
        (("a", 1, Point(1), 2), {}, "points[1]"),
        (("a",), {"rush": 1}, "rush"),
        (("a",), {"tip": "x"}, "extra['tip']"),
    ],
)
def test_a_wrong_argument_is_named_at_both_ends(args, kwargs, path):
    with pytest.raises(EncodingError, match="expected .*, found .*Shop.order") as sending:
        call_codec(order).encode_arguments(args, kwargs, None)
    with pytest.raises(EncodingError) as receiving:
        call_codec(order).decode_arguments(call_codec(anything).encode_arguments(args, kwargs, None), None)
    assert sending.value.path == receiving.value.path == path


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (lambda a: None, (), {}),
        (lambda a: None, (1, 2), {}),
        (lambda a: None, (1,), {"a": 1}),
        (lambda a: None, (1,), {"b": 1}),
        (lambda a, *, b: None, (1,), {}),
    ],
)
def test_a_call_that_does_not_bind_is_also_a_type_error(function, args, kwargs):
    with pytest.raises(EncodingError, match="Shop.order") as sending:
        call_codec(function).encode_arguments(args, kwargs, None)
    with pytest.raises(EncodingError) as receiving:
        call_codec(function).decode_arguments(call_codec(anything).encode_arguments(args, kwargs, None), None)
    assert isinstance(sending.value, TypeError)
    assert isinstance(receiving.value, TypeError)


def test_the_path_of_a_result_starts_at_return():
    codec = call_codec(order)
    assert codec.decode_result(codec.encode_result({"k": 1}, None), None) == {"k": 1}
    with pytest.raises(EncodingError, match="Shop.order") as caught:
        codec.encode_result({"k": "v"}, None)
    assert caught.value.path == "return['k']"


class Shop(ActorBase):
    pass


class Bank(ActorBase):
    pass


@dataclass
class ShopRef(RefBase):
    name: str
    known_as: type | None = None

    def __describe__(self, context):
        return [ValueCodec(list[str]).encode([self.name])]

    def __as_type__(self, annotation):
        if annotation is not Shop:
            raise TypeError("it is for a Shop")
        return ShopRef(self.name, annotation)


class Endpoint:
    def restore(self, description):
        return ShopRef(*ValueCodec(list[str]).decode(description[0]))


@pytest.mark.parametrize(
    ("annotation", "known_as"), [(list[Shop], Shop), (list[Bank | Shop], Shop), (Any, None)]
)
def test_refs_go_through_the_context(annotation, known_as):
    codec = ValueCodec(annotation)
    data = codec.encode([ShopRef("a"), ShopRef("b")], Endpoint())
    assert codec.decode(data, Endpoint()) == [ShopRef("a", known_as), ShopRef("b", known_as)]
    with pytest.raises(EncodingError, match="a ref cannot be carried"):
        codec.decode(data)


@pytest.mark.parametrize(
    ("annotation", "value", "context", "problem"),
    [
        (Bank, ShopRef("a"), Endpoint(), "it is for a Shop"),
        (Shop, "a", Endpoint(), "expected a ref to Shop"),
        (Shop, Shop(), Endpoint(), "actors.current"),
        (Any, Shop(), Endpoint(), "actors.current"),
        (Shop, ShopRef("a"), None, "a ref cannot be carried"),
    ],
)
def test_misused_refs_are_explained(annotation, value, context, problem):
    with pytest.raises(EncodingError, match=problem):
        ValueCodec(annotation).encode(value, context)
