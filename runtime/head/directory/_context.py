"""The record that the directory, and each of the head's actors that starts after it, is given."""

from dataclasses import dataclass

from actors.wire import Endpoint
from runtime.base._settings import Settings
from runtime.head.membership._client_leases import ClientLeases
from runtime.head.membership._membership import Membership
from runtime.head.observe._ledger import RequestLedger
from runtime.head.scheduling._scheduler import Scheduler
from runtime.head.storage._store import Store
from runtime.services._key_store import KeyStoreService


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
