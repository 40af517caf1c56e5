"""SciPy's sparse arrays and matrices, sent as the NumPy arrays that `scipy.sparse.save_npz` would store."""

from functools import partial
from typing import Any

from scipy import sparse

from actors._values.formats import Format

_COMPRESSED = ("csr", "csc", "bsr")


def _split(value: Any) -> tuple[Any, ...]:
    if value.format in _COMPRESSED:
        return value.shape, value.data, value.indices, value.indptr
    if value.format == "dia":
        return value.shape, value.data, value.offsets
    entries = value.tocoo()
    return value.shape, entries.data, entries.coords


def _join(layout: str, family: str, shape: tuple[int, ...], *arrays: Any) -> Any:
    stored = layout if layout in (*_COMPRESSED, "dia") else "coo"
    return getattr(sparse, f"{stored}_{family}")(arrays, shape=shape).asformat(layout)


def _format(layout: str, family: str) -> Format:
    name = f"{layout}_{family}"
    return Format(name, getattr(sparse, name), _split, partial(_join, layout, family))


FORMATS = tuple(
    _format(layout, family)
    for layout in (*_COMPRESSED, "coo", "dia", "dok", "lil")
    for family in ("array", "matrix")
)
