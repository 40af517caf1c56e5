"""One key in memory: its state, its instance, and the calls that wait for its turn.

An idle key has no task, unless its class has a `lifespan`. A `Key` lasts for one epoch of its shard at most.
Whenever what it knows may be out of date, it is retired, and the next call loads the key afresh.
"""

from collections import deque
from typing import TYPE_CHECKING

import trio

import actors
from actors import ActorError, ActorNotFound, CallCycle, wire
from runtime.model.keyed._envelope import DELETE_METHOD, KeyOverloaded
from runtime.model.keyed._keys import decode_key, shard_of
from runtime.model.keyed._records import Commit, Load
from runtime.worker.keyed._call import Call, KeyMoved
from runtime.worker.keyed._turn import Turn

if TYPE_CHECKING:
    from runtime.worker.keyed._host import KeyedHost

_HOLD_PAUSE_SECONDS = 0.05


class Key:
    __slots__ = (
        *("_changes", "_end_of_life", "_predecessor", "_queue", "_readers", "_starter", "_stored", "_view"),
        *("document", "epoch", "host", "instance", "is_held", "is_retired", "name", "shard", "used_at"),
        *("unsaved_state", "version", "writer"),
    )

    def __init__(self, host: "KeyedHost", name: bytes, predecessor: "Key | None") -> None:
        self.host = host
        self.name = name
        self.shard = shard_of(name)
        self.epoch = -1
        """The shard's epoch when the key was loaded."""
        self.instance: actors.Actor | None = None
        self.document: wire.Document | None = None
        """The state that turns change. Between turns it equals the committed one."""
        self.version = 0
        self.writer: Call | None = None
        self.used_at = 0.0
        self.is_retired = False
        self.is_held = False
        self.unsaved_state: bytes | None = None
        """A first state that may not come out the same again. The first turn that sees it stores it."""
        self._stored = b""
        self._view: tuple[bytes, wire.Document] | None = None
        self._queue: deque[Call] | None = None
        self._readers = 0
        self._starter: trio.lowlevel.Task | None = None
        self._end_of_life: trio.Event | None = None
        self._predecessor = predecessor
        self._changes = wire.ChangeNotifier()

    @property
    def is_idle(self) -> bool:
        return self.writer is None and not self._readers

    @property
    def label(self) -> str:
        return f"the key {decode_key(self.name)!r:.80} of {self.host.deployment}"

    def submit(self, call: Call) -> None:
        mailbox, request, writer = self.host.actor.mailbox, call.request, self.writer
        blocker = self._starter or (call.commit and writer and writer.request.started and writer.request.task)
        if (
            request.chain
            and isinstance(blocker, trio.lowlevel.Task)
            and mailbox.is_waited_for(request, blocker)
        ):
            advice = "Call the method on `self`, use actors.post, or mark the method @actors.readonly."
            chain = wire.show_chain(request.chain, request.method.label)
            call.fail(
                CallCycle(
                    f"{chain}: the last call needs the turn of {self.label}, which an earlier one holds. "
                    f"{advice}"
                )
            )
        elif call.commit is None:
            self._readers += 1
            mailbox.start_task(self._read, call)
        elif writer is None:
            self.writer = call
            mailbox.start_task(self._write, call)
        else:
            self._enqueue(call)

    def retire(self) -> None:
        """Start nothing more. The calls that have started may finish, and then the lifespan ends."""
        self.is_retired = True
        waiting, self._queue = self._queue or (), None
        for call in waiting:
            self.host.send_elsewhere(call)
        self._settle()

    def working_copy(self) -> wire.Document:
        if self.document is None:
            self.document = self.host.keyed_class.open_state(self._stored)
        return self.document

    def committed_view(self) -> wire.Document:
        # This may run on a thread while a turn commits, so a view is kept with the bytes that it came from.
        stored, view = self._stored, self._view
        if view is None or view[0] is not stored:
            view = self._view = stored, self.host.keyed_class.open_state(stored)
        return view[1]

    def drop_view(self) -> None:
        self._view = None

    def note_commit(self, commit: Commit, document: wire.Document | None) -> None:
        self.document = document
        if commit.state is not None or commit.deletes:
            self._note_stored(commit.state)
            if commit.state is None:
                self.document = None
            self.version += 1
            self._changes.notify()
        if commit.timers or commit.posts or commit.deletes:
            self.host.messages.note_commit(commit)

    async def wait_for_version_after(self, seen: int | None) -> None:
        await self._changes.wait_until(lambda: self.version != seen or self.is_retired)
        if self.version == seen:
            raise KeyMoved(self.host.deployment, True, "the key has moved to another replica; call again")

    def _note_stored(self, state: bytes | None) -> None:
        keyed_class = self.host.keyed_class
        self._view = self.unsaved_state = None
        if state is None:
            state = self._stored = keyed_class.usual_first_state
            if (first := keyed_class.first_state()) != state:
                state = self.unsaved_state = first
        self._stored = state

    def _enqueue(self, call: Call) -> None:
        queue, limit = self._queue or deque(), self.host.actor.interface.options.mailbox
        # A refused tell would be lost, and a refused repeat would seem never to have run.
        may_refuse = call.request.kind != wire.TELL_REQUEST and not call.envelope.lost_attempts
        if may_refuse and len(queue) >= limit:
            queue = deque(each for each in queue if not each.request.answered)
        if len(queue) < limit or not may_refuse:
            queue.append(call)
        else:
            call.fail(
                KeyOverloaded(f"{limit} calls are waiting for {self.label}; send fewer, or raise `mailbox`")
            )
        self._queue = queue

    async def _read(self, call: Call) -> None:
        try:
            await self._run(call)
        finally:
            call.end_reading()
            self._readers -= 1
            self._settle()

    async def _write(self, call: Call) -> None:
        try:
            await self._run(call)
        finally:
            if not call.has_committed and call.request.started:
                self.document = None
            self.writer = (
                self._queue.popleft() if self._queue and not self.host.actor.mailbox.halted else None
            )
            if self.writer is not None:
                self.host.actor.mailbox.start_task(self._write, self.writer)
            self._queue = self._queue or None
            self.host.end_hold(self)
            if call.has_committed and call.method.name == DELETE_METHOD:
                self.host.retire(self)  # The instance's other attributes describe what has gone.
            self._settle()

    async def _run(self, call: Call) -> None:
        request = call.request
        try:
            if not request.answered:
                await self._prepare(call)
            if self.is_retired:
                self.host.send_elsewhere(call)
            elif not request.answered:
                wire.current_turn.set(call)
                await self.host.actor.mailbox.run_now(request)
        except ActorError as error:
            call.fail(error)
        finally:
            call.is_open = False
            # The call leads to its task, so this would be a cycle, and keep the commit's bytes in memory.
            wire.current_turn.set(None)

    async def _prepare(self, call: Call) -> None:
        """Load and activate the key if need be, and look for the call's receipts."""
        if self._starter is not None:
            await self._changes.wait_until(lambda: self._starter is None)
        if self.is_retired:
            return
        if self.instance is None:
            self._starter = trio.lowlevel.current_task()
            try:
                await self._start(call)
            finally:
                self._starter = None
                self._changes.notify()
        elif call.commit is None or call.envelope.idempotency_key or call.envelope.lost_attempts:
            # A read-only call commits nothing, so only this tells it that the key is still ours.
            await self._load(call, wants_state=False)
        if call.envelope.pending is not None and not self.host.messages.is_in_hand(call.envelope.pending):
            raise ActorNotFound("the timer was cancelled or replaced")

    async def _start(self, call: Call) -> None:
        host, request = self.host, call.request
        while (old := self._predecessor) is not None:
            await old._changes.wait_until(old._has_ended)
            self._predecessor = old._predecessor  # It may itself have been waiting for an older one.
        if (epoch := await host.shards.wait_for(self.shard)) is None:
            return host.retire(self)
        self.epoch = epoch
        await self._load(call, wants_state=True)
        if self.is_retired or request.answered or call.method.name == DELETE_METHOD:
            return None
        if host.keyed_class.has_state:
            # A state that cannot be read fails the call before any of the user's code has run.
            self.committed_view() if call.commit is None else self.working_copy()
        wire.handled_key.set(self.name)
        # In the constructor, `actors.current` must know the key, and `self.state` must raise.
        wire.current_turn.set(constructing := Turn(self, None))
        constructing.is_open = False
        try:
            with host.actor.mailbox.holding_turn(
                request, f"{host.deployment} starting {decode_key(self.name)!r}"
            ):
                self.instance = await host.actor.construct(host.make_instance)
                vars(self.instance)["__running_actor__"] = host.actor
                if host.keyed_class.has_lifespan:
                    await self._start_lifespan(self.instance)
        except Exception as error:
            self.instance = None
            request.raised(error)
        return None

    async def _start_lifespan(self, instance: actors.Actor) -> None:
        with trio.move_on_after(seconds := self.host.session.settings.start_timeout):
            await self.host.nursery.start(self._live, instance)
            return
        raise TimeoutError(f"the lifespan of {self.label} did not yield within start_timeout, {seconds:g} s")

    def _has_ended(self) -> bool:
        return self.writer is None and (self._readers > 0 or self._end_of_life is None)

    async def _load(self, call: Call, *, wants_state: bool) -> None:
        load = Load(self.name, self.epoch, wants_state, call.receipt_ids())
        while (loaded := await self.host.batches.load(load)).status == "held":
            await trio.sleep(_HOLD_PAUSE_SECONDS)
            if call.request.answered or self.is_retired:
                return
        if loaded.status == "fenced":
            self.host.shards.note_lost({self.shard: self.epoch})
            self.host.retire(self)
            return
        if wants_state:
            self.document = None
            self._note_stored(loaded.state)
        call.note_receipts(loaded.receipts)

    async def _live(self, instance: actors.Actor, task_status: trio.TaskStatus[None]) -> None:
        host, turn, has_started = self.host, Turn(self, None), False
        self._end_of_life = trio.Event()
        wire.current_turn.set(turn)
        try:
            with trio.CancelScope() as teardown:
                async with host.actor.lifespan_of(instance):
                    turn.check_unchanged()
                    turn.is_open, turn.document, has_started = False, None, True
                    task_status.started()
                    await self._end_of_life.wait()
                    turn.is_open, teardown.relative_deadline = True, host.actor.interface.options.grace
            if teardown.cancelled_caught:
                raise TimeoutError("its teardown took longer than the class's `grace`, and was cancelled")
        except Exception as error:
            if not has_started:
                raise
            host.actor.actor_host.report_unclaimed(f"the lifespan of {self.label}", error)
        finally:
            self._end_of_life, turn.is_open = None, False
            if has_started:
                host.retire(self)
                self._settle()

    def _settle(self) -> None:
        if self.is_retired:
            self._changes.notify()
        if not self.is_idle:
            return
        if not self.is_retired:
            if self.instance is None:
                self.host.retire(self)
        elif self._end_of_life is not None:
            self._end_of_life.set()
        else:
            self.host.forget(self)
