"""The service to which every caller of a deployment reports how its requests ended."""

from abc import abstractmethod

import actors
from runtime.model.serving._counts import CountedAs, Counts
from runtime.services._base import SystemService


class RequestCounterService(SystemService):
    """In the head: adds up what the ingresses and the routers have counted."""

    published_as = "requests"

    @actors.idempotent
    @abstractmethod
    async def report(self, sender: str, number: int, counts: dict[CountedAs, Counts]) -> None:
        """Add the requests since the sender's last report. A report that is repeated is added once."""
