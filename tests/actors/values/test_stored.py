"""A stored value as other versions of a program read and write it."""

import enum
import threading
from dataclasses import dataclass, field, replace
from typing import TypedDict

import pydantic
import pytest

import actors
from actors.wire import Document, StoredCodec, ValueCodec


@dataclass
class Line:
    text: str


class Owner(TypedDict):
    name: str


class Kind(enum.Enum):
    OPEN = 1


@dataclass
class Chat:
    lines: list[Line] = field(default_factory=list)
    pinned: Line | None = None
    by_number: dict[int, Line] = field(default_factory=dict)
    owner: Owner | None = None
    kind: Kind = Kind.OPEN


@dataclass
class NewLine:
    text: str
    score: float = 0.0


class NewOwner(TypedDict, total=False):
    name: str
    email: str


class NewKind(enum.Enum):
    OPEN = 1
    CLOSED = 2


@dataclass
class NewChat:
    lines: list[NewLine] = field(default_factory=list)
    pinned: NewLine | None = None
    by_number: dict[int, NewLine] = field(default_factory=dict)
    owner: NewOwner | None = None
    kind: NewKind = NewKind.OPEN
    topic: tuple[str, ...] = ()


def codec(annotation):
    return StoredCodec(annotation, "Room", "state", None)


def after(change, new, old=Chat):
    """What the new version reads once the old one has made a change."""
    document = Document(codec(old), codec(type(new)).encode(new))
    assert document.take_change() is None
    change(document)
    return Document(codec(type(new)), document.take_change()).value


@pytest.mark.parametrize("count", [3, 40], ids=["rows", "columns"])
def test_unknown_fields_stay_with_their_object_at_any_depth(count):
    def make():
        lines = [NewLine(str(number), number + 0.5) for number in range(count)]
        owner = {"name": "a", "email": "a@example.com"}
        return NewChat(lines, NewLine("p", 7.0), {1: NewLine("n", 8.0)}, owner, topic=("t",))

    def change(chat, line):
        chat.lines.reverse()
        chat.lines[1:2] = [line("fresh"), chat.pinned]
        chat.pinned = None
        chat.owner["name"] = "b"
        chat.by_number[2] = chat.by_number.pop(1)

    change(expected := make(), NewLine)
    assert after(lambda document: change(document.value, Line), make()) == expected


def test_unknown_fields_pass_to_an_object_that_takes_the_place_of_theirs():
    def change(document):
        document.value = replace(document.value, pinned=Line("second"), lines=[Line("b")])
        assert document.take_change()
        document.value.pinned.text = "third"

    new = NewChat([NewLine("a", 1.0)], NewLine("first", 2.0), topic=("t",))
    assert after(change, new) == NewChat([NewLine("b", 1.0)], NewLine("third", 2.0), topic=("t",))


class Cart(pydantic.BaseModel):
    count: int = 0


class NewCart(pydantic.BaseModel):
    count: int = 0
    coupon: str = ""


def test_a_pydantic_model_keeps_unknown_fields_too():
    kept = after(lambda document: setattr(document.value, "count", 2), NewCart(coupon="c"), Cart)
    assert (kept.count, kept.coupon) == (2, "c")


@dataclass
class Stricter:
    lines: list[int]
    needed: int


@pytest.mark.parametrize(
    ("annotation", "value", "path"),
    [
        (Stricter, Chat([Line("a")]), r"state.lines\[0\]"),
        (Stricter, Chat(), "state.needed"),
        (Chat, NewChat(kind=NewKind.CLOSED), "state.kind"),
    ],
)
def test_a_value_that_cannot_be_read_names_the_field(annotation, value, path):
    with pytest.raises(actors.EncodingError, match=path):
        Document(codec(annotation), codec(type(value)).encode(value))


@pytest.mark.parametrize(
    "data", [b"", b"\xc1", b"\x93\xc7\x00\x0b\x01\x02", b"\x91\xc7\x00\x0b", b"\xc7\x00\x2a\x01"]
)
def test_damaged_bytes_are_an_encoding_error(data):
    with pytest.raises(actors.EncodingError):
        Document(codec(Chat), data)


def test_nothing_is_pickled_or_unpickled():
    actors.allow_pickle()
    with pytest.raises(actors.EncodingError, match="register_type"):
        codec(object).encode([threading.Thread])
    with pytest.raises(actors.EncodingError, match="register_type"):
        Document(codec(object), ValueCodec(object).encode([threading.Thread]))
    assert Document(codec(bytes), codec(bytes).encode(b"\xc7\x00\x2a")).value == b"\xc7\x00\x2a"
