"""`runtime deploy`, `promote`, `rollback` and `undeploy`, and the options that `runtime serve` shares."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import actors
from actors.wire import interface_of
from runtime.base._checks import check_name
from runtime.cli import _options
from runtime.cli._app_file import convert_config, is_app_file, load_app, read_deployments
from runtime.cli._applying import (
    apply_all,
    find_deployments,
    prepare,
    preview,
    promote_canary,
    remove,
    roll_back,
)
from runtime.cli._connecting import complete_from_cluster
from runtime.cli._failures import BAD_INPUT, CommandFailed
from runtime.cli._options import Checked
from runtime.cli._output import examples, say
from runtime.cli._plans import Plan, import_actor, plan_exposure
from runtime.cli._progress import blocking_progress
from runtime.cli._signals import run
from runtime.client._cluster import Cluster
from runtime.client._connect import connect
from runtime.client._deploy_options import ReplicaOptions, check_canary
from runtime.client.code._imports import Imports
from runtime.client.session._session import ClusterSession
from runtime.model._env import Env
from runtime.model.serving._exposure import DEFAULT_REQUEST_TIMEOUT
from runtime.model.serving._spec import MAX_REPLICAS

Planner = Callable[[], list[Plan]]

_OPTIONS_ALLOWED_WITH_FILES = "target", "address", "canary", "dry_run", "reload", "http_port", "grpc_port"
_INGRESS_OPTIONS = "route", "grpc", "bearer_token", "request_timeout", "cors_origins"


def _parse_share(text: str) -> float:
    try:
        check_canary(share := float(text))
    except ValueError:
        raise ValueError(f"{text!r} is not a part of the traffic, above 0 and below 1, such as 0.1") from None
    return share


def _check_json(text: str) -> None:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        # The message does not quote the text, which may hold a secret.
        raise ValueError("""it is not JSON; write it as '{"threshold": 0.9}', with the quotes""") from None


def plan_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        _options.address_option,
        _options.env_options,
        click.option(
            "--user-config",
            type=Checked("JSON", _check_json),
            help="A value for each replica's `reconfigure`. A new one restarts nothing.",
        ),
        click.option(
            "--canary",
            type=Checked("SHARE", _parse_share),
            help="Give the new version only this part of the traffic, such as 0.1, until it is promoted.",
        ),
        click.option(
            "--cors-origin",
            "--cors-origins",
            "cors_origins",
            metavar="ORIGIN",
            multiple=True,
            help="Let web pages from this origin, or from any with '*', call the route. Repeat it for more.",
        ),
        click.option(
            "--request-timeout",
            metavar="SECONDS",
            type=float,
            default=DEFAULT_REQUEST_TIMEOUT,
            show_default=True,
            help="How long a request, or each item of a stream, may take.",
        ),
        click.option(
            "--bearer-token-env",
            "bearer_token",
            type=Checked("VARIABLE", _options.read_token),
            help="Require the bearer token that is in this environment variable.",
        ),
        click.option("--grpc", is_flag=True, help="Serve its @runtime.grpc_method methods."),
        click.option(
            "--route", metavar="/PATH", help="Where its endpoints are served. [default: /name, in lower case]"
        ),
        click.option(
            "--replicas",
            default="1",
            type=_options.whole_number(1, MAX_REPLICAS),
            show_default=True,
            help="How many copies to keep running.",
        ),
        click.option(
            "--name", type=Checked("TEXT", check_name), help="The deployment's name. [default: the class's]"
        ),
        click.argument("target", shell_complete=_options.complete_files),
    ):
        command = option(command)
    return command


@click.command(
    epilog=examples(
        "runtime deploy app.py:Model --name model --replicas 2",
        "runtime deploy app.py:Model --pip emoji --env MODE=fast",
        "runtime deploy app.py:Model --name model --canary 0.1",
        "runtime deploy app.toml --dry-run",
    )
)
@plan_options
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
def deploy(address: str | None, dry_run: bool, **options: Any) -> None:
    """Keep replicas of an actor class running in the cluster.

    TARGET is FILE.py:CLASS, MODULE:CLASS, or a FILE.toml that declares several deployments. Deploying
    under the same name again rolls to the new code.
    """
    with blocking_progress("Importing"):
        plans = planner(**options)()
    run(_deploy, plans, address, dry_run)


async def _deployment_names(session: ClusterSession) -> list[str]:
    return [each.name for each in (await session.cluster_info.status()).deployments]


@click.command(epilog=examples("runtime promote model", "runtime promote app.toml"))
@click.argument("name", shell_complete=complete_from_cluster(_deployment_names))
@_options.address_option
def promote(name: str, address: str | None) -> None:
    """Give all of a deployment's traffic to its canary.

    NAME may also be an application file, for all of its deployments that have a canary.
    """
    run(_decide, *_names_in(name), address, promote_canary)


@click.command(epilog=examples("runtime rollback model", "runtime rollback app.toml"))
@click.argument("name", shell_complete=complete_from_cluster(_deployment_names))
@_options.address_option
def rollback(name: str, address: str | None) -> None:
    """End a canary or a rollout, or else go back to the version before.

    NAME may also be an application file, for all of its deployments that have a canary.
    """
    run(_decide, *_names_in(name), address, roll_back)


@click.command(epilog=examples("runtime undeploy model", "runtime undeploy app.toml"))
@click.argument("name", shell_complete=complete_from_cluster(_deployment_names))
@_options.address_option
def undeploy(name: str, address: str | None) -> None:
    """Drain a deployment's replicas, and remove it.

    NAME may also be an application file, for all that it declares.
    """
    names, is_file = _names_in(name)
    run(_undeploy, names[::-1], address, is_file)


def _names_in(name: str) -> tuple[list[str], bool]:
    """Return the deployments that an argument stands for, and whether it is an application file."""
    if is_app_file(name) and Path(name).is_file():
        return list(read_deployments(Path(name))), True
    try:
        check_name(name)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="'NAME'") from None
    return [name], False


def planner(target: str, **options: Any) -> Planner:
    """Return a function that makes the plans, reading and importing everything afresh at each call."""
    context = click.get_current_context()
    given = {
        str(each.name): each
        for each in context.command.params
        if context.get_parameter_source(str(each.name)) is ParameterSource.COMMANDLINE
    }
    if not is_app_file(target):
        return partial(_plan_class, target, set(given), **options)
    for name, each in given.items():
        if name not in _OPTIONS_ALLOWED_WITH_FILES:
            raise click.UsageError(f"{each.opts[0]} cannot go with an application file; set it in the file")
    return partial(load_app, Path(target), options["canary"])


def _plan_class(
    target: str,
    given: set[str],
    name: str | None,
    replicas: int,
    route: str | None,
    env: Env | None,
    canary: float | None,
    user_config: str | None,
    **ingress: Any,
) -> list[Plan]:
    # The `Env` is copied because each one has its files read only once, and a reload must reread them.
    options: ReplicaOptions = {"env": env and replace(env)}
    if "replicas" in given:
        options["replicas"] = replicas
    imports = Imports(Path.cwd())
    try:
        with imports.active():
            cls = import_actor(target)
            name = name or cls.__name__
            exposure = plan_exposure(cls, name, route, **ingress)
            interface_of(cls).constructor.signature.bind()
            if user_config is not None:
                options["user_config"] = convert_config(cls, json.loads(user_config))
    except ValueError as error:
        raise CommandFailed(str(error), BAD_INPUT) from None
    except TypeError as error:
        raise CommandFailed(
            f"cannot deploy {target} with no arguments: {error}; give them in an application file", BAD_INPUT
        ) from None
    keeps_exposure = given.isdisjoint(_INGRESS_OPTIONS)
    return [Plan(name, cls, imports, exposure, options, canary=canary, keeps_exposure=keeps_exposure)]


async def _deploy(plans: list[Plan], address: str | None, dry_run: bool) -> None:
    async with connect(address) as cluster:
        # A file must also work on an empty cluster. With one class, a missing deployment is a mistyped name.
        deploys = await prepare(cluster, plans, uploads=not dry_run, may_skip_canary=bool(plans[0].place))
        if dry_run:
            await preview(deploys)
        else:
            await apply_all(cluster, deploys, "Deployed")


async def _decide(
    names: list[str], is_file: bool, address: str | None, act: Callable[[Cluster, str], Awaitable[None]]
) -> None:
    async with connect(address) as cluster:
        if is_file:
            found = await find_deployments(cluster)
            if not (names := [name for name in names if name in found and found[name].canary_version]):
                raise actors.ActorNotFound(
                    "no deployment of that file has a canary; give a deployment's name"
                )
        for name in names:
            await act(cluster, name)


async def _undeploy(names: list[str], address: str | None, missing_ok: bool) -> None:
    async with connect(address) as cluster:
        for name in names:
            try:
                await remove(cluster, name)
            except actors.ActorNotFound:
                if not missing_ok:
                    raise
                say(f"{name} was not deployed.")
            else:
                say(f"Undeployed {name}.")
