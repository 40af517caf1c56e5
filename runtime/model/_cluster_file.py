"""The `[provider]`, `[autoscaler]` and `[node_types.NAME]` tables of a cluster.toml."""

import os
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runtime.base._resources import check_resources
from runtime.base._settings import ConfigError, Settings, to_seconds
from runtime.base._settings_table import parse_settings
from runtime.base._text import closest
from runtime.base._toml import check_keys, read_toml, within
from runtime.model._needs import check_labels
from runtime.model._providers import INSTANCE_LABEL, NODE_TYPE_LABEL, NodeType, Provider

_TABLES = ("provider", "autoscaler", "node_types")
_NODE_TYPE_KEYS = ("resources", "labels", "min", "max")
_TYPE_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?")
_BUILT_IN_PROVIDERS = {
    "local": "runtime.autoscaler.providers._local:LocalProvider",
    "kubernetes": "runtime.autoscaler.providers._kubernetes:KubernetesProvider",
}


@dataclass(frozen=True)
class Policy:
    node_types: Mapping[str, NodeType] = field(default_factory=dict)
    max_nodes: int | None = None
    idle_timeout: float = 60.0
    boot_timeout: float = 600.0


def load_config(path: Path) -> tuple[Settings, dict[str, Any]]:
    """Check a whole cluster.toml. The second result is for `parse_scaling`, in the head."""
    with within(f"{path}:"):
        document = read_toml(path, example='node_timeout = 2.5 or max_body_size = "64 MiB"')
        settings = parse_settings(document)
        check_keys(document, ("version", "settings", *_TABLES), "table")
        tables = {name: document[name] for name in _TABLES if name in document}
        _anchor_paths(tables, path.absolute().parent)
        parse_scaling(tables)
    return settings, tables


class ReadOnlyProvider:
    """That of a laptop or a hand-built cluster: the nodes are whichever have joined."""


def parse_scaling(tables: Mapping[str, Any]) -> tuple[Policy, Provider | ReadOnlyProvider]:
    options, limits, types = (_table(name, tables.get(name, {})) for name in _TABLES)
    if "provider" not in tables:
        if types:
            raise ConfigError('nothing can launch the node types; add [provider] with type = "local".')
        return _parse_policy(limits, {}), ReadOnlyProvider()
    with within("[provider]"):
        provider_class = _find_provider(options)
        check_keys(options, ("type", *provider_class.keys))
        del options["type"]
        if not types:
            raise ConfigError("has nothing to launch; add a table such as [node_types.small].")
    node_types = {name: _parse_node_type(name, table, provider_class) for name, table in types.items()}
    return _parse_policy(limits, node_types), provider_class(options, list(node_types.values()))


def _anchor_paths(tables: Mapping[str, Any], folder: Path) -> None:
    """Whatever is malformed is left for `parse_scaling` to explain."""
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
        check_keys(table, ("max_nodes", "idle_timeout", "boot_timeout"))
        most = _count("max_nodes", table.pop("max_nodes")) if "max_nodes" in table else None
        least = sum(each.min for each in node_types.values())
        if most is not None and most < least:
            raise ConfigError(
                f"max_nodes ({most}) is below the node types' minimums together ({least}); "
                "raise it or lower them."
            )
        return Policy(node_types, most, **{key: to_seconds(key, value) for key, value in table.items()})


def _parse_node_type(name: str, written: object, provider_class: type[Provider]) -> NodeType:
    if name in _NODE_TYPE_KEYS or not isinstance(written, dict):
        raise ConfigError(
            f"[node_types] {name!r} is in no type; put it under a line like [node_types.small]."
        )
    if not _TYPE_NAME.fullmatch(name):
        raise ConfigError(
            f"[node_types] {name!r} cannot name a type; use up to 40 lower-case letters, digits "
            "and inner hyphens."
        )
    with within(f"[node_types.{name}]"):
        check_keys(written, (*_NODE_TYPE_KEYS, *provider_class.node_type_keys))
        with within("resources:"):
            resources = check_resources(written.get("resources"))
            for meant in "CPU", "GPU", "memory":
                for each in resources:
                    if each != meant and each.lower().removesuffix("s") == meant.lower():
                        raise ConfigError(f"{each!r} would be a resource of your own; write {meant}.")
            if not resources.get("GPU", 0.0).is_integer():
                raise ConfigError(
                    f"GPU is {resources['GPU']:g}; write a whole number. Work can ask for parts."
                )
        if not resources:
            raise ConfigError("resources is missing or empty; write one like resources = { CPU = 4 }.")
        labels = check_labels(written.get("labels"))
        if reserved := labels.keys() & {INSTANCE_LABEL, NODE_TYPE_LABEL}:
            raise ConfigError(f"labels: {min(reserved)!r} is set by the autoscaler; remove it.")
        if "max" not in written:
            raise ConfigError("max is missing; write the most nodes that it may have, like max = 4.")
        least, most = _count("min", written.get("min", 0)), _count("max", written["max"])
        if least > most:
            raise ConfigError(f"min ({least}) is above max ({most}); lower min or raise max.")
    options = {key: value for key, value in written.items() if key not in _NODE_TYPE_KEYS}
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


def _table(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        example = "node_types.small" if name == "node_types" else name
        raise ConfigError(f"{name} must be a table; write [{example}], in single brackets.")
    return dict(value)


def _count(name: str, value: object) -> int:
    if type(value) is not int or value < 0:
        raise ConfigError(f"{name} is {value!r}; write a whole number from 0 up, with no quotes.")
    return value
