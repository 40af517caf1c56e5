"""`runtime serve`."""

import sys
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
import trio

import actors
from runtime.base._home import Home
from runtime.base._tls import tls_from_environment
from runtime.base._waiting import first_of
from runtime.cli._app_file import is_app_file
from runtime.cli._applying import apply_all, find_deployments, prepare, remove
from runtime.cli._deploy import Planner, plan_options, planner
from runtime.cli._failures import CommandFailed, explain
from runtime.cli._options import DEFAULT_HTTP_PORT, PORT
from runtime.cli._output import examples, say
from runtime.cli._plans import Plan
from runtime.cli._progress import blocking_progress, progress
from runtime.cli._signals import run, wait_for_signal
from runtime.cli._watching import Watch
from runtime.client._cluster import Cluster
from runtime.client._connect import connect
from runtime.client.session._session import current_session
from runtime.launch._private_cluster import open_cluster
from runtime.model.serving._spec import DeploymentSpec

_WATCH_SECONDS = 0.5


@click.command(
    epilog=examples(
        "runtime serve app.py:Model --reload",
        "runtime serve app.py:Model --replicas 2 --route /model --http-port 8080",
        "runtime serve app.toml",
    )
)
@plan_options
@click.option("--reload", is_flag=True, help="Roll to the new code whenever its files are saved.")
@click.option(
    "--http-port",
    type=PORT,
    help=f"For a private cluster. 0 picks a free one. [default: {DEFAULT_HTTP_PORT}]",
)
@click.option("--grpc-port", type=PORT, help="The same for gRPC. [default: 0]")
def serve(
    address: str | None, reload: bool, http_port: int | None, grpc_port: int | None, **options: Any
) -> None:
    """Serve an actor class or an application file until Ctrl-C.

    TARGET is FILE.py:CLASS, MODULE:CLASS or FILE.toml. It uses the running cluster, or else starts a
    private one.
    """
    load, watch = planner(**options), None
    if reload:
        # Cached bytecode would hide an edit that keeps the file's size and is made within the same second.
        sys.dont_write_bytecode = True
        watch = Watch([Path(options["target"]).absolute()] if is_app_file(options["target"]) else [])
    with blocking_progress("Importing"):
        plans = load()
    if watch is not None:
        watch.add_sources(plans)
    run(_serve, plans, load, watch, address, http_port, grpc_port)


def _choose_cluster(
    address: str | None, is_local: bool, http_port: int | None, grpc_port: int | None
) -> AbstractAsyncContextManager[Cluster]:
    if address is None and not is_local:
        say("No cluster is running; starting a private one.")
        port = DEFAULT_HTTP_PORT if http_port is None else http_port
        tls = tls_from_environment()
        # A CA with no certificate is there for connecting to some other cluster.
        return open_cluster(http_port=port, grpc_port=grpc_port or 0, tls=tls if tls and tls.cert else None)
    for flag, protocol, given in ("--http-port", "HTTP", http_port), ("--grpc-port", "gRPC", grpc_port):
        if given:
            say(f"Using the running cluster, which has its own {protocol} port; {flag} does not apply.")
    return connect(address)


async def _serve(
    plans: list[Plan], load: Planner, watch: Watch | None, address: str | None, *ports: int | None
) -> None:
    is_local = address is None and any(
        each.role == "head" or each.is_beside_head for each in Home.default().running()
    )
    opener = _choose_cluster(address, is_local, *ports)
    async with opener as cluster, aclosing(_Serving(cluster)) as serving:
        await serving.move_to(plans)
        await first_of(wait_for_signal, partial(_keep_serving, serving, load, watch, is_local))
        await serving.move_to([])


async def _keep_serving(serving: "_Serving", load: Planner, watch: Watch | None, is_local: bool) -> None:
    say("Stop with Ctrl-C." if watch is None else "Watching for edits. Stop with Ctrl-C.")
    while True:
        match await first_of(
            serving.wait_removed_by_others,
            serving.wait_stopped if is_local else trio.sleep_forever,
            watch.wait_changed if watch else trio.sleep_forever,
        ):
            case str(reason):
                raise CommandFailed(reason)
            case list(changed) if watch:
                await _reload(serving, load, watch, changed)


async def _reload(serving: "_Serving", load: Planner, watch: Watch, changed: list[Path]) -> None:
    say(f"Reloading, for {changed[0].name}{f' and {len(changed) - 1} more' if changed[1:] else ''}.")
    try:
        async with progress("Importing"):
            plans = await trio.to_thread.run_sync(load, abandon_on_cancel=True)
        watch.add_sources(plans)
        if not await serving.move_to(plans):
            say("That changes nothing.")
    except (actors.ActorError, CommandFailed) as error:
        watch.add_neighbours()
        say(f"Error: {explain(error)}", "The last version that worked is still serving.", error=True)


class _Serving:
    """The deployments that `runtime serve` has made, and that it removes when it exits."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._session = current_session()
        self._deployed: dict[str, DeploymentSpec | None] = {}
        """Each deployment's spec, or None until its first deploy has finished."""
        self._versions: dict[str, set[str]] = {}
        """The versions that each deployment has had from us."""

    async def move_to(self, plans: list[Plan]) -> bool:
        """Deploy `plans` and remove our other deployments. Return whether anything changed."""
        before, wanted = dict(self._deployed), {each.name for each in plans}
        leaving = [name for name in reversed(before) if name not in wanted]
        deploys = []
        if plans:
            if taken := (wanted - before.keys()) & (await find_deployments(self._cluster)).keys():
                raise CommandFailed(
                    f"a deployment named {min(taken)!r} already exists; choose another name, "
                    "or update it with `runtime deploy`"
                )
            deploys = await prepare(self._cluster, plans, leaving)
        specs = [each.spec for each in deploys]
        # A renamed deployment must give up its route before the new name can take it.
        await self._remove([name for name in leaving if _clashes_with_any(before[name], specs)])
        self._deployed |= dict.fromkeys(each.name for each in specs if each.name not in before)
        try:
            outcomes = await apply_all(self._cluster, deploys, "Serving", shows_unchanged=False)
        except actors.SpawnFailed:
            self._deployed = {name: spec for name, spec in self._deployed.items() if name in before}
            raise
        for spec, outcome in zip(specs, outcomes, strict=True):
            self._deployed[spec.name] = spec
            self._versions.setdefault(spec.name, set()).add(outcome.version)
        await self._remove([name for name in leaving if name in self._deployed])
        return bool(leaving) or any(each.differences for each in outcomes)

    async def aclose(self) -> None:
        for name in reversed(self._deployed):
            await self._session.finish_even_if_cancelled(self._session.controller.abort, name)

    async def wait_removed_by_others(self) -> str:
        while True:
            found = await find_deployments(self._cluster)
            for name, spec in self._deployed.items():
                now = found.get(name)
                # An update that is still under way may yet be rolled back to our version.
                if spec and not (now and (now.version in self._versions[name] or now.state == "updating")):
                    del self._deployed[name]
                    return f"{name} was removed or replaced by another command"
            await trio.sleep(_WATCH_SECONDS)

    async def wait_stopped(self) -> str:
        # While a node is left, the head may only have crashed, and the deployments still answer.
        home = Home.default()
        while home.running() or home.running("supervisor"):  # noqa: ASYNC110 (the records are files)
            await trio.sleep(_WATCH_SECONDS)
        names = list(self._deployed)
        self._deployed.clear()
        return "the cluster was stopped; " + "; ".join(
            f"{name} returns at its next start, until `runtime undeploy {name}`" for name in names
        )

    async def _remove(self, names: list[str]) -> None:
        for name in names:
            with suppress(actors.ActorNotFound):
                await remove(self._cluster, name)
            del self._deployed[name]


def _clashes_with_any(old: DeploymentSpec | None, specs: list[DeploymentSpec]) -> bool:
    exposure = old and old.exposure
    return any(exposure and each.exposure and exposure.clash_with(each.exposure) for each in specs)
