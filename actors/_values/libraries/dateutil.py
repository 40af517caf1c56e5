"""The time zones of dateutil, which its parser and pandas put into times."""

from typing import Any

from dateutil import tz

from actors._values.formats import Format
from actors._values.mismatches import Unsendable, brief, malformed


def _split_file(zone: Any) -> tuple[str]:
    key = str(zone._filename).rpartition("zoneinfo/")[2]
    if key.startswith("/") or tz.gettz(key) != zone:
        raise Unsendable("a time zone that has no name")
    return (key,)


def _join_file(key: str) -> Any:
    # `gettz` would also open a path.
    if key.startswith(("/", ":")) or ".." in key or (zone := tz.gettz(key)) is None:
        raise malformed(f"{brief(key)} is not a time zone")
    return zone


FORMATS = (
    Format("tzutc", tz.tzutc, lambda zone: (), tz.tzutc),
    Format("tzlocal", tz.tzlocal, lambda zone: (), tz.tzlocal),
    Format("tzoffset", tz.tzoffset, lambda zone: (zone.tzname(None), zone.utcoffset(None)), tz.tzoffset),
    Format("tzfile", tz.tzfile, _split_file, _join_file),
)
