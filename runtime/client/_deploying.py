"""Asking the head to change a deployment, and putting what happened into words."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVarTuple

import actors
from actors import wire
from runtime.client.session._session import ClusterSession
from runtime.model.serving._versions import Failure, Outcome

logger = logging.getLogger("runtime")

Args = TypeVarTuple("Args")

_MOST_REPEATS = 3
"""There is a limit, because the request may itself be what ends each head."""


async def change_deployment(
    session: ClusterSession, name: str, request: Callable[[*Args], Awaitable[Outcome]], *args: *Args
) -> Outcome:
    """Make a request to the controller. Raises `SpawnFailed` if the change was rolled back."""
    with wire.unwrap_actor_errors(), session.lender.waiting():
        outcome = await _ask_head_after_head(partial(request, *args))
    if outcome.failure is not None:
        raise as_error(session, name, outcome.failure)
    return outcome


async def _ask_head_after_head(request: Callable[[], Awaitable[Outcome]]) -> Outcome:
    """A long rollout can outlast more heads than one idempotent call does."""
    for _ in range(_MOST_REPEATS):
        try:
            return await request()
        except actors.ActorDied as error:
            if not isinstance(error.cause, actors.ProcessExited):
                raise
    return await request()


def as_error(session: ClusterSession, name: str, failure: Failure) -> actors.SpawnFailed:
    error = failure.exit.as_spawn_error(f"a replica of {name}", session.endpoint)
    if failure.summary is not None:
        error.args = (f"{name} {failure.summary}" + f"\n\n{failure.exit.details}".rstrip(),)
    return error


def describe_rivals(name: str, outcome: Outcome) -> list[str]:
    """Say what other requests did to the deployment at the same time."""
    lines = []
    if outcome.followed is not None:
        lines.append(
            f"Another change to {name} was under way, and came first; it left version {outcome.followed}."
        )
    if outcome.overtaken_by is not None:
        lines.append(
            f"Version {outcome.version} of {name} was rolled out, but it is being replaced already: another "
            f"change came at the same time, and asks for version {outcome.overtaken_by}."
        )
    return lines


def log_outcome(name: str, outcome: Outcome) -> None:
    for line in describe_rivals(name, outcome):
        logger.warning("%s", line)
    if not outcome.differences:
        logger.info("%s is unchanged, at version %s.", name, outcome.version)
