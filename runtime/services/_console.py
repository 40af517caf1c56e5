"""How nodes and the head show text to a client."""

from abc import abstractmethod
from typing import NamedTuple

from runtime.services._base import SystemService


class Line(NamedTuple):
    text: str
    is_error: bool


class ConsoleService(SystemService):
    """In each client: prints on its stdout and stderr."""

    published_as = "console"

    @abstractmethod
    async def show(self, label: str, lines: list[Line]) -> None:
        """Print each line with `label` in front of it."""
