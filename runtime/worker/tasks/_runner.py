"""In a worker: the actor that runs tasks, one at a time, for whoever holds its task lease."""

import inspect
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import Any

import trio

import actors
from actors.wire import (
    BoundedDict,
    BurstTimer,
    PickledNames,
    Request,
    SignatureCodec,
    current_trace,
    decode_fetching,
    encode_error,
    fetch_named,
    function_codec,
    in_context,
    meters,
    running_actor_of,
    tick,
    tracing,
)
from runtime.base._errors import SharedValueUnavailable
from runtime.client.code._following import follower
from runtime.client.code._load import load
from runtime.client.code._snapshots import restore_function, restore_globals, what_is_called
from runtime.client.code._unshipped import code_table_of
from runtime.client.session._session import current_session
from runtime.model._bundle import CodePath
from runtime.model._gangs import Slot
from runtime.model._snapshot import Snapshot
from runtime.services._tasks import (
    BATCHED_TASKS,
    Nested,
    Raised,
    Recalled,
    TaskRunnerService,
    Unfetched,
    Unsendable,
    nest,
    unnest,
)
from runtime.worker.tasks._thread import TaskThread

RECALL_AFTER_SECONDS = 0.05
"""When a task takes this long, the tasks that are queued behind it go back to their caller."""
_SNAPSHOTS_KEPT = 4

_Found = tuple[Callable[..., Any], bool, SignatureCodec]
_set_on_import: dict[ContextVar[Any], Any] = {}


class TaskRunner(TaskRunnerService):
    def __init__(self) -> None:
        self._session = current_session()
        self._code_table = code_table_of(self._session.endpoint)
        self._begun = 0
        self._batch: Request | None = None
        """The batch that is running, unless the rest of it has been recalled."""
        self._is_in_batched_task = False
        self._thread: TaskThread | None = None
        self._restored: BoundedDict[str, Callable[[], Any]] = BoundedDict(_SNAPSHOTS_KEPT)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as self._nursery:
            self._nursery.start_soon(self._return_tasks_behind_slow_ones)
            yield

    async def assign(self, lease: str, slot: Slot | None) -> None:
        self._session.lender.lease, self._session.lender.slot = lease, slot

    async def run(
        self,
        module: str,
        name: str,
        arguments: Nested,
        seconds: float | None,
        snapshot: Snapshot | None,
        preferences: bytes | None,
    ) -> Nested | Unsendable | Unfetched:
        self._begun += 1
        for variable, value in _set_on_import.items():
            variable.set(value)
        if not follower.is_following(preferences):
            with _keeping_context():
                follower.follow(preferences)
        endpoint = self._session.endpoint
        if self._code_table is not None:
            function, is_async, codec = _describe(self._code_table.find(module, name))
        elif snapshot is None:
            function, is_async, codec = _find(module, name)
        else:
            try:
                if snapshot.shared:
                    await fetch_named(endpoint, *snapshot.shared)
            except SharedValueUnavailable as error:
                return Unfetched(error.id, error.reason)
            with PickledNames(endpoint).in_use():
                function, is_async, codec = self._restore(module, name, snapshot)
        try:
            args, kwargs = await decode_fetching(codec.decode_arguments, unnest(arguments), endpoint)
        except SharedValueUnavailable as error:
            return Unfetched(error.id, error.reason)
        except actors.EncodingError as error:
            return Unsendable(error.problem, error.path)
        if tracing.tracer is not None:
            tracing.tracer.rename_current(name)
        bound = partial(function, *args, **kwargs)
        began, outcome = time.perf_counter(), "cancelled"
        try:
            running = bound() if is_async else self._on_thread(bound)
            result = await (running if seconds is None else _within(seconds, name, running))
            outcome = "ok"
        except Exception:
            outcome = "error"
            raise
        finally:
            meters.timing("tasks", name).add(time.perf_counter() - began, outcome)
        try:
            return nest(codec.encode_result(result, endpoint))
        except actors.EncodingError as error:
            return Unsendable(error.problem, error.path)

    @actors.stream
    async def run_batch(
        self,
        module: str,
        name: str,
        seconds: float | None,
        snapshot: Snapshot | None,
        preferences: bytes | None,
        first_number: int,
        needs_ids: bool,
        *arguments: Nested,
    ) -> AsyncIterator[Nested | Unsendable | Unfetched | Raised | Recalled]:
        # This sends its items itself, because `yield` would give up its turn to the batches behind it.
        request = self._running_request()
        assert request is not None and request.mailbox is not None
        mailbox, started, burst = request.mailbox, self._session.endpoint.started_calls, BurstTimer()
        self._batch = request
        try:
            for number, each in enumerate(arguments, first_number):
                if burst.due():
                    await burst.let_others_run()
                await trio.lowlevel.checkpoint_if_cancelled()
                if self._batch is None or mailbox.refusing:
                    return
                started.started(*BATCHED_TASKS, number, number)
                context = copy_context()
                if needs_ids:
                    context.run(current_trace.set, next(tracing.fresh_ids))
                self._is_in_batched_task = True
                try:
                    reply = await in_context(
                        context, self.run(module, name, each, seconds, snapshot, preferences)
                    )
                except Exception as error:
                    if request.cancelled or request.answered:
                        raise
                    reply = Raised(encode_error(mailbox.actor.explain(error), self._session.endpoint))
                finally:
                    self._is_in_batched_task = False
                try:
                    request.send_item(reply)
                except actors.EncodingError as error:
                    request.send_item(Unsendable(error.problem, error.path))
        finally:
            self._batch = None
        return
        yield

    def _running_request(self) -> Request | None:
        actor = running_actor_of(self)
        assert actor is not None
        return next((request for request in actor.mailbox.unanswered if request.started), None)

    def _restore(self, module: str, name: str, snapshot: Snapshot) -> _Found:
        with _keeping_context():
            restore_globals(snapshot)
        if snapshot.function is None:
            return _find(module, name)
        if (use := self._restored.get(snapshot.key)) is None:
            with _keeping_context():
                use = restore_function(snapshot.function)
            if snapshot.key:
                self._restored.put(snapshot.key, use)
        return _describe(use())

    async def _on_thread(self, bound: Callable[[], Any]) -> Any:
        if self._code_table is not None:
            # A simulation stops its clock while a thread runs, which a `TaskThread` seems always to do.
            result = await trio.to_thread.run_sync(bound)
        else:
            if self._thread is None or self._thread.scope.cancel_called:
                self._thread = TaskThread(self._nursery)
            result = await self._thread.run(bound)
        # An async function with a plain decorator looks plain, but returns an awaitable.
        return await result if hasattr(result, "__await__") else result

    async def _return_tasks_behind_slow_ones(self) -> None:
        actor = running_actor_of(self)
        assert actor is not None
        while True:
            begun = self._begun
            await tick(RECALL_AFTER_SECONDS)
            if begun == self._begun and self._running_request() is not None:
                actor.mailbox.refuse_waiting(actors.Overloaded("the task before it is slow"))
                if self._batch is not None and self._is_in_batched_task:
                    self._batch.send_item(Recalled())
                    self._batch = None


async def _within(seconds: float, name: str, running: Awaitable[Any]) -> Any:
    with trio.move_on_after(seconds):
        return await running
    raise TimeoutError(f"{name} ran for longer than {seconds:g} s")


@cache
def _find(module: str, name: str) -> _Found:
    with _keeping_context():
        return _describe(load(CodePath(module, name, None), None))


@contextmanager
def _keeping_context() -> Iterator[None]:
    """Each task has its own context, but what an import sets there, as with `np.seterr`, is meant for all."""
    before, modules = copy_context(), len(sys.modules)
    yield
    if len(sys.modules) != modules:
        follower.follow_libraries()
    changed = (each for each in copy_context().items() if before.get(each[0], before) is not each[1])
    _set_on_import.update(changed)


def _describe(function: Callable[..., Any]) -> _Found:
    called = what_is_called(function)
    return function, inspect.iscoroutinefunction(called), function_codec(called)
