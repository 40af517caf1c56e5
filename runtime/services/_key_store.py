"""The key store, which keeps the state of keyed actors. It is either SQLite or Postgres."""

from abc import abstractmethod

import actors
from actors.basics import dataclass
from actors.wire import Address
from runtime.model._store_url import PostgresUrl
from runtime.model.keyed._contents import Backlog, KeyContents
from runtime.model.keyed._records import Batch, Outcome
from runtime.services._base import SystemService


class KeyStoreService(SystemService):
    """Each method makes one attempt of bounded length, and raises `StoreUnavailable` if that fails."""

    published_as = "key-store"

    @actors.shielded
    @abstractmethod
    async def exchange(self, batch: Batch) -> Outcome:
        """Carry out a batch in one transaction, which is on disk before this returns if it has effects."""

    @abstractmethod
    async def seconds_until_due(self, deployment: str) -> float | None:
        """Return the time until a message is due, which is negative if one is, or None if none waits."""

    @abstractmethod
    async def backlog(self, deployment: str) -> Backlog:
        """Count a deployment's pending messages."""

    @abstractmethod
    async def list_keys(self, deployment: str, prefix: bytes, after: bytes, limit: int) -> list[bytes]:
        """Return, in order, the first keys above `after` that have a state, a timer or a post."""

    @abstractmethod
    async def read_key(self, deployment: str, key: bytes) -> KeyContents:
        """Return a key's state and its first pending messages. Large arguments are left empty."""

    @actors.shielded
    @abstractmethod
    async def remove_pending(self, deployment: str, id: int) -> bool:
        """Remove a timer or a post, and return whether it was there. A turn that handles it is withdrawn."""

    @actors.shielded
    @abstractmethod
    async def delete_key(self, deployment: str, key: bytes) -> bool:
        """Delete a key's state, timers and posts, and return whether it had any.

        This raises the epoch of its shard, so a replica that has the key in memory cannot write it back.
        """


@dataclass(frozen=True)
class StoreProcess:
    """The process that has the SQLite store."""

    address: Address
    pid: int


@dataclass(frozen=True)
class StoreTrouble:
    """Why the store's process cannot start."""

    reason: str


StorePlace = StoreProcess | PostgresUrl | StoreTrouble


class StoreKeeperService(SystemService):
    """The head's actor that says where the key store is, and keeps the process of an SQLite one running."""

    published_as = "store-keeper"

    @actors.idempotent
    @abstractmethod
    async def locate(self, known: StorePlace | None) -> StorePlace:
        """Start the store if it is not running, and wait until its place is another than `known`."""

    @actors.idempotent
    @abstractmethod
    async def peek(self) -> StorePlace | None:
        """Return the store's place without starting it, or None if it is SQLite and is not running."""
