"""What a process's actors are doing now. It only reads, so a signal handler can use it."""

import itertools
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import field, replace
from time import perf_counter
from types import FrameType

from trio.lowlevel import Task

from actors._base.quick_dataclass import dataclass
from actors._base.tracebacks import is_framework_code, is_users_file
from actors._calls.chains import LIFESPAN_TURN, chains
from actors._calls.keys import text_of_key
from actors._calls.trace import request_id_of
from actors._local.host import ActorHost
from actors._local.running_actor import RunningActor

_MAX_CALLS = 20
_MAX_SUBTASKS = 5
_MAX_FRAMES = 30


@dataclass(frozen=True)
class StackFrame:
    file: str
    line: int
    function: str
    code: str = ""


@dataclass(frozen=True)
class RunningCall:
    method: str
    """The method's name, or "lifespan" while the actor starts or stops."""
    request_id: str | None
    seconds: float | None
    """The time since the call arrived."""
    stack: list[StackFrame]
    blocks_loop: bool = False
    subtasks: list[list[StackFrame]] = field(default_factory=list)
    key: str | None = None
    """The call's routing key, if it has one."""


@dataclass(frozen=True)
class ActorActivity:
    """What one actor is doing."""

    id: str
    label: str
    concurrency: int
    running: int
    waiting: dict[str, int]
    """How many calls of each method are waiting in the mailbox."""
    longest_wait_seconds: float
    calls: list[RunningCall]
    """The oldest of the running calls."""


@dataclass(frozen=True)
class ThreadStack:
    name: str
    stack: list[StackFrame]


@dataclass(frozen=True)
class ProcessSnapshot:
    actors: list[ActorActivity]
    threads: list[ThreadStack]
    """Only the threads that are running the user's code."""


def take_snapshot(
    host: ActorHost, only: str | None = None, interrupted: FrameType | None = None
) -> ProcessSnapshot:
    """Describe the actor whose id is `only`, or else the user's actors. A signal handler passes its frame."""
    running_actors = [actor for actor in list(host.running_actors.values()) if _is_wanted(actor, only)]
    here = _thread_stack(interrupted)
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = {ident: _thread_stack(frame) for ident, frame in sys._current_frames().items()}
    stacks[threading.get_ident()] = here
    threads = [ThreadStack(names.get(ident, hex(ident)), stack) for ident, stack in stacks.items() if stack]
    return ProcessSnapshot([_activity(actor, here) for actor in running_actors], threads)


def _is_wanted(actor: RunningActor, only: str | None) -> bool:
    if only is not None:
        return actor.id == only
    # An actor with no local record is a worker's main actor, such as the ingress or a task runner.
    return not is_framework_code(actor.interface.cls) or actor.id not in actor.actor_host.records


def _activity(actor: RunningActor, interrupted: list[StackFrame]) -> ActorActivity:
    now, loop = perf_counter(), actor.asyncio
    requests = list(actor.mailbox.unanswered)
    waiting = [request for request in requests if not request.started]
    running = [request for request in requests if request.started]

    def stack_of(task: Task) -> list[StackFrame]:
        return _users(loop.await_frames(task) if loop else task.iter_await_frames())

    def describe(task: Task, method: str, request_id: str | None, seconds: float | None) -> RunningCall:
        # A running coroutine does not show what it has called, so use the thread's stack for it.
        is_running = loop.is_running(task) if loop else getattr(task.coro, "cr_running", False)
        blocks_loop = bool(interrupted and is_running)
        stack = interrupted if blocks_loop else stack_of(task)
        subtasks = list(itertools.islice(filter(None, map(stack_of, descendants(task))), _MAX_SUBTASKS))
        return RunningCall(method, request_id, seconds, stack, blocks_loop, subtasks)

    calls = [
        describe(task, "lifespan", None, None)
        for task, chain in list(chains.items())
        if chain and tuple(chain[-1][:2]) == (actor.id, LIFESPAN_TURN)
    ] + [
        replace(
            describe(each.task, _name(each.method.label), request_id_of(each.trace), now - each.arrived),
            key=text_of_key(each.key),
        )
        for each in running[:_MAX_CALLS]
    ]
    by_method = dict(Counter(_name(request.method.label) for request in waiting))
    longest = now - waiting[0].arrived if waiting else 0.0
    return ActorActivity(actor.id, actor.label, actor.concurrency, len(running), by_method, longest, calls)


def _name(label: str) -> str:
    return label.rpartition(".")[2]


def descendants(task: Task) -> Iterator[Task]:
    pending = [task]  # Tasks can be nested deeper than Python can recurse.
    while pending:
        children = [child for nursery in pending.pop().child_nurseries for child in nursery.child_tasks]
        yield from children
        pending += children


def _thread_stack(innermost: FrameType | None) -> list[StackFrame]:
    """The user's frames on a thread, leaving out those around the loop, such as a script's `trio.run`."""
    frames = traceback.walk_stack(innermost) if innermost is not None else ()
    inside_loop = itertools.takewhile(lambda each: each[0].f_code.co_name != "unrolled_run", frames)
    return _users(reversed(list(inside_loop)))


def _users(frames: Iterable[tuple[FrameType, int]]) -> list[StackFrame]:
    kept = [(frame, line) for frame, line in frames if is_users_file(frame.f_code.co_filename)]
    return [
        StackFrame(each.filename, each.lineno or 0, each.name, each.line or "")
        for each in traceback.StackSummary.extract(iter(kept[-_MAX_FRAMES:]))
    ]
