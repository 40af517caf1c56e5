"""An actor's waiting requests, and the turns in which they run.

A turn is the right to run one request, and an actor has as many as its `concurrency`. The queue has no limit
of its own, because each caller's `CallChannel` limits what it sends.
"""

import contextvars
import itertools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol

import trio

from actors._base.causes import Cause
from actors._base.changes import ChangeNotifier
from actors._base.errors import ActorDied, ActorError, CallCycle, Overloaded, UnknownMethod
from actors._base.meters import Timing, metered_name, meters
from actors._base.tracebacks import is_framework_code
from actors._calls.chains import LIFESPAN_TURN, chains, extend_chain, is_in_lifespan_of, show_chain
from actors._calls.handlers import MethodHandler
from actors._calls.interface import CalleeMethod
from actors._local.batches import Batches
from actors._local.duplex import Duplex
from actors._local.incoming import Incoming, Request
from actors._local.isolation import Isolation
from actors._local.own_batches import OwnBatches
from actors._local.reply_backlog import ReplyBacklogs
from actors._local.runners import Runner
from actors._local.streams import Producer
from actors._local.turns import BurstTimer
from actors._transport.messages import CALL_REQUEST, STREAM_REQUEST, TELL_REQUEST

if TYPE_CHECKING:
    from actors._local.running_actor import RunningActor

_MOST_RUNNERS_IN_A_ROUND = 16
_turn_numbers = itertools.count(LIFESPAN_TURN + 1)


class Work(Protocol):
    """A batch or a stream that is waiting for a turn."""

    async def take_turn(self, turn: int) -> bool:
        """Use the turn. Return False to keep it and release it later, or True to give it back now."""


class Mailbox:
    instance: object
    nursery: trio.Nursery
    parked = 0
    """How many of the unanswered requests do not count against `max_ongoing`, as they mostly wait."""
    dispatch: Callable[[Request], None] | None = None
    on_next_arrival: Callable[[], None] | None = None
    on_refusal: Callable[[], None] | None = None
    """Called when the mailbox starts to refuse requests, and perhaps again later."""
    _on_drain: Callable[[], None] | None = None
    _isolation: Isolation | None = None
    _backlogs: ReplyBacklogs | None = None
    _own_batches: OwnBatches | None = None
    keys_name_models = False
    """Whether any handler may need its routing key, so that a batch must not mix keys."""

    def __init__(self, actor: "RunningActor", methods: dict[str, CalleeMethod]) -> None:
        self.actor = actor
        self.queue: OrderedDict[Request | Work, None] = OrderedDict()
        self.unanswered: dict[Request, None] = {}
        self._methods = methods
        self._free_turns = actor.concurrency
        self._held_turns: dict[int, None] = {}  # An empty set takes three times the memory.
        self._runners_starting = 0
        self._early: list[Request] | None = []
        self._refusal: Cause | None = None
        self._batches: Batches | None = None
        self._timings: dict[str, Timing] = {}
        self.answers = ChangeNotifier()
        """Notified at each answer, and when the mailbox starts to refuse requests."""
        self.arrivals = 0
        self.callers_kept_out = 0
        """Callers that are waiting for a free slot. They count as load, so that others leave them room."""
        self.halted = False

    @property
    def refusing(self) -> bool:
        return self._refusal is not None

    @property
    def load(self) -> int:
        """How many requests count against `max_ongoing`."""
        return len(self.unanswered) - self.parked

    @property
    def is_open(self) -> bool:
        """Whether handlers can run, as they do during the `yield` of the actor's `lifespan`."""
        return self._early is None and not self.halted

    def open(self, instance: object, nursery: trio.Nursery) -> None:
        self.instance = instance
        self.nursery = nursery
        # Handlers see the context that `lifespan` left, and not that of whoever sent the request.
        self._context = contextvars.copy_context()
        early, self._early = self._early or [], None
        for request in early:
            if not request.answered:
                self._accept(request)

    def submit(self, request: Request, name: str) -> None:
        actor = self.actor
        if self._refusal is not None:
            return request.fail(ActorDied(actor.label, False, self._refusal))
        try:
            request.method = method = self._methods.get(name) or self._look_up(name)
        except UnknownMethod as error:
            return request.fail(error)
        if method.handler.stream != (request.kind == STREAM_REQUEST):
            usage = "a stream: use `async with`" if method.handler.stream else "not a stream: await it"
            return request.fail(UnknownMethod(f"{method.label} is {usage}"))
        if request.chain and self._waits_for_itself(request):
            return request.fail(CallCycle(self._explain_cycle(request)))
        request.mailbox = self
        self.arrivals += 1
        if self.on_next_arrival is not None:
            self.on_next_arrival()
            self.on_next_arrival = None
        self.unanswered[request] = None
        held = len(self.unanswered) - self.parked
        if held > actor.max_ongoing and not (actor.pace and actor.pace.covers(held, trio.current_time())):
            return request.fail(Overloaded(f"{actor.label} already has {held - 1} calls"))
        request.on_cancel = self._drop
        if self._early is not None:
            return self._early.append(request)
        if (request.runs_alone or self._isolation is not None) and self._holds_back(request):
            return None
        return self._accept(request)

    def enqueue(self, work: Request | Work) -> None:
        self.queue[work] = None
        if not self._runners_starting:
            self._start_runners(1)

    def take_over(
        self,
        methods: dict[str, CalleeMethod],
        dispatch: Callable[[Request], None],
        on_drain: Callable[[], None],
    ) -> None:
        """Give each request to `dispatch` and not to the queue. It calls `run_now` when the turn has come."""
        self._methods, self.dispatch, self._on_drain = methods, dispatch, on_drain
        self._free_turns = sys.maxsize  # Streams still take these, and parked ones have no limit.

    @contextmanager
    def holding_turn(self, request: Request, label: str) -> Iterator[None]:
        """Mark the block as a set-up that `request` waits for. `label` must tell it from any other."""
        task = trio.lowlevel.current_task()
        chains[task] = extend_chain(request.chain, self.actor.id, LIFESPAN_TURN, label)
        try:
            yield
        finally:
            del chains[task]

    def is_waited_for(self, request: Request, task: trio.lowlevel.Task) -> bool:
        """Whether the turn that `task` runs is among those that wait for `request`."""
        return any(tuple(step) in chains.get(task, ())[-1:] for step in request.chain)

    async def run_now(self, request: Request) -> None:
        """Run a request in this task, which must end afterwards."""
        turn = next(_turn_numbers)
        if request.kind != STREAM_REQUEST:
            runner = Runner(self)
            return await runner.run(runner.run_call, request, turn)
        try:
            await Producer(self, request, turn).run()
        finally:
            chains.pop(trio.lowlevel.current_task(), None)

    async def batch_own_call(self, handler: MethodHandler, item: Any) -> Any:
        self._own_batches = self._own_batches or OwnBatches(self)
        return await self._own_batches.join(handler, item)

    def start_task(self, function: object, *args: object) -> None:
        self._context.run(self.nursery.start_soon, function, *args)  # type: ignore[arg-type]

    def try_take_turn(self) -> int | None:
        if self.queue or not self._free_turns:
            return None
        self._free_turns -= 1
        self._held_turns[turn := next(_turn_numbers)] = None
        return turn

    def release_turn(self, turn: int) -> None:
        self._held_turns.pop(turn, None)
        self._free_turns += 1
        if self.queue:
            self._start_runners(1)

    def add_runner(self) -> None:
        """Start one more of the queue in the next scheduler round, since a duplex call was quick.

        A runner takes one such call a round, and those of a round share a write. That buys an ASGI app 5%.
        """
        if self._runners_starting < _MOST_RUNNERS_IN_A_ROUND:
            self._start_runners(1)

    def renumber_turn(self, turn: int, number: int) -> None:
        self._held_turns.pop(turn, None)
        self._held_turns[number] = None

    def note_answered(self, request: Request, outcome: str) -> int:
        """Record that a request was answered, and return the load to report with the answer."""
        del self.unanswered[request]
        if self.actor.pace is not None and request.started and not request.cancelled:
            self.actor.pace.note_answer(trio.current_time())
        label = request.method.label
        (self._timings.get(label) or self._find_timing(label)).add(perf_counter() - request.arrived, outcome)
        self.answers.notify()
        return len(self.unanswered) - self.parked + self.callers_kept_out

    def count_reply(self, caller: Incoming, size: int) -> Callable[[], None]:
        """Count a large reply until the result is called."""
        self._backlogs = self._backlogs or ReplyBacklogs(self._put_back)
        return self._backlogs.add(caller, size)

    async def wait_until_answered(self) -> None:
        await self.answers.wait_until(lambda: not self.unanswered)

    def refuse_waiting(self, error: ActorError) -> None:
        for request in list(self.unanswered):
            if not request.started and request.kind != TELL_REQUEST:
                self.queue.pop(request, None)
                request.fail(error)

    def drain(self, cause: Cause) -> None:
        """Refuse calls that have not started. Tells already here still run, as nobody could retry them."""
        self._refusal = cause
        self.refuse_waiting(ActorDied(self.actor.label, False, cause))
        if self._batches is not None:
            self._batches.flush()
        if self._own_batches is not None:
            self._own_batches.flush()
        if self._on_drain is not None:
            self._on_drain()
        self._note_refusal()

    def halt(self, cause: Cause) -> None:
        """Start nothing more, and wake the streams so that they see their cancellation."""
        self._refusal = self._refusal or cause
        self.halted = True
        self.queue.clear()
        self.actor.actor_host.idle_runners.dismiss(self)
        self._note_refusal()
        for request in list(self.unanswered):
            if request.on_credit is not None:
                request.on_credit()

    def close(self, cause: Cause) -> None:
        self.halt(cause)
        self._refusal = cause
        for request in list(self.unanswered):
            request.fail(ActorDied(self.actor.label, request.started, cause))

    def _note_refusal(self) -> None:
        self.answers.notify()
        if self.on_refusal is not None:
            self.on_refusal()

    def _look_up(self, name: str) -> CalleeMethod:
        self._methods[name] = method = self.actor.interface.method(name)
        return method

    def _find_timing(self, label: str) -> Timing:
        name = metered_name(self.actor.label, self.actor.id)
        is_ours = is_framework_code(self.actor.interface.cls)
        self._timings[label] = timing = (
            Timing() if is_ours else meters.timing("calls", name, label.rpartition(".")[2])
        )
        return timing

    def _waits_for_itself(self, request: Request) -> bool:
        id = self.actor.id
        if self._early is not None:
            return is_in_lifespan_of(id, request.chain)
        held = {turn for actor_id, turn, _ in request.chain if actor_id == id} & self._held_turns.keys()
        return len(held) >= self.actor.concurrency

    def _explain_cycle(self, request: Request) -> str:
        return (
            f"{show_chain(request.chain, request.method.label)}: the last call needs a turn that the "
            "earlier ones hold. Call the method on `self`, use actors.tell, or raise `concurrency`."
        )

    def _holds_back(self, request: Request) -> bool:
        if self._isolation is None:
            interface = self.actor.interface
            overlap = self.dispatch is not None or self.actor.concurrency * interface.largest_batch > 1
            # Our own actors' calls wait for each other, and none of them kills its process.
            if not overlap or is_framework_code(interface.cls):
                return False
            self._isolation = Isolation(self, self._accept)
        return self._isolation.holds(request)

    def _accept(self, request: Request) -> None:
        if self.dispatch is not None:
            return self.dispatch(request)
        if self._batches is None and request.method.handler.batching is None:
            return self.enqueue(request)
        self._batches = batches = self._batches or Batches(self)
        request.set_aside()  # Batches start their calls out of order.
        batches.keep_order(request, one_way=request.kind != CALL_REQUEST)
        return self.enqueue(request) if request.method.handler.batching is None else batches.add(request)

    def _puts_off(self, backlogs: ReplyBacklogs, request: Request) -> bool:
        # A batch could overtake the request, and the cluster's own requests must not wait for a download.
        may_wait = self._batches is None and not is_framework_code(self.actor.interface.cls)
        return may_wait and backlogs.puts_off(request)

    def _put_back(self, requests: list[Request]) -> None:
        for request in reversed(requests):
            if not (request.answered or self.halted):
                self.queue[request] = None
                self.queue.move_to_end(request, last=False)
        self._start_runners(1)

    def _drop(self, request: Request) -> None:
        self.queue.pop(request, None)
        request.finish()

    @trio.lowlevel.enable_ki_protection  # Ctrl-C must not come between taking a runner and waking it.
    def _start_runners(self, most: int) -> None:
        while most and self._free_turns and len(self.queue) > self._runners_starting and not self.halted:
            most -= 1
            self._free_turns -= 1
            self._runners_starting += 1
            if not self.actor.actor_host.idle_runners.wake_one(self):
                self.start_task(self._start_runner)

    async def _start_runner(self) -> None:
        runner = Runner(self)
        try:
            await runner.run(self._run_queue, runner)
        finally:
            if not self.unanswered and not self.queue:
                # An emptied dict keeps its memory until it is cleared, which would be 6% of an idle actor.
                self.unanswered.clear()
                self.queue.clear()
                self._timings.clear()
                if not self._held_turns:
                    self._held_turns.clear()

    async def _run_queue(self, runner: Runner) -> None:
        """Run queued requests one after another, with a turn that `_start_runners` has taken."""
        queue, held_turns = self.queue, self._held_turns
        while not runner.is_dismissed:
            self._runners_starting -= 1
            burst = BurstTimer() if len(queue) > 1 else None
            turn, kept = 0, True
            try:
                while queue and not runner.own_scope.effectively_cancelled:
                    work = queue.popitem(last=False)[0]
                    if queue and self._free_turns and self._runners_starting < 2:
                        # Start two more runners. Their number doubles in each round if handlers wait, and
                        # little is wasted if they do not.
                        self._start_runners(2)
                    # Number each turn afresh, so that a call which outlives its caller's turn is not mistaken
                    # for part of the next one.
                    held_turns[turn := next(_turn_numbers)] = None
                    if type(work) is not Request:
                        kept = await work.take_turn(turn)  # type: ignore[union-attr]
                    elif work.answered or (self._backlogs and self._puts_off(self._backlogs, work)):
                        pass
                    elif work.kind == STREAM_REQUEST:
                        kept = False
                        if not work.method.duplex:
                            await Producer(self, work, turn).run()
                            return
                        await Duplex(self, work, turn, runner).run()
                    else:
                        await runner.run_call(work, turn)
                    del work  # A runner that waits must not keep a batch's arguments alive.
                    if not runner.can_go_on():
                        return
                    if not kept:
                        break
                    held_turns.pop(turn, None)
                    if queue and burst is None:
                        burst = BurstTimer()
                    elif queue and burst is not None and burst.due():
                        await burst.let_others_run()
            finally:
                if kept:
                    self.release_turn(turn)
            if (waiting := runner.wait_for_work()) is None:
                return
            await waiting
