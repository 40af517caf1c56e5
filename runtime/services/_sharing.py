"""What processes ask of each other in order to fetch a shared value."""

from abc import abstractmethod
from collections.abc import AsyncIterator

import actors
from actors.basics import dataclass
from actors.wire import Address
from runtime.services._base import SystemService


@dataclass(frozen=True)
class Ticket:
    """Says where to get a shared value. It is in each message that names the value."""

    id: bytes
    size: int
    owner: Address
    """The process that shared the value."""
    holder: Address
    """The sender's node, or the sender itself if it is a client."""
    may_forward: bool
    """Whether a receiver may send the name on. If not, it sends a copy."""


class SharingService(SystemService):
    """In each node agent, and in any other process that has used a shared value."""

    published_as = "shared"

    @actors.stream
    @abstractmethod
    async def hold(self, ticket: Ticket, fetch: bool) -> AsyncIterator[tuple[int, int]]:
        """Keep a value for as long as this stream is open. Its one item is the file's pid and descriptor.

        A value that is not here is fetched if `fetch` is true, and else raises `SharedValueUnavailable`.
        """
        raise NotImplementedError
        yield

    @actors.idempotent
    @abstractmethod
    async def read(self, id: bytes, start: int, length: int) -> bytes:
        """Return part of a value that the caller holds."""

    @actors.idempotent
    @abstractmethod
    async def wait_for_end(self, id: bytes) -> None:
        """Wait until this process, the value's owner, has left the block that shares it."""
