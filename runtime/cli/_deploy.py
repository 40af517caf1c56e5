"""`runtime deploy` and `runtime undeploy`, and the options that `runtime serve` shares."""

from collections.abc import Callable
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
from runtime.cli._app_file import is_app_file, load_app, read_deployments
from runtime.cli._applying import apply, prepare, remove
from runtime.cli._connecting import complete_from_cluster
from runtime.cli._failures import BAD_INPUT, CommandFailed
from runtime.cli._options import Checked
from runtime.cli._output import examples, say
from runtime.cli._plans import Plan, import_actor, plan_exposure
from runtime.cli._progress import blocking_progress
from runtime.cli._signals import run
from runtime.client._connect import connect
from runtime.client.code._imports import Imports
from runtime.client.session._session import ClusterSession
from runtime.model._env import Env
from runtime.model.serving._exposure import DEFAULT_REQUEST_TIMEOUT
from runtime.model.serving._spec import MAX_REPLICAS

Planner = Callable[[], list[Plan]]

_OPTIONS_ALLOWED_WITH_FILES = "target", "address", "reload", "http_port", "grpc_port"


def plan_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        _options.address_option,
        _options.env_options,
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
        "runtime deploy app.toml",
    )
)
@plan_options
def deploy(address: str | None, **options: Any) -> None:
    """Keep replicas of an actor class running in the cluster.

    TARGET is FILE.py:CLASS, MODULE:CLASS, or a FILE.toml that declares several deployments. Deploying
    under the same name again rolls to the new code.
    """
    with blocking_progress("Importing"):
        plans = planner(**options)()
    run(_deploy, plans, address)


async def _deployment_names(session: ClusterSession) -> list[str]:
    return [each.name for each in (await session.cluster_info.status()).deployments]


@click.command(epilog=examples("runtime undeploy model", "runtime undeploy app.toml"))
@click.argument("name", shell_complete=complete_from_cluster(_deployment_names))
@_options.address_option
def undeploy(name: str, address: str | None) -> None:
    """Drain a deployment's replicas, and remove it.

    NAME may also be an application file, for all that it declares.
    """
    if is_app_file(name) and Path(name).is_file():
        run(_undeploy, list(reversed(read_deployments(Path(name)))), address, True)
    else:
        try:
            check_name(name)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="'NAME'") from None
        run(_undeploy, [name], address, False)


def planner(target: str, **options: Any) -> Planner:
    """Return a function that makes the plans, reading and importing everything afresh at each call."""
    if not is_app_file(target):
        return partial(_plan_class, target, **options)
    context = click.get_current_context()
    for each in context.command.params:
        source = context.get_parameter_source(str(each.name))
        if each.name not in _OPTIONS_ALLOWED_WITH_FILES and source is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{each.opts[0]} cannot go with an application file; set it in the file")
    return partial(load_app, Path(target))


def _plan_class(
    target: str, name: str | None, replicas: int, route: str | None, env: Env | None, **ingress: Any
) -> list[Plan]:
    imports = Imports(Path.cwd())
    try:
        with imports.active():
            cls = import_actor(target)
            name = name or cls.__name__
            exposure = plan_exposure(cls, name, route, **ingress)
            interface_of(cls).constructor.signature.bind()
    except ValueError as error:
        raise CommandFailed(str(error), BAD_INPUT) from None
    except TypeError as error:
        raise CommandFailed(
            f"cannot deploy {target} with no arguments: {error}; give them in an application file", BAD_INPUT
        ) from None
    # The `Env` is copied because each one has its files read only once, and a reload must reread them.
    return [Plan(name, cls, imports, exposure, {"replicas": replicas, "env": env and replace(env)})]


async def _deploy(plans: list[Plan], address: str | None) -> None:
    async with connect(address) as cluster:
        specs = await prepare(cluster, plans)
        for done, spec in enumerate(specs, start=1):
            try:
                await apply(cluster, spec, "Deployed")
            except actors.ActorError:
                if specs[done:]:
                    say(f"Did not get to {', '.join(each.name for each in specs[done:])}.")
                raise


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
