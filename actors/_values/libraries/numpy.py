"""NumPy's values other than plain arrays and scalars, which are in `arrays.py`."""

from typing import Any

import numpy as np

from actors._values.formats import Format
from actors._values.mismatches import Unsendable

_STRINGS = "T"


def _split_dtype(dtype: Any) -> tuple[Any]:
    description = _STRINGS if dtype.char == _STRINGS else dtype.str if dtype.names is None else dtype.descr
    if _join_dtype(description) != dtype:
        raise Unsendable(f"the dtype {dtype}")
    return (description,)


def _join_dtype(description: Any) -> Any:
    return np.lib.format.descr_to_dtype(description)


def _split_objects(array: Any) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.ravel().tolist()


def _join_objects(dtype: Any, shape: tuple[int, ...], items: list[Any]) -> Any:
    # `np.array` would make another dimension of items that are lists.
    return (np.fromiter(items, dtype) if dtype.kind == "O" else np.array(items, dtype)).reshape(shape)


def _split_masked(array: Any) -> tuple[Any, ...]:
    return array.data, array.mask, array.fill_value, array.hardmask


def _join_masked(data: Any, mask: Any, fill_value: Any, hard_mask: bool) -> Any:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=hard_mask)


FORMATS = (
    Format("dtype", np.dtype, _split_dtype, _join_dtype, subclasses=True),
    Format("objects", np.ndarray, _split_objects, _join_objects),
    Format("MaskedArray", np.ma.MaskedArray, _split_masked, _join_masked),
    Format("matrix", np.matrix, lambda value: (np.asarray(value),), lambda array: array.view(np.matrix)),
    Format("memmap", np.memmap, lambda value: (np.asarray(value),), lambda array: array.view(np.memmap)),
    Format("recarray", np.recarray, lambda v: (np.asarray(v),), lambda array: array.view(np.recarray)),
)
