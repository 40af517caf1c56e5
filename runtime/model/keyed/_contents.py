"""What the key store tells the head and the commands about what it holds."""

from dataclasses import field

from actors.basics import dataclass
from runtime.model.keyed._records import Pending

MAX_COUNTED = 10_000
"""A `Backlog` counts no further than this, so that it is quick whatever the store holds."""
OVERDUE_SECONDS = 5.0


@dataclass(frozen=True)
class Backlog:
    """One deployment's pending messages."""

    timers: int = 0
    posts: int = 0
    overdue: int = 0
    """How many have been due for more than `OVERDUE_SECONDS`."""
    failing: int = 0
    oldest_failure: Pending | None = None
    """Its arguments are left out."""


@dataclass(frozen=True)
class KeyContents:
    state: bytes | None = None
    pending: list[Pending] = field(default_factory=list)
    """The first timers in the order in which they are due, and then the first posts, failing ones first."""
    has_more: bool = False
    """Whether the key has pending messages beyond those."""
