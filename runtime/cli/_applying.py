"""Turning plans into running deployments. All the plans are checked before any is applied."""

import shlex
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import trio

import actors
from actors.wire import make_ref, unwrap_actor_errors
from runtime.base._errors import Infeasible
from runtime.cli._failures import CommandFailed, exit_code_of, explain
from runtime.cli._output import say
from runtime.cli._plans import Peer, Plan
from runtime.cli._progress import progress
from runtime.client._cluster import Cluster
from runtime.client._deploy_options import inherit_exposure, make_deploy, make_spec
from runtime.client._deploying import as_error, change_deployment, describe_rivals
from runtime.client.session._session import current_session
from runtime.model._needs import Needs
from runtime.model._status import DeploymentStatus, shape_of_demand
from runtime.model.serving._exposure import check_no_clash
from runtime.model.serving._spec import DeploymentSpec
from runtime.model.serving._versions import (
    FIRST_VERSION,
    Deploy,
    Failure,
    Outcome,
    Versions,
    after_deploy,
    describe_differences,
    show_replicas,
    show_share,
)

_MISTAKES = actors.SpawnFailed, actors.NameTaken, actors.ActorNotFound, actors.EncodingError, TypeError


async def prepare(
    cluster: Cluster,
    plans: list[Plan],
    leaving: Collection[str] = (),
    *,
    uploads: bool = True,
    may_skip_canary: bool = True,
) -> list[Deploy]:
    """Upload the plans' code, and check them against the cluster's deployments, other than `leaving`.

    With `may_skip_canary`, a deployment's first version gets all traffic, as it has no other to run beside.
    """
    session = current_session()
    deploys: list[Deploy] = []
    async with progress("Checking and uploading"):
        exposures, existing = await session.controller.exposures(), await find_deployments(cluster)
        for plan in plans:
            with _locating_errors(plan):
                for peer in plan.peers:
                    if peer.name not in [each.spec.name for each in deploys]:
                        await cluster.lookup(peer.cls, peer.name)
                if may_skip_canary and plan.name not in existing:
                    plan = replace(plan, canary=None)
                spec = await _make_spec(plan, uploads)
                deploy = make_deploy(session, plan.cls, spec, plan.options, plan.canary)
                # A file says all that a deployment is to be, so nothing is kept for a key that it leaves out.
                deploys.append(replace(deploy, omitted=()) if plan.place else deploy)
                await _check_name_is_free(spec.name)
                await _check_feasible(spec.needs)
                exposures.pop(spec.name, None)
                for name, other in exposures.items():
                    if name not in leaving:
                        check_no_clash(spec.exposure, name, other)
    return deploys


async def preview(deploys: list[Deploy]) -> None:
    for deploy in deploys:
        before = await current_session().controller.versions(name := deploy.spec.name)
        after = after_deploy(before, deploy)
        spec, differences = after.newest, describe_differences(before, after)
        replicas = show_replicas(spec.replicas)
        if before is None:
            route = f", at {spec.exposure.route}" if spec.exposure and spec.exposure.route else ""
            say(f"Would create {name} with {replicas} of version {spec.revision}{route}.")
            continue
        if not differences:
            effect = f"{name} is unchanged, at version {spec.revision}."
        elif after.canary is not None and spec.revision not in [each.revision for each in before.specs]:
            effect = (
                f"Would start version {spec.revision} of {name} as a canary, beside {after.current.revision}:"
            )
        elif after.current.revision != before.current.revision:
            versions = f"from version {before.current.revision} to {spec.revision}"
            effect = f"Would roll {name} {versions}, replacing its replicas:"
        else:
            effect = f"Would update {name}, with no restart:"
        say(effect, *(f"  {each}" for each in differences))
    say("This was a dry run, so nothing was changed.")


async def apply_all(
    cluster: Cluster, deploys: list[Deploy], verb: str, shows_unchanged: bool = True
) -> list[Outcome]:
    """Apply all the deploys in order. If one fails, or this is interrupted, undo those before it."""
    session = current_session()
    outcomes: list[Outcome] = []
    applied: list[tuple[Deploy, Versions | None]] = []
    try:
        for deploy in deploys:
            name = deploy.spec.name
            if len(deploys) > 1:
                applied.append((deploy, await session.controller.versions(name)))
            async with progress(
                f"Deploying {name}", partial(_describe_wait, cluster, name, deploy.spec.needs)
            ):
                outcomes.append(
                    outcome := await change_deployment(session, name, session.controller.deploy, deploy)
                )
            if outcome.differences or shows_unchanged:
                await _report(cluster, deploy.spec, outcome, verb)
            if not outcome.differences:
                del applied[-1:]
    except trio.Cancelled:
        for deploy, before in reversed(applied):
            await session.finish_even_if_cancelled(
                session.controller.restore, deploy.spec.name, deploy.id, before
            )
        if applied:
            say(f"Rolling back {', '.join(each.spec.name for each, _ in applied)}.")
        raise
    except Exception:
        if skipped := deploys[len(outcomes) + 1 :]:
            say(f"Did not get to {', '.join(each.spec.name for each in skipped)}.")
        for deploy, before in reversed(applied):
            await _undo(cluster, deploy, before, has_succeeded=deploy in deploys[: len(outcomes)])
        raise
    return outcomes


async def _undo(cluster: Cluster, deploy: Deploy, before: Versions | None, has_succeeded: bool) -> None:
    session, name = current_session(), deploy.spec.name
    try:
        async with progress(f"Rolling back {name}", partial(_describe_wait, cluster, name)):
            with unwrap_actor_errors():
                result = await session.controller.restore(name, deploy.id, before)
        if isinstance(result, Failure):
            raise as_error(session, name, result)
    except actors.ActorError as error:
        say(f"Could not roll back {name}: {explain(error)}", error=True)
    else:
        if result:
            say(
                f"Rolled back {name}"
                + (f" to version {before.current.revision}." if before else ", which was new.")
            )
        elif has_succeeded:
            say(f"Did not roll back {name}, because something else has changed it since.")


async def promote_canary(cluster: Cluster, name: str) -> None:
    outcome = await _request(cluster, name, "Promoting", current_session().controller.promote)
    say(f"Promoted {name} to version {outcome.version}, with {show_replicas(outcome.replicas)}.")


async def roll_back(cluster: Cluster, name: str) -> None:
    outcome = await _request(cluster, name, "Rolling back", current_session().controller.rollback)
    say(f"Rolled back {name} to version {outcome.version}, with {show_replicas(outcome.replicas)}.")


async def _request(
    cluster: Cluster, name: str, doing: str, request: Callable[[str, str], Awaitable[Outcome]]
) -> Outcome:
    session = current_session()
    async with progress(f"{doing} {name}", partial(_describe_wait, cluster, name)):
        outcome = await change_deployment(session, name, request, name, session.endpoint.actor_host.new_id())
    for line in describe_rivals(name, outcome):
        say(line)
    return outcome


async def _report(cluster: Cluster, spec: DeploymentSpec, outcome: Outcome, verb: str) -> None:
    name, replicas = spec.name, show_replicas(outcome.replicas)
    for line in describe_rivals(name, outcome):
        say(line)
    if outcome.overtaken_by is not None:
        return
    if outcome.share is not None:
        canary = f"version {outcome.version} as a canary, with {show_share(outcome.share)} of the traffic"
        say(
            f"{verb} {name} {canary}."
            if outcome.differences
            else f"{name} is unchanged, and still has {canary}.",
            f"  Finish with `runtime promote {shlex.quote(name)}` or `runtime rollback {shlex.quote(name)}`.",
        )
        return
    if not outcome.differences:
        say(f"{name} is unchanged, with {replicas} of version {outcome.version}; nothing to do.")
    else:
        say(f"{verb} {name} with {replicas}.")
    if outcome.differences and outcome.differences != FIRST_VERSION:
        say(f"  Version {outcome.version}. What changed: {'; '.join(outcome.differences)}.")
    status, urls = await cluster.status(), []
    if (exposure := spec.exposure) is not None:
        base = f"{status.http_url}{(exposure.route or '').rstrip('/')}"
        key = "/{key}" if spec.keyed else ""
        urls += [f"  POST {base}{key}/{method}" for method in exposure.methods]
        urls += [f"  ASGI {base}/"] if exposure.has_app else []
        urls += [f"  gRPC {status.grpc_address} {path[1:]}" for path in exposure.grpc_methods]
    say(*urls or ["  It has no route to any @runtime.endpoint, so it is reached only through handles."])


async def remove(cluster: Cluster, name: str) -> None:
    async with progress(f"Draining {name}"):
        await cluster.undeploy(name)


async def find_deployments(cluster: Cluster) -> dict[str, DeploymentStatus]:
    return {each.name: each for each in (await cluster.status()).deployments}


async def _make_spec(plan: Plan, uploads: bool) -> DeploymentSpec:
    session = current_session()

    def resolve(value: Any) -> Any:
        return make_ref(value.cls, session.routers.target(value.name)) if isinstance(value, Peer) else value

    kwargs = {name: resolve(value) for name, value in plan.kwargs.items()}
    exposure = plan.exposure
    with plan.imports.active():
        if plan.canary is not None and plan.keeps_exposure:
            exposure = await inherit_exposure(session, plan.cls, plan.name, plan.version)
        return await make_spec(
            session,
            (plan.cls, tuple(map(resolve, plan.args)), kwargs),
            plan.options,
            name=plan.name,
            exposure=exposure,
            version=plan.version,
            max_unavailable=plan.max_unavailable,
            uploads=uploads,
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


async def _describe_wait(cluster: Cluster, name: str, needs: Needs | None = None) -> str:
    status = await cluster.status()
    found = next((each for each in status.deployments if each.name == name), None)
    if found is None:
        return ""
    wanted = found.version, found.canary_version
    running = [each.version in wanted for each in found.replicas if each.state == "running"]
    parts = [f"{sum(running)} of {found.target} ready"]
    if sum(running) >= found.target and not all(running):
        parts.append("comparing it with the old version")
    if draining := sum(each.state == "draining" for each in found.replicas):
        parts.append(f"{draining} draining")
    for each in status.demands:
        if needs is not None and (shape := shape_of_demand(each)) == needs.shape:
            parts.append(f"{each.count} waiting for {shape} ({each.verdict})")
    return ", ".join(parts)
