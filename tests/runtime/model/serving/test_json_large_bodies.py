"""A large body is refused at its first wrong type, and is otherwise read as a small one is."""

import subprocess
import sys
import tracemalloc
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, assume, given, settings

from actors import EncodingError, register_type
from runtime.model.serving.json._codec import LARGE_BODY_BYTES, JsonCodec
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
        ("np.ndarray", b'{"item":[[1,"a"],', "item[0][1]", "found a JSON str"),
    ],
)
def test_what_follows_a_wrong_type_is_not_parsed(annotation, start, path, problem):
    codec, body = codec_for(annotation_named(annotation)), start + MANY_ARRAYS + b"malformed"
    tracemalloc.start()
    try:
        with pytest.raises(EncodingError, match=problem) as caught:
            codec.decode_arguments(body, None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert caught.value.path == path
    assert peak < 3 * len(body)  # The parsed arrays would take twenty times the size of the body.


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
