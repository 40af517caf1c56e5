"""The base of actors that can say whether a process has died, such as a node agent for its workers."""

from collections.abc import AsyncIterator
from typing import Literal, TypeAlias

import trio

from actors._base.addresses import Address
from actors._base.changes import ChangeNotifier
from actors._calls.actor import Actor
from actors._calls.decorators import idempotent, stream
from actors._local.host import current_actor_host
from actors._transport.kept_replies import KeptReplies, KeptReply
from actors._transport.started_calls import DeathNotice

DEATH_REPORTER_SERVICE = "witness"
"""The name under which the process at `Address.witness` publishes its `DeathReporter`."""

ProcessStatus: TypeAlias = DeathNotice | Literal["stalled"] | None
"""A process is dead, is alive but stuck, or (None) is not known to be either."""


class DeathReporter(Actor, concurrency=65536, grace=0):
    """Subclasses implement `status_of`, and notify `changes` at each death."""

    def __init__(self, changes: ChangeNotifier) -> None:
        self._changes = changes

    def status_of(self, process: Address, abandoned: list[tuple[int, int]]) -> ProcessStatus:
        """Return a process's status. `abandoned` identifies the calls that the asker has cancelled."""
        raise NotImplementedError

    def changes_of(self, process: Address) -> ChangeNotifier:
        """Override this if there are many processes, so that a death wakes only those who asked about it."""
        return self._changes

    def replies_of(self, process: Address) -> KeptReplies:
        """Override this if processes share memory with the reporter."""
        return KeptReplies()

    @idempotent
    @stream
    async def missed_replies(
        self, process: Address, link: int, received: dict[int, int]
    ) -> AsyncIterator[KeptReply]:
        """Yield what a dead process had replied to these calls, beyond the items that they have received."""
        for reply in self.replies_of(process).missed(link, received):
            yield reply

    @idempotent
    async def process_status(self, process: Address, abandoned: list[tuple[int, int]]) -> ProcessStatus:
        """Answer as soon as the process is known to be dead, or else after one heartbeat interval."""
        with trio.move_on_after(current_actor_host().limits.heartbeat_interval):
            changes = self.changes_of(process)
            await changes.wait_until(lambda: isinstance(self.status_of(process, []), DeathNotice))
        return self.status_of(process, abandoned)
