"""Turning plans into running deployments. All the plans are checked before any is applied."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import actors
from actors.wire import make_ref, unwrap_actor_errors
from runtime.base._errors import Infeasible
from runtime.cli._failures import CommandFailed, exit_code_of
from runtime.cli._output import say
from runtime.cli._plans import Peer, Plan
from runtime.cli._progress import progress
from runtime.client._cluster import Cluster
from runtime.client._deploy_options import make_spec
from runtime.client.session._session import current_session
from runtime.model._needs import Needs
from runtime.model._status import DeploymentStatus, shape_of_demand
from runtime.model.serving._exposure import check_no_clash
from runtime.model.serving._spec import Autoscale, DeploymentSpec

_MISTAKES = actors.SpawnFailed, actors.NameTaken, actors.ActorNotFound, actors.EncodingError, TypeError


async def prepare(cluster: Cluster, plans: list[Plan], leaving: Collection[str] = ()) -> list[DeploymentSpec]:
    """Upload the plans' code, and check them against the cluster's deployments, other than `leaving`."""
    session = current_session()
    specs: list[DeploymentSpec] = []
    async with progress("Checking and uploading"):
        exposures = await session.controller.exposures()
        for plan in plans:
            with _locating_errors(plan):
                for peer in plan.peers:
                    if peer.name not in [each.name for each in specs]:
                        await cluster.lookup(peer.cls, peer.name)
                specs.append(spec := await _make_spec(plan))
                await _check_name_is_free(spec.name)
                await _check_feasible(spec.needs)
                exposures.pop(spec.name, None)
                for name, other in exposures.items():
                    if name not in leaving:
                        check_no_clash(spec.exposure, name, other)
    return specs


async def apply(cluster: Cluster, spec: DeploymentSpec, verb: str) -> None:
    async with progress(f"Deploying {spec.name}", partial(_describe_wait, cluster, spec)):
        await current_session().deploy(spec)
    status, urls = await cluster.status(), []
    if (exposure := spec.exposure) is not None:
        base = f"{status.http_url}{(exposure.route or '').rstrip('/')}"
        urls += [f"  POST {base}/{method}" for method in exposure.methods]
        urls += [f"  ASGI {base}/"] if exposure.has_app else []
        urls += [f"  gRPC {status.grpc_address} {path[1:]}" for path in exposure.grpc_methods]
    count = spec.replicas
    shown = f"{count.min} to {count.max}" if isinstance(count, Autoscale) else count
    say(
        f"{verb} {spec.name} with {shown} replica{'' if count == 1 else 's'}.",
        *urls or ["  It has no route to any @runtime.endpoint, so it is reached only through handles."],
    )


async def remove(cluster: Cluster, name: str) -> None:
    async with progress(f"Draining {name}"):
        await cluster.undeploy(name)


async def find_deployments(cluster: Cluster) -> dict[str, DeploymentStatus]:
    return {each.name: each for each in (await cluster.status()).deployments}


async def _make_spec(plan: Plan) -> DeploymentSpec:
    session = current_session()

    def resolve(value: Any) -> Any:
        return make_ref(value.cls, session.routers.target(value.name)) if isinstance(value, Peer) else value

    kwargs = {name: resolve(value) for name, value in plan.kwargs.items()}
    with plan.imports.active():
        return await make_spec(
            session,
            (plan.cls, tuple(map(resolve, plan.args)), kwargs),
            plan.options,
            name=plan.name,
            exposure=plan.exposure,
            version=plan.version,
            max_unavailable=plan.max_unavailable,
        )


async def _check_name_is_free(name: str) -> None:
    with suppress(actors.ActorNotFound), unwrap_actor_errors():
        if (await current_session().directory.lookup(name)).id is not None:
            raise actors.NameTaken(f"an actor is already named {name!r}; stop it or pick another name")


async def _check_feasible(needs: Needs) -> None:
    if not needs.wait_for_node and (reason := await current_session().autoscaler.check_feasible(needs.shape)):
        raise Infeasible(f"its replicas cannot start: {reason}")


@contextmanager
def _locating_errors(plan: Plan) -> Iterator[None]:
    try:
        yield
    except _MISTAKES as error:
        raise CommandFailed(f"{plan.place} {error}".lstrip(), exit_code_of(error)) from None


async def _describe_wait(cluster: Cluster, spec: DeploymentSpec) -> str:
    status = await cluster.status()
    found = next((each for each in status.deployments if each.name == spec.name), None)
    if found is None:
        return ""
    ready = sum(each.state == "running" and each.version == spec.revision for each in found.replicas)
    parts = [f"{ready} of {found.target} ready"]
    if draining := sum(each.state == "draining" for each in found.replicas):
        parts.append(f"{draining} draining")
    for each in status.demands:
        if (shape := shape_of_demand(each)) == spec.needs.shape:
            parts.append(f"{each.count} waiting for {shape} ({each.verdict})")
    return ", ".join(parts)
