"""NumPy arrays and scalars. NumPy is imported only once one has been seen."""

import math
import sys
from typing import Any

from actors._values.buffers import allocate, writable
from actors._values.mismatches import Unsendable, WrongType, malformed
from actors._values.payloads import LARGE_BUFFER_BYTES
from actors._values.shapes import TypeShape
from actors._values.shared import write_view


def is_array_scalar(cls: type) -> bool:
    return cls.__module__ == "numpy" and issubclass(cls, sys.modules["numpy"].generic)


def check_dtype(shape: TypeShape, array: Any) -> None:
    if not _admits(shape.arguments[0], array.dtype.type):
        raise WrongType(shape, f"an array of {array.dtype}")


def _admits(shape: TypeShape, scalar_type: type) -> bool:
    if shape.kind == "alias":
        return _admits(shape.target, scalar_type)
    if shape.kind == "union":
        return any(_admits(member, scalar_type) for member in shape.arguments)
    return issubclass(scalar_type, shape.cls)


def split_array(value: Any) -> tuple[Any, list[int], Any]:
    """Split an array into its dtype's description, its dimensions, and its bytes in C order."""
    import numpy.lib.format

    array = numpy.asarray(value)
    dtype = array.dtype
    description: Any = dtype.str if dtype.names is None else dtype.descr
    if dtype.hasobject or numpy.lib.format.descr_to_dtype(description) != dtype:
        raise Unsendable(f"an array of dtype {dtype}")
    if array.nbytes < LARGE_BUFFER_BYTES:
        data = array.tobytes()
    elif array.flags.c_contiguous:
        data = write_view(array.reshape(-1).view(numpy.uint8).data)
    elif dtype.names is not None:
        data = write_view(memoryview(array.tobytes()))  # Assigning would leave the padding unwritten.
    else:
        snapshot = allocate(array.nbytes, is_snapshot=True)
        numpy.ndarray(array.shape, dtype, snapshot)[...] = array
        data = write_view(snapshot)
    return description, list(array.shape), data


def join_array(description: Any, dimensions: Any, data: Any) -> Any:
    import numpy.lib.format

    dtype = numpy.lib.format.descr_to_dtype(description)
    if (
        dtype.hasobject
        or dtype.subdtype
        or type(data) not in (bytes, memoryview)
        or type(dimensions) is not list
    ):
        raise malformed("not an array of plain data")
    if len(dimensions) > 64 or any(type(size) is not int or size < 0 for size in dimensions):
        raise malformed("an array has impossible dimensions")
    if math.prod(dimensions) * dtype.itemsize != len(data):
        raise malformed("an array's size does not match its data")
    return numpy.ndarray(dimensions, dtype, bytearray(data) if type(data) is bytes else writable(data))
