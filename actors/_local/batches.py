"""Gathering requests into batches, and running a batch in one turn."""

import inspect
from types import CodeType
from typing import TYPE_CHECKING, Any, TypeAlias

import trio

from actors._calls.chains import MAX_CHAIN, chains, extend_chain
from actors._calls.handlers import MethodHandler
from actors._calls.keys import SEVERAL_KEYS, handled_key
from actors._calls.trace import current_trace, join_traces
from actors._local.incoming import Request
from actors._local.turns import Interruptible, deliver_error
from actors._transport.messages import TELL_REQUEST

if TYPE_CHECKING:
    from actors._local.mailbox import Mailbox

_Group: TypeAlias = tuple[MethodHandler, bytes | None]
"""What the requests of one batch have in common: their method, and their routing key if that matters."""


class Batch:
    def __init__(self, mailbox: "Mailbox", group: _Group, joinable: dict[_Group, "Batch"]) -> None:
        self.requests: dict[Request, None] = {}
        self.has_tells = False
        self.queued = False
        self._mailbox = mailbox
        self._group = group
        self._handler = group[0]
        self._joinable = joinable
        self._timer = trio.CancelScope()

    async def enqueue_after(self, seconds: float) -> None:
        with self._timer:
            await trio.sleep(seconds)
            self.enqueue()

    def enqueue(self) -> None:
        """Queue the batch for a turn. More requests can join it while it waits."""
        self._timer.cancel()
        if not self.queued:
            if self.has_tells:
                # Close the batches ahead, or a later request could join one and overtake these tells.
                for ahead in [batch for batch in self._joinable.values() if batch.queued]:
                    ahead.seal()
            self.queued = True
            self._mailbox.enqueue(self)

    def seal(self) -> None:
        if self._joinable.get(self._group) is self:
            del self._joinable[self._group]

    def drop(self, request: Request) -> None:
        del self.requests[request]
        request.finish()
        if not self.requests:
            self.seal()
            self._timer.cancel()
            self._mailbox.queue.pop(self, None)

    async def take_turn(self, turn: int) -> bool:
        self.seal()
        task = trio.lowlevel.current_task()
        items = {
            request: arguments[0][0]
            for request in list(self.requests)
            if not request.answered
            and (arguments := request.start(task) or await request.fetch_and_start(task)) is not None
        }
        # A caller may have left while another's shared value was being fetched.
        items = {request: item for request, item in items.items() if not request.answered}
        if items:
            token = current_trace.set(join_traces(request.trace for request in items))
            keys = {request.key for request in items}
            key_token = handled_key.set(keys.pop() if len(keys) == 1 else SEVERAL_KEYS)
            try:
                await self._run(items, turn, task)
            finally:
                handled_key.reset(key_token)
                current_trace.reset(token)
        return True

    async def _run(self, items: dict[Request, Any], turn: int, task: trio.lowlevel.Task) -> None:
        mailbox = self._mailbox
        running = Interruptible(mailbox, task)

        def interrupt_if_all_gone(cancelled: Request) -> None:
            if all(request.cancelled for request in items):
                running.interrupt(cancelled)

        for request in items:
            request.on_cancel = interrupt_if_all_gone
        waiting = tuple(step for request in items for step in request.chain)[-MAX_CHAIN:]
        chains[task] = extend_chain(waiting, mailbox.actor.id, turn, next(iter(items)).method.label)
        results: list[Any] = [None] * len(items)
        try:
            with running.scope:
                results = await self._handler.call_batch(mailbox.instance, list(items.values()))
        except Exception as error:
            results = [error] * len(items)
        finally:
            running.end()
        # Tells go last, because an error in one crashes the actor.
        outcomes = zip(items, results, strict=True)
        for request, result in sorted(outcomes, key=lambda pair: pair[0].kind == TELL_REQUEST):
            if isinstance(result, Exception):
                deliver_error(mailbox, request, result)
            else:
                request.succeed(result)


class Batches:
    """The batches of one actor that can still be joined."""

    def __init__(self, mailbox: "Mailbox") -> None:
        self._mailbox = mailbox
        self._joinable: dict[_Group, Batch] = {}

    def keep_order(self, arriving: Request, *, one_way: bool) -> None:
        """Stop `arriving` from overtaking a tell or a stream, whose sender did not wait for it to start."""
        for (handler, _), batch in list(self._joinable.items()):
            if handler is not arriving.method.handler:
                if batch.has_tells:
                    batch.enqueue()
                if one_way and batch.queued:
                    batch.seal()

    def add(self, request: Request) -> None:
        handler = request.method.handler
        assert handler.batching is not None
        key = request.key if request.key is not None and needs_one_key(self._mailbox, handler) else None
        batch = self._joinable.get(group := (handler, key))
        if batch is None:
            batch = self._joinable[group] = Batch(self._mailbox, group, self._joinable)
            self._mailbox.start_task(batch.enqueue_after, handler.batching.max_wait)
        batch.requests[request] = None
        batch.has_tells |= request.kind == TELL_REQUEST
        request.on_cancel = batch.drop
        if len(batch.requests) == handler.batching.max_size:
            batch.seal()
            batch.enqueue()

    def flush(self) -> None:
        for batch in list(self._joinable.values()):
            batch.enqueue()


def needs_one_key(mailbox: "Mailbox", handler: MethodHandler) -> bool:
    """Otherwise a key is only a sticky session, and batches by key would each have one call."""
    code = getattr(inspect.unwrap(handler.function), "__code__", None)
    return mailbox.keys_name_models or (code is not None and _names_current_key(code))


def _names_current_key(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if type(each) is CodeType)
    return "current_key" in code.co_names or any(map(_names_current_key, inner))
