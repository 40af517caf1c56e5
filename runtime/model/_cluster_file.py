"""Reading a cluster.toml: `[settings]`, `[store]`, `[provider]`, `[autoscaler]` and `[node_types.NAME]`."""

import os
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Required, TypedDict

from actors.basics import dataclass
from runtime.base._resources import check_resources
from runtime.base._settings import SETTING_NAMES, ConfigError, Settings, to_seconds
from runtime.base._tables import check_keys, read_table, within
from runtime.base._text import closest
from runtime.base._toml import check_version, get_table, read_toml
from runtime.model._needs import check_labels
from runtime.model._providers import INSTANCE_LABEL, NODE_TYPE_LABEL, NodeType, Provider
from runtime.model._store_url import PostgresUrl, parse_store

_FORMAT_VERSION = 1
_SCALING_TABLES = ("provider", "autoscaler", "node_types")
_TYPE_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?")
_BUILT_IN_PROVIDERS = {
    "local": "runtime.autoscaler.providers._local:LocalProvider",
    "kubernetes": "runtime.autoscaler.providers._kubernetes:KubernetesProvider",
}
_Count = Annotated[int, "a whole number from 0 up, with no quotes", lambda count: count >= 0]


class _NodeTypeTable(TypedDict, total=False):
    resources: Required[Annotated[dict[str, Any], "a table, like { CPU = 4 }"]]
    labels: Annotated[dict[str, Any], 'a table, like { zone = "a" }']
    min: _Count
    max: Required[_Count]


class _AutoscalerTable(TypedDict, total=False):
    max_nodes: _Count
    idle_timeout: float
    boot_timeout: float


@dataclass(frozen=True)
class Policy:
    node_types: Mapping[str, NodeType] = field(default_factory=dict)
    max_nodes: int | None = None
    idle_timeout: float = 60.0
    boot_timeout: float = 600.0


class ClusterFile(NamedTuple):
    settings: Settings
    scaling: dict[str, Any]
    """The tables that the head gives `parse_scaling`."""
    store: PostgresUrl | None


def load_config(path: str | os.PathLike[str] | None) -> ClusterFile:
    """Check and read a whole cluster.toml, or return the defaults if there is none."""
    if path is None:
        return ClusterFile(Settings(), {}, None)
    path = Path(path)
    with within(f"{path}:"):
        document = read_toml(path, example='node_timeout = 2.5 or max_body_size = "64 MiB"')
        check_version(document, _FORMAT_VERSION)
        settings = _parse_settings(document)
        check_keys(document, ("version", "settings", "store", *_SCALING_TABLES), "table")
        tables = {name: document[name] for name in _SCALING_TABLES if name in document}
        _anchor_paths(tables, path.absolute().parent)
        parse_scaling(tables)
        store = get_table(document, "store")
        with within("[store]"):
            return ClusterFile(settings, tables, parse_store(store) if "store" in document else None)


def parse_scaling(tables: Mapping[str, Any]) -> tuple[Policy, Provider | None]:
    """Return the autoscaler's policy and its provider, which is None if all nodes are started by hand."""
    options, limits = get_table(tables, "provider"), get_table(tables, "autoscaler")
    types = get_table(tables, "node_types", example="node_types.small")
    if "provider" not in tables:
        if types:
            raise ConfigError('nothing can launch the node types; add [provider] with type = "local".')
        return _parse_policy(limits, {}), None
    with within("[provider]"):
        provider_class = _find_provider(options)
        check_keys(options, ("type", *provider_class.keys))
        del options["type"]
        if not types:
            raise ConfigError("has nothing to launch; add a table such as [node_types.small].")
    node_types = {name: _parse_node_type(name, table, provider_class) for name, table in types.items()}
    return _parse_policy(limits, node_types), provider_class(options, list(node_types.values()))


def _parse_settings(document: Mapping[str, Any]) -> Settings:
    table = get_table(document, "settings")
    for key, value in document.items():
        if key not in ("version", "settings"):
            _check_for_misplaced_settings(key, value)
    if "version" in table:
        raise ConfigError("version is not a setting; move it above the [settings] line.")
    check_keys(table, SETTING_NAMES, "setting")
    return Settings(**table)  # It checks its own values, because programs make it too.


def _check_for_misplaced_settings(key: str, value: Any) -> None:
    tables = value if isinstance(value, list) and value else [value]
    if all(isinstance(table, dict) for table in tables):
        if closest(key, ["settings"], cutoff=0.8) or (tables[0] and set(tables[0]) <= set(SETTING_NAMES)):
            raise ConfigError(f"nothing is read from the table {key!r}; did you mean [settings]?")
    elif key in ("url", "url_env"):
        raise ConfigError(f"{key!r} is outside any table; put it under a [store] line.")
    elif key == "store":
        raise ConfigError('store must be a table; write [store], and under it url_env = "DATABASE_URL".')
    elif close := closest(key, SETTING_NAMES):
        raise ConfigError(f"{key!r} is outside any table; put {close} under a [settings] line.")
    else:
        raise ConfigError(f"unknown key {key!r}; only version and tables belong at the top level.")


def _anchor_paths(tables: Mapping[str, Any], folder: Path) -> None:
    """Make the provider's file paths absolute. Malformed tables are left for `parse_scaling` to report."""
    options, types = tables.get("provider"), tables.get("node_types")
    if isinstance(options, dict) and isinstance(types, dict):
        with within("[provider]"):
            keys = _find_provider(options).path_keys
        for table in options, *types.values():
            for key in keys:
                if isinstance(table, dict) and isinstance(table.get(key), str):
                    table[key] = str(folder / os.path.expanduser(table[key]))


def _parse_policy(table: dict[str, Any], node_types: dict[str, NodeType]) -> Policy:
    with within("[autoscaler]"):
        most = read_table(table, _AutoscalerTable).get("max_nodes") if table else None
        least = sum(each.min for each in node_types.values())
        if most is not None and most < least:
            raise ConfigError(
                f"max_nodes ({most}) is below the node types' minimums together ({least}); "
                "raise it or lower them."
            )
        timeouts = {key: to_seconds(key, value) for key, value in table.items() if key != "max_nodes"}
        return Policy(node_types, most, **timeouts)


def _parse_node_type(name: str, written: object, provider_class: type[Provider]) -> NodeType:
    if name in _NodeTypeTable.__annotations__ or not isinstance(written, dict):
        raise ConfigError(
            f"[node_types] {name!r} is in no type; put it under a line like [node_types.small]."
        )
    if not _TYPE_NAME.fullmatch(name):
        raise ConfigError(
            f"[node_types] {name!r} cannot name a type; use up to 40 lower-case letters, digits "
            "and inner hyphens."
        )
    with within(f"[node_types.{name}]"):
        table = read_table(written, _NodeTypeTable, also=provider_class.node_type_keys)
        with within("resources:"):
            resources = check_resources(table["resources"])
            for meant in "CPU", "GPU", "memory":
                for each in resources:
                    if each != meant and each.lower().removesuffix("s") == meant.lower():
                        raise ConfigError(f"{each!r} would be a resource of your own; write {meant}.")
            if not resources.get("GPU", 0.0).is_integer():
                raise ConfigError(
                    f"GPU is {resources['GPU']:g}; write a whole number. Work can ask for parts."
                )
        if not resources:
            raise ConfigError("resources is empty; write one like resources = { CPU = 4 }.")
        labels = check_labels(table.get("labels"))
        if reserved := labels.keys() & {INSTANCE_LABEL, NODE_TYPE_LABEL}:
            raise ConfigError(f"labels: {min(reserved)!r} is set by the autoscaler; remove it.")
        least, most = table.get("min", 0), table["max"]
        if least > most:
            raise ConfigError(f"min ({least}) is above max ({most}); lower min or raise max.")
    options = {key: value for key, value in written.items() if key not in _NodeTypeTable.__annotations__}
    return NodeType(name, resources, labels, least, most, options)


def _find_provider(options: dict[str, Any]) -> type[Provider]:
    name = options.get("type")
    if not isinstance(name, str) or not (name in _BUILT_IN_PROVIDERS or ":" in name):
        close = closest(str(name), _BUILT_IN_PROVIDERS)
        fix = f'did you mean "{close}"?' if close else 'write type = "local", "kubernetes" or "module:Class".'
        raise ConfigError(f"type is {'missing' if name is None else repr(name)}; {fix}")
    try:
        found = pkgutil.resolve_name(_BUILT_IN_PROVIDERS.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"type {name!r} cannot be imported ({error}); install it, or put it on PYTHONPATH."
        ) from None
    if not (isinstance(found, type) and issubclass(found, Provider)):
        raise ConfigError(f"type {name!r} is no provider; subclass runtime.autoscaler.providers.Provider.")
    return found
