"""What a node agent asks of its ingress when the node stops."""

from abc import abstractmethod

import actors
from runtime.services._base import SystemService


class IngressService(SystemService):
    """Each method returns False if it needs more than a second, so that a hung ingress can be told apart."""

    published_as = "server"

    @actors.idempotent
    @abstractmethod
    async def give_notice(self, quiet_seconds: float) -> bool:
        """Turn unready, and go on serving. Return True once the node's other workers may stop."""

    @actors.idempotent
    @abstractmethod
    async def finish(self) -> bool:
        """After the notice, close the ports. Return True once no request is in flight."""
