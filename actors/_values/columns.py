"""A long list of records of one class is sent as a list for each field, which is ten times as fast.

This is what writing and reading such columns have in common.
"""

from typing import Any

from actors._values.mismatches import Mismatch
from actors._values.shapes import Field, TypeShape, shape_of_class
from actors._values.walk import Hook

MIN_COLUMN_LENGTH = 16


def shape_of_rows(item_shape: TypeShape, cls: type) -> TypeShape | None:
    """The shape that checks items of class `cls` in a list of `item_shape`, if columns can do that."""
    if item_shape.kind not in ("any", "instance", "record") or not item_shape.admits(cls):
        return None
    shape = item_shape if cls is item_shape.cls else shape_of_class(cls)
    return shape if shape.kind == "record" and not shape.validates_itself and shape.fields else None


def column_shape(field: Field) -> TypeShape:
    return TypeShape("collection", list, (field.shape,))


def convert_column(hook: Hook, name: str, column: Any) -> Any:
    try:
        return hook(column)
    except Mismatch as mismatch:
        row, bracket, rest = mismatch.path.partition("]")
        mismatch.path = f"{row}{bracket}.{name}{rest}"
        raise
