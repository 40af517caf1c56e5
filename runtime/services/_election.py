"""What a head that shares its store with standby heads can be asked."""

from abc import abstractmethod

import actors
from runtime.services._base import SystemService


class ElectionService(SystemService):
    published_as = "election"

    @actors.idempotent
    @abstractmethod
    async def hand_over(self, epoch: int) -> bool:
        """End the term of `epoch`, if it has not ended. Return False, and lead on, if no standby answers."""

    @actors.idempotent
    @abstractmethod
    async def standbys(self) -> list[str]:
        """Ask the leader for the URLs of the heads that stand by."""
