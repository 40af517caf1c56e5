"""The kinds of message on a link. A message is a list: its kind, a call id, then its fields."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol, TypeAlias

WireMessage: TypeAlias = Sequence[Any]

# Caller to callee: actor, method, chain, trace, payload.
CALL_REQUEST = 0
TELL_REQUEST = 1
STREAM_REQUEST = 2
# Caller to callee: no fields; and how many more items may be sent.
CANCEL = 3
CREDIT = 4
# Callee to caller: load, payload. Each request gets exactly one of the last three.
ITEM = 5
RESULT = 6
RAISED = 7
FAILED = 8
# A large message in transit, by transfer id: a piece of its payload; the rest of it; never mind.
CHUNK = 9
CHUNKS_END = 10
CHUNKS_DROPPED = 11
# The sender is closing for good: payload, its death notice.
GOODBYE = 12
# Shared memory for the sender's chunks: its pid, descriptor and nonce; and whether it could be opened.
RING_OFFER = 13
RING_ANSWER = 14

STREAM_CREDIT = 32
"""How many items a producer may be ahead of its consumer."""


class ProtocolError(Exception):
    """The peer sent something that no correct peer sends."""


class Carrier(Protocol):
    """Takes messages to the other process, in order within each lane."""

    def send(self, message: WireMessage, lane: Hashable | None) -> None:
        """A message in a lane ends with its payload; one without overtakes large payloads."""

    def withdraw(self, call_id: int, lane: Hashable) -> bool:
        """Take back a request that is still waiting to go; say whether it was."""
