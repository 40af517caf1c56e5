"""What calls, batches and streams all need while they hold a turn."""

import logging
import traceback
from typing import TYPE_CHECKING

import trio

from actors._base.causes import Stalled
from actors._local.incoming import Request
from actors._transport.messages import TELL_REQUEST

if TYPE_CHECKING:
    from actors._local.mailbox import Mailbox

logger = logging.getLogger("actors")


class BurstTimer:
    """Tells a task that never waits when to let others run, so that it does not starve the links."""

    __slots__ = ("_since", "_steps")

    def __init__(self) -> None:
        self._since = trio.current_time()
        self._steps = 0

    def due(self) -> bool:
        self._steps += 1
        return self._steps >= 128 or trio.current_time() - self._since > 0.002

    async def let_others_run(self) -> None:
        # It takes this many scheduler rounds for a reply to leave or a cancellation to arrive.
        for _ in range(4):
            await trio.lowlevel.cancel_shielded_checkpoint()
        self._since = trio.current_time()
        self._steps = 0


class Interruptible:
    """The cancel scope of a running handler. It reports a stall if the handler ignores cancellation."""

    __slots__ = ("_ended", "_mailbox", "_task", "scope")

    def __init__(self, mailbox: "Mailbox", task: trio.lowlevel.Task) -> None:
        self.scope = trio.CancelScope()
        self._mailbox = mailbox
        self._task = task
        self._ended: trio.Event | None = None

    def interrupt(self, request: Request) -> None:
        # A halted actor has cancelled its handlers already, and may have no nursery left.
        if self._ended is None and not request.method.handler.shielded and not self._mailbox.halted:
            self._ended = trio.Event()
            self.scope.cancel()
            self._mailbox.start_task(self._watch, request.method.label, self._ended)

    def end(self) -> None:
        if self._ended is not None:
            self._ended.set()

    async def _watch(self, label: str, ended: trio.Event) -> None:
        actor = self._mailbox.actor
        host = actor.actor_host
        timeout = actor.interface.options.stall_timeout or host.limits.stall_timeout
        with trio.move_on_after(timeout):
            await ended.wait()
            return
        frames = traceback.StackSummary.extract(self._task.iter_await_frames())
        stack = "".join(frames.format()) + actor.format_stacks()
        logger.error("%s is still running %g s after it was cancelled:\n%s", label, timeout, stack)
        for request in self._mailbox.unanswered:
            request.stalled |= request.started and request.task is self._task
        if host.on_stall is not None:
            host.on_stall(Stalled(stack))


def deliver_error(mailbox: "Mailbox", request: Request, error: Exception) -> None:
    if request.kind == TELL_REQUEST and mailbox.dispatch is not None:
        # A keyed actor's turn has been undone, and the other keys have done no wrong.
        mailbox.actor.actor_host.report_unclaimed(request.method.label, error)
        request.finish()
    elif request.kind == TELL_REQUEST:
        mailbox.actor.crash(error)
    else:
        request.raised(error)
