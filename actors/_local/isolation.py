"""Running the last attempt of an idempotent call alone, so that another call's crash cannot use it up."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import trio

from actors._local.incoming import Request

if TYPE_CHECKING:
    from actors._local.mailbox import Mailbox

ISOLATION_SECONDS = 5.0
"""The longest that a last attempt waits for the running calls, and that later calls then wait for it."""


class Isolation:
    """Holds requests back, in order, before they reach the mailbox's queue.

    Calls may be waiting for each other. So if a wait ever takes too long, this incarnation isolates no more.
    """

    def __init__(self, mailbox: "Mailbox", admit: Callable[[Request], None]) -> None:
        self._mailbox = mailbox
        self._admit = admit
        self._held: deque[Request] = deque()
        self._is_running = self._gave_up = False

    def holds(self, request: Request) -> bool:
        """Take the request, unless it can go on now."""
        if not self._is_running and (self._gave_up or not request.runs_alone):
            return False
        if any(step[0] == self._mailbox.actor.id for step in request.chain):
            return False  # A running call is waiting for this one.
        request.set_aside()
        self._held.append(request)
        if not self._is_running:
            self._is_running = True
            self._mailbox.start_task(self._run)
        return True

    async def _run(self) -> None:
        while self._held:
            if is_alone := self._held[0].runs_alone and not self._held[0].answered:
                await self._wait_until_idle()
            if not (request := self._held.popleft()).answered:
                self._admit(request)
                if is_alone:
                    await self._wait_until_idle()
        self._is_running = False

    async def _wait_until_idle(self) -> None:
        mailbox = self._mailbox
        if not self._gave_up:
            with trio.move_on_after(ISOLATION_SECONDS) as patience:
                await mailbox.answers.wait_until(
                    lambda: mailbox.load <= sum(not each.answered for each in self._held)
                )
            self._gave_up = patience.cancelled_caught
