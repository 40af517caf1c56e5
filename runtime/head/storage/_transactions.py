"""Running the store's reads and writes in order, with each write fenced by the head's epoch.

One task runs them all, so a caller that is cancelled never leaves a write half done. The writes that arrive
during one transaction share the next, and so share its sync.
"""

import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import field
from typing import Any, NoReturn, TypeAlias, TypeVar, cast

import trio

from actors import ActorError
from actors.basics import dataclass
from actors.wire import ChangeNotifier
from runtime.base._errors import StoreUnavailable
from runtime.head.storage._events import record_event
from runtime.store._sql import Purpose, Refused, Transaction

logger = logging.getLogger("runtime")

T = TypeVar("T")
Transact: TypeAlias = Callable[[Purpose, Callable[[Transaction], Any]], Awaitable[Any]]
"""Runs a transaction. It raises `Refused` if the database is there, and `StoreUnavailable` if it is away."""

LARGE_BYTES = 1024**2
"""A transaction that writes this much takes no further writes, and has no time limits."""
_RETRY_SECONDS = 0.1
_REFUSED_SECONDS = 0.5


class _Fenced(Exception):
    pass


@dataclass(eq=False)
class _Request:
    work: Callable[[Transaction], Any]
    size: int = 0
    may_fail: bool = True
    result: Any = None
    error: Exception | None = None
    done: trio.Event = field(default_factory=trio.Event)


class Transactions:
    """The store's `concurrency` bounds the two queues."""

    def __init__(self, transact: Transact, epoch: int) -> None:
        self.epoch = epoch
        self.turn = trio.Lock()
        """Whoever changes the epoch holds this, so that no transaction runs meanwhile."""
        self._transact = transact
        self._writes: dict[_Request, None] = {}
        self._reads: dict[_Request, None] = {}
        self._arrivals = ChangeNotifier()
        self._refusal: str | None = None

    async def read(self, work: Callable[[Transaction], T]) -> T:
        return cast(T, await self._wait_for(_Request(work), self._reads))

    async def write(
        self, work: Callable[[Transaction], object], size: int = 0, *, may_fail: bool = False
    ) -> None:
        """Return once the write is on disk.

        If the database refuses it, as a full one does, a write that `may_fail` raises `ActorError`. Any other
        waits, because it records something that has already happened.
        """
        await self._wait_for(_Request(work, size, may_fail), self._writes)

    async def run(self) -> NoReturn:
        while True:
            await self._arrivals.wait_until(lambda: self._writes or self._reads)
            async with self.turn:
                is_stuck = bool(self._writes) and not await self._write_some()
                await self._read_all()
            if is_stuck:
                await self._wait_after_refusal()

    async def _wait_for(self, request: _Request, queue: dict[_Request, None]) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        queue[request] = None
        self._arrivals.notify()
        try:
            await request.done.wait()
        finally:
            queue.pop(request, None)
        if request.error is not None:
            raise request.error
        return request.result

    async def _wait_after_refusal(self) -> None:
        with trio.move_on_after(_REFUSED_SECONDS):
            await self._arrivals.wait_until(
                lambda: self._reads or any(each.may_fail for each in self._writes)
            )

    async def _read_all(self) -> None:
        """This is apart from `run`, whose variables would keep the last result, which may be a bundle."""
        for request in list(self._reads):
            if request in self._reads:
                await self._read(request)

    async def _read(self, request: _Request) -> None:
        while not request.done.is_set():
            try:
                request.result = await self._transact("long read", request.work)
            except Refused as error:
                request.error = ActorError(f"the head cannot read its store: {error.reason}")
            except StoreUnavailable:
                await trio.sleep(_RETRY_SECONDS)
                continue
            except OverflowError as error:  # A client may ask for any offset.
                request.error = error
            self._finish(request)

    async def _write_some(self) -> bool:
        """Return false if writes have to wait until the database takes them again."""
        batch: list[_Request] = []
        size = 0
        for request in self._writes:
            if batch and size + request.size >= LARGE_BYTES:
                break
            batch.append(request)
            size += request.size
        try:
            await self._commit(batch, "long write" if size >= LARGE_BYTES else "write")
        except Refused as error:
            self._note_refusal(error.reason)
            # One that may fail can be why the others were refused, so they get another try without it.
            failing = [each for each in batch if each.may_fail]
            for request in failing or [each for each in self._writes if each.may_fail]:
                request.error = ActorError(f"the head cannot write to its store: {error.reason}")
                self._finish(request)
            return bool(failing)
        for request in batch:
            self._finish(request)
        self._note_refusal(None)
        return True

    async def _commit(self, batch: list[_Request], purpose: Purpose) -> None:
        """Commit exactly once, however often the connection is lost. A fenced head waits here for good."""
        mark, is_in_doubt = os.urandom(8), False

        def work(transaction: Transaction) -> None:
            nonlocal is_in_doubt
            # The lock makes a successor wait for this write. It also makes a repeat wait for the first try.
            [(epoch, last_write)] = transaction.run("SELECT epoch, last_write FROM head_state {for_update}")()
            if epoch != self.epoch:
                raise _Fenced
            if last_write != mark:
                is_in_doubt = False
                transaction.run("UPDATE head_state SET last_write = ?", mark)
                for request in batch:
                    request.work(transaction)

        while True:
            try:
                await self._transact(purpose, work)
                return
            except _Fenced:
                logger.error("a later head has taken over the store, so this one changes nothing more")
                await trio.sleep_forever()
            except StoreUnavailable as error:
                if isinstance(error, Refused) and not is_in_doubt:
                    raise
                is_in_doubt = True
            await trio.sleep(_RETRY_SECONDS)

    def _finish(self, request: _Request) -> None:
        self._writes.pop(request, None)
        self._reads.pop(request, None)
        request.done.set()

    def _note_refusal(self, reason: str | None) -> None:
        before, self._refusal = self._refusal, reason
        if reason is not None and reason != before:
            record_event("head", "store", f"the head cannot write to its store: {reason}", level="error")
        elif reason is None and before is not None:
            record_event("head", "store", "the head can write to its store again")
