"""`allow_pickle`, registrations that cover subclasses, and long lists of records."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field, make_dataclass
from typing import Any, NamedTuple

import attrs
import numpy as np
import pytest

import actors
from actors import EncodingError
from actors.wire import ValueCodec, registrations

ANY = ValueCodec(Any, multipart=True)
loaded = []


class Shape:
    def __init__(self, size):
        self.size = size


class Circle(Shape):
    pass


class Square(Shape):
    pass


class Noisy:
    def __reduce__(self):
        return note_loading, ()


def note_loading():
    loaded.append(True)


def copy_of(value):
    return ANY.decode(ANY.encode(value))


def test_a_registration_does_not_cover_another_class_of_the_same_name():
    first, second = (type("Made", (Shape,), {}) for _ in range(2))
    actors.register_type(first, lambda shape: shape.size, first)
    assert type(copy_of(first(1))) is first
    with pytest.raises(EncodingError, match="cannot send"):
        copy_of(second(1))


def test_a_registration_covers_subclasses_only_if_asked_and_the_nearest_wins():
    def to_wire(shape):
        return type(shape).__name__, shape.size

    actors.register_type(Shape, to_wire, lambda wire: globals()[wire[0]](wire[1]))
    with pytest.raises(EncodingError, match="cannot send a value of type Circle"):
        copy_of(Circle(1))
    actors.register_type(Shape, to_wire, lambda wire: globals()[wire[0]](wire[1]), subclasses=True)
    actors.register_type(Square, lambda square: square.size * 10, Square)
    copies = copy_of([Shape(1), Circle(2), Square(3)])
    assert [(type(each), each.size) for each in copies] == [(Shape, 1), (Circle, 2), (Square, 30)]


def test_allow_pickle_covers_the_named_classes_and_their_subclasses():
    actors.allow_pickle(Shape)
    circle = copy_of({"a": Circle(np.arange(100_000))})["a"]
    circle.size += 1
    assert (type(circle), circle.size[-1]) == (Circle, 100_000)
    with pytest.raises(EncodingError, match="cannot send a value of type Noisy.*actors.allow_pickle"):
        copy_of(Noisy())
    with pytest.raises(EncodingError, match="expected Square, found Circle"):
        ValueCodec(Square).decode(ANY.encode(Circle(1)))
    with pytest.raises(TypeError, match="takes classes"):
        actors.allow_pickle(Circle(1))


def test_with_no_argument_only_what_has_no_other_form_is_pickled():
    plain = [(1, 2), Row(1), np.ones(2)]
    before = ANY.encode(plain)
    actors.allow_pickle()
    assert ANY.encode(plain) == before
    counts, double = copy_of([defaultdict(lambda: 5), lambda number: 2 * number])
    assert double(counts["a"]) == 10
    with pytest.raises(EncodingError, match=r"value\[0\]: cannot pickle a value of type lock"):
        copy_of([threading.Lock()])


def test_a_process_that_has_not_allowed_pickles_loads_none():
    actors.allow_pickle(Noisy)
    data = ANY.encode(Noisy())
    registrations.pickled.clear()
    with pytest.raises(EncodingError, match="has not allowed.*actors.allow_pickle"):
        ANY.decode(data)
    assert loaded == []


class Pair(NamedTuple):
    left: int
    right: float = 0.5


@attrs.frozen(kw_only=True)
class Label:
    text: str = attrs.field(default="", converter=lambda text: f"<{text}>")


@dataclass(frozen=True)
class Row:
    id: int
    pair: Pair = Pair(1)  # noqa: RUF009
    label: Label | None = None
    tags: list[Any] = field(default_factory=list)

    def __post_init__(self):
        object.__setattr__(self, "derived", [self.id])


@pytest.mark.parametrize("written", [Any, list[Row], list[Row | None]])
@pytest.mark.parametrize("read", [Any, list[Row], list[Row | None]])
def test_a_long_list_of_records(written, read):
    rows = [Row(n, Pair(n), Label(text="a"), [Label()] * n) for n in range(20)]
    copies = ValueCodec(read).decode(ValueCodec(written).encode(rows))
    assert repr(copies) == repr(rows)
    assert copies[7].derived == [7]


def test_a_long_list_of_records_is_checked_at_both_ends():
    with pytest.raises(EncodingError, match=r"value\[20\].pair.left: expected int, found str"):
        ANY.encode([Row(1)] * 20 + [Row(1, Pair("a"))])
    with pytest.raises(EncodingError, match=r"value\[0\]: expected Pair, found Row"):
        ValueCodec(list[Pair]).decode(ANY.encode([Row(1)] * 20))


def test_a_long_list_of_records_survives_a_change_of_class():
    data = ANY.encode([make_dataclass("Item", [("kept", int), ("removed", int)])(1, 2)] * 20)
    grown = make_dataclass("Item", [("kept", int), ("added", int, 3)])
    assert ValueCodec(list[grown]).decode(data) == [grown(1, 3)] * 20
    with pytest.raises(EncodingError, match=r"value\[0\].added: Item lacks this field"):
        ValueCodec(list[make_dataclass("Item", [("added", int)])]).decode(data)
    with pytest.raises(EncodingError, match=r"value\[0\].kept: expected str, found int"):
        ValueCodec(list[make_dataclass("Item", [("kept", str)])]).decode(data)
