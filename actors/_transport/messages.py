"""The kinds of message on a link. A message is a list: its kind, a call id, then its fields."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

from actors._values.payloads import size_of

WireMessage: TypeAlias = Sequence[Any]

# Caller to callee: actor, method, chain, trace, the routing key if there is one, payload.
CALL_REQUEST = 0
TELL_REQUEST = 1
STREAM_REQUEST = 2
# Caller to callee. CANCEL has no fields, and CREDIT has the number of further items that may be sent, or
# of bytes in a duplex call.
CANCEL = 3
CREDIT = 4
# Callee to caller: load, payload. Each request gets exactly one of the last three.
ITEM = 5
RESULT = 6
RAISED = 7
FAILED = 8
# Parts of a large message, by transfer id. CHUNK has a piece of the payload, CHUNKS_END has the message's
# other fields, and CHUNKS_DROPPED withdraws the message.
CHUNK = 9
CHUNKS_END = 10
CHUNKS_DROPPED = 11
# The sender is closing for good. The payload is its death notice.
GOODBYE = 12
# RING_OFFER has the pid, descriptor and nonce of shared memory, and RING_ANSWER says whether it opened.
RING_OFFER = 13
RING_ANSWER = 14
# For a duplex call, which starts as a stream. Caller to callee: INPUT has a payload, and an empty one is the
# last. Callee to caller: INPUT_CREDIT has the number of further bytes that may be sent, and PARKED says that
# the call no longer counts as load.
INPUT = 15
INPUT_CREDIT = 16
PARKED = 17
# Callee to caller, for a method that has `reports_wait`: the microseconds that the request waited to start.
WAITED = 18
# Caller to callee, ahead of a request with the same id: it is a last attempt, and should run alone.
ALONE = 19
# From the leader of a group, when its members change: their URLs.
MEMBERS = 20

STREAM_CREDIT = 32
"""How many items a producer may be ahead of its consumer."""
MAX_QUEUED_BYTES = 64 * 1024**2
"""How much one process's large requests may hold in an actor's mailbox, and likewise the replies to them."""


def credit_for(item: bytes) -> int:
    """A large item counts as several, so that an unread stream holds about 16 MiB, or else two items."""
    size = size_of(item)
    return 1 if size < 1 << 19 else min(size >> 19, STREAM_CREDIT // 2)


class ProtocolError(Exception):
    """The peer sent something that no correct peer sends."""


class Carrier(Protocol):
    """Takes messages to the other process. Messages with the same `lane` key keep their order."""

    def send(self, message: WireMessage, lane: Hashable | None) -> None:
        """Queue a message. If it has a lane, its last field is a payload. If not, it may overtake others."""

    def flush(self) -> None:
        """Send what is queued now, as far as that needs no waiting."""

    def is_waiting(self, lane: Hashable) -> bool:
        """Whether the lane has a large message that is not sent yet, which later ones wait behind."""

    def when_delivered(self, callback: Callable[[], None], lane: Hashable | None) -> None:
        """Call back once the peer has what is queued now, in this lane or in none, or is gone."""

    def withdraw(self, call_id: int, lane: Hashable) -> bool:
        """Take back a request that has not been sent yet, and return whether there was one."""
