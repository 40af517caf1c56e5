"""Witnesses: actors that can say what became of a process."""

from typing import Literal, TypeAlias

import trio

from actors._base.addresses import Address
from actors._base.changes import ChangeNotifier
from actors._calls.actor import Actor
from actors._calls.decorators import idempotent
from actors._local.host import current_actor_host
from actors._transport.started_calls import DeathNotice

DEATH_REPORTER_SERVICE = "witness"
"""The service name under which an `Address.witness` answers."""

ProcessStatus: TypeAlias = DeathNotice | Literal["stalled"] | None


class DeathReporter(Actor, concurrency=65536, grace=0):
    """Subclasses implement `status_of`, and notify `changes` at each death."""

    def __init__(self, changes: ChangeNotifier) -> None:
        self._changes = changes

    def status_of(self, process: Address, abandoned: list[tuple[int, int]]) -> ProcessStatus:
        """`abandoned` holds the mark key and id of calls there that the asker has cancelled."""
        raise NotImplementedError

    def changes_of(self, process: Address) -> ChangeNotifier:
        """Override this where there are many processes, so that a death wakes only those who ask of it."""
        return self._changes

    @idempotent
    async def process_status(self, process: Address, abandoned: list[tuple[int, int]]) -> ProcessStatus:
        """Answer at once about a death, and otherwise after a heartbeat."""
        with trio.move_on_after(current_actor_host().limits.heartbeat_interval):
            changes = self.changes_of(process)
            await changes.wait_until(lambda: isinstance(self.status_of(process, []), DeathNotice))
        return self.status_of(process, abandoned)
