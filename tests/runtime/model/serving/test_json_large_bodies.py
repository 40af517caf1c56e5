"""A large body is refused at its first wrong type, and is otherwise read as a small one is."""

import inspect
import json
import subprocess
import sys
import tracemalloc
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic
import pytest
from hypothesis import HealthCheck, assume, given, settings

from actors import EncodingError, register_type
from runtime.model.serving.json._codec import LARGE_BODY_BYTES, JsonCodec
from runtime.model.serving.json._models import quick_validator
from tests.runtime.model.serving.json_cases import (
    annotation_named,
    outcome,
    requests,
    requests_with_one_fault,
    signature_for,
)

quick = settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
MANY_ARRAYS = b"[]," * 1_000_000


class Text(pydantic.BaseModel):
    type: Literal["text"]
    text: str


class Image(pydantic.BaseModel):
    type: Literal["image"]
    size: tuple[int, int]


class Message(pydantic.BaseModel, extra="forbid"):
    content: str | list[Annotated[Text | Image, pydantic.Field(discriminator="type")]]
    reply: "Message | None" = None


def first_item(value):
    return value[0] if isinstance(value, list) else value


class Chat(pydantic.BaseModel, populate_by_name=True, str_strip_whitespace=True):
    messages: list[Message] = []
    max_tokens: int = pydantic.Field(1, alias="maxTokens")
    seed: Annotated[int, pydantic.BeforeValidator(first_item)] = 0
    tokens: list[int] = []
    lenient: list[pydantic.OnErrorOmit[int]] = []
    user: str = pydantic.Field("", validation_alias=pydantic.AliasPath("about", 0))
    more: dict[str, Any] = {"type": "list"}


def codec_for(annotation):
    return JsonCodec("App.method", signature_for(annotation), body_is_item=False)


@pytest.mark.parametrize(
    ("annotation", "start", "path", "problem"),
    [
        ("int", b'{"item":[', "item", "expected int, found a JSON array"),
        ("int", b'\xef\xbb\xbf{"item":[', "item", "expected int"),
        ("int", b"[", "", "found a JSON array"),
        ("Any", b'{"count":[', "count", "expected int"),
        ("Any", b'{"other":[', "other", "unknown field"),
        ("Colour | None", b'{"item":[', "item", "expected Colour"),
        ("Cat | Dog", b'{"item":[', "item", "expected Cat"),
        ("list[float]", b'{"item":[1,2,', "item[2]", "expected float"),
        ("list[Point]", b'{"item":[{"x":1},{"x":"a"},', "item[1].x", "expected int, found a JSON str"),
        ("list[Point]", b'{"item":[{},', "item[0].x", "missing field"),
        ("list[Cat]", b'{"item":[{"z":1},', "item[0]['z']", "unknown field"),
        (
            "dict[str, dict[str, Dog]]",
            b'{"item":{"a":{},"b":{"c":{"lives":[',
            "item['b']['c']['lives'][0]",
            "int",
        ),
        ("tuple[int, Span]", b'{"item":[1,[2,[', "item[1].end", "expected int"),
        ("Cat | Dog", b'{"item":{"lives":[', "item['lives'][0]", "found a JSON array"),
        ("Point | Cat", b'{"item":{"x":[', "item.x", "expected int"),
        ("Point | dict[str, str]", b'{"item":{"z":[', "item['z']", "found a JSON array"),
        ("list[int] | list[str]", b'{"item":[', "item[0]", "expected int . str"),
        (Chat, b'{"item":[', "item", "expected Chat"),
        (Chat, b'{"item":{"maxTokens":[', "item.maxTokens", "found a JSON array"),
        (Chat, b'{"item":{"messages":[', "item.messages[0]", "expected Message"),
        (Chat, b'{"item":{"messages":[{"content":[', "item.messages[0].content[0]", "found a JSON array"),
        (Chat | None, b'{"item":{"messages":[{"x":[', "item.messages[0].x", "unknown field"),
        ("np.ndarray", b'{"item":[[1,"a"],', "item[0][1]", "found a JSON str"),
    ],
)
def test_what_follows_a_wrong_type_is_not_parsed(annotation, start, path, problem):
    annotation = annotation_named(annotation) if isinstance(annotation, str) else annotation
    codec, body = codec_for(annotation), start + MANY_ARRAYS + b"malformed"
    tracemalloc.start()
    try:
        with pytest.raises(EncodingError, match=problem) as caught:
            codec.decode_arguments(body, None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert caught.value.path == path
    assert peak < 3 * len(body)  # The parsed arrays would take twenty times the size of the body.


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"maxTokens": "3", "max_tokens": [[]], "unknown": [[]]},
        {"max_tokens": 3.0, "seed": [7, []], "lenient": [1, [], "2"], "about": [" me "], "more": {"a": [[]]}},
        {
            "messages": [
                {"content": " a ", "reply": {"content": [{"type": "image", "size": [1, "2"], "text": []}]}}
            ]
        },
    ],
)
def test_a_large_body_is_read_as_pydantic_itself_reads_it(fields):
    fields = fields | {"tokens": [1] * (LARGE_BODY_BYTES // 3)}
    [chat], _ = codec_for(Chat).decode_arguments(json.dumps({"item": fields}).encode(), None)
    assert chat == Chat.model_validate_json(json.dumps(fields))


def test_pydantic_stops_at_the_first_wrong_item():
    body = json.dumps({"item": {"tokens": [1] + ["a"] * 100_000}}).encode()
    with pytest.raises(EncodingError) as caught:
        codec_for(Chat).decode_arguments(body, None)
    assert caught.value.path == "item.tokens[1]"
    with pytest.raises(pydantic.ValidationError) as all_errors:
        quick_validator(Chat)(json.dumps({"tokens": ["a"] * 3}))
    assert all_errors.value.error_count() == 1


def test_keyword_arguments_are_checked_early_too():
    def method(name: str, **sizes: int): ...

    codec = JsonCodec("App.method", inspect.signature(method), body_is_item=False)
    with pytest.raises(EncodingError, match="found a JSON array") as caught:
        codec.decode_arguments(b'{"name":"a","width":[' + MANY_ARRAYS + b"malformed", None)
    assert caught.value.path == "width"


@quick
@given(requests())
def test_size_does_not_change_what_is_accepted(case):
    annotation, body_is_item, text = case
    small = outcome(annotation, body_is_item, text.encode())
    large = outcome(annotation, body_is_item, text.encode().ljust(LARGE_BODY_BYTES))
    assert large == small or ("field" in large and "field" in small)


@quick
@given(requests_with_one_fault)
def test_size_does_not_change_the_field_of_a_single_fault(case):
    annotation, body_is_item, text = case
    assume("set[" not in annotation.lower())  # An unhashable item would be a second fault.
    small = outcome(annotation, body_is_item, text.encode())
    assert outcome(annotation, body_is_item, text.encode().ljust(LARGE_BODY_BYTES)) == small


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_large_body_may_have_any_json_encoding(encoding):
    text = "é\ud800" * LARGE_BODY_BYTES
    body = f'{{"item": "{text}"}}'.encode(encoding, "surrogatepass")
    assert codec_for(str).decode_arguments(body, None) == ([text], {})


@pytest.mark.parametrize("name", ["x" * 10**6, "z` - at `$." + "x" * 10**6], ids=["plain", "like a path"])
def test_an_error_does_not_echo_a_huge_field_name(name):
    with pytest.raises(EncodingError) as caught:
        codec_for(int).decode_arguments(f'{{"{name}": 1}}'.encode().ljust(LARGE_BODY_BYTES), None)
    assert len(str(caught.value)) < 300


def test_a_type_that_is_registered_late_gets_its_new_form():
    @dataclass
    class Size:
        metres: int

    codec, body = codec_for(Size), b'{"item": 3}'.ljust(LARGE_BODY_BYTES)
    with pytest.raises(EncodingError, match="expected Size"):
        codec.decode_arguments(body, None)
    register_type(Size, lambda size: size.metres, Size)
    assert codec.decode_arguments(body, None) == ([Size(3)], {})


def test_the_codec_does_not_import_msgspec_until_it_needs_it():
    program = f"import sys, {JsonCodec.__module__}; print('msgspec' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
