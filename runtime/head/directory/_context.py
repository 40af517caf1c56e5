"""The record that the directory, and each of the head's actors that starts after it, is given."""

from collections.abc import Awaitable, Callable
from typing import TypeVarTuple

import trio

from actors import ActorDied, ActorUnreachable
from actors.basics import dataclass
from actors.wire import Endpoint
from runtime.base._settings import Settings
from runtime.head.membership._client_leases import ClientLeases
from runtime.head.membership._membership import Membership
from runtime.head.observe._ledger import RequestLedger
from runtime.head.scheduling._scheduler import Scheduler
from runtime.head.storage._store import Store
from runtime.services._key_store import KeyStoreService

Args = TypeVarTuple("Args")


@dataclass(frozen=True)
class HeadContext:
    endpoint: Endpoint
    settings: Settings
    epoch: int
    store: Store
    scheduler: Scheduler
    membership: Membership
    leases: ClientLeases
    requests: RequestLedger
    key_store: KeyStoreService
    """The first call to it starts the store."""


async def finish_write(seconds: float, write: Callable[[*Args], Awaitable[None]], *args: *Args) -> None:
    """Write to the store even if the caller is cancelled, so that it knows what is stored."""
    try:
        with trio.fail_after(seconds, shield=True):
            await write(*args)
    except (ActorDied, ActorUnreachable):
        # If the store has crashed, the core is restarting. Callers ask again after our death, but not this.
        await trio.lowlevel.checkpoint_if_cancelled()
        raise
