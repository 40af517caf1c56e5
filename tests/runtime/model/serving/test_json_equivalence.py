"""The new JSON code does what the code of the first release does."""

import math
import os
from collections import deque
from datetime import UTC
from pathlib import Path
from typing import Any

import hypothesis.extra.numpy
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from actors import EncodingError
from actors.wire import shape_of
from runtime.model.serving import _json, _json_schema
from runtime.model.serving.json._codec import LARGE_BODY_BYTES, JsonCodec
from runtime.model.serving.json._schema import Schemas
from tests.runtime.model.serving.json_cases import (
    Access,
    Box,
    Celsius,
    Colour,
    Corner,
    Order,
    Part,
    Point,
    Span,
    annotation_named,
    annotations,
    outcome,
    requests,
    requests_with_one_fault,
    signature_for,
)

seeded = settings(
    max_examples=int(os.environ.get("EXAMPLES", 300)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@seeded
@given(requests())
def test_bodies_and_replies(case):
    annotation, body_is_item, text = case
    old = outcome(_json.JsonCodec, annotation, body_is_item, text.encode())
    assert outcome(JsonCodec, annotation, body_is_item, text.encode()) == old

    large = outcome(JsonCodec, annotation, body_is_item, text.encode().ljust(LARGE_BODY_BYTES))
    assert large == old or ("error" in large and "error" in old)


@seeded
@given(requests_with_one_fault)
def test_a_large_body_is_refused_at_the_same_field(case):
    annotation, body_is_item, text = case
    old = outcome(_json.JsonCodec, annotation, body_is_item, text.encode())
    assume("unhashable" not in old.get("error", ""))  # a second fault, which the annotation makes
    large = outcome(JsonCodec, annotation, body_is_item, text.encode().ljust(LARGE_BODY_BYTES))
    assert large.get("field") == old.get("field")


keys = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.just("1"), st.just("\ud800")),
    *(st.binary(), st.complex_numbers(), st.decimals(allow_nan=False), st.fractions(), st.uuids()),
    *(st.datetimes(timezones=st.none() | st.just(UTC)), st.dates(), st.times(), st.timedeltas()),
    st.sampled_from(
        [*Colour, *Corner, Access(3), Path("a"), Span(1), range(3), Point(1, math.inf), object()]
    ),
)
arrays = hypothesis.extra.numpy.arrays(st.sampled_from(["f2", "f8", "g", "i1", "?", "c8", "M8[ns]", "U2"]), 2)
results = st.recursive(
    keys | arrays | arrays.map(lambda array: array[0]) | st.sampled_from([Order(1), Part(n=1), bytearray(2)]),
    lambda items: st.one_of(
        *(st.lists(items, max_size=3).map(cls) for cls in (list, tuple, deque)),
        *(st.sets(keys, max_size=3), st.dictionaries(keys | st.tuples(keys), items, max_size=3)),
        *(items.map(Box), items.map(Celsius)),
    ),
    max_leaves=5,
)


@seeded
@given(results)
def test_results(value):
    def reply(codec_class):
        try:
            return codec_class("App.method", signature_for(Any), body_is_item=True).encode_result(value, None)
        except EncodingError as error:
            return error.path, error.problem

    assert reply(JsonCodec) == reply(_json.JsonCodec)


@seeded
@given(annotations)
def test_schemas(case):
    shape = shape_of(annotation_named(case[0]))
    new, old = Schemas({}), _json_schema.Schemas({})
    assert (new.of(shape), new.components) == (old.of(shape), old.components)
