"""Arrow's tables, arrays and types, in its IPC stream format. A received value reads its buffer in place."""

import io
import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from actors._values.formats import Format

# Earlier versions unpickle what a stream's metadata holds (CVE-2023-47248).
if tuple(map(int, re.findall(r"\d+", pa.__version__)[:3])) < (14, 0, 1):
    raise ImportError(f"pyarrow {pa.__version__} is not safe to read with; install 14.0.1 or later")


def _write(schema: Any, *tables: Any) -> tuple[memoryview]:
    with pa.ipc.new_stream(file := io.BytesIO(), schema) as writer:
        for table in tables:
            writer.write(table)
    return (memoryview(file.getvalue()),)


def _read_table(data: memoryview) -> Any:
    table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    table.validate()
    return table


def _read_batch(data: memoryview) -> Any:
    batch = pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch()
    batch.validate()
    return batch


def _split_rows(rows: Any) -> tuple[memoryview]:
    return _write(rows.schema, rows)


def _split_array(array: Any) -> tuple[memoryview]:
    return _split_rows(pa.record_batch([array], [""]))


def _identify(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, pa.Table | pa.RecordBatch):
        columns = [_identify(column) for column in value.columns]
        return None if None in columns else (value.schema, value.num_rows, columns)
    if isinstance(value, pa.ChunkedArray):
        chunks = [_identify(chunk) for chunk in value.chunks]
        return None if None in chunks else (value.type, chunks)
    # The buffers of a nested array do not say where its children start, and omit their dictionaries.
    if not isinstance(value, pa.Array) or value.type.num_fields or isinstance(value, pa.ExtensionArray):
        return None
    if isinstance(value, pa.DictionaryArray):
        parts = _identify(value.indices), _identify(value.dictionary)
        return None if None in parts else (value.type, *parts)
    buffers = [None if buffer is None else memoryview(buffer).cast("B") for buffer in value.buffers()]
    return value.type, value.offset, len(value), buffers


def _format(cls: type, split: Callable[[Any], Any], join: Callable[[memoryview], Any]) -> Format:
    return Format(cls.__name__, cls, split, join, subclasses=True, identify=_identify)


FORMATS = (
    _format(pa.Table, _split_rows, _read_table),
    _format(pa.RecordBatch, _split_rows, _read_batch),
    _format(pa.ChunkedArray, lambda v: _split_rows(pa.table([v], [""])), lambda data: _read_table(data)[0]),
    _format(pa.Array, _split_array, lambda data: _read_batch(data)[0]),
    _format(pa.Scalar, lambda value: _split_array(pa.repeat(value, 1)), lambda data: _read_batch(data)[0][0]),
    _format(pa.Schema, _write, lambda data: _read_table(data).schema),
    _format(pa.Field, lambda field: _write(pa.schema([field])), lambda data: _read_table(data).field(0)),
    _format(pa.DataType, lambda v: _write(pa.schema([("", v)])), lambda data: _read_table(data)[0].type),
)
