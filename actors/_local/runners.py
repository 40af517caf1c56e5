"""The tasks that run an actor's calls, tells and duplex calls.

A runner takes one request after another inside one cancel scope, and then waits for more. Against a new task
and a new scope for each request, that saves about a third of a call in one process.
"""

from collections.abc import Awaitable, Callable
from operator import is_
from typing import TYPE_CHECKING

from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from actors._base.trio_internals import innermost_scope_of
from actors._calls.chains import chains, extend_chain
from actors._calls.keys import handled_key
from actors._calls.trace import current_trace
from actors._local.incoming import Request
from actors._local.turns import Interruptible, deliver_error

if TYPE_CHECKING:
    from actors._local.mailbox import Mailbox


class Runner(Interruptible):
    """The current task, as a runner. It ends with the first call that raises or is cancelled."""

    __slots__ = ("_values", "is_dismissed", "own_scope", "unfinished")

    def __init__(self, mailbox: "Mailbox") -> None:
        super().__init__(mailbox, current_task())
        self.is_dismissed = False
        self.unfinished: Request | None = None
        """The request whose handler is running. `run` answers it if that raises or is cancelled."""
        self._values = tuple(self._task.context.values())

    async def run(self, function: Callable[..., Awaitable[None]], *args: object) -> None:
        """Run `function` in the runner's scope, and answer the call that it leaves unfinished."""
        try:
            with self.scope:
                self.own_scope = innermost_scope_of(self._task)
                await function(*args)
        except Exception as error:
            if self.unfinished is None:
                raise
            deliver_error(self._mailbox, self.unfinished, error)
        else:
            if self.unfinished is not None:
                self.unfinished.cancelled |= self.scope.cancelled_caught
                self.unfinished.finish()
        finally:
            self.end()
            chains.pop(self._task, None)

    async def run_call(self, request: Request, turn: int) -> None:
        task, mailbox = self._task, self._mailbox
        arguments = request.start(task) or await request.fetch_and_start(task)
        if arguments is None:
            return
        method = request.method
        chains[task] = extend_chain(request.chain, mailbox.actor.id, turn, method.label)
        request.on_cancel = self.interrupt
        token = current_trace.set(request.trace)
        key_token = None if request.key is None else handled_key.set(request.key)
        self.unfinished = request
        result = await method.handler.call(mailbox.instance, *arguments)
        if innermost_scope_of(task) is not self.own_scope:
            return  # The handler left a scope open. Trio raises for that when `run` leaves its own.
        self.unfinished = None
        request.succeed(result)
        current_trace.reset(token)
        if key_token is not None:
            handled_key.reset(key_token)

    def can_go_on(self) -> bool:
        """Whether the next request would find the task as a new one is. A handler may have set a variable."""
        context, values = self._task.context, self._values
        return (
            self.unfinished is None
            and len(context) == len(values)
            and all(map(is_, context.values(), values))
        )

    def wait_for_work(self) -> Awaitable[object] | None:
        """Return what to await until `IdleRunners` wakes this one, or None if it should end."""
        mailbox = self._mailbox
        is_ending = mailbox.halted or self.own_scope.effectively_cancelled
        if is_ending or not mailbox.actor.actor_host.idle_runners.add(mailbox, self):
            return None
        self._task.custom_sleep_data = self
        return wait_task_rescheduled(self._stop_waiting)  # noqa: ASYNC105

    def wake(self) -> None:
        reschedule(self._task)

    def _stop_waiting(self, _: object) -> Abort:
        self._mailbox.actor.actor_host.idle_runners.remove(self._mailbox, self)
        return Abort.SUCCEEDED


def is_idle_runner(task: Task) -> bool:
    """Whether `task` only waits for its actor's next request. It ends with the actor at the latest."""
    return isinstance(task.custom_sleep_data, Runner)
