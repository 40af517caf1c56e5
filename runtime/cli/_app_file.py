"""The application file: several deployments, declared in TOML."""

import datetime
import os
import typing
from inspect import Parameter
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Required, TypedDict

import actors
from actors.wire import interface_of, shape_of
from runtime.base._checks import check_count, check_name
from runtime.base._settings import ConfigError
from runtime.base._tables import check_keys, read_table, within
from runtime.base._toml import check_version, get_table, read_toml
from runtime.cli._options import read_token
from runtime.cli._plans import Peer, Plan, import_actor, plan_exposure
from runtime.client._deploy_options import ReplicaOptions, check_canary, check_options
from runtime.client.code._imports import Imports
from runtime.client.code._target import TargetError
from runtime.model._env import Env
from runtime.model.serving._spec import Autoscale
from runtime.model.serving._user_config import config_annotation
from runtime.model.serving.json._reading import Reader

_FORMAT_VERSION = 1


class _DeploymentTable(TypedDict, total=False):
    target: Required[Annotated[str, 'it as "app.py:Class"']]
    args: Annotated[list[Any], 'a list, like ["some/model", 2]']
    kwargs: Annotated[dict[str, Any], "a table, like { size = 2 }"]
    route: Annotated[str | bool, 'a path like "/embed", or false for none']
    grpc: bool
    bearer_token_env: Annotated[str, "the name of a variable, in quotes"]
    request_timeout: float
    cors_origins: Annotated[list[Any] | str, 'a list, like ["https://example.com"]']
    version: str
    max_unavailable: int
    canary: Annotated[float, "the new version's part of the traffic, like 0.1"]
    user_config: Any
    replicas: Annotated[
        int | dict[str, Any], "a whole number with no quotes, or { min = 1, max = 4, target = 8 }"
    ]
    concurrency: int
    max_ongoing: int
    max_queued: int
    start_timeout: float
    drain_timeout: float
    resources: Annotated[dict[str, Any], "a table, like { CPU = 1 }"]
    labels: Annotated[dict[str, Any], 'a table, like { zone = "a" }']
    placement: Annotated[str, '"spread" or "pack"']
    wait_for_node: bool
    env: Annotated[dict[str, Any], 'a table, like { pip = ["emoji"] }']


class _EnvTable(TypedDict, total=False):
    pip: Annotated[list[Any] | str, 'a list, like ["emoji"], or the name of a requirements file']
    env_vars: Annotated[dict[str, Any], 'a table, like { MODE = "fast" }']
    pass_env: Annotated[list[Any], 'a list of names, like ["HF_TOKEN"]']
    working_dir: Annotated[str, "a path in quotes"]
    py_modules: Annotated[list[Any], "a list of paths"]


def is_app_file(target: str) -> bool:
    return target.lower().endswith(".toml")


def read_deployments(path: Path) -> dict[str, dict[str, Any]]:
    """Return each deployment's table, by name. This does not import the user's code."""
    with within(f"{path}:"):
        # Errors in this file quote neither lines nor values, because a misplaced value may be a secret.
        document = read_toml(path, example='replicas = 2 or route = "/embed"', quote=False)
        check_version(document, _FORMAT_VERSION)
        tables = get_table(document, "deployments", example="deployments.NAME")
        for key, value in [*document.items(), *tables.items()]:
            if key in _DeploymentTable.__annotations__.keys() - {"version"} and not isinstance(value, dict):
                raise ConfigError(f"{key} is in no deployment; put it under a line like [deployments.model].")
        check_keys(document, ("version", "deployments"), "table")
        if not tables:
            raise ConfigError('it declares nothing; add [deployments.model] with target = "app.py:Model".')
        for name, table in tables.items():
            with within(f"[deployments.{name}]"):
                check_name(name)
                if not isinstance(table, dict):
                    raise ConfigError("must be a table, in single brackets on a line of its own.")
                read_table(table, _DeploymentTable, quote=False)
    return tables


def load_app(path: Path, canary: float | None = None) -> list[Plan]:
    """Check a whole application file, and import its classes. Its paths are relative to its folder.

    `canary` is for the deployments that do not set their own.
    """
    folder = path.absolute().parent
    projects: dict[Path, Imports] = {}
    plans: list[Plan] = []
    tables = read_deployments(path)
    for name, table in tables.items():
        # Files in one folder share their modules, so that one's class can be another's argument.
        project = (folder / table["target"].rpartition(":")[0]).parent
        imports = projects.setdefault(project, Imports(folder))
        with within(place := f"{path}: [deployments.{name}]"), imports.active():
            try:
                plan = _plan(name, {"canary": canary} | table, imports, place)
            except TargetError as error:
                raise TargetError(f"{place} {error}") from error.__cause__
            _check_against_earlier(plan, plans, later=list(tables)[len(plans) :])
        plans.append(plan)
    return plans


def _plan(name: str, table: dict[str, Any], imports: Imports, place: str) -> Plan:
    options: Any = {key: value for key, value in table.items() if key in ReplicaOptions.__annotations__}
    if isinstance(options.get("replicas"), dict):
        with within("replicas:"):
            options["replicas"] = read_table(options["replicas"], Autoscale, quote=False)
    if "env" in options:
        with within("env:"):
            options["env"] = _parse_env(options["env"])
    check_options(options)
    check_count("max_unavailable", max_unavailable := table.get("max_unavailable", 0), 0)
    if (version := table.get("version")) is not None:
        with within("version:"):
            check_name(version)
    ingress = {
        key: table[key] for key in table.keys() & {"grpc", "request_timeout", "cors_origins", "version"}
    }
    if "bearer_token_env" in table:
        with within("bearer_token_env:"):
            ingress["bearer_token"] = read_token(table["bearer_token_env"])
    if table.get("route") is True:
        raise ConfigError("route is true; write a path, or leave it out for the default.")
    cls = import_actor(table["target"])
    exposure = plan_exposure(cls, name, table.get("route"), **ingress)
    args, kwargs = _parse_arguments(cls, table.get("args", []), table.get("kwargs", {}))
    if "user_config" in options:
        options["user_config"] = convert_config(cls, options["user_config"])
    check_canary(canary := table["canary"])
    return Plan(name, cls, imports, exposure, options, args, kwargs, version, max_unavailable, place, canary)


def convert_config(cls: type[actors.Actor], value: Any) -> Any:
    """Convert a `user_config` from TOML or JSON to the type that the class's `reconfigure` takes."""
    try:
        return None if value is None else _convert_data("user_config", config_annotation(cls), value)
    except TypeError as error:
        raise ConfigError(f"{error}.") from None
    except actors.EncodingError as error:
        raise ConfigError(f"{error.path}: {error.problem}") from None


def _parse_env(table: dict[str, Any]) -> Env:
    read_table(table, _EnvTable, quote=False)
    variables = dict(table.get("env_vars", {}))
    for name, value in variables.items():
        if not isinstance(value, str):
            raise ConfigError(f"the value of {name} in env_vars must be in quotes.")
    for name in table.get("pass_env", []):
        if not (isinstance(name, str) and name in os.environ):
            shown = name if isinstance(name, str) and name.isidentifier() else "a variable"
            raise ConfigError(f"pass_env names {shown}, which is not set here; export it, or take it out.")
        variables[name] = os.environ[name]
    files = {key: table.get(key) for key in ("pip", "working_dir", "py_modules")}
    try:
        return Env(env_vars=variables or None, **files)
    except TypeError as error:
        raise ConfigError(f"{error}.") from None


def _parse_arguments(
    cls: type[actors.Actor], args: list[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    signature = interface_of(cls).constructor.signature
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no arguments"
        raise ConfigError(
            f"args and kwargs do not fit {cls.__name__}, which takes {takes}: {error}."
        ) from None
    for name, value in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is Parameter.VAR_POSITIONAL:
            bound.arguments[name] = tuple(_convert(name, parameter.annotation, each) for each in value)
        elif parameter.kind is Parameter.VAR_KEYWORD:
            bound.arguments[name] = {key: _convert(key, parameter.annotation, value[key]) for key in value}
        else:
            bound.arguments[name] = _convert(name, parameter.annotation, value)
    return bound.args, bound.kwargs


def _convert(name: str, annotation: Any, value: Any) -> Any:
    """Convert a constructor argument to its annotated type, by the rules for the body of a request."""
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    choices = typing.get_args(annotation) if is_union else [annotation]
    match [each for each in choices if each is not NoneType]:
        case [typing.Any]:
            return value
        case [type() as cls] if issubclass(cls, actors.Actor):
            if not isinstance(value, str):
                raise ConfigError(f"the argument {name} takes the name of a deployment of {cls.__name__}.")
            return Peer(cls, value)
    try:
        return _convert_data(name, annotation, value)
    except actors.EncodingError as error:
        raise ConfigError(f"the argument {error.path}: {error.problem}") from None


def _convert_data(name: str, annotation: Any, value: Any) -> Any:
    return value if annotation is Any else Reader().read(shape_of(annotation), _as_json(value), name)


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_as_json(each) for each in value]
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value


def _check_against_earlier(plan: Plan, earlier: list[Plan], later: list[str]) -> None:
    for other in earlier:
        if plan.exposure and other.exposure and (clash := plan.exposure.clash_with(other.exposure)):
            raise ConfigError(f"has {clash}, as {other.name!r} does; change one of them.")
    for peer in plan.peers:
        if peer.name in later:
            raise ConfigError(f"takes a handle to {peer.name!r}, which must be declared above it.")
        for other in earlier:
            # Classes are compared by name, because one that two projects share is imported once for each.
            base_names = [each.__name__ for each in other.cls.mro()]
            if other.name == peer.name and peer.cls.__name__ not in base_names:
                raise ConfigError(f"takes a {peer.cls.__name__}, and {peer.name!r} is a {base_names[0]}.")
