"""The addresses of processes, services and actors. The head stores them, so do not rename their fields."""

from actors._base.quick_dataclass import dataclass


@dataclass(frozen=True)
class Address:
    """The address of a process that accepts connections."""

    url: str
    id: str | None = None
    """Unique to one run of the process. None means whichever process answers at `url`."""
    node: str | None = None
    witness: "Address | None" = None
    """The process whose `DeathReporter` can confirm this one's death. It may have a witness of its own."""


@dataclass(frozen=True)
class Service:
    """An actor that a process has published under a name."""

    address: Address
    name: str


@dataclass(frozen=True)
class Location:
    """Where one incarnation of an actor is running."""

    address: Address | None
    """None if the location is used within the actor's own process."""
    incarnation: int
    pid: int
    node: str | None
    window: int
    """How many unfinished calls each calling process may have at this actor."""
    lost_nodes: tuple[str, ...] = ()
    """Nodes that were declared dead, on which earlier incarnations of the actor may still be running."""
    at_once: int = 1
    """How many calls the actor is sure to run at the same time, if they wait for each other."""
