"""pandas' frames, series, indexes and scalars, sent as the NumPy or Arrow arrays that they are made of.

Arrow's format for a whole frame would need pyarrow, and would change object columns and some labels.
"""

from typing import Any

import numpy as np
import pandas as pd

from actors._values.formats import Format
from actors._values.mismatches import Unsendable, malformed

# pandas warns about a frame that has more separate blocks than this.
_MAX_BLOCKS = 100


def _values_of(column: Any) -> Any:
    """The NumPy array or extension array of a series or an index."""
    return np.asarray(column) if isinstance(column.dtype, np.dtype) else column.array


def _series(values: Any, index: Any = None, name: Any = None) -> Any:
    # Without the dtype, pandas would infer strings or times from an array of objects.
    return pd.Series(values, index=index, dtype=values.dtype, name=name, copy=False)


def _with_metadata(value: Any, attrs: dict[Any, Any], allows_duplicate_labels: bool) -> Any:
    value.attrs = attrs
    value.flags.allows_duplicate_labels = allows_duplicate_labels
    return value


def _split_series(series: Any) -> tuple[Any, ...]:
    return _values_of(series), series.index, series.name, series.attrs, series.flags.allows_duplicate_labels


def _join_series(values: Any, index: Any, name: Any, *metadata: Any) -> Any:
    return _with_metadata(_series(values, index, name), *metadata)


def _split_frame(frame: Any) -> tuple[Any, ...]:
    dtypes = set(frame.dtypes)
    if len(dtypes) == 1 and isinstance(dtype := dtypes.pop(), np.dtype) and dtype.kind in "biufc":
        data = frame.to_numpy()
        by_column = not data.flags.c_contiguous  # Sending it in the order that it has is a plain copy.
        data = by_column, data.T if by_column else data
    else:
        data = [_values_of(column) for _, column in frame.items()]
    return data, frame.index, frame.columns, frame.attrs, frame.flags.allows_duplicate_labels


def _is_plain(values: Any) -> bool:
    """Whether pandas takes this column as it is. A series around each is half the time to rebuild a frame."""
    return type(values) is np.ndarray and values.dtype.kind in "biufcmM"


def _join_frame(data: Any, index: Any, columns: Any, *metadata: Any) -> Any:
    if type(data) is tuple:
        by_column, array = data
        frame = pd.DataFrame(array.T if by_column else array, copy=False)
    else:
        rows = pd.RangeIndex(len(index))
        series = {n: each if _is_plain(each) else _series(each, rows) for n, each in enumerate(data)}
        frame = pd.DataFrame(series, index=rows, copy=len(data) > _MAX_BLOCKS)
    frame.index, frame.columns = index, columns
    return _with_metadata(frame, *metadata)


def _split_index(index: Any) -> tuple[Any, ...]:
    has_frequency = isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex)
    return _values_of(index), index.name, index.freq if has_frequency else None


def _join_index(values: Any, name: Any, frequency: Any) -> Any:
    index = pd.Index(values, dtype=values.dtype, name=name, copy=False, tupleize_cols=False)
    return index if frequency is None else type(index)(index, freq=frequency)


def _join_range(start: int, stop: int, step: int, name: Any) -> Any:
    return pd.RangeIndex(start, stop, step, name=name)


def _split_multi_index(index: Any) -> tuple[Any, ...]:
    return list(index.levels), [np.asarray(each) for each in index.codes], list(index.names)


def _join_multi_index(levels: list[Any], codes: list[Any], names: list[Any]) -> Any:
    return pd.MultiIndex(levels, codes, names=names)


def _masked(cls: type) -> Format:
    return Format(cls.__name__, cls, lambda array: (array._data, array._mask), cls)


def _split_times(array: Any) -> tuple[Any, ...]:
    return array.asi8.view(f"M8[{array.unit}]"), _split_zone(array.tz)


def _join_times(utc: Any, zone: Any) -> Any:
    times = pd.array(utc, copy=False)
    return times if zone is None else times.tz_localize("UTC").tz_convert(zone)


def _split_zone(zone: Any) -> Any:
    """pandas 2 uses pytz, and reads a zone's name back as one of its zones."""
    return zone.zone if type(zone).__module__.startswith("pytz") and zone.zone else zone


def _split_strings(array: Any) -> tuple[Any, ...]:
    return array.dtype, array.to_numpy(object, na_value=None).tolist()


def _join_arrow_strings(dtype: Any, data: Any) -> Any:
    return dtype.__from_arrow__(data)


def _split_sparse(array: Any) -> tuple[Any, ...]:
    return array.dtype, array.kind, len(array), array.sp_index.to_int_index().indices, array.sp_values


def _join_sparse(dtype: Any, kind: str, length: int, positions: Any, values: Any) -> Any:
    index = pd._libs.sparse.IntIndex(length, positions)
    index = index.to_block_index() if kind == "block" else index
    return pd.arrays.SparseArray._simple_new(values, index, dtype)  # The public way differs by version.


def _join_timestamp(utc: Any, zone: Any) -> Any:
    return pd.Timestamp(utc) if zone is None else pd.Timestamp(utc, tz="UTC").tz_convert(zone)


def _split_offset(offset: Any) -> tuple[Any, ...]:
    name = type(offset).__name__
    if getattr(pd.offsets, name, None) is not type(offset):
        raise Unsendable(f"a value of type {name}")
    # A business calendar is made again from `weekmask` and `holidays`.
    options = {key: value for key, value in offset.kwds.items() if key != "calendar"}
    return name, offset.n, offset.normalize, options


def _join_offset(name: str, n: int, normalize: bool, options: dict[str, Any]) -> Any:
    cls = getattr(pd.offsets, name)
    if not issubclass(cls, pd.offsets.BaseOffset):
        raise malformed("not an offset")
    return cls(n, normalize, **options)


def _attributes(cls: Any, *names: str, join: Any = None) -> Format:
    """The format of a class that is rebuilt from some of its attributes."""
    return Format(cls.__name__, cls, lambda value: tuple(getattr(value, n) for n in names), join or cls)


def _join_string_dtype(storage: str, missing: Any) -> Any:
    return pd.StringDtype(storage) if missing is pd.NA else pd.StringDtype(storage, np.nan)


_arrays = pd.arrays
_INDEXES = (
    pd.Index,
    pd.DatetimeIndex,
    pd.TimedeltaIndex,
    pd.PeriodIndex,
    pd.CategoricalIndex,
    pd.IntervalIndex,
)
_MASKED_DTYPES = (
    *(pd.Int8Dtype, pd.Int16Dtype, pd.Int32Dtype, pd.Int64Dtype, pd.Float32Dtype, pd.Float64Dtype),
    *(pd.UInt8Dtype, pd.UInt16Dtype, pd.UInt32Dtype, pd.UInt64Dtype, pd.BooleanDtype),
)

FORMATS = (
    Format("DataFrame", pd.DataFrame, _split_frame, _join_frame),
    Format("Series", pd.Series, _split_series, _join_series),
    # Indexes
    *(Format(cls.__name__, cls, _split_index, _join_index) for cls in _INDEXES),
    Format("MultiIndex", pd.MultiIndex, _split_multi_index, _join_multi_index),
    _attributes(pd.RangeIndex, "start", "stop", "step", "name", join=_join_range),
    # Arrays
    *map(_masked, (_arrays.IntegerArray, _arrays.FloatingArray, _arrays.BooleanArray)),
    _attributes(pd.Categorical, "codes", "dtype", join=lambda c, d: pd.Categorical.from_codes(c, dtype=d)),
    _attributes(_arrays.IntervalArray, "left", "right", "closed", join=_arrays.IntervalArray.from_arrays),
    _attributes(_arrays.PeriodArray, "asi8", "dtype"),
    Format("DatetimeArray", _arrays.DatetimeArray, _split_times, _join_times),
    Format("TimedeltaArray", _arrays.TimedeltaArray, lambda array: (np.asarray(array),), pd.array),
    Format("SparseArray", _arrays.SparseArray, _split_sparse, _join_sparse),
    Format("StringArray", _arrays.StringArray, _split_strings, lambda dtype, items: pd.array(items, dtype)),
    Format(
        "ArrowStringArray",
        _arrays.ArrowStringArray,
        lambda array: (array.dtype, array.__arrow_array__()),
        _join_arrow_strings,
    ),
    Format(
        "ArrowExtensionArray",
        _arrays.ArrowExtensionArray,
        lambda array: (array.__arrow_array__(),),
        _arrays.ArrowExtensionArray,
    ),
    Format(
        "NumpyExtensionArray",
        _arrays.NumpyExtensionArray,
        lambda array: (np.asarray(array),),
        _arrays.NumpyExtensionArray,
    ),
    # Dtypes
    *map(_attributes, _MASKED_DTYPES),
    _attributes(pd.CategoricalDtype, "categories", "ordered"),
    _attributes(pd.IntervalDtype, "subtype", "closed"),
    _attributes(pd.PeriodDtype, "freq"),
    _attributes(pd.SparseDtype, "subtype", "fill_value"),
    _attributes(pd.ArrowDtype, "pyarrow_dtype"),
    _attributes(pd.StringDtype, "storage", "na_value", join=_join_string_dtype),
    Format("DatetimeTZDtype", pd.DatetimeTZDtype, lambda d: (d.unit, _split_zone(d.tz)), pd.DatetimeTZDtype),
    # Scalars
    Format("NA", type(pd.NA), lambda value: (), lambda: pd.NA),
    Format("NaT", type(pd.NaT), lambda value: (), lambda: pd.NaT),
    Format("Timestamp", pd.Timestamp, lambda value: (value.asm8, _split_zone(value.tz)), _join_timestamp),
    _attributes(pd.Timedelta, "asm8"),
    _attributes(pd.Period, "ordinal", "freq", join=lambda n, freq: pd.Period(ordinal=n, freq=freq)),
    _attributes(pd.Interval, "left", "right", "closed"),
    Format("offset", pd.offsets.BaseOffset, _split_offset, _join_offset, subclasses=True),
)
