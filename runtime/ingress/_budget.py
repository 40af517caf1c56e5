"""The memory that a node's ingresses spend on bodies, in both directions. No I/O and no clock.

When it runs short, clients that have stalled lose their share first, so they cannot starve the others.
"""

from typing import Protocol

from runtime.model.serving._ingress_loads import IngressLoads

STALLED_SECONDS = 1.0
"""When memory is short, a client that has made no progress for this long is dropped."""


class Holder(Protocol):
    def stalled_since(self) -> float | None:
        """When the client last made progress, or None if the ingress is not waiting for it."""

    def drop(self) -> None: ...


class BodyBudget:
    def __init__(self, max_body_size: int, loads: IngressLoads | None = None, place: int = 0) -> None:
        """Any one ingress may use all of the node's budget, since clients do not spread evenly."""
        loads = loads or IngressLoads.open(None)
        self.max_body_size = max_body_size
        self._total = max(1024**3, 2 * max_body_size)
        self._upload_bytes, self._reply_bytes, self._place = loads.upload_bytes, loads.reply_bytes, place
        self._held: dict[Holder, int] = {}
        self._replies: dict[Holder, int] = {}

    def add_upload(self, holder: Holder, size: int) -> None:
        self._held[holder] = self._held.get(holder, 0) + size
        self._upload_bytes[self._place] += size

    def add_reply(self, holder: Holder, size: int) -> None:
        """A reply cannot be refused, as its request has run. One alone never shuts the others out."""
        self._replies[holder] = size = min(size, self._total // 4)
        self._reply_bytes[self._place] += size

    def release_reply(self, holder: Holder) -> None:
        self._reply_bytes[self._place] -= self._replies.pop(holder, 0)

    def release(self, holder: Holder) -> None:
        self.release_reply(holder)
        self._upload_bytes[self._place] -= self._held.pop(holder, 0)

    @property
    def is_full_of_replies(self) -> bool:
        """Whether even a small request must be refused, since its reply could be large."""
        return sum(self._reply_bytes) > self._total

    def make_room(self, now: float) -> bool:
        """Drop stalled clients, the longest stalled first, until the budget holds. Return whether it does.

        An ingress can drop only its own clients, so each also calls this regularly for the others' sake.
        """
        if not self._holds():
            waiting = {each: each.stalled_since() for each in (*self._held, *self._replies)}
            stalled = {each: since for each, since in waiting.items() if since is not None}
            for holder in sorted(stalled, key=stalled.__getitem__):
                if self._holds() or now - stalled[holder] < STALLED_SECONDS:
                    break
                self.release(holder)
                holder.drop()
        return self._holds()

    def _holds(self) -> bool:
        return sum(self._upload_bytes) + sum(self._reply_bytes) <= self._total
