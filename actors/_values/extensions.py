"""The standard library's types that msgpack lacks. Each is sent as a tag and a few simpler values."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from actors._base.quick_dataclass import dataclass
from actors._values.mismatches import Mismatch
from actors._values.packing import Tag

COLLECTION_TAGS: dict[type, Tag] = {
    tuple: Tag.TUPLE,
    set: Tag.SET,
    frozenset: Tag.FROZENSET,
    deque: Tag.DEQUE,
}
MAPPING_TAGS: dict[type, Tag] = {
    dict: Tag.DICT,
    OrderedDict: Tag.ORDERED_DICT,
    Counter: Tag.COUNTER,
    defaultdict: Tag.DEFAULT_DICT,
}
DEFAULT_FACTORIES: dict[str | None, Any] = {
    None: None,
    **{cls.__name__: cls for cls in (bool, int, float, str, bytes, list, *COLLECTION_TAGS, *MAPPING_TAGS)},
}


@dataclass(frozen=True, slots=True)
class Extension:
    tag: Tag
    cls: type
    part_types: tuple[Any, ...]
    split: Callable[[Any], tuple[Any, ...]]
    join: Callable[..., Any]


def _split_clock(value: datetime | time) -> tuple[str, int, tzinfo | None]:
    return value.replace(tzinfo=None).isoformat(), value.fold, value.tzinfo


def _clock(tag: Tag, cls: type[datetime] | type[time]) -> Extension:
    def join(text: str, fold: int, zone: tzinfo | None) -> datetime | time:
        return cls.fromisoformat(text).replace(fold=fold, tzinfo=zone)

    return Extension(tag, cls, (str, int, tzinfo | None), _split_clock, join)


def _split_timezone(zone: timezone) -> tuple[timedelta, str | None]:
    offset, name = zone.utcoffset(None), zone.tzname(None)
    return offset, None if name == timezone(offset).tzname(None) else name


def _join_timezone(offset: timedelta, name: str | None) -> timezone:
    return timezone(offset) if name is None else timezone(offset, name)


def _split_zone_info(zone: ZoneInfo) -> tuple[str]:
    if not zone.key:
        raise Mismatch("cannot send a ZoneInfo that has no key", "Make it with ZoneInfo(key).")
    return (zone.key,)


def _as_text(tag: Tag, cls: type) -> Extension:
    return Extension(tag, cls, (str,), lambda value: (str(value),), cls)


EXTENSIONS = (
    Extension(Tag.BYTEARRAY, bytearray, (bytes,), lambda value: (bytes(value),), bytearray),
    Extension(Tag.COMPLEX, complex, (float, float), lambda value: (value.real, value.imag), complex),
    Extension(Tag.RANGE, range, (int, int, int), lambda value: (value.start, value.stop, value.step), range),
    Extension(Tag.FRACTION, Fraction, (int, int), Fraction.as_integer_ratio, Fraction),
    Extension(Tag.UUID, UUID, (bytes,), lambda value: (value.bytes,), lambda data: UUID(bytes=data)),
    Extension(Tag.DATE, date, (str,), lambda value: (value.isoformat(),), date.fromisoformat),
    Extension(Tag.TIMEDELTA, timedelta, (int,) * 3, lambda v: (v.days, v.seconds, v.microseconds), timedelta),
    Extension(Tag.TIMEZONE, timezone, (timedelta, str | None), _split_timezone, _join_timezone),
    Extension(Tag.ZONE_INFO, ZoneInfo, (str,), _split_zone_info, ZoneInfo),
    _clock(Tag.DATETIME, datetime),
    _clock(Tag.TIME, time),
    _as_text(Tag.DECIMAL, Decimal),
    _as_text(Tag.PATH, type(Path())),
    _as_text(Tag.PURE_POSIX_PATH, PurePosixPath),
    _as_text(Tag.PURE_WINDOWS_PATH, PureWindowsPath),
)
