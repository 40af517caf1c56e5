"""Supervisors: they carry out the restart policy on children that run here or elsewhere."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from dataclasses import field
from functools import partial
from typing import Any, Literal, Protocol, Self, TypeVar, TypeVarTuple, cast

import trio

from actors._base.bounded_dict import IncarnationsByName
from actors._base.causes import Cause, Killed, Stopped
from actors._base.changes import ChangeNotifier
from actors._base.errors import NameTaken, Overloaded, SpawnFailed, TooManyRestarts, hiding_own_frames
from actors._base.nurseries import open_nursery, raise_as_is
from actors._base.quick_dataclass import dataclass
from actors._base.tracebacks import is_framework_code
from actors._calls.actor import Actor
from actors._calls.any_loop import from_any_loop
from actors._calls.chains import current_chain, is_in_lifespan_of
from actors._calls.interface import split_factory
from actors._local import restart_policy
from actors._local.child import LocalRecord, current_lineage
from actors._local.host import current_actor_host, enclosing_actor
from actors._local.restart_policy import Action, Restart, RestartPlan, Retire, Start, Stop, Strategy
from actors._local.running_actor import RunningActor

logger = logging.getLogger("actors")

A = TypeVar("A", bound=Actor)
Args = TypeVarTuple("Args")

_MAX_UNREAD_EVENTS = 4096


class Child(Protocol):
    """An actor as its supervisor sees it."""

    label: str
    ref: Any
    cls: type
    grace: float

    async def run(self, delay: float, started: Callable[[int], None]) -> Cause:
        """Wait out `delay`, run one incarnation to its end, and say why it ended.

        `started` gets the incarnation's number. Only a failed first start raises.
        """

    def request_stop(self, *, final: bool) -> None:
        """Begin to stop the running incarnation gracefully."""

    async def retire(self, cause: Cause) -> None:
        """Clean up after the last incarnation. This must work in a cancelled task."""


@dataclass(frozen=True)
class ChildInfo:
    """Describes one child of a supervisor. `Supervisor.children` returns these."""

    name: str | None
    """The name that was given to `spawn`, if any."""
    ref: Any
    """The child's ref."""
    restart: Restart
    """The restart policy that was given to `spawn`."""
    incarnation: int
    """The number of the latest incarnation that has started."""
    running: bool
    """False while the child is waiting for a restart."""


@dataclass(frozen=True)
class SupervisorEvent:
    """A child's start, death or restart. `Supervisor.events` yields these."""

    kind: Literal["started", "died", "restarted"]
    """What happened. "started" is only for a child's first start."""
    name: str | None
    """The name that was given to `spawn`, if any."""
    ref: Any
    """The child's ref."""
    incarnation: int
    """The number of the incarnation that started or died."""
    cause: Cause | None = None
    """Why the child died, if `kind` is "died"."""


@dataclass(eq=False, slots=True)
class _Member:
    child: Child
    name: str | None
    restart: Restart
    incarnation: int = 0
    running: bool = False
    attempt: trio.CancelScope = field(default_factory=trio.CancelScope)
    order: "Start[_Member] | Retire[_Member] | None" = None
    ordered: ChangeNotifier = field(default_factory=ChangeNotifier)
    spawning: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    """Reports the first start to `spawn`. It is then dropped, because it keeps a whole nursery alive."""


class BaseSupervisor:
    """All of a supervisor except `spawn`, whose options depend on where the children run."""

    def __init__(self, strategy: Strategy, max_restarts: int, within: float) -> None:
        self._host = current_actor_host()
        self._plan: RestartPlan[_Member] = RestartPlan(strategy, max_restarts, within, self._host.random)
        self._budget = f"{max_restarts} restarts within {within:g} s"
        self._ancestors = current_lineage()
        self._incarnations = IncarnationsByName()
        self._members: dict[_Member, None] = {}
        self._starting: set[_Member] = set()
        self._names: set[str] = set()
        self._listeners: set[trio.MemorySendChannel[SupervisorEvent]] = set()
        self._body = trio.CancelScope()
        self._failures: list[Exception] = []
        self._ended = False
        parent = enclosing_actor()
        self._parent = None if parent is None or is_framework_code(parent.interface.cls) else parent
        """The user's actor whose code opened this supervisor."""
        self._shielded = False
        self._cancelled_children = 0

    def children(self) -> list[ChildInfo]:
        """List the children that are running or will be restarted, in the order of their first start."""
        return [
            ChildInfo(each.name, each.child.ref, each.restart, each.incarnation, each.running)
            for each in self._members
        ]

    @asynccontextmanager
    async def events(self) -> AsyncIterator[AsyncIterator[SupervisorEvent]]:
        """Watch each start, death and restart of a child from now on.

        Open the block before you cause the event that you want to wait for:

            async with supervisor.events() as events:
                async for event in events: ...
        """
        send, receive = trio.open_memory_channel[SupervisorEvent](_MAX_UNREAD_EVENTS)
        self._listeners.add(send)
        if self._ended:
            send.close()
        try:
            yield _Events(receive, lambda: send not in self._listeners)
        finally:
            self._listeners.discard(send)

    async def _supervise(self, make_child: Callable[[int], Child], name: str | None, restart: Restart) -> Any:
        """Start a child and return its ref. `make_child` gets the last incarnation number under `name`."""
        restart_policy.check_restart(restart)
        if name is not None and (not isinstance(name, str) or not name):
            raise ValueError(f"name must be a non-empty string, not {name!r}")
        if self._plan.closing:
            raise SpawnFailed("this supervisor's block has ended; spawn inside it")
        if name in self._names:
            raise NameTaken(
                f"this supervisor already has a child named {name!r}; stop it or pick another name"
            )
        member = _Member(make_child(self._incarnations.last(name)), name, restart)
        self._starting.add(member)
        if name is not None:
            self._names.add(name)
        try:
            await self._nursery.start(self._run_member, member, name=member.child.label)
        finally:
            if member in self._starting:
                self._forget(member)
        return member.child.ref

    async def _run_member(self, member: _Member, task_status: trio.TaskStatus[None]) -> None:
        member.spawning = task_status
        del task_status
        started = partial(self._note_start, member)
        cause: Cause = Killed()
        order: Action[_Member] | None = Start(member, 0.0)
        try:
            while isinstance(order, Start):
                cause = Killed()
                member.attempt.shield = self._shielded and member in self._members
                with member.attempt:
                    cause = await member.child.run(order.delay, started)
                if member in self._starting:
                    raise SpawnFailed(f"the supervisor's block ended while {member.child.label} was starting")
                member.attempt = trio.CancelScope()
                self._note_death(member, cause)
                if member.order is None:
                    await member.ordered.wait_until(lambda: member.order)
                order, member.order = member.order, None
        finally:
            if member in self._members:
                # This task was cancelled: with the whole block, or with a `spawn` that was about to return.
                if member.running:
                    self._announce("died", member, Killed())
                    self._cancelled_children += not is_framework_code(member.child.cls)
                self._carry_out(self._plan.discard(member))
            await member.child.retire(cause)

    def _note_start(self, member: _Member, incarnation: int) -> None:
        member.incarnation, member.running = incarnation, True
        self._incarnations.note(member.name, incarnation)
        if member in self._starting:
            self._starting.remove(member)
            self._members[member] = None
            self._plan.add(member, member.restart, member.child.cls)
            self._announce("started", member)
            member.spawning.started()
            member.spawning = trio.TASK_STATUS_IGNORED
        else:
            self._announce("restarted", member)
            self._carry_out(self._plan.restarted(member))

    def _note_death(self, member: _Member, cause: Cause) -> None:
        if member.running:
            self._announce("died", member, cause)
        member.running = False
        self._carry_out(self._plan.died(member, cause, trio.current_time()), cause)

    def _carry_out(self, actions: list[Action[_Member]], cause: Cause | None = None) -> None:
        for action in actions:
            member = action.child
            if isinstance(action, Start | Retire):
                member.order = action
                member.ordered.notify()
                if isinstance(action, Retire):
                    self._forget(member)
            elif not isinstance(action, Stop):
                self._give_up(member, cause)
            elif member.running:
                if self._parent is not None and self._plan.closing:
                    self._host.note_stopping_child(member.child.grace)
                member.child.request_stop(final=action.final)
            else:
                member.attempt.cancel()

    def _give_up(self, member: _Member, cause: Cause | None) -> None:
        label = member.child.label
        error = TooManyRestarts(f"{label} {cause}, past its supervisor's budget of {self._budget}")
        if traceback := getattr(cause, "traceback", ""):
            error.add_note(f"The last crash:\n{traceback.rstrip()}")
        self._failures.append(error)
        self._body.cancel()

    def _forget(self, member: _Member) -> None:
        self._members.pop(member, None)
        self._starting.discard(member)
        self._names.discard(member.name or "")

    def _announce(
        self, kind: Literal["started", "died", "restarted"], member: _Member, cause: Cause | None = None
    ) -> None:
        for listener in list(self._listeners):
            event = SupervisorEvent(kind, member.name, member.child.ref, member.incarnation, cause)
            try:
                listener.send_nowait(event)
            except trio.WouldBlock:
                self._listeners.remove(listener)
                listener.close()

    def _shield_children(self, shielded: bool) -> None:
        self._shielded = shielded
        for member in self._members:
            member.attempt.shield = shielded

    def _lifespan_owner(self) -> RunningActor | None:
        """The parent, if this block is part of its lifespan. Its grace must not cut the children's short."""
        if self._parent is not None and is_in_lifespan_of(self._parent.id, current_chain()[-1:]):
            return self._parent
        return None

    def _leave(self, owner: RunningActor, until_children_end: ExitStack) -> None:
        # Any cancellation but the end of the owner's grace is meant for the children too.
        self._shield_children(owner.is_out_of_grace)
        until_children_end.enter_context(owner.pausing_grace())

    def _log_cancelled_children(self) -> None:
        """Log children that were cancelled during their parent's stop, which is reported as orderly."""
        if self._cancelled_children and self._parent is not None and isinstance(self._parent.cause, Stopped):
            logger.warning(
                "%s was stopping, and cancelled %d of its children without their teardown; for an orderly "
                "stop, open their supervisor in `lifespan` itself, and let its block end",
                self._parent.label,
                self._cancelled_children,
            )

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[Self]:
        until_children_end = ExitStack()
        if (owner := self._lifespan_owner()) is not None:
            owner.child_shields += (self._shield_children,)
        try:
            async with open_nursery() as self._nursery:
                try:
                    with self._body:
                        yield self
                except Exception as error:
                    # Raise it later, so that the children stop in order instead of being cancelled.
                    self._failures.append(error)
                finally:
                    if owner is not None:
                        self._leave(owner, until_children_end)
                    for starting in self._starting:
                        starting.attempt.cancel()
                    self._carry_out(self._plan.close())
        except trio.Cancelled:
            # As in `open_nursery`, a failure takes priority over cancellation.
            if not self._failures:
                raise
        finally:
            self._ended = True
            until_children_end.close()
            if owner is None:
                self._log_cancelled_children()
            else:
                owner.child_shields = tuple(
                    each for each in owner.child_shields if each != self._shield_children
                )
            for listener in self._listeners:
                listener.close()
        if len(self._failures) > 1:
            raise ExceptionGroup("a supervisor gave up while its block failed", self._failures)
        if self._failures:
            raise_as_is(self._failures.pop())


class Supervisor(BaseSupervisor):
    """Starts actors in this process, and restarts them when they die. Get one from `open_supervisor`."""

    @hiding_own_frames
    async def spawn(
        self,
        cls: Callable[[*Args], A],
        /,
        *args: *Args,
        name: str | None = None,
        restart: Restart = "permanent",
    ) -> A:
        """Start `cls(*args)`, and return its ref once its `lifespan` has yielded.

        For keyword arguments, pass a `functools.partial` of the class. `name` appears in logs and errors, and
        must be unique in this supervisor. Raises `SpawnFailed` if the first start fails.
        """
        make_child = partial(LocalRecord, self._host, split_factory(cls, args), name, self._ancestors)
        return cast(A, await self._supervise(make_child, name, restart))


@from_any_loop
def open_supervisor(
    strategy: Strategy = "one_for_one", *, max_restarts: int = 3, within: float = 5.0
) -> AbstractAsyncContextManager[Supervisor]:
    """Open a block whose actors are restarted when they die, and stopped when the block ends.

        async with actors.open_supervisor() as supervisor:
            counter = await supervisor.spawn(Counter)
            await counter.add(1)

    `strategy` says which children restart together. If more than `max_restarts` restarts are needed within
    `within` seconds, the supervisor stops its children and raises `TooManyRestarts` from the block.
    """
    return Supervisor(strategy, max_restarts, within)._open()


class _Events:
    def __init__(
        self, channel: trio.MemoryReceiveChannel[SupervisorEvent], overflowed: Callable[[], bool]
    ) -> None:
        self._channel = channel
        self._overflowed = overflowed

    def __aiter__(self) -> "_Events":
        return self

    async def __anext__(self) -> SupervisorEvent:
        try:
            return await self._channel.receive()
        except trio.EndOfChannel:
            if self._overflowed():
                raise Overloaded(f"more than {_MAX_UNREAD_EVENTS} supervisor events went unread") from None
            raise StopAsyncIteration from None
