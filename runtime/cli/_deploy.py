"""`runtime serve`, `runtime deploy` and `runtime undeploy`."""

import os
import re
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import click
import trio

import actors
from actors.wire import interface_of
from runtime._cluster import Cluster
from runtime._connect import connect, open_cluster
from runtime._home import Home
from runtime._session import current_session
from runtime._status import DeploymentStatus
from runtime._text import check_name
from runtime._waiting import first_of
from runtime.cli._failures import CommandFailed
from runtime.cli._options import DEFAULT_HTTP_PORT, address_option, checked, parse_port, whole_number
from runtime.cli._output import say
from runtime.cli._signals import run, wait_for_signal
from runtime.code import import_target
from runtime.serve._decorators import app_method, public_methods
from runtime.serve._exposure import DEFAULT_REQUEST_TIMEOUT, Exposure, expose

_MAX_REPLICAS = 10_000
_WATCH_SECONDS = 0.5


@dataclass(frozen=True)
class _Plan:
    cls: type[actors.Actor]
    name: str
    replicas: int
    route: str | None
    ingress_options: dict[str, Any] = field(repr=False)
    exposure: Exposure | None


def _read_token(variable: str) -> str:
    if not (token := os.environ.get(variable, "").strip()):
        # The name is not repeated, in case it is the token itself.
        raise ValueError("that variable is unset or empty; give the name of one that holds the token")
    return token


def _plan_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        address_option,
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
            metavar="VARIABLE",
            callback=checked(_read_token),
            help="Require the bearer token that is in this environment variable.",
        ),
        click.option("--grpc", is_flag=True, help="Serve its @runtime.grpc_method methods."),
        click.option(
            "--route", metavar="/PATH", help="Where its endpoints are served. [default: /name, in lower case]"
        ),
        click.option(
            "--replicas",
            metavar="N",
            default="1",
            callback=checked(whole_number(1, _MAX_REPLICAS)),
            show_default=True,
            help="How many copies to keep running.",
        ),
        click.option(
            "--name", callback=checked(check_name), help="The deployment's name. [default: the class's]"
        ),
        click.argument("target", metavar="FILE.py:CLASS"),
    ):
        command = option(command)
    return command


@click.command()
@_plan_options
@click.option(
    "--http-port",
    metavar="PORT",
    callback=checked(parse_port),
    help=f"For a private cluster. 0 picks a free one. [default: {DEFAULT_HTTP_PORT}]",
)
@click.option(
    "--grpc-port", metavar="PORT", callback=checked(parse_port), help="The same for gRPC. [default: 0]"
)
def serve(address: str | None, http_port: int | None, grpc_port: int | None, **options: Any) -> None:
    """Serve an actor class in the foreground, until Ctrl-C.

    It uses the running cluster, or else starts a private one. MODULE:CLASS also works.
    """
    run(_serve, _make_plan(**options), address, http_port, grpc_port)


@click.command()
@_plan_options
def deploy(address: str | None, **options: Any) -> None:
    """Keep replicas of an actor class running in the cluster.

    Deploying under the same name again rolls to the new code. MODULE:CLASS also works.
    """
    run(_deploy, _make_plan(**options), address)


@click.command()
@click.argument("name", callback=checked(check_name))
@address_option
def undeploy(name: str, address: str | None) -> None:
    """Drain a deployment's replicas, and remove it."""
    run(_undeploy, name, address)


def default_route(name: str) -> str:
    return "/" + "-".join(re.findall(r"[a-z0-9_]+", name.lower()))


def _make_plan(target: str, name: str | None, replicas: int, route: str | None, **ingress: Any) -> _Plan:
    cls = import_target(target)
    if not (isinstance(cls, type) and issubclass(cls, actors.Actor)):
        raise CommandFailed(f"{target} is not a subclass of actors.Actor")
    name = name or cls.__name__
    try:
        interface = interface_of(cls)
        if route is None and (public_methods(interface) or app_method(interface)):
            route = default_route(name)
        exposure = expose(interface, route, **ingress)
    except (TypeError, ValueError, ModuleNotFoundError) as error:
        raise CommandFailed(str(error)) from None
    return _Plan(cls, name, replicas, route, ingress, exposure)


async def _deploy(plan: _Plan, address: str | None) -> None:
    async with connect(address) as cluster:
        await _roll_out(cluster, plan)
        await _announce(cluster, plan, "Deployed")


async def _undeploy(name: str, address: str | None) -> None:
    async with connect(address) as cluster:
        await cluster.undeploy(name)
    say(f"Undeployed {name}.")


async def _serve(plan: _Plan, address: str | None, http_port: int | None, grpc_port: int | None) -> None:
    is_local = address is None and any(each.role == "head" for each in Home.default().running())
    is_private = address is None and not is_local
    async with _open_any_cluster(address, is_private, http_port, grpc_port) as cluster:
        if await _find(cluster, plan.name):
            raise CommandFailed(
                f"a deployment named {plan.name!r} already exists; choose another --name, "
                "or update it with `runtime deploy`"
            )
        session = current_session()
        is_ours = True
        try:
            await _roll_out(cluster, plan)
            deployed = await _find(cluster, plan.name)
            await _announce(cluster, plan, "Serving")
            say("Stop with Ctrl-C.")
            version = deployed.version if deployed else None
            if reason := await first_of(
                wait_for_signal,
                partial(_wait_taken_away, cluster, plan.name, version),
                partial(_wait_stopped, plan.name) if is_local else trio.sleep_forever,
            ):
                is_ours = False
                raise CommandFailed(reason)
            with suppress(actors.ActorNotFound):
                await cluster.undeploy(plan.name)
            is_ours = False
        finally:
            if is_ours:
                await session.see_through(session.controller.abort, plan.name)


def _open_any_cluster(
    address: str | None, is_private: bool, http_port: int | None, grpc_port: int | None
) -> AbstractAsyncContextManager[Cluster]:
    if is_private:
        say("No cluster is running; starting a private one.")
        return open_cluster(
            http_port=DEFAULT_HTTP_PORT if http_port is None else http_port, grpc_port=grpc_port or 0
        )
    if http_port:
        say("Using the running cluster, which has its own HTTP port; --http-port does not apply.")
    if grpc_port:
        say("Using the running cluster, which has its own gRPC port; --grpc-port does not apply.")
    return connect(address)


async def _roll_out(cluster: Cluster, plan: _Plan) -> None:
    try:
        await cluster.deploy(
            plan.cls, name=plan.name, replicas=plan.replicas, route=plan.route, **plan.ingress_options
        )
    except TypeError as error:
        raise CommandFailed(f"cannot deploy {plan.cls.__name__} with no arguments: {error}") from None


async def _announce(cluster: Cluster, plan: _Plan, verb: str) -> None:
    status, urls = await cluster.status(), []
    if (exposure := plan.exposure) is not None:
        base = f"{status.http_url}{(exposure.route or '').rstrip('/')}"
        urls += [f"  POST {base}/{method}" for method in exposure.methods]
        urls += [f"  ASGI {base}/"] if exposure.has_app else []
        urls += [f"  gRPC {status.grpc_address} {path[1:]}" for path in exposure.grpc_methods]
    say(
        f"{verb} {plan.name} with {plan.replicas} replica{'s' if plan.replicas > 1 else ''}.",
        *urls or ["  It has no @runtime.endpoint methods, so it is reached only through handles."],
    )


async def _find(cluster: Cluster, name: str) -> DeploymentStatus | None:
    return next((each for each in (await cluster.status()).deployments if each.name == name), None)


async def _wait_taken_away(cluster: Cluster, name: str, version: str | None) -> str:
    # An update that is still under way may yet be rolled back to our version.
    while (found := await _find(cluster, name)) and (  # noqa: ASYNC110 (status has no feed)
        found.version == version or found.state == "updating"
    ):
        await trio.sleep(_WATCH_SECONDS)
    return f"{name} was removed or replaced by another command"


async def _wait_stopped(name: str) -> str:
    # While a node is left, the head may only have crashed, and the deployment still answers.
    while Home.default().running():  # noqa: ASYNC110 (the records are files)
        await trio.sleep(_WATCH_SECONDS)
    return f"the cluster was stopped; {name} returns at its next start, until `runtime undeploy {name}`"
