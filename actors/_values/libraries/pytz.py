"""The time zones of pytz, which Django, Airflow and pandas 2 put into times."""

from typing import Any

import pytz

from actors._values.formats import Format
from actors._values.mismatches import Unsendable, malformed


def _split_zone(zone: Any) -> tuple[Any, ...]:
    if zone.zone not in pytz.all_timezones_set:
        raise Unsendable("a time zone that has no name")
    # pytz has an object for each offset that a zone has had, so the name alone would change the time.
    return zone.zone, (zone._utcoffset, zone._dst, zone._tzname) if hasattr(zone, "_tzinfos") else None


def _join_zone(name: str, period: tuple[Any, ...] | None) -> Any:
    zone = pytz.timezone(name)
    if period is None:
        return zone
    if period not in zone._tzinfos:
        raise malformed(f"the receiver's pytz has no such offset for {zone.zone}")
    return zone._tzinfos[period]


FORMATS = (
    Format("zone", pytz.BaseTzInfo, _split_zone, _join_zone, subclasses=True),
    Format("FixedOffset", type(pytz.FixedOffset(1)), lambda zone: (zone._minutes,), pytz.FixedOffset),
)
