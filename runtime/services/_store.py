"""The part of the head's store that other processes use."""

from abc import abstractmethod

import actors
from runtime.model._bundle import Bundle
from runtime.services._base import SystemService


class StoreService(SystemService):
    """Keeps the bundles of code that clients upload and nodes download."""

    published_as = "store"

    @actors.idempotent
    @abstractmethod
    async def has_code(self, digest: str) -> bool:
        """Whether the store has this bundle. Asking also protects the bundle from pruning for a while."""

    @actors.idempotent
    @abstractmethod
    async def put_code(self, bundle: Bundle) -> None:
        """Store a bundle, and prune old ones that nothing uses."""

    @actors.idempotent
    @abstractmethod
    async def read_code(self, digest: str) -> Bundle | None:
        """Return a bundle, or None if the store does not have it."""
