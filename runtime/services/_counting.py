"""The service to which every caller of a deployment reports how its requests ended."""

from abc import abstractmethod

import actors
from runtime.model.serving._counts import Report
from runtime.services._base import SystemService


class RequestCounterService(SystemService):
    """In the head: adds up what the ingresses and the routers have counted."""

    published_as = "requests"

    @actors.idempotent
    @abstractmethod
    async def report(self, sender: str, reports: list[Report], wait: bool) -> None:
        """Add the reports, each of them once however often it is sent.

        With `wait`, return only when they are stored, so that the sender need not keep them for a next head.
        """
