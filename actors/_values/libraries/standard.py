"""The standard library's less common values. The common ones have tags of their own, in `extensions.py`."""

import argparse
import array
import ipaddress
import os
import re
import statistics
import time
from collections import ChainMap, UserDict, UserList, UserString
from datetime import date
from types import EllipsisType, MappingProxyType, SimpleNamespace
from typing import Any

from actors._values.formats import Format


def _as_text(cls: type) -> Format:
    return Format(cls.__name__, cls, lambda value: (str(value),), cls)


def _namespace(cls: type) -> Format:
    return Format(cls.__name__, cls, lambda value: (vars(value),), lambda attributes: cls(**attributes))


def _wrapper(cls: type) -> Format:
    return Format(cls.__name__, cls, lambda value: (value.data,), cls)


def _structure(cls: type) -> Format:
    """These are tuples that also have hidden fields. `__reduce__` gives both, as their constructor wants."""
    return Format(cls.__name__, cls, lambda value: value.__reduce__()[1], cls)


def _join_array(typecode: str, data: memoryview) -> Any:
    numbers = array.array(typecode)
    numbers.frombytes(data)
    return numbers


def _join_pattern(pattern: Any, flags: int) -> Any:
    return re.compile(pattern, flags & ~re.DEBUG)


FORMATS = (
    *map(_as_text, (ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv4Interface)),
    *map(_as_text, (ipaddress.IPv6Address, ipaddress.IPv6Network, ipaddress.IPv6Interface)),
    *map(_namespace, (SimpleNamespace, argparse.Namespace)),
    *map(_wrapper, (UserDict, UserList, UserString)),
    *map(_structure, (time.struct_time, os.stat_result, os.statvfs_result, os.terminal_size)),
    *map(_structure, (os.times_result, os.uname_result)),
    Format("Pattern", re.Pattern, lambda value: (value.pattern, value.flags), _join_pattern),
    Format("slice", slice, lambda value: (value.start, value.stop, value.step), slice),
    Format("Ellipsis", EllipsisType, lambda value: (), EllipsisType),
    Format("array", array.array, lambda value: (value.typecode, memoryview(value.tobytes())), _join_array),
    Format("ChainMap", ChainMap, lambda value: tuple(value.maps), ChainMap),
    Format("MappingProxyType", MappingProxyType, lambda value: (dict(value),), MappingProxyType),
    Format("keys", type({}.keys()), lambda value: (list(value),), lambda keys: dict.fromkeys(keys).keys()),
    Format("values", type({}.values()), lambda value: (dict(enumerate(value)),), dict.values),
    Format("items", type({}.items()), lambda value: (dict(value),), dict.items),
    Format("NormalDist", statistics.NormalDist, lambda v: (v.mean, v.stdev), statistics.NormalDist),
    Format(
        "IsoCalendarDate",
        type(date.min.isocalendar()),
        tuple,
        lambda *parts: date.fromisocalendar(*parts).isocalendar(),
    ),
)
