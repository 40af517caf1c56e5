"""Gathering the calls that an actor's methods make to its own batched method, as in `await self.score(x)`.

Such a batch takes no turn. Its callers hold turns while they wait, and they may hold all of them.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import trio

from actors._calls.chains import MAX_CHAIN, CallChain, chains, current_chain
from actors._calls.handlers import MethodHandler
from actors._calls.keys import SEVERAL_KEYS, handled_key
from actors._calls.trace import RequestTrace, current_trace, join_traces
from actors._local.batches import needs_one_key

if TYPE_CHECKING:
    from actors._local.mailbox import Mailbox


class _Caller(NamedTuple):
    item: Any
    key: bytes | None
    trace: RequestTrace | None
    chain: CallChain


class OwnBatch:
    """It runs in a task of the actor, so it outlasts any one caller and sees no caller's context."""

    def __init__(self, mailbox: "Mailbox", handler: MethodHandler) -> None:
        assert handler.batching is not None
        self.is_joinable = True
        self._mailbox = mailbox
        self._handler = handler if mailbox.actor.asyncio is None else handler.on_asyncio()
        self._batching = handler.batching
        self._callers: dict[trio.lowlevel.Task, _Caller] = {}
        self._results: dict[trio.lowlevel.Task, Any] = {}
        self._timer = trio.CancelScope()
        self._wanted = trio.CancelScope()
        self._ended = trio.Event()

    def start_now(self) -> None:
        self.is_joinable = False
        self._timer.cancel()

    async def join(self, item: Any) -> Any:
        task = trio.lowlevel.current_task()
        self._callers[task] = _Caller(item, handled_key.get(), current_trace.get(), current_chain())
        if len(self._callers) == self._batching.max_size or self._mailbox.refusing:
            self.start_now()
        try:
            await self._ended.wait()
        finally:
            del self._callers[task]
            if not self._callers:
                self.is_joinable = False
                self._wanted.cancel()
                # The last caller's turn must cover the method, which may be on a thread or cleaning up. This
                # needs no deadline, because the stall timeout or the grace period ends a method that lingers.
                with trio.CancelScope(shield=True):
                    await self._ended.wait()
        await trio.lowlevel.checkpoint_if_cancelled()
        if task not in self._results:
            raise RuntimeError(f"the actor ended while {self._handler.function.__qualname__} had this call")
        return self._results[task]

    async def run(self) -> None:
        try:
            with self._wanted:
                with self._timer:
                    await trio.sleep(self._batching.max_wait)
                self.is_joinable = False
                await trio.lowlevel.checkpoint_if_cancelled()
                await self._call(dict(self._callers))
        finally:
            self.is_joinable = False
            self._ended.set()

    async def _call(self, callers: dict[trio.lowlevel.Task, _Caller]) -> None:
        items, keys, traces, waiting = zip(*callers.values(), strict=True)
        handled_key.set(keys[0] if len(set(keys)) == 1 else SEVERAL_KEYS)
        current_trace.set(join_traces(each for each in traces if each is not None) or None)
        task = trio.lowlevel.current_task()
        chains[task] = tuple(step for chain in waiting for step in chain)[-MAX_CHAIN:]
        try:
            results = await self._handler.call_batch(self._mailbox.instance, list(items))
        except Exception as error:
            results = [error] * len(items)
        finally:
            del chains[task]
        self._results = dict(zip(callers, results, strict=True))


class OwnBatches:
    """They are apart from `Batches`, because they do not change the order in which requests start."""

    def __init__(self, mailbox: "Mailbox") -> None:
        self._mailbox = mailbox
        self._newest: dict[tuple[MethodHandler, bytes | None], OwnBatch] = {}

    async def join(self, handler: MethodHandler, item: Any) -> Any:
        """Add a call on `self` to a batch, and return what the method gave for it."""
        key = handled_key.get()
        group = handler, key if key is not None and needs_one_key(self._mailbox, handler) else None
        batch = self._newest.get(group)
        if batch is None or not batch.is_joinable:
            batch = self._newest[group] = OwnBatch(self._mailbox, handler)
            self._mailbox.start_task(batch.run)
        try:
            return await batch.join(item)
        finally:
            if self._newest.get(group) is batch and not batch.is_joinable:
                del self._newest[group]

    def flush(self) -> None:
        for batch in self._newest.values():
            batch.start_now()
