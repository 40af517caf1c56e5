import inspect
from collections import OrderedDict, deque
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from actors._base.causes import Cause
from actors._base.errors import EncodingError, RemoteError
from actors._values.codec import SignatureCodec, ValueCodec
from actors._values.remote_errors import decode_error, encode_error

quick = settings(
    max_examples=80, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@dataclass(frozen=True)
class Reading:
    when: datetime
    values: tuple[float, ...]
    source: UUID | int | None = None


def method(a: int, b: list[Reading] | None = None, **rest: Any) -> int: ...


ANY = ValueCodec(Any)
METHOD = SignatureCodec("Thing.method", inspect.signature(method))
ANNOTATIONS = [
    int,
    Reading,
    list[Cause],
    dict[tuple[int, str], set[bytes]],
    list[int] | dict[str, bool] | None,
]

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.floats(allow_nan=False),
    st.complex_numbers(allow_nan=False),
    st.text(st.sampled_from("a\0é\ud800\udc00😀")),
    st.binary(),
    st.datetimes(),
    st.dates(),
    st.times(),
    st.timedeltas(),
    st.uuids(),
    st.decimals(allow_nan=False),
)
keys = scalars | st.tuples(scalars, scalars)
values = st.recursive(
    keys | st.sets(keys, max_size=1) | st.frozensets(keys, max_size=1),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.lists(inner).map(deque),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(OrderedDict),
    ),
    max_leaves=8,
)

SAMPLES = [
    ANY.encode([Reading(datetime.min, (1.0,), UUID(int=1)), {1: Decimal(1)}, deque([2**70]), [0.5] * 16]),
    ANY.encode([np.ones((2, 1), "i2"), np.float32(1), {(1, "a")}]),
    METHOD.encode_arguments((1, [Reading(datetime.max, ())]), {"c": 1j}, None),
    encode_error(FileNotFoundError(2, "gone", "name"), None),
]


@st.composite
def mutated(draw):
    data = bytearray(draw(st.sampled_from(SAMPLES)))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


@quick
@given(values)
def test_built_in_values_need_no_annotation(value):
    decoded = ANY.decode(ANY.encode(value))
    assert (decoded, repr(decoded)) == (value, repr(value))


@quick
@given(st.data(), st.sampled_from(ANNOTATIONS))
def test_an_annotation_does_not_change_the_bytes(data, annotation):
    value = data.draw(st.from_type(annotation))
    codec = ValueCodec(annotation)
    encoded = codec.encode(value)
    assert encoded == ANY.encode(value)
    assert type(codec.decode(encoded)) is type(value)
    # By its text as well, because NaN equals nothing.
    assert codec.decode(encoded) == value or repr(codec.decode(encoded)) == repr(value)


def is_refused(action, *args):
    try:
        action(*args)
    except EncodingError:
        return True
    return False


@quick
@given(values, st.sampled_from(ANNOTATIONS))
def test_both_ends_refuse_the_same_values(value, annotation):
    codec = ValueCodec(annotation)
    assert is_refused(codec.encode, value) == is_refused(codec.decode, ANY.encode(value))


@settings(quick, max_examples=600)
@given(st.binary() | mutated())
def test_bad_bytes_give_only_encoding_errors(data):
    for annotation in (Any, *ANNOTATIONS):
        is_refused(ValueCodec(annotation).decode, data)
    is_refused(METHOD.decode_arguments, data, None)
    assert isinstance(decode_error(data, None), RemoteError)
