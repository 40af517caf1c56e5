"""`Cluster.reserve`, in the caller's process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import actors
from actors import wire
from runtime.base._errors import Infeasible
from runtime.client.session._session import ClusterSession
from runtime.model._gangs import GangShape, ReservationSpec, Slot


@asynccontextmanager
async def open_reservation(
    session: ClusterSession, gang: GangShape, wait_for_node: bool
) -> AsyncIterator[list[Slot]]:
    id, directory = session.endpoint.actor_host.new_id(), session.directory
    spec = ReservationSpec(id, gang, session.owner, session.owner_client, session.console, wait_for_node)
    session.owns_actors = True
    graceful = has_ended = False
    try:
        with wire.unwrap_actor_errors(), session.lender.waiting():
            refusal = await directory.reserve(spec)
        if refusal is not None:
            raise Infeasible(refusal.reason)
        yield spec.slots
        await session.endpoint.flush()
        # If the head is down, the clean-up below goes on in the background until it is back.
        with suppress(actors.ActorDied, actors.ActorUnreachable):
            await directory.end_reservation(id, True)
            has_ended = True
        graceful = True
    finally:
        if not has_ended:
            await session.finish_even_if_cancelled(directory.end_reservation, id, graceful)
