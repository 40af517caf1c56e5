"""Adding what the key store knows to the status of keyed deployments."""

from dataclasses import replace

import trio

from actors.wire import open_nursery
from runtime.base._errors import StoreUnavailable
from runtime.model._status import BacklogStatus, DeploymentStatus
from runtime.model.keyed._keys import decode_key
from runtime.services._key_store import KeyStoreService

_PATIENCE_SECONDS = 2.0


async def with_backlogs(
    deployments: list[DeploymentStatus], store: KeyStoreService
) -> list[DeploymentStatus]:
    """A deployment is not "ready" while its store is away, or while a timer or a post keeps failing."""
    described = list(deployments)

    async def describe(index: int, status: DeploymentStatus) -> None:
        problem: str | None = str(StoreUnavailable(f"it did not answer in {_PATIENCE_SECONDS:g} s"))
        try:
            with trio.move_on_after(_PATIENCE_SECONDS):
                found, problem = await store.backlog(status.name), None
                status = replace(
                    status, backlog=BacklogStatus(found.timers, found.posts, found.overdue, found.failing)
                )
                if (failure := found.oldest_failure) is not None:
                    what = f"the timer {failure.timer!r}" if failure.timer else f"a post of {failure.method}"
                    problem = (
                        f"{what} at the key {decode_key(failure.key)!r:.80} keeps failing: "
                        f"{failure.error!s:.200}; "
                        f"see `runtime keys {status.name} KEY`"
                    )
        except StoreUnavailable as error:
            problem = str(error)
        if problem is not None:
            state = "degraded" if status.state == "ready" else status.state
            status = replace(status, state=state, note="; ".join(filter(None, [problem, status.note])))
        described[index] = status

    async with open_nursery() as nursery:
        for index, status in enumerate(deployments):
            if status.backlog is not None:
                nursery.start_soon(describe, index, status)
    return described
