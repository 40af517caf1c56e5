"""The handler's end of a duplex call. `actors/_calls/duplex.py` has the caller's end and the design."""

import math
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import trio

from actors._base.any_loop_changes import AnyLoopNotifier
from actors._base.trio_internals import innermost_scope_of
from actors._calls.any_loop import on_trio
from actors._calls.chains import chains, extend_chain
from actors._calls.duplex import WINDOW_BYTES, cost_of
from actors._calls.keys import handled_key
from actors._calls.trace import current_trace
from actors._local.incoming import Request
from actors._local.runners import Runner
from actors._local.turns import BurstTimer
from actors._transport import messages

if TYPE_CHECKING:
    from actors._local.mailbox import Mailbox

_PARK_AFTER_SECONDS = 1.0
_QUICK_SECONDS = 0.001


class Duplex:
    """What the handler of a duplex method gets as its first argument. It works on both of the actor's loops.

    The handler holds a turn, except while any of its tasks waits for the caller. Once it has waited for a
    second in all it is parked, so that slow callers cannot take all of the actor's `max_ongoing`.
    """

    def __init__(self, mailbox: "Mailbox", request: Request, turn: int, runner: Runner) -> None:
        self.on_end: Callable[[], None] | None = None
        """Called when the input ends. If it is set, losing the caller's process ends the input, and does not
        cancel the handler."""
        self._began = perf_counter()
        self.seconds_queued = self._began - request.arrived
        self._mailbox = mailbox
        self._request = request
        self._task = trio.lowlevel.current_task()
        self._runner: Runner | None = runner
        """None once the handler has ended, since the runner then takes other requests."""
        self._changes = AnyLoopNotifier()
        self._inbox = request.inbox = request.inbox or deque()
        self.input_ended = bool(self._inbox) and not self._inbox[-1]
        """Whether the caller has sent its last item. Some may still be unread."""
        self._to_credit = WINDOW_BYTES
        self._turn = turn
        self._takes_turns = self._has_turn = True
        self._wants_turn = self._is_parked = False
        self._waiters = 0
        self._burst = BurstTimer()
        self._has_kept_loop = False
        self._patience = _PARK_AFTER_SECONDS

    async def receive(self, unless: Callable[[], object] = bool) -> bytes | None:
        """Return the caller's next item, or None after the last. Also return None if `unless()` is true."""
        inbox = self._inbox
        while not unless():
            if self._to_credit >= WINDOW_BYTES // 2:
                self._request.send_notice(messages.INPUT_CREDIT, self._to_credit)
                self._to_credit = 0
            if inbox and inbox[0]:
                self._to_credit += cost_of(inbox[0])
                return inbox.popleft()
            if self.input_ended:
                break
            await self._wait_for_caller(lambda: inbox or self.input_ended or unless())
        return None

    async def send(self, value: Any) -> None:
        """Send an item, and then wait until there is room for another."""
        self.send_nowait(value)
        await self.wait_for_room()

    def send_nowait(self, value: Any) -> None:
        """Send an item even if the window is full. Raises EncodingError if it cannot be encoded."""
        self._request.send_item(value, cost_of)

    async def wait_for_room(self, unless: Callable[[], object] = bool) -> None:
        """Wait until there is room for an item, or `unless()` is true. Queued requests get a turn first."""
        request = self._request
        request.flush()  # The handler may go on to compute for a long time, without letting the link run.
        if request.credit <= 0 or (self._has_turn and self._mailbox.queue):
            await self._wait_for_caller(lambda: request.credit > 0 or request.cancelled or unless())
        if not self._burst.due():
            return
        host = self._mailbox.actor.actor_host
        if self._has_kept_loop:
            await on_trio(host, _let_others_run, self._burst)
        else:
            # A handler that waits between items is not suspended here as well. If it were cancelled here, a
            # generator that it reads from would not see that, and would not clean up.
            self._burst, self._has_kept_loop = BurstTimer(), True
            host.portal.token.run_sync_soon(self._note_loop_ran)

    def _note_loop_ran(self) -> None:
        self._has_kept_loop = False

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait, without giving up the turn. The condition is checked when the caller sends anything."""
        await self._changes.wait_until(condition)

    def notify(self) -> None:
        """Check the conditions of `wait_until` and `unless` again."""
        self._changes.notify()

    def leave_turns(self) -> None:
        """Run the rest of the handler without a turn, as a background task of the actor would."""
        self._takes_turns = False
        self._release_turn()

    def park(self) -> None:
        """Stop counting against `max_ongoing`, both here and in the caller's router."""
        if not self._is_parked and not self._request.answered:
            self._is_parked, self._patience = True, math.inf
            self._request.park()

    def cancel_after(self, seconds: float, unless: Callable[[], object]) -> None:
        """Cancel the handler after `seconds`, unless it has ended or `unless()` has become true."""

        async def cancel_later() -> None:
            with trio.move_on_after(seconds):
                await self._changes.wait_until(lambda: self._runner is None or unless())
                return
            self._interrupt()

        if not self._mailbox.halted:
            self._mailbox.start_task(cancel_later)

    async def run(self) -> None:
        """Run the handler to its end. It starts with a turn, and releases that turn itself."""
        request, mailbox, runner = self._request, self._mailbox, self._runner
        assert runner is not None
        try:
            try:
                arguments = request.start(self._task) or await request.fetch_and_start(self._task)
                if arguments is None:
                    return
                runner.unfinished = request
                trace_token, key_token = current_trace.set(request.trace), handled_key.set(request.key)
                method, (args, kwargs) = request.method, arguments
                chains[self._task] = extend_chain(request.chain, mailbox.actor.id, self._turn, method.label)
                request.credit = WINDOW_BYTES
                request.on_cancel, request.on_credit = self._cancel, self._note_message
                await method.handler.call(mailbox.instance, (self, *args), kwargs)
            finally:
                mailbox.parked -= self._is_parked
            if innermost_scope_of(self._task) is runner.own_scope:  # Otherwise Trio is about to raise.
                runner.unfinished = None
                request.finish()
                current_trace.reset(trace_token)
                handled_key.reset(key_token)
        finally:
            self.on_end = self._runner = None
            self.leave_turns()
            self._changes.notify()
            if mailbox.queue and perf_counter() - self._began < _QUICK_SECONDS:
                mailbox.add_runner()

    async def take_turn(self, turn: int) -> bool:
        self._hold(turn)
        self._changes.notify()
        return False

    async def _wait_for_caller(self, condition: Callable[[], object]) -> None:
        self._waiters += 1
        self._release_turn()
        try:
            while not condition():
                began = trio.current_time()
                await self._changes.wait(self._patience)
                self._burst = BurstTimer()
                self._patience -= trio.current_time() - began
                if self._patience <= 0:
                    self._patience = math.inf
                    self.park()
        finally:
            self._waiters -= 1
            # A cancelled task cannot wait for its turn, so it goes on without one until one is free.
            self._ask_for_turn()
        while self._wants_turn:
            await self._changes.wait()

    def _ask_for_turn(self) -> None:
        if not self._takes_turns or self._waiters or self._mailbox.halted:
            return
        if (turn := self._mailbox.try_take_turn()) is not None:
            self._hold(turn)
        else:
            self._wants_turn = True
            self._mailbox.enqueue(self)

    def _hold(self, turn: int) -> None:
        # The handler's tasks have its first turn's number in their chains, where cycles are looked for.
        self._mailbox.renumber_turn(turn, self._turn)
        self._has_turn, self._wants_turn = True, False

    def _release_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._mailbox.release_turn(self._turn)
        elif self._wants_turn:
            self._wants_turn = False
            self._mailbox.queue.pop(self, None)
            self._changes.notify()

    def _note_message(self) -> None:
        if self._inbox and not self._inbox[-1]:
            self._end_input()
        self._changes.notify()

    def _end_input(self) -> None:
        if not self.input_ended:
            self.input_ended = True
            if self.on_end is not None:
                self.on_end()

    def _cancel(self, request: Request) -> None:
        if self.on_end is not None and request.caller_is_lost:
            self._end_input()
        else:
            self._interrupt()
        self._changes.notify()

    def _interrupt(self) -> None:
        if self._runner is not None:
            self._runner.interrupt(self._request)


async def _let_others_run(burst: BurstTimer) -> None:
    await burst.let_others_run()
    await trio.lowlevel.checkpoint_if_cancelled()
