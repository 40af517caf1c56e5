"""The key store, which keeps the state of keyed actors. It is either SQLite or Postgres."""

from abc import abstractmethod

import actors
from runtime.model.keyed._records import Batch, Outcome
from runtime.services._base import SystemService


class KeyStoreService(SystemService):
    """Each method makes one attempt of bounded length, and raises `StoreUnavailable` if that fails."""

    published_as = "key-store"

    @actors.shielded
    @abstractmethod
    async def exchange(self, batch: Batch) -> Outcome:
        """Carry out a batch in one transaction, which is on disk before this returns if it has effects."""
