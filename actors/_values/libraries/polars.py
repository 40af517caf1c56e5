"""Polars' frames and series, in Arrow's IPC format, which Polars reads and writes without pyarrow."""

import io
from typing import Any

import polars as pl

from actors._values.formats import Format
from actors._values.mismatches import Unsendable


def _split_frame(frame: Any) -> tuple[memoryview]:
    if pl.Object in frame.dtypes:  # The format would hold the objects' addresses.
        raise Unsendable("a Polars column of dtype Object")
    frame.write_ipc_stream(file := io.BytesIO(), compat_level=pl.CompatLevel.newest())
    return (memoryview(file.getvalue()),)


def _join_frame(data: memoryview) -> Any:
    is_whole = type(data.obj) is bytes and len(data.obj) == len(data)
    return pl.read_ipc_stream(data.obj if is_whole else bytes(data))


def _split_dtype(dtype: Any) -> tuple[memoryview]:
    return _split_frame(pl.Series(dtype=dtype).to_frame())


def _join_dtype(data: memoryview) -> Any:
    return _join_frame(data).dtypes[0]


FORMATS = (
    Format("DataType", pl.DataType, _split_dtype, _join_dtype, subclasses=True),
    Format("DataTypeClass", type(pl.Int8), _split_dtype, lambda data: _join_dtype(data).base_type()),
    Format("DataFrame", pl.DataFrame, _split_frame, _join_frame),
    Format("Series", pl.Series, lambda v: _split_frame(v.to_frame()), lambda d: _join_frame(d).to_series()),
    Format("Schema", pl.Schema, lambda v: _split_frame(v.to_frame()), lambda data: _join_frame(data).schema),
)
