"""Libraries' values come back equal and of the same type. Each library's own comparison is the oracle."""

import argparse
import array
import io
import ipaddress
import os
import re
import statistics
import subprocess
import sys
import threading
import time
import warnings
from collections import ChainMap, UserDict
from datetime import date, datetime
from decimal import Decimal
from types import MappingProxyType, SimpleNamespace
from typing import Annotated, Any, Generic, Literal, TypeVar

import numpy as np
import pydantic
import pytest

from actors import EncodingError
from actors._values.packing import TAG_MARKERS, Tag, pack_tree
from actors.wire import MultipartPayload, ValueCodec
from tests.libraries import needs_torch

T = TypeVar("T")


def copies_of(value):
    """The value as it arrives with no annotation, and under its own class with its large buffers apart."""
    for codec in ValueCodec(Any), ValueCodec(type(value), multipart=True):
        copy = codec.decode(codec.encode(value))
        assert type(copy) is type(value)
        yield copy


def in_a_new_process(value, expression):
    """Decode a value in a process that has imported nothing for it, and print `expression`."""
    script = "import sys, actors.wire; value = actors.wire.ValueCodec(object).decode(sys.stdin.buffer.read())"
    command = [sys.executable, "-c", f"{script}\nprint({expression})"]
    return subprocess.check_output(command, input=ValueCodec(Any).encode(value)).decode().strip()


@pytest.mark.parametrize(
    "value",
    [
        *map(ipaddress.ip_address, ("127.0.0.1", "fe80::1%eth0")),
        *map(ipaddress.ip_network, ("127.0.0.0/8", "::1/128")),
        *map(ipaddress.ip_interface, ("127.0.0.1/8", "::1/64")),
        *(re.compile("a+", re.IGNORECASE), re.compile(b"b"), re.IGNORECASE | re.DOTALL),
        *(SimpleNamespace(a=[1], b=SimpleNamespace()), argparse.Namespace(rate=0.1)),
        *(
            slice(1, None, 2),
            ...,
            array.array("d", [1.5]),
            memoryview(b"abcd"),
            memoryview(b"abcd").cast("H"),
        ),
        *(
            ChainMap({"a": 1}, {"a": 2}),
            MappingProxyType({1: 2}),
            UserDict(a=1),
            {1: 2}.keys(),
            {1: 2}.items(),
        ),
        *(time.gmtime(0), os.stat("/"), os.terminal_size((80, 24)), date(2020, 1, 1).isocalendar()),
        *(statistics.NormalDist(1, 2), np.dtype("f4"), np.dtype([("a", "i1")])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_values(value):
    assert list(copies_of(value)) == [value, value]


def test_numpys_other_arrays():
    ragged = np.array([[1], [2, 3], None, "a"], object).reshape(2, 2)
    masked = np.ma.array([1, 2], mask=[True, False], fill_value=7)
    for value in ragged, masked, np.array(["a", "bc"], "T"), np.rec.array([(1, 2.0)]):
        for copy in copies_of(value):
            assert (repr(copy), copy.dtype) == (repr(value), value.dtype)


@needs_torch
def test_tensors():
    import torch

    grid = torch.arange(12.0).reshape(3, 4)
    with warnings.catch_warnings(action="ignore"):  # Torch calls some of these experimental.
        dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
        for dtype in {each for each in dtypes if not str(each).startswith(("torch.qint", "torch.quint"))}:
            for copy in copies_of(torch.arange(32, dtype=torch.uint8).remainder(2).view(dtype)):
                assert (copy.dtype, copy.view(torch.uint8).tolist()) == (dtype, [0, 1] * 16)
        for value in [
            *(grid.T, grid[1:, ::2], grid[1, 1], grid[:0], grid[0].expand(2, 4), grid.bfloat16(), grid > 2),
            *(torch.rand(300, 300), (grid * 1j).conj(), grid.clone().requires_grad_() * 2),
            *(torch.nn.Parameter(grid), torch.nn.Parameter(grid.long(), requires_grad=False)),
            *(grid.to_sparse(), grid.to_sparse_csr(), grid.to_sparse_csc(), grid.to_sparse_bsr((1, 2))),
            torch.quantize_per_tensor(grid, 0.5, 1, torch.qint8),
            torch.quantize_per_channel(grid, torch.ones(3), torch.zeros(3).long(), 0, torch.quint8),
        ]:
            for copy in copies_of(value):
                torch.testing.assert_close(copy, value, rtol=0, atol=0)
                assert (copy.requires_grad, copy.is_leaf) == (value.requires_grad, True)
    for copy in copies_of(grid):
        assert copy.add_(1)[0, 0] == grid[0, 0] + 1
    for value in grid.shape, torch.bfloat16, torch.device("cuda:1"), grid[0].max(0):
        assert list(copies_of(value)) == [value, value]


@needs_torch
def test_a_state_dict_loads_into_a_model():
    import torch

    trained, fresh = (torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)) for _ in range(2))
    trained(torch.rand(4, 2))
    codec = ValueCodec(dict[str, torch.Tensor])
    state = codec.decode(codec.encode(trained.state_dict()))
    assert state._metadata == trained.state_dict()._metadata
    fresh.load_state_dict(state)
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)


def pandas_columns():
    import pandas as pd
    import pyarrow as pa

    days = pd.date_range("2021-10-30", periods=3, tz="Europe/Paris")
    return {
        "int": np.array([1, 2, 3], "i2"),
        "float": [0.5, np.nan, 2],
        "text": ["a", None, "c"],
        "text as objects": pd.Series(["a", "b", "c"], dtype=object),
        "mixed": [Decimal(1), (1, 2), pd.NaT],
        "times as objects": pd.Series([datetime(2020, 1, 1)] * 3, dtype=object),
        "naive": pd.to_datetime(["2020-01-01", None, "2020-01-02"]).as_unit("s"),
        "zoned": days,
        "spans": days - days[0],
        "periods": pd.period_range("2020-01", periods=3, freq="M"),
        "intervals": pd.interval_range(0, 3),
        "bins": pd.cut([1, 5, 9], 2),
        "category": pd.Categorical(["b", None, "a"], ["b", "a", "z"], ordered=True),
        "sparse": pd.arrays.SparseArray([0, 0, 4]),
        **{kind: pd.array([1, None, 0], kind) for kind in ("Int8", "UInt64", "Float32", "boolean")},
        **{kind: pd.array(["a", None, "c"], kind) for kind in ("string[python]", "string[pyarrow]")},
        "lists": pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
    }


def test_pandas_frames():
    import pandas as pd

    varied = pd.DataFrame(pandas_columns())
    labelled = varied.set_flags(allows_duplicate_labels=False)
    labelled.attrs["source"] = "test"
    for value in [
        *(
            varied,
            labelled,
            varied[:0],
            varied[[]],
            varied[::-1],
            pd.DataFrame(),
            varied[["int", "int", "text"]],
        ),
        varied.set_index(["category", "zoned"]),
        varied.set_axis([7, 7, 7]),
        varied.pivot_table("float", "text", "bins", ["sum", "mean"], observed=False),
        *(pd.DataFrame(np.eye(200)), pd.DataFrame(np.eye(200)[:100], copy=False), varied.describe()),
        pd.DataFrame(np.eye(200)).astype({0: int}),
    ]:
        for copy in copies_of(value):
            pd.testing.assert_frame_equal(copy, value, check_index_type=True, check_exact=True)
            assert copy.attrs == value.attrs
    for copy in copies_of(settable := varied.drop(columns=["sparse", "lists", "mixed"])):
        copy.iloc[0] = settable.iloc[2]
        assert copy["int"].tolist() == [3, 2, 3]


def test_pandas_series_indexes_and_scalars():
    import pandas as pd

    frame = pd.DataFrame(pandas_columns())
    for name, series in [*frame.items(), ("dtypes", frame.dtypes)]:
        for copy in copies_of(series):
            pd.testing.assert_series_equal(copy, series, check_index_type=True, check_exact=True, obj=name)
        for copy in copies_of(series.array):
            pd.testing.assert_extension_array_equal(copy, series.array)
        for copy in copies_of(index := pd.Index(series)):
            pd.testing.assert_index_equal(copy, index, exact=True)
        for scalar in series:
            assert [repr(copy) for copy in copies_of(scalar)] == [repr(scalar)] * 2
    for frequency in (
        "2h",
        "W-TUE",
        "QE",
        "B",
        pd.offsets.CDay(holidays=["2020-01-02"]),
        pd.DateOffset(months=2),
    ):
        index = pd.date_range("2020-01-01", periods=3, freq=frequency)
        assert [(list(copy), copy.freq) for copy in copies_of(index)] == [(list(index), index.freq)] * 2


def test_arrow():
    import pyarrow as pa

    words = pa.chunked_array([pa.array(each).dictionary_encode() for each in (["a"], ["b", None])])
    table = pa.table({"n": [1, None, 3], "word": words, "s": [{"a": [1]}] * 3}, metadata={"k": "v"})
    for value in [
        *(
            table,
            table[1:],
            table[:0],
            table.to_batches()[0],
            table.schema,
            table.field(0),
            pa.list_(pa.int8()),
        ),
        *(words, pa.array(range(100_000))[5:], pa.array([], pa.string()), pa.scalar(1.5), table["s"][0]),
    ]:
        assert list(copies_of(value)) == [value, value]
    assert [copy.schema.metadata for copy in copies_of(table)] == [{b"k": b"v"}] * 2


def test_polars():
    import polars as pl
    from polars.testing import assert_frame_equal, assert_series_equal

    frame = pl.DataFrame({"n": [1, None], "text": ["a", "b"], "s": [{"a": [1]}] * 2, "d": [Decimal(1)] * 2})
    frame = frame.with_columns(
        category=pl.col("text").cast(pl.Categorical),
        enum=pl.col("text").cast(pl.Enum(["b", "a"])),
        wide=pl.col("n").cast(pl.Int128),
        time=pl.col("n").cast(pl.Datetime("ms", "Asia/Tokyo")),
    )
    for value in frame, frame[:0], pl.DataFrame(), pl.DataFrame({"n": range(100_000)}):
        for copy in copies_of(value):
            assert_frame_equal(copy, value)
    for series in frame:
        for copy in copies_of(series):
            assert_series_equal(copy, series)
    for value in frame.schema, *frame.dtypes, pl.Int8:
        assert list(copies_of(value)) == [value, value]
    with pytest.raises(EncodingError, match="dtype Object.*allow_pickle"):
        ValueCodec(Any).encode(pl.Series([object()], dtype=pl.Object))


@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "coo", "dia", "dok", "lil"])
def test_sparse_arrays(layout):
    from scipy import sparse

    for family in sparse.coo_array, sparse.coo_matrix:
        for dense in np.eye(3, 4, 1, "f4"), np.zeros((2, 2), "i1"):
            for copy in copies_of(family(dense).asformat(layout)):
                np.testing.assert_array_equal(copy.toarray(), dense, strict=True)


def test_images():
    from PIL import Image

    colour = Image.fromarray(np.random.default_rng(0).integers(256, size=(200, 200, 4), dtype="u1"))
    images = [colour, colour.quantize(8), *(colour.convert(mode) for mode in ("1", "L", "RGB", "CMYK", "F"))]
    for kind in "PNG", "JPEG", "GIF", "TIFF", "WEBP", "BMP":
        colour.convert("RGB").save(file := io.BytesIO(), kind, dpi=(72, 72))
        images.append(Image.open(file))
    for image in images:
        for copy in copies_of(image):
            assert copy == image
            assert copy.convert("RGBA").resize((9, 9)) == image.convert("RGBA").resize((9, 9))
            copy.save(io.BytesIO(), "TIFF")
            copy.close()
    assert in_a_new_process(images[-1], "type(value).__name__, value.size") == "BmpImageFile (200, 200)"


def test_protobuf_messages():
    from google.protobuf import descriptor_pb2, struct_pb2, timestamp_pb2

    nested = descriptor_pb2.DescriptorProto.ReservedRange(start=3)
    for value in nested, struct_pb2.Value(string_value="a"), timestamp_pb2.Timestamp():
        assert list(copies_of(value)) == [value, value]
    assert in_a_new_process(nested, "value.start") == "3"


class Opaque:
    def __init__(self, text):
        self.text = text

    def __eq__(self, other):
        return self.text == other.text


class Fields(pydantic.BaseModel):
    url: pydantic.HttpUrl
    database: pydantic.PostgresDsn
    key: pydantic.SecretStr
    pin: pydantic.Secret[int]
    contact: pydantic.NameEmail
    email: pydantic.EmailStr
    size: pydantic.ByteSize
    address: pydantic.IPvAnyAddress
    when: pydantic.AwareDatetime
    pattern: re.Pattern


class Custom(pydantic.BaseModel):
    item: Annotated[Opaque, pydantic.PlainValidator(Opaque), pydantic.PlainSerializer(lambda item: item.text)]
    function: pydantic.ImportString = pydantic.Field(alias="callable")
    unset: int = 0


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


def test_pydantics_field_types():
    model = Fields(
        url="http://127.0.0.1/a",
        database="postgres://u:p@127.0.0.1:1,127.0.0.1:2/db",
        key="abc",
        pin=1234,
        contact="Ann <ann@example.com>",
        email="ann@example.com",
        size="1KiB",
        address="::1",
        when="2020-01-01T00:00-05:30",
        pattern="a+",
    )
    for copy in copies_of(model):
        assert copy == model
        assert [(type(value), str(value)) for _, value in copy] == [(type(v), str(v)) for _, v in model]


def test_a_model_that_only_pydantic_can_copy():
    model = Custom(item="a", callable="math.cos")
    for copy in copies_of(Page[Custom](items=[model])):
        assert (copy.items, copy.items[0].model_fields_set) == ([model], {"item", "function"})
    with pytest.raises(EncodingError, match=r"value.items\[0\]: cannot send a value of type object"):
        ValueCodec(Any).encode(Page(items=[object()]))


class Derived(pydantic.BaseModel):
    text: str
    _length: int = 0
    _lock: Any = pydantic.PrivateAttr(default_factory=threading.Lock)

    @pydantic.model_validator(mode="after")
    def measure(self):
        self._length = len(self.text)
        return self


def test_a_model_keeps_the_private_attributes_that_can_be_sent():
    for copy in copies_of(Derived(text="abc")):
        assert (copy._length, copy._lock.locked()) == (3, False)


@pydantic.dataclasses.dataclass
class Form:
    email: pydantic.EmailStr
    document: pydantic.Json
    when: pydantic.AwareDatetime


class Bare(pydantic.BaseModel):
    url: Annotated[pydantic.AnyUrl, pydantic.UrlConstraints(preserve_empty_path=True)]


class Branch(pydantic.BaseModel):
    children: list["Branch"] = []
    _parent: Any = None
    _note: Any = None


def test_private_attributes_that_form_a_cycle_are_left_out():
    root = Branch(children=[Branch() for _ in range(20)])
    for child in root.children:
        child._parent, child._note = root, Branch()
    for copy in copies_of(root):
        assert [(child._parent, child._note) for child in copy.children] == [(None, Branch())] * 20


@pytest.mark.parametrize("depth", range(97, 102))
def test_a_private_attribute_is_sent_only_if_it_can_be_read(depth):
    model = Branch()
    for _ in range(depth):
        model._note = [model._note]
    assert [copy._note for copy in copies_of(model)] == [model._note if depth <= 98 else None] * 2


def test_a_pydantic_dataclass_and_a_url_with_options():
    for value in [Form("ann@example.com", "[1]", "2020-01-01T00:00Z")] * 20, Bare(url="http://127.0.0.1"):
        assert list(copies_of(value)) == [value, value]


def test_the_zones_of_dateutil():
    from dateutil import tz

    for zone in tz.UTC, tz.tzoffset("X", 60), tz.gettz("Europe/Paris"), tz.tzlocal():
        assert [copy.tzinfo for copy in copies_of(datetime(2020, 1, 1, tzinfo=zone))] == [zone, zone]


def test_the_zones_of_pytz():
    import pytz

    paris = pytz.timezone("Europe/Paris")
    times = [paris.localize(datetime(2020, 10, 25, 2, 30), is_dst=is_dst) for is_dst in (True, False)]
    zones = pytz.utc, pytz.FixedOffset(-90), pytz.timezone("Etc/GMT+5"), paris
    for value in *times, *(datetime(2020, 1, 1, tzinfo=zone) for zone in zones):
        for copy in copies_of(value):
            assert copy == value
            assert copy.tzinfo is value.tzinfo


def test_a_pyarrow_that_would_unpickle_is_refused():
    import pyarrow as pa

    script = "import sys, pyarrow, actors.wire; pyarrow.__version__ = '14.0.0'\n"
    script += "actors.wire.ValueCodec(object).decode(sys.stdin.buffer.read())"
    data = ValueCodec(Any).encode(pa.array([1]))
    result = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True, check=False)
    assert b"install 14.0.1 or later" in result.stderr


def test_generic_models():
    for argument in (
        int,
        list[int | None],
        Literal["a"],
        Page[date],
        tuple[int, ...],
        Annotated[int, "a"],
        Any,
    ):
        model = Page[argument](items=[])
        assert list(copies_of(model)) == [model, model]
    codec = ValueCodec(Page[int])
    assert codec.decode(codec.encode(Page(items=[1]))).items == [1]
    with pytest.raises(EncodingError, match=r"expected Page\[int\], found Page\[str\]"):
        codec.encode(Page[str](items=[]))


def test_a_receiver_makes_a_generic_class_that_it_has_never_seen():
    script = "import sys, pydantic.root_model, actors.wire; read = actors.wire.ValueCodec(object).decode"
    command = [sys.executable, "-c", f"{script}; print(repr(read(sys.stdin.buffer.read())))"]
    model = pydantic.RootModel[dict[str, date | None]]({"a": None})
    assert subprocess.check_output(command, input=ValueCodec(Any).encode(model)).decode() == f"{model!r}\n"


def test_large_buffers_travel_beside_the_message():
    import pandas as pd
    import pyarrow as pa
    from scipy import sparse

    numbers = np.arange(100_000.0)
    for value in pd.DataFrame({"a": numbers}), pa.table({"a": numbers}), sparse.csr_array(numbers[None]):
        payload = ValueCodec(Any, multipart=True).encode(value)
        assert type(payload) is MultipartPayload
        assert len(payload) < 1000


def test_a_receiver_imports_only_the_library_that_a_value_needs():
    libraries = "{'numpy', 'pandas', 'pyarrow', 'torch', 'PIL', 'pydantic', 'cloudpickle'} & set(sys.modules)"
    assert in_a_new_process([SimpleNamespace(), ipaddress.ip_address("::1")], libraries) == "set()"


@pytest.mark.parametrize("name", ["this.x", "formats.Format", "standard.system", "", "..codec.x"])
def test_a_message_cannot_choose_what_is_imported(name):
    with pytest.raises(EncodingError, match="not a known format"):
        ValueCodec(Any).decode(pack_tree([TAG_MARKERS[Tag.LIBRARY], name]))
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, np.int64(1)),
        (float, np.float32(1)),
        (float, np.uint8(1)),
        (bool, np.True_),
        (Literal[1], np.int8(1)),
    ],
)
def test_a_numpy_scalar_passes_for_its_built_in(annotation, value):
    codec = ValueCodec(dict[str, annotation | None])
    assert repr(codec.decode(codec.encode({"a": value}))) == repr({"a": value})


def test_a_wrong_class_is_told_apart_from_its_namesake():
    import pandas as pd
    import polars as pl

    for annotation, value, message in [
        (int, np.True_, "expected int, found numpy.bool"),
        (int, np.float32(1), "expected int, found numpy.float32"),
        (int, np.timedelta64(1, "s"), "expected int, found timedelta64"),
        (pd.DataFrame, pl.DataFrame(), "found polars.*DataFrame, not the one in pandas"),
        (Opaque, type("Opaque", (), {})(), "another Opaque, since the class has been defined twice"),
    ]:
        with pytest.raises(EncodingError, match=message):
            ValueCodec(annotation).encode(value)
