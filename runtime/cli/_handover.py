"""`runtime handover`."""

import click
import trio

from runtime.cli._connecting import with_session
from runtime.cli._failures import CommandFailed
from runtime.cli._output import examples, say
from runtime.client.session._session import ClusterSession
from runtime.services._election import ElectionService

_POLL_SECONDS = 0.02


@click.command(epilog=examples("runtime handover"))
@with_session
async def handover(session: ClusterSession) -> None:
    """Make a standby head the leader, and the leader a standby."""
    old = (await session.cluster_info.status()).head
    if not old.standbys:
        raise CommandFailed(
            f"the head at {old.address} has no standby; to add one, run `runtime start` on another machine "
            "with the same token and the same [store] in cluster.toml"
        )
    began = trio.current_time()
    if not await ElectionService.at(session.endpoint, session.head).hand_over(old.epoch):
        raise CommandFailed(f"no standby answers ({', '.join(old.standbys)}), so {old.address} still leads")
    while (new := (await session.cluster_info.status()).head).epoch == old.epoch:  # noqa: ASYNC110
        await trio.sleep(_POLL_SECONDS)
    if new.address == old.address:
        raise CommandFailed(f"no standby took over, so {old.address} leads again; read head.log on a standby")
    say(f"{new.address} took over from {old.address} in {trio.current_time() - began:.2f} s.")
