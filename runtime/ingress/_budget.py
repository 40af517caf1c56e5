"""The memory that an ingress spends on bodies, in both directions. No I/O and no clock.

When it runs short, clients that have stalled lose their share first, so they cannot starve the others.
"""

from typing import Protocol

STALLED_SECONDS = 1.0
"""When memory is short, a client that has made no progress for this long is dropped."""


class Holder(Protocol):
    def stalled_since(self) -> float | None:
        """When the client last made progress, or None if the ingress is not waiting for it."""

    def drop(self) -> None: ...


class BodyBudget:
    def __init__(self, max_body_size: int, ingresses: int = 1) -> None:
        """The node's `ingresses` have equal shares, since each can drop only its own clients."""
        self.max_body_size = max_body_size
        self._total = max(1024**3 // ingresses, 2 * max_body_size)
        self._room = self._total
        self._held: dict[Holder, int] = {}
        self._replies: dict[Holder, int] = {}
        self._reply_bytes = 0

    def add_upload(self, holder: Holder, size: int) -> None:
        self._held[holder] = self._held.get(holder, 0) + size
        self._room -= size

    def add_reply(self, holder: Holder, size: int) -> None:
        """A reply cannot be refused, as its request has run. One alone never shuts the others out."""
        self._replies[holder] = size = min(size, self._total // 4)
        self._reply_bytes += size
        self._room -= size

    def release_reply(self, holder: Holder) -> None:
        size = self._replies.pop(holder, 0)
        self._reply_bytes -= size
        self._room += size

    def release(self, holder: Holder) -> None:
        self.release_reply(holder)
        self._room += self._held.pop(holder, 0)

    @property
    def is_full_of_replies(self) -> bool:
        """Whether even a small request must be refused, since its reply could be large."""
        return self._reply_bytes > self._total

    def make_room(self, now: float) -> bool:
        """Drop stalled clients, the longest stalled first, until the budget holds. Return whether it does."""
        if self._room < 0:
            waiting = {each: each.stalled_since() for each in (*self._held, *self._replies)}
            stalled = {each: since for each, since in waiting.items() if since is not None}
            for holder in sorted(stalled, key=stalled.__getitem__):
                if self._room >= 0 or now - stalled[holder] < STALLED_SECONDS:
                    break
                self.release(holder)
                holder.drop()
        return self._room >= 0
