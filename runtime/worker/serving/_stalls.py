"""What a replica does about a handler that runs on long after its caller has gone."""

import trio

import actors
from actors import wire


class StallWatch:
    """Keeps a stalled replica alive for the sake of its other callers.

    The controller learns of the stall from a health check, starts a replacement, and then drains the replica.
    """

    def __init__(self, actor: wire.RunningActor) -> None:
        self.cause: actors.Stalled | None = None
        self._actor = actor
        self._has_stalled = trio.Event()

    def note(self, cause: actors.Stalled) -> None:
        self.cause = self.cause or cause
        self._has_stalled.set()
        self._actor.mailbox.answers.notify()

    async def end_when_useless(self) -> None:
        await self._has_stalled.wait()  # Until then, an answer need not wake this task.
        await self._actor.mailbox.answers.wait_until(self._is_useless)
        assert self.cause is not None
        self._actor.kill(self.cause)

    def _is_useless(self) -> bool:
        """Whether only stuck handlers are running, and the replica cannot or may not start any other."""
        mailbox = self._actor.mailbox
        running = [each for each in mailbox.unanswered if each.started]
        if not running or not all(each.stalled for each in running):
            return False
        return mailbox.refusing or len({each.task for each in running}) >= self._actor.concurrency
