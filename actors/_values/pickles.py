"""Pickling the values that `allow_pickle` covers. Only a process that needs this imports it."""

import io
import pickle
import sys
from types import FunctionType
from typing import Any, ForwardRef

import cloudpickle

from actors._base.annotations import reduce_forward_ref, settle_annotations
from actors._base.class_names import SCRIPT_MODULE_NAME
from actors._values.buffers import writable


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is ForwardRef:
            return reduce_forward_ref(value)
        if isinstance(value, type | FunctionType):
            # cloudpickle would copy the script's classes, and the receiver would then have two of each.
            if _is_in_script(value):
                return NotImplemented
            module = value.__module__
            if module == "__main__" or module not in sys.modules or "<" in value.__qualname__:
                settle_annotations(value)
        return super().reducer_override(value)


def _is_in_script(definition: Any) -> bool:
    found: Any = sys.modules["__main__"]
    if definition.__module__ != "__main__" or not getattr(found, "__file__", "").endswith(".py"):
        return False
    for part in definition.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is definition


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class("__main__" if module == SCRIPT_MODULE_NAME else module, name)


def split_pickle(value: Any) -> list[memoryview]:
    """Return the pickle, and then the buffers that it refers to, such as those of arrays."""
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(file := io.BytesIO(), protocol=5, buffer_callback=buffers.append).dump(value)
    return [memoryview(file.getvalue()), *(each.raw() for each in buffers)]


def join_pickle(data: memoryview, *buffers: memoryview) -> Any:
    return _Unpickler(io.BytesIO(data), buffers=map(writable, buffers)).load()
