"""The table `[store]` of a cluster.toml. No error here may quote a value, which may have a password."""

import os
import re
from dataclasses import field
from typing import Any, TypedDict

from actors.basics import dataclass
from runtime.base._settings import ConfigError
from runtime.base._tables import read_table

_EXAMPLE = "postgresql://user:password@host:5432/database"


class _StoreTable(TypedDict, total=False):
    url: str
    url_env: str


@dataclass(frozen=True)
class PostgresUrl:
    url: str = field(repr=False)
    """It may have a password, so it is never shown or stored."""

    def __str__(self) -> str:
        return f"Postgres at {self.url.partition('://')[2].rpartition('@')[2].partition('?')[0]}"


def parse_store(written: dict[str, Any]) -> PostgresUrl:
    table = read_table(written, _StoreTable, quote=False)
    if len(table) != 1:
        raise ConfigError(f'needs either url_env = "DATABASE_URL" or url = "{_EXAMPLE}", and not both.')
    if "url" in table:
        return _check_url(table["url"], "url")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name := table["url_env"]):
        raise ConfigError('url_env is not the name of a variable; write one like "DATABASE_URL", or use url.')
    if not os.environ.get(name, "").strip():
        raise ConfigError(f"url_env names the variable {name}, which is not set; set it to {_EXAMPLE}.")
    return _check_url(os.environ[name], f"the variable {name}")


def _check_url(url: str, source: str) -> PostgresUrl:
    scheme, _, rest = (url := url.strip()).partition("://")
    if scheme not in ("postgresql", "postgres") or not url.isprintable():
        raise ConfigError(f"{source} is not a Postgres URL; write one like {_EXAMPLE}.")
    # The client library would take part of such a password for the host, and show it in its errors.
    if rest.count("@") > 1 or "@" in rest.partition("/")[2]:
        raise ConfigError(f"{source} has @ or / in a password or an option; write them as %40 and %2F.")
    return PostgresUrl(url)
