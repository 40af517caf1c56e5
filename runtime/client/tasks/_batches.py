"""Sending the items of a `map` to workers in batches, so that an item needs no Trio task or call of its own.

Each item still waits in the `TaskQueue` by itself. The items that a worker is given in one scheduler round
make a batch, so nothing waits for a batch to fill. The worker queues each item's reply, and keeps a copy that
outlives it, before it starts the next one. Whatever it does not start goes back to the front of the queue.
"""

from collections import deque
from contextvars import copy_context
from dataclasses import field
from typing import Any

import trio

import actors
from actors import wire
from actors.basics import dataclass
from runtime.base._errors import SharedValueUnavailable
from runtime.client.code._preferences import preferences_since
from runtime.client.envs._shipping import Packed
from runtime.client.session._session import ClusterSession
from runtime.client.sharing._common import CommonValues, Names
from runtime.client.tasks._functions import Code
from runtime.client.tasks._map import Item, Map
from runtime.client.tasks._queue import Slot, TaskQueue, copy_of
from runtime.client.tasks._tasks import RemoteFunction, error_for, note_no_retries
from runtime.services._tasks import BATCHED_TASKS, Raised, Recalled, TaskRunnerService, nest, unnest

_RUN_BATCH = wire.interface_of(TaskRunnerService).message("run_batch")
_BATCH_BYTES = 32 * 1024
_MAX_ATTEMPTS = 1000
"""A safety limit on an item's attempts that were lost before they started."""


@dataclass(frozen=True, slots=True)
class _Route:
    """What the items of a batch have in common."""

    queue: TaskQueue
    code: Code
    preferences: bytes | None


class _Task:
    """An item that has been encoded. It waits in a `TaskQueue` as the caller of `run` does."""

    error: actors.ActorError | None = None
    place: Slot | None = None
    losses = 0
    """How many of its attempts were lost with their worker."""
    runs = 0
    """How many of those may have run."""
    route: _Route
    arguments: bytes

    def __init__(self, owner: "BatchedMap", item: Item, names: Names | None) -> None:
        self.owner = owner
        self.item = item
        self.names = names

    def wake(self) -> None:
        self.owner.take_from_queue(self)


@dataclass(slots=True)
class _Batch:
    slot: Slot
    route: _Route
    tasks: deque[_Task] = field(default_factory=deque)
    """Those that have no reply yet. Each counts as `promised` in the slot."""
    size: int = 0
    next_number: int = 0
    """The number under which the worker records that the first of `tasks` has started."""
    close_reason: wire.DeathNotice | str | None = None
    """Why the link closed, if that is what ended the batch."""


class BatchedMap(Map):
    def __init__(
        self,
        session: ClusterSession,
        function: RemoteFunction,
        common: CommonValues,
        limit: int,
        ordered: bool,
        return_errors: bool,
    ) -> None:
        super().__init__(function, limit, ordered, return_errors, common)
        self._session = session
        self._function = function
        self._codec = function.function.codec
        self._common: CommonValues = common
        self._batch_bytes = min(_BATCH_BYTES, session.endpoint.limits.max_message_size // 4)
        self._packed: Packed | None = None
        self._routes: dict[type, _Route] = {}
        """By the type of item. They depend on the state of the process, so they last until a pause."""
        self._unfinished: dict[_Task, None] = {}
        self._has_ended = False
        self._unsent: deque[_Batch] = deque()
        self._growing: dict[Slot, _Batch] = {}

    def _begin(self) -> None:
        self._context = copy_context()

    def _note_pause(self) -> None:
        self._routes.clear()

    async def _start(self, item: Item) -> None:
        if self._packed is None:
            self._packed = await self._session.shipper.pack(self._function.options.get("env"))
        names = await self._common.prepare(item.value) if self._common.may_concern(item.value) else None
        if self._has_ended:
            return
        task = _Task(self, item, names)
        if not self._unfinished:
            self._session.lender.begin_wait()
        self._unfinished[task] = None
        self._encode_and_queue(task)

    def _end(self) -> None:
        tasks, self._unfinished, self._has_ended = self._unfinished, {}, True
        for task in tasks:
            task.route.queue.withdraw(task)
        if tasks:
            self._session.lender.end_wait()

    def _encode_and_queue(self, task: _Task, *, is_retry: bool = False) -> None:
        function, value, endpoint = self._function, task.item.value, self._session.endpoint
        args = (*function.args, value)
        try:
            route = self._routes.get(type(value))
            task.route = self._find_route(args) if route is None or route.queue.is_retired else route
            if task.names is not None and task.names.take_current():
                with task.names.sending():
                    task.arguments = self._codec.encode_arguments(args, function.kwargs, endpoint)
            else:
                task.arguments = self._codec.encode_arguments(args, function.kwargs, endpoint)
        except Exception as error:
            self._settle(task, None, error)
        else:
            task.route.queue.enqueue(task, is_retry=is_retry)

    def _find_route(self, args: tuple[Any, ...]) -> _Route:
        function = self._function
        assert self._packed is not None
        code = function.code_for(args)
        queue, first = function.queue_for(code, self._packed)
        self._routes[type(args[-1])] = route = _Route(queue, code, preferences_since(first))
        return route

    def take_from_queue(self, task: _Task) -> None:
        if (slot := task.place) is None:
            assert task.error is not None
            self._fail(task, task.error)
            return
        task.place = None
        batch, size = self._growing.get(slot), wire.size_of(task.arguments)
        is_alike = batch is not None and (batch.route is task.route or batch.route == task.route)
        if batch is None or not is_alike or batch.size + size > self._batch_bytes:
            self._growing[slot] = batch = _Batch(slot, task.route)
            self._unsent.append(batch)
            self._context.run(self._nursery.start_soon, self._run_next_batch)
        batch.tasks.append(task)
        batch.size += size

    async def _run_next_batch(self) -> None:
        batch = self._unsent.popleft()  # Trio starts tasks in any order.
        slot, channel = batch.slot, batch.slot.channel
        if self._growing.get(slot) is batch:
            del self._growing[slot]
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            if channel.full:
                await channel.wait_for_room()
            try:
                sent = self._send(batch)
            except actors.ActorError as error:
                self._give_up(batch, error)
                return
            try:
                await self._read_replies(batch, sent)
            except BaseException:
                sent.abandon()
                raise
            self._give_up(batch, sent.error)
        finally:
            slot.release(len(batch.tasks))

    def _send(self, batch: _Batch) -> wire.OutgoingCall:
        endpoint, route, channel = self._session.endpoint, batch.route, batch.slot.channel
        batch.next_number = route.queue.number_tasks(len(batch.tasks))
        path, needs_ids = route.code.path, wire.current_trace.get() is None
        arguments = (nest(task.arguments) for task in batch.tasks)
        head = path.module, path.qualname, self._function.options.get("timeout"), route.code.snapshot
        args = *head, route.preferences, batch.next_number, needs_ids, *arguments
        with self._common.sending_fixed():
            payload = _RUN_BATCH.codec.encode_arguments(args, {}, endpoint)
        wire.check_message_size(payload, endpoint.limits.max_message_size, route.queue.label)
        chain, trace = wire.current_chain(), wire.trace_to_send()
        sent = channel.send(wire.STREAM_REQUEST, _RUN_BATCH, chain, payload, trace)

        def note_end() -> None:
            batch.close_reason = channel.outgoing.close_reason

        sent.on_end = note_end
        note_end()
        return sent

    async def _read_replies(self, batch: _Batch, sent: wire.OutgoingCall) -> None:
        tasks, replies, endpoint = batch.tasks, sent.items, self._session.endpoint
        while replies or (sent.result is None and sent.error is None):
            await sent.wait()
            before, was_recalled = len(tasks), False
            while replies:
                reply = _RUN_BATCH.codec.decode_result(replies.popleft(), endpoint)
                if type(reply) is Recalled:
                    was_recalled = True
                    batch.slot.depth = 1
                    with batch.route.queue.holding():
                        while len(tasks) > 1:
                            self._put_back(tasks.pop())
                else:
                    batch.next_number += 1
                    self._take_reply(tasks.popleft(), reply)
            batch.slot.note_replies(before - len(tasks), was_recalled=was_recalled)
            batch.slot.release(before - len(tasks))

    def _take_reply(self, task: _Task, reply: Any) -> None:
        endpoint = self._session.endpoint
        if type(reply) is Raised:
            self._fail(task, wire.decode_error(reply.error, endpoint))
        elif (refusal := error_for(reply)) is not None:
            self._fail(task, refusal)
        else:
            try:
                result = self._codec.decode_result(reply := unnest(reply), endpoint)
            except wire.NotFetched:
                self._nursery.start_soon(self._fetch_result, task, reply)
            except Exception as error:
                self._settle(task, None, error)
            else:
                self._settle(task, result, None)

    async def _fetch_result(self, task: _Task, reply: bytes) -> None:
        try:
            result = await wire.decode_fetching(self._codec.decode_result, reply, self._session.endpoint)
        except Exception as error:
            self._settle(task, None, error)
        else:
            self._settle(task, result, None)

    def _give_up(self, batch: _Batch, error: actors.ActorError | None) -> None:
        """Deal with the tasks that have no reply, now that their batch has ended."""
        is_loss = type(error) in (actors.ActorDied, actors.ActorUnreachable)
        if type(error) is actors.Overloaded:
            batch.slot.note_replies(0, was_recalled=True)
        # Each goes to the front of the queue, so the last goes first.
        with batch.route.queue.holding():
            for position, task in reversed(list(enumerate(batch.tasks))):
                if error is None or type(error) is actors.Overloaded:
                    self._put_back(task)
                elif is_loss:
                    self._note_loss(task, copy_of(error), _may_have_run(batch, position, error))
                else:
                    self._fail(task, copy_of(error))

    def _note_loss(self, task: _Task, error: Any, may_have_run: bool) -> None:
        task.losses += 1
        task.runs += may_have_run
        error.may_have_run = task.runs > 0
        queue = task.route.queue
        if task.runs > self._function.options.get("retries", 0):
            note_no_retries(error, task.route.code)
        elif task.losses - task.runs < _MAX_ATTEMPTS:
            series = "failures" if may_have_run else "retries", wire.metered_name(queue.label, queue.id)
            wire.meters.count(*series, type(error).__name__)
            self._put_back(task)
            return
        self._fail(task, error)

    def _put_back(self, task: _Task) -> None:
        if task in self._unfinished:
            task.route.queue.enqueue(task, is_retry=True)

    def _fail(self, task: _Task, error: actors.ActorError) -> None:
        if task not in self._unfinished:
            return
        if isinstance(error, SharedValueUnavailable) and task.names and task.names.stop_using(error.id):
            self._encode_and_queue(task, is_retry=True)
            return
        if isinstance(error, actors.ActorDied | actors.ActorUnreachable) and task.runs:
            error.may_have_run = True
        wire.note_call_failure(task.route.queue, error)
        self._settle(task, None, error)

    def _settle(self, task: _Task, result: Any, error: Exception | None) -> None:
        if task in self._unfinished:
            del self._unfinished[task]
            if not self._unfinished:
                self._session.lender.end_wait()
            if task.names is not None:
                task.names.release()
            self._finish(task.item, result, error)


def _may_have_run(batch: _Batch, position: int, error: Any) -> bool:
    """Whether the task at this position among those with no reply may have started before its worker died."""
    notice = batch.close_reason
    if not error.may_have_run:
        return False
    if notice is None:
        return position == 0  # The worker itself ended the batch, after all its replies.
    if isinstance(notice, str) or notice.started is None:
        return True
    return notice.started.may_include(wire.started_calls_key(*BATCHED_TASKS), batch.next_number + position)
