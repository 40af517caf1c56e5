"""What a node agent asks of an ingress when the node stops."""

from abc import abstractmethod
from typing import TypeAlias

import actors
from runtime.services._base import SystemService

Probe: TypeAlias = tuple[str | None, float]
"""Who asked whether the node is ready, and when, by `time.monotonic`."""


class IngressService(SystemService):
    """A method returns False if it needs more than a second, so that a hung ingress can be told apart."""

    published_as = "server"

    @actors.idempotent
    @abstractmethod
    async def recent_probes(self) -> list[Probe]: ...

    @actors.idempotent
    @abstractmethod
    async def give_notice(self, quiet_seconds: float, probes: list[Probe]) -> bool:
        """Turn unready, and go on serving. Return True once the node's other workers may stop.

        `probes` are those that the node's other ingresses have had.
        """

    @actors.idempotent
    @abstractmethod
    async def finish(self) -> bool:
        """After the notice, close the ports. Return True once no request is in flight."""
