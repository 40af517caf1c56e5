"""What is known of the provider's instances. No I/O and no clock."""

import random
from collections import Counter, deque
from collections.abc import Collection, Sequence
from typing import Literal

from actors.basics import dataclass
from runtime.head.storage._events import record_event
from runtime.model._cluster_file import Policy
from runtime.model._providers import Instance
from runtime.model._status import FailedNode, PendingNode

_FIRST_BACKOFF_SECONDS = 5.0
_LONGEST_BACKOFF_SECONDS = 300.0
_FAILURES_LISTED = 16
_RECENT_SECONDS = 600.0


@dataclass
class Member:
    node_type: str
    since: float
    phase: Literal["booting", "joined", "leaving"] = "booting"
    was_listed: bool = False


@dataclass(frozen=True)
class Trouble:
    reason: str
    delay: float
    until: float


class Fleet:
    def __init__(self, policy: Policy, random: random.Random) -> None:
        self.members: dict[str, Member] = {}
        self.troubles: dict[str, Trouble] = {}
        """The node types that have failed to launch since one of their nodes last joined."""
        self.is_known = False
        """Whether the provider has listed its instances. A launch before that could exceed a maximum."""
        self._policy = policy
        self._random = random
        self._ended_since_asking: set[str] = set()
        self._failures: deque[tuple[str, str, str, float]] = deque(maxlen=_FAILURES_LISTED)

    def add(self, node_type: str, now: float) -> str:
        key = f"{node_type}-{self._random.getrandbits(40):010x}"
        self.members[key] = Member(node_type, now)
        return key

    def count(self, phase: str) -> Counter[str]:
        return Counter(each.node_type for each in self.members.values() if each.phase == phase)

    def backing_off(self, now: float) -> set[str]:
        return {name for name, trouble in self.troubles.items() if now < trouble.until}

    def note_asking(self) -> None:
        """Call this before listing the instances. One that is terminated meanwhile may still be listed."""
        self._ended_since_asking.clear()

    def note_listing(self, instances: Sequence[Instance], now: float) -> None:
        if not self.is_known:
            self.is_known = True
            self.troubles.clear()
        listed = {each.key: each for each in instances if each.key not in self._ended_since_asking}
        for key, instance in listed.items():
            self.members.setdefault(key, Member(instance.node_type, now)).was_listed = True
            if instance.failure is not None:
                self.fail(key, instance.failure, now)
        for key, member in self.members.items():
            if member.was_listed and key not in listed:
                self.fail(key, "the provider no longer has it", now)

    def note_listing_failed(self, reason: str, now: float) -> None:
        if not self.is_known:
            for name in self._policy.node_types:
                self._back_off(name, reason, now)

    def note_nodes(self, living: Collection[str], now: float) -> None:
        """`living` has the keys of the instances whose nodes are in the cluster."""
        for key, member in self.members.items():
            if member.phase == "booting" and key in living:
                member.phase = "joined"
                self.troubles.pop(member.node_type, None)
            elif member.phase == "booting" and now - member.since > self._policy.boot_timeout:
                self.fail(key, f"it did not join within boot_timeout ({self._policy.boot_timeout:g} s)", now)
            elif member.phase == "joined" and key not in living:
                self.fail(key, "its node is gone", now)

    def note_terminated(self, key: str) -> None:
        del self.members[key]
        self._ended_since_asking.add(key)

    def fail(self, key: str, reason: str, now: float) -> None:
        member = self.members.get(key)
        if member is not None and member.phase != "leaving":
            record_event("scaling", member.node_type, f"instance {key} failed: {reason}", level="warning")
            if member.phase == "booting":
                self._back_off(member.node_type, reason, now)
            member.phase = "leaving"
            self._failures.append((key, member.node_type, reason, now))

    def pending(self, now: float) -> list[PendingNode]:
        return [
            PendingNode(key, each.node_type, now - each.since)
            for key, each in self.members.items()
            if each.phase == "booting"
        ]

    def recent_failures(self, now: float) -> list[FailedNode]:
        return [
            FailedNode(key, node_type, reason, now - at)
            for key, node_type, reason, at in self._failures
            if now - at < _RECENT_SECONDS
        ]

    def _back_off(self, node_type: str, reason: str, now: float) -> None:
        last = self.troubles.get(node_type)
        # Launches that fail together count once.
        if last is None or now >= last.until:
            delay = min(2 * last.delay, _LONGEST_BACKOFF_SECONDS) if last else _FIRST_BACKOFF_SECONDS
            self.troubles[node_type] = Trouble(reason, delay, now + delay)
