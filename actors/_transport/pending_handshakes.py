"""A limit on how many incoming connections may be waiting to prove that they hold the token."""

import trio

from actors._base.changes import ChangeNotifier

_MAX_PENDING = 512
_FAIR_CHANCE_SECONDS = 0.5


class PendingHandshakes:
    """At the limit, the oldest connection is dropped, so that idle ones cannot keep a real peer out."""

    def __init__(self) -> None:
        self._arrivals: dict[trio.CancelScope, float] = {}
        self._changes = ChangeNotifier()

    async def make_room(self) -> None:
        if len(self._arrivals) < _MAX_PENDING:
            return
        oldest, arrived = next(iter(self._arrivals.items()))
        with trio.move_on_at(arrived + _FAIR_CHANCE_SECONDS):
            await self._changes.wait_until(lambda: len(self._arrivals) < _MAX_PENDING)
            return
        if oldest in self._arrivals:
            oldest.cancel()
            self.leave(oldest)

    def enter(self) -> trio.CancelScope:
        """Add a connection. The scope that this returns is cancelled if the connection is dropped."""
        self._arrivals[scope := trio.CancelScope()] = trio.current_time()
        return scope

    def leave(self, scope: trio.CancelScope) -> None:
        if self._arrivals.pop(scope, None) is not None:
            self._changes.notify()
