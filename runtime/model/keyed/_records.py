"""What a replica asks of the key store. All that it wants at one time is one `Batch`, and one transaction.

The store keeps, for each deployment:

- **States**, as bytes that only a replica can read.
- **Shards**, each with an owner and an epoch. A replica claims a shard, which raises its epoch, and names
  that epoch in every request. The store refuses an older one, so a replaced owner cannot commit.
- **Holds.** A replica that gives up a shard may hold on to the keys that are in mid-turn, so that one long
  turn does not pause the rest of the shard.
- **Pending messages**: timers, and posts that have not been handled.
- **Receipts** of turns, which say whether a call committed and what its result was.

Times are in seconds from now, because only the store's own clock decides what is due.
"""

from dataclasses import field
from typing import Literal, TypeAlias

from actors.basics import dataclass

CALL_RECEIPT_SECONDS = 15 * 60
IDEMPOTENCY_SECONDS = 24 * 3600

Epochs: TypeAlias = dict[int, int]
"""The epoch at which a replica claimed each of some shards."""


@dataclass(slots=True)
class Receipt:
    """Proof that a turn committed. It belongs to one key, and outlives the deletion of that key."""

    id: bytes
    result: bytes
    digest: bytes | None = None
    """For an idempotency key, a digest of the method and its arguments. Such a receipt is kept for
    `IDEMPOTENCY_SECONDS`, and any other for `CALL_RECEIPT_SECONDS`."""


@dataclass(slots=True)
class Timer:
    seconds: float
    method: str
    arguments: bytes


@dataclass(slots=True)
class Post:
    """A message that is due at once, but not before the earlier ones of its lane have been handled.

    A post to a keyed actor is stored under the receiver's key, and the receiver's commit removes it. Any
    other post is stored under the sender's key, whose owner sends it as a call.
    """

    deployment: str
    key: bytes
    lane: str
    """Names the other end: the sending deployment and key, or else the receiver. It is never empty."""
    method: str
    arguments: bytes
    receiver: bytes | None = None
    """The encoded ref of a receiver that is not keyed."""


@dataclass(slots=True)
class Commit:
    """The effects of one turn, stored together or not at all. One with none only checks the epoch."""

    key: bytes
    epoch: int
    receipts: list[Receipt] = field(default_factory=list)
    """A commit that has effects has at least one. If the first is already stored, this is a repeat."""
    deletes: bool = False
    """Whether to delete the key's state and timers, before `state` and `timers` are applied."""
    state: bytes | None = None
    """The new state, or None if it is unchanged."""
    timers: dict[str, Timer | None] = field(default_factory=dict)
    """By name. Each replaces the timer of that name, under a new id, and None cancels it."""
    posts: list[Post] = field(default_factory=list)
    handles: int | None = None
    """The id of the pending message that the turn handled, which is removed."""


Verdict: TypeAlias = Literal["committed", "fenced", "withdrawn"]
"""A commit is fenced if its epoch is neither its shard's nor that of a hold on its key. It is withdrawn if
the message that it handles is no longer pending. A repeat of one that committed is "committed" in any
case."""


@dataclass(slots=True)
class Load:
    key: bytes
    epoch: int
    wants_state: bool
    receipts: list[bytes] = field(default_factory=list)
    """The ids of the receipts to look for."""


@dataclass(slots=True)
class Loaded:
    status: Literal["loaded", "fenced", "held"]
    """"held" means that one of the batch's `living` has a hold on the key. Anyone else's hold is broken."""
    state: bytes | None = None
    receipts: list[Receipt] = field(default_factory=list)


@dataclass(slots=True)
class Release:
    """Gives up a shard, if it is still at this epoch. Its epoch rises, and it has no owner."""

    shard: int
    epoch: int
    holds: list[bytes] = field(default_factory=list)


@dataclass(slots=True)
class Failure:
    """Notes that a pending message's handler failed, and puts it off."""

    id: int
    attempts: int
    error: str
    retry_seconds: float


@dataclass(slots=True)
class Poll:
    """Asks for the pending messages that are due in some shards, and whether those are still ours."""

    shards: Epochs
    busy_lanes: list[tuple[bytes, str]]
    """The keys and lanes to leave out. A key's timers have the empty lane."""
    limit: int
    crowded_keys: list[bytes] = field(default_factory=list)
    """The keys whose lanes are all to be left out."""
    crowded_lanes: list[str] = field(default_factory=list)
    """The lanes to leave out under every key."""


@dataclass(slots=True)
class Pending:
    """A timer or a post. Ids rise in the order of commit within a lane, and are never used again."""

    id: int
    key: bytes
    lane: str
    method: str
    arguments: bytes
    timer: str | None = None
    """The timer's name, or None for a post."""
    receiver: bytes | None = None
    attempts: int = 0
    error: str | None = None
    seconds: float = 0.0
    """How long it is until this is due. It is negative once this is overdue."""


@dataclass(slots=True)
class Polled:
    due: list[Pending]
    """The posts of each lane are in order, and none is given while an earlier one of its lane is put off.

    Nothing is given for a key that one of the batch's `living` holds.
    """
    next_seconds: float | None
    """How long until the next message that is not yet due, if there is one."""
    lost: list[int]
    """The shards whose epoch has moved on. Nothing is given from those."""


@dataclass(slots=True)
class Batch:
    """Its parts are carried out in the order of these fields. It is safe to repeat a batch."""

    deployment: str
    owner: str
    """The replica's id."""
    living: list[str]
    """The other replicas whose shards and holds are to be respected."""
    commits: list[Commit] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    releases: list[Release] = field(default_factory=list)
    unholds: list[bytes] = field(default_factory=list)
    """The keys on which this owner's holds end."""
    claims: list[int] = field(default_factory=list)
    """Shards to take if none of `living` owns them."""
    seizures: list[int] = field(default_factory=list)
    """Shards to take, whoever owns them."""
    loads: list[Load] = field(default_factory=list)
    poll: Poll | None = None


@dataclass(slots=True)
class Outcome:
    verdicts: list[Verdict]
    claimed: Epochs
    loaded: list[Loaded]
    """The answers to the first loads. It has at least one, and stops early rather than grow very large."""
    polled: Polled | None = None
