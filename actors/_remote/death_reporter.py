"""Witnesses: actors that can say what became of a process."""

from typing import Literal, TypeAlias

import trio

from actors._base.addresses import Address
from actors._base.changes import Changes
from actors._calls.actor import Actor
from actors._calls.decorators import idempotent
from actors._local.host import current_site
from actors._transport.started_calls import DeathNotice

WITNESS = "witness"
"""The service name under which an `Address.witness` answers."""

Fate: TypeAlias = DeathNotice | Literal["stalled"] | None


class Witness(Actor, concurrency=65536, grace=0):
    """Subclasses implement `testify`, and notify `changes` at each death."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    def testify(self, process: Address, abandoned: list[tuple[int, int]]) -> Fate:
        """`abandoned` holds the mark key and id of calls there that the asker has cancelled."""
        raise NotImplementedError

    def changes_of(self, process: Address) -> Changes:
        """Override this where there are many processes, so that a death wakes only those who ask of it."""
        return self._changes

    @idempotent
    async def fate(self, process: Address, abandoned: list[tuple[int, int]]) -> Fate:
        """Answer at once about a death, and otherwise after a heartbeat."""
        with trio.move_on_after(current_site().limits.heartbeat_interval):
            changes = self.changes_of(process)
            await changes.wait_until(lambda: isinstance(self.testify(process, []), DeathNotice))
        return self.testify(process, abandoned)
