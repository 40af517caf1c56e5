"""Reading the `[settings]` table of a cluster.toml."""

from collections.abc import Mapping
from typing import Any

from runtime.base._settings import SETTING_NAMES, ConfigError, Settings
from runtime.base._text import closest
from runtime.base._toml import check_version

_FORMAT_VERSION = 1


def parse_settings(document: Mapping[str, Any]) -> Settings:
    """Other tables belong to other readers."""
    rest = dict(document)
    check_version(rest.pop("version", _FORMAT_VERSION), _FORMAT_VERSION)
    table = rest.pop("settings", {})
    if not isinstance(table, dict):
        raise ConfigError("settings must be a table; write [settings] on a line of its own.")
    _check_nothing_is_misplaced(rest)
    for key in table:
        if key == "version":
            raise ConfigError("version is not a setting; move it above the [settings] line.")
        if key not in SETTING_NAMES:
            close = closest(key, SETTING_NAMES)
            fix = f"did you mean {close}?" if close else f"the settings are {', '.join(SETTING_NAMES)}."
            raise ConfigError(f"there is no setting {key!r}; {fix}")
    return Settings(**table)


def _check_nothing_is_misplaced(rest: dict[str, Any]) -> None:
    """A setting in the wrong place must not be ignored along with the tables that are not ours."""
    for key, value in rest.items():
        tables = value if isinstance(value, list) and value else [value]
        if all(isinstance(table, dict) for table in tables):
            if closest(key, ["settings"], cutoff=0.8) or (tables[0] and set(tables[0]) <= set(SETTING_NAMES)):
                raise ConfigError(f"nothing is read from the table {key!r}; did you mean [settings]?")
        elif close := closest(key, SETTING_NAMES):
            raise ConfigError(f"{key!r} is outside any table; put {close} under a [settings] line.")
        else:
            raise ConfigError(f"unknown key {key!r}; only version and tables belong at the top level.")
