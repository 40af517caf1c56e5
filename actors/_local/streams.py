"""The producing end of a stream."""

from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

import trio

from actors._base.changes import ChangeNotifier
from actors._base.errors import EncodingError
from actors._calls.chains import chains, extend_chain
from actors._calls.keys import handled_key
from actors._calls.trace import current_trace
from actors._local.incoming import Request
from actors._local.turns import BurstTimer, Interruptible

if TYPE_CHECKING:
    from actors._local.mailbox import Mailbox


class Producer:
    """Drives one generator from one task, with a turn from each resumption until the next `yield`."""

    def __init__(self, mailbox: "Mailbox", request: Request, turn: int) -> None:
        self._mailbox = mailbox
        self._request = request
        self._turn: int | None = turn
        self._task = trio.lowlevel.current_task()
        self._running = Interruptible(mailbox, self._task)
        self._changes = ChangeNotifier()
        self._unsendable: EncodingError | None = None

    async def run(self) -> None:
        """Run the stream to its end. It starts with a turn, and releases that turn itself."""
        request = self._request
        try:
            arguments = request.start(self._task) or await request.fetch_and_start(self._task)
            if arguments is None:
                return
            current_trace.set(request.trace)  # The task ends with the stream.
            handled_key.set(request.key)
            request.on_cancel = self._cancel
            request.on_credit = self._changes.notify
            with self._running.scope:
                await self._drive(request.method.handler.iterate(self._mailbox.instance, *arguments))
        except Exception as error:
            request.raised(error)
        else:
            if self._unsendable is None:
                request.finish()
            else:
                request.fail(self._unsendable)
        finally:
            self._running.end()
            self._release_turn()

    async def take_turn(self, turn: int) -> bool:
        if self._ending():
            return True
        self._turn = turn
        self._changes.notify()
        return False

    async def _drive(self, generator: AsyncGenerator[Any, None]) -> None:
        request, actor_id = self._request, self._mailbox.actor.id
        burst = BurstTimer()
        step = generator.asend(None)
        while True:
            chains[self._task] = extend_chain(request.chain, actor_id, self._turn or -1, request.method.label)
            try:
                item = await step
            except StopAsyncIteration:
                return
            try:
                self._send(item)
                await self._wait_for_credit_and_turn(burst)
            except BaseException as interruption:
                # The generator may be suspended inside its own nursery or cancel scope, and only
                # it can unwind those.
                step = generator.athrow(interruption)
            else:
                step = generator.asend(None)

    def _send(self, item: Any) -> None:
        try:
            self._request.send_item(item)
        except EncodingError as error:
            self._unsendable = error
            self._running.scope.cancel()

    async def _wait_for_credit_and_turn(self, burst: BurstTimer) -> None:
        mailbox = self._mailbox
        self._release_turn()
        if burst.due():
            await burst.let_others_run()
        if not self._has_credit() or (turn := mailbox.try_take_turn()) is None:
            # We are inside the generator's own cancel scopes, and it can handle their cancellation only when
            # it has a turn. So shield this wait. It still ends when the stream or the actor does.
            with trio.CancelScope(shield=True):
                await self._changes.wait_until(lambda: self._has_credit() or self._ending())
                if not self._ending():
                    mailbox.enqueue(self)
                    await self._changes.wait_until(lambda: self._turn is not None or self._ending())
                    mailbox.queue.pop(self, None)
        else:
            self._turn = turn
        if self._ending():
            await trio.sleep_forever()

    def _has_credit(self) -> bool:
        # A shielded stream whose consumer has left runs to its end, and its items are discarded.
        return self._request.credit > 0 or self._request.cancelled

    def _ending(self) -> bool:
        return self._running.scope.cancel_called or self._mailbox.halted

    def _cancel(self, request: Request) -> None:
        self._running.interrupt(request)
        self._changes.notify()

    def _release_turn(self) -> None:
        if self._turn is not None:
            self._mailbox.release_turn(self._turn)
            self._turn = None
