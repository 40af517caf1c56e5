"""Where processes and actors are."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Address:
    """A process that can be dialled."""

    url: str
    id: str | None = None
    """Unique to one life of the process. None means whichever process answers at `url`."""
    node: str | None = None
    witness: "Address | None" = None
    """Who can confirm its death. That witness's own witness can, too."""


@dataclass(frozen=True)
class Service:
    """An actor that a process has published under a name."""

    address: Address
    name: str


@dataclass(frozen=True)
class Location:
    """One running incarnation of an actor."""

    address: Address | None
    """None within the actor's own process."""
    incarnation: int
    pid: int
    node: str | None
    window: int
    """How many unfinished calls one process may have there."""
    lost_nodes: tuple[str, ...] = ()
    """Nodes that have been declared dead, on which its earlier incarnations may still be running."""
