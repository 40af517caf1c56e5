"""One incarnation of an actor, from its constructor to the end of its lifespan."""

import inspect
import logging
import math
import os
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import trio

from actors._base.addresses import Location
from actors._base.causes import Cause, Crashed, Killed, Stopped
from actors._base.failures import announce_failure, failure_listeners
from actors._base.nurseries import lone_member, open_nursery, open_trio_background
from actors._base.tracebacks import format_error, is_framework_code
from actors._calls.actor import Actor
from actors._calls.any_loop import ActorLoop, load_bridge
from actors._calls.chains import LIFESPAN_TURN, CallChain, chains, current_chain, extend_chain
from actors._calls.handlers import MethodHandler
from actors._calls.interface import ActorInterface, CalleeMethod
from actors._calls.keys import handled_key
from actors._calls.scope import current_actor
from actors._calls.trace import current_trace
from actors._calls.unawaited import run_watched
from actors._local.host import ActorHost
from actors._local.mailbox import Mailbox
from actors._local.pace import PACE_SECONDS, AnswerPace
from actors._local.threads import Threads
from actors._local.wrong_loop import explain_wrong_loop

logger = logging.getLogger("actors")

_NO_NURSERY = nullcontext()


class RunningActor:
    """Runs an instance of an actor class. A supervisor or a worker process decides when."""

    # These are class attributes, so that an actor with no children pays nothing for them.
    child_shields: tuple[Callable[[bool], None], ...] = ()
    """One for each supervisor in its lifespan. True shields the children from this actor's cancellation."""
    was_cut = False
    """Whether its grace ended while it still had work."""
    teardown_grace = 0.0
    """If set, the end of the grace cancels only the calls, and `lifespan` has this much longer to finish."""
    _grace_pauses = 0
    _grace_left = math.inf
    _was_killed = False
    _stopping: trio.Event | None = None
    _outside_grace: trio.Nursery | None = None

    def __init__(
        self,
        host: ActorHost,
        interface: ActorInterface,
        id: str,
        label: str,
        ref: Any,
        ancestors: tuple[str, ...],
        *,
        concurrency: int | None = None,
        max_ongoing: int | None = None,
        elastic: bool = False,
        extra_methods: dict[str, CalleeMethod] | None = None,
        grace: float | None = None,
        incarnation: int = 1,
    ) -> None:
        self.actor_host = host
        self.interface = interface
        self.id = id
        self.label = label
        self.ref = ref
        self.incarnation = incarnation
        self.ancestors = ancestors
        """The ids of the actors that supervise this one, outermost first."""
        self.concurrency = concurrency or interface.options.concurrency
        self.max_ongoing = max_ongoing or math.inf
        # Twice the callers' allowance, so that a small change of pace does not get their calls refused.
        self.pace = AnswerPace(2 * PACE_SECONDS) if elastic else None
        self.mailbox = Mailbox(self, dict(extra_methods) if extra_methods else interface.methods)
        self.error: BaseException | None = None
        """The exception behind a crash."""
        self.asyncio: ActorLoop | None = None
        """The actor's own event loop while it runs, if its class has `loop="asyncio"`."""
        self.cause: Cause | None = None
        """Why it is ending, once that is known."""
        self.grace = interface.options.grace if grace is None else grace
        self._running = False
        self._scope = trio.CancelScope()
        self._waiting_for_stop: trio.lowlevel.Task | None = None
        self._threads: Threads | None = None

    @property
    def threads(self) -> Threads:
        if self._threads is None:
            self._threads = Threads(self.label, pinned=self.concurrency == 1)
        return self._threads

    async def run_blocking(self, function: Callable[[], Any], thread: Executor | None = None) -> Any:
        if self.actor_host.threads:
            return await self.threads.run(function, thread)
        await trio.lowlevel.checkpoint()
        return function()

    def gathers_own_calls(self, instance: object) -> bool:
        # The instances of a keyed class are not the mailbox's.
        return self.concurrency > 1 and self.mailbox.is_open and self.mailbox.instance is instance

    async def batch_own_call(self, handler: MethodHandler, item: Any) -> Any:
        # The mailbox may have closed while this call crossed over from asyncio. And a background task's call
        # stays in that task, since a stop waits for the mailbox's tasks before it lets `lifespan` go on.
        if self.mailbox.is_open and current_chain():
            return await self.mailbox.batch_own_call(handler, item)
        handler = handler if self.asyncio is None else handler.on_asyncio()
        [result] = await handler.call_batch(self.mailbox.instance, [item])
        return result

    def format_stacks(self) -> str:
        """Format the stacks of the actor's threads and asyncio tasks."""
        return self.threads.format_stacks() + (self.asyncio.format_stacks() if self.asyncio else "")

    def explain(self, error: BaseException) -> BaseException:
        """Return `error`, or a clearer one if the actor's code was written for the other event loop."""
        return explain_wrong_loop(error, self.interface.options.loop)

    async def call_own(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Call a plain or async function on the actor's own loop, without taking a turn."""

        async def call() -> Any:
            result = function(*args)
            return await result if inspect.isawaitable(result) else result

        return await (call() if self.asyncio is None else self.asyncio.run(call))

    def location(self, incarnation: int) -> Location:
        window = self.interface.window(self.concurrency)
        # All the calls to a keyed actor may be for one key.
        at_once = 1 if self.interface.options.keyed else self.concurrency * self.interface.largest_batch
        return Location(None, incarnation, os.getpid(), self.actor_host.node, window, at_once=at_once)

    async def run(
        self, construct: Callable[[], Actor], started: Callable[[], None], chain: CallChain = ()
    ) -> Cause:
        """Run until stopped, killed or crashed. `chain` holds the calls that are waiting for `started`."""
        task = trio.lowlevel.current_task()
        token = current_actor.set(self)
        # The actor outlives the request that started it, so it must not keep that request's id or key.
        trace_token = current_trace.set(None)
        key_token = None if handled_key.get() is None else handled_key.set(None)
        self.actor_host.running_actors[self.id] = self
        try:
            async with self._open_outside_grace() as self._outside_grace:
                with self._scope:
                    await trio.lowlevel.checkpoint_if_cancelled()
                    chains[task] = extend_chain(chain, self.id, LIFESPAN_TURN, f"{self.label} starting")
                    if self.interface.options.loop == "asyncio":
                        await self._live_on_asyncio(construct, started, task)
                    else:
                        await self._live(await self.construct(construct), started, task)
        except BaseException as error:
            self._absorb(error)
            self._note_if_cut_short(self.is_out_of_grace)
        else:
            self._note_if_cut_short(self._scope.cancelled_caught and self.is_out_of_grace)
        finally:
            chains.pop(task, None)
            current_trace.reset(trace_token)
            if key_token is not None:
                handled_key.reset(key_token)
            current_actor.reset(token)
            self.cause = self.cause or Stopped("itself")
            self.mailbox.close(self.cause)
            self.mailbox.instance = None
            if self._threads is not None:
                self._threads.close()
        return self.cause

    def stop(self, cause: Stopped) -> None:
        """Refuse new calls, let running ones finish, and resume `lifespan`, all within the grace period."""
        if self.cause is not None:
            return
        self.cause = cause
        seconds = self.grace + (self.teardown_grace if self._running else 0)
        if self._grace_pauses:
            self._grace_left = seconds
        else:
            self._scope.deadline = trio.current_time() + seconds
            for shield in self.child_shields:
                shield(True)
            if self.child_shields and self._outside_grace is not None:
                self._outside_grace.start_soon(self._unshield_children_when_cancelled)
        self.mailbox.drain(cause)
        if self._stopping is not None:
            self._stopping.set()
        if self._waiting_for_stop is not None:
            trio.lowlevel.reschedule(self._waiting_for_stop)
            self._waiting_for_stop = None

    async def wait_until_stopping(self) -> float:
        """Wait until `stop` is called, and return the seconds of grace."""
        if self.cause is None:
            if self._stopping is None:
                self._stopping = trio.Event()
            await self._stopping.wait()
        return self.grace

    @property
    def is_out_of_grace(self) -> bool:
        """Whether it has been cancelled only because a stop took too long."""
        return self._scope.cancel_called and not self._was_killed

    @contextmanager
    def pausing_grace(self) -> Iterator[None]:
        """The time in this block does not count towards the grace, as children have their own."""
        if not self._grace_pauses and not self._scope.cancel_called:
            self._grace_left, self._scope.deadline = self._scope.deadline - trio.current_time(), math.inf
        self._grace_pauses += 1
        try:
            yield
        finally:
            self._grace_pauses -= 1
            if not self._grace_pauses:
                self._scope.deadline = trio.current_time() + self._grace_left

    def kill(self, cause: Cause) -> None:
        """Cancel everything at once."""
        self._was_killed = True
        for shield in self.child_shields:
            shield(False)
        if not self._scope.cancel_called:
            self.cause = cause
            self._scope.cancel()
        # Do this even if already cancelled, so that no caller waits for a handler that will never end.
        self.mailbox.close(self.cause or cause)

    def halt(self, cause: Cause) -> None:
        """Stop gracefully if `cause` is `Stopped`, and otherwise kill."""
        if isinstance(cause, Stopped):
            self.stop(cause)
        else:
            self.kill(cause)

    def crash(self, error: BaseException) -> None:
        error = self.explain(lone_member(error))
        first = not self._scope.cancel_called
        if self._running or not first:
            logger.error("%s %s", self.label, "crashed" if first else "failed while ending", exc_info=error)
            if failure_listeners:
                announce_failure(f"{self.label} {Crashed.from_error(error)}", format_error(error))
        if first:
            self.error = error
            self.kill(Crashed.from_error(error))

    def _open_outside_grace(self) -> AbstractAsyncContextManager[trio.Nursery | None]:
        """Open a nursery that the end of the grace does not cancel, if this actor can have children."""
        cls = self.interface.cls
        return (
            _NO_NURSERY
            if cls.lifespan is Actor.lifespan or is_framework_code(cls)
            else open_trio_background()
        )

    async def _unshield_children_when_cancelled(self) -> None:
        """The children are shielded from the end of the grace, but a cancellation from outside is for all."""
        try:
            await trio.sleep_forever()
        finally:
            if self.child_shields:
                self.kill(Killed())

    def _note_if_cut_short(self, ran_out: bool) -> None:
        if ran_out and (self.grace or self.mailbox.unanswered):
            self.was_cut = True
        if ran_out and self.grace and not is_framework_code(self.interface.cls):
            logger.warning(
                "%s did not stop within its grace of %g s, so its calls and its teardown were cancelled; "
                "to give it longer, raise the class's `grace`, or a deployment's `drain_timeout`",
                self.label,
                self.grace,
            )

    async def _live_on_asyncio(
        self, construct: Callable[[], Actor], started: Callable[[], None], task: trio.lowlevel.Task
    ) -> None:
        report = partial(self.actor_host.report_unclaimed, f"an asyncio task or callback of {self.label}")
        try:
            async with load_bridge().open_actor_loop(self.grace, report) as self.asyncio:
                await self._live(await self.construct(construct), started, task)
        finally:
            self.asyncio = None

    async def construct(self, construct: Callable[[], Actor]) -> Any:
        if self.interface.has_blocking_constructor:
            return await self.run_blocking(partial(run_watched, construct))
        return construct() if self.asyncio is None else await self.call_own(construct)

    def lifespan_of(self, instance: Actor) -> AbstractAsyncContextManager[None]:
        if self.asyncio is not None:
            return self.asyncio.enter(partial(self._own_lifespan_of, instance))
        return self._own_lifespan_of(instance)

    def _own_lifespan_of(self, instance: Actor) -> AbstractAsyncContextManager[None]:
        lifespan = instance.lifespan()
        if not hasattr(lifespan, "__aenter__"):
            if inspect.iscoroutine(lifespan):
                lifespan.close()
            raise TypeError(f"{self.label}: decorate `lifespan` with @contextlib.asynccontextmanager")
        return lifespan

    async def _live(self, instance: Actor, started: Callable[[], None], task: trio.lowlevel.Task) -> None:
        vars(instance)["__running_actor__"] = self
        async with self.lifespan_of(instance):
            await trio.lowlevel.checkpoint_if_cancelled()
            chains[task] = ()
            try:
                async with open_nursery() as handlers:
                    self.mailbox.open(instance, handlers)
                    self._running = True
                    started()
                    try:
                        await self._wait_for_stop()
                        if self.teardown_grace:
                            handlers.cancel_scope.relative_deadline = self.grace
                        await self.mailbox.wait_until_answered()
                    finally:
                        self.mailbox.halt(self.cause or Killed())
                # The nursery also catches an outer cancellation that a shield hid while the handlers ended.
                scope = handlers.cancel_scope
                if scope.cancelled_caught and scope.deadline <= trio.current_time():
                    self._fail_cut_calls()
            finally:
                chains[task] = extend_chain((), self.id, LIFESPAN_TURN, f"{self.label} stopping")

    def _fail_cut_calls(self) -> None:
        self.was_cut = True
        self.mailbox.close(self.cause or Killed())
        logger.warning(
            "%s still ran calls after its drain_timeout of %g s, so they were cancelled",
            self.label,
            self.grace,
        )

    def _wait_for_stop(self) -> Awaitable[object]:
        """Sleep until `stop`. A `trio.Event` would add 730 bytes, or 8%, to an idle actor."""
        if self.cause is not None:
            return trio.lowlevel.checkpoint()  # noqa: ASYNC105
        self._waiting_for_stop = trio.lowlevel.current_task()
        return trio.lowlevel.wait_task_rescheduled(self._stop_waiting)  # noqa: ASYNC105

    def _stop_waiting(self, _: object) -> trio.lowlevel.Abort:
        self._waiting_for_stop = None
        return trio.lowlevel.Abort.SUCCEEDED

    def _absorb(self, error: BaseException) -> None:
        """Treat `error` as a crash, but raise any cancellation or `KeyboardInterrupt` in it again."""
        foreign, own = BaseExceptionGroup("", [error]).split((trio.Cancelled, KeyboardInterrupt))
        if own is not None:
            self.crash(own.exceptions[0])
        if foreign is not None:
            self.kill(Killed())
            raise foreign.exceptions[0]


def running_actor_of(instance: object) -> RunningActor | None:
    actor: RunningActor | None = getattr(instance, "__running_actor__", None)
    return actor
