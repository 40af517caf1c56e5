"""Running functions on the cluster."""

import math
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import trio

import actors
from actors import wire
from actors.basics import dataclass
from runtime.base._checks import check_amount, check_count
from runtime.base._errors import SharedValueUnavailable
from runtime.client.code._creator import describe_creator
from runtime.client.code._preferences import preferences_since
from runtime.client.envs._shipping import Packed
from runtime.client.session._session import ClusterSession, current_folder
from runtime.client.tasks._dispatcher import Dispatcher
from runtime.client.tasks._functions import Code, Function, Functions
from runtime.client.tasks._queue import TaskQueue
from runtime.model._creator import Preferences
from runtime.model._env import SpawnOptions
from runtime.model._gangs import Slot, check_needs_or_slot
from runtime.model._needs import Needs
from runtime.services._tasks import (
    TASK_RUNNER,
    Nested,
    TaskRunnerService,
    Unfetched,
    Unsendable,
    nest,
    unnest,
)

_RUN = wire.interface_of(TaskRunnerService).message("run")
_OVERLOAD_PAUSE_SECONDS = 0.05


class TaskOptions(SpawnOptions, total=False):
    retries: int
    """How often to run the task again if its worker dies. Above the default of 0, it must be idempotent."""
    timeout: float | None
    """Seconds that the task may run before `TimeoutError`, not counting its wait for a worker."""


def remote_function(
    session: ClusterSession, function: Callable[..., Any], options: TaskOptions, *, many: bool = False
) -> Callable[..., Awaitable[Any]]:
    """Check the options, and return an async function that runs `function` once, or `many` times."""
    needs = check_needs_or_slot(options, TaskOptions, {"CPU": 1})
    check_count("retries", options.get("retries", 0), 0)
    if (seconds := options.get("timeout")) is not None:
        check_amount("timeout", seconds)
    function, args, kwargs = wire.split_partial(function, ())
    if isinstance(function, wire.BoundMessage):
        if refused := options.keys() - {"timeout"}:
            raise TypeError(
                f"{min(refused)} is for functions; a method runs where its actor or deployment does"
            )
        if function.message.stream:
            raise TypeError(f"{function!r} is a stream, and has no one result")
        return partial(_call_method, function, seconds, kwargs, *args)
    session.lender.refuse_own_slot(options.get("slot"))
    if not isinstance(session.tasks, Tasks):
        session.tasks = Tasks(session)
        session.start_in_background(session.tasks.supervise)
    return RemoteFunction(
        session, session.tasks, session.tasks.functions.of(function, many), args, kwargs, needs, options
    )


def refuse_ambiguous_options(
    function: Callable[..., Any], args: tuple[Any, ...], options: TaskOptions
) -> None:
    """Raise if an option could be meant for the function, which is where `Executor.submit` would pass it."""
    function, args, kwargs = wire.split_partial(function, args)
    try:
        codec = function.message.codec if isinstance(function, wire.BoundMessage) else None
        signature = codec.signature if isinstance(codec, wire.SignatureCodec) else wire.signature_of(function)
        given = signature.bind_partial(*args, **kwargs).arguments
    except (TypeError, ValueError):
        return  # A built-in has no signature, and the call itself reports wrong arguments.
    if ambiguous := options.keys() & signature.parameters.keys() - given.keys():
        name = min(ambiguous)
        raise TypeError(
            f"{name!r} is both an option of submit and a parameter of the function. Give the function its "
            f"own with functools.partial(function, {name}=...), and then pass the option only if you want it"
        )


@dataclass(slots=True)
class RemoteFunction:
    """A function with its options, and the arguments of its `partial`. Each call runs it as a task."""

    session: ClusterSession
    tasks: "Tasks"
    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    needs: Needs
    options: TaskOptions

    def code_for(self, args: tuple[Any, ...]) -> Code:
        return self.function.code_for(frozenset(map(type, (*args, *self.kwargs.values()))))

    def queue_for(self, code: Code, packed: Packed) -> tuple[TaskQueue, Preferences]:
        return self.tasks.queue_for(code, packed, self.needs, self.options.get("slot"))

    async def __call__(self, *args: Any) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        args, session, codec = self.args + args, self.session, self.function.codec
        code = self.code_for(args)
        with wire.HeldNames() as names:
            arguments = nest(codec.encode_arguments(args, self.kwargs, session.endpoint))
        try:
            return await self._send(code, arguments)
        finally:
            names.release()

    async def _send(self, code: Code, arguments: Nested) -> Any:
        session, options, codec = self.session, self.options, self.function.codec
        # This is the first wait. It follows the encoding, because `submit` then lets its caller go on.
        packed = await session.shipper.pack(options.get("env"))
        message = code.path.module, code.path.qualname, arguments, options.get("timeout"), code.snapshot
        retries = options.get("retries", 0)
        for attempts_left in range(retries, -1, -1):
            try:
                with session.lender.waiting():
                    queue, first = self.queue_for(code, packed)
                    # The queue's workers start with its first preferences, which rarely change.
                    reply = await wire.call_target(queue, _RUN, (*message, preferences_since(first)), {})
                break
            except (actors.ActorDied, actors.ActorUnreachable) as error:
                # `call_target` has already retried the attempts that never started, so this error is final.
                if not error.may_have_run:
                    error.may_have_run = attempts_left < retries
                    raise
                if not attempts_left:
                    note_no_retries(error, code)
                    raise
        if (refusal := error_for(reply)) is not None:
            raise refusal
        return await wire.decode_fetching(codec.decode_result, unnest(reply), session.endpoint)


def note_no_retries(error: actors.ActorError, code: Code) -> None:
    error.add_note(f"This was the task {code.path.qualname}; for a task, pass retries=N.")


def error_for(reply: Nested | Unsendable | Unfetched) -> actors.ActorError | None:
    if type(reply) is Unsendable:
        return actors.EncodingError(reply.problem, reply.path)
    return SharedValueUnavailable(reply.id, reply.reason) if type(reply) is Unfetched else None


async def _call_method(
    method: wire.BoundMessage, seconds: float | None, kwargs: dict[str, Any], *args: Any
) -> Any:
    while True:
        try:
            with trio.move_on_after(math.inf if seconds is None else seconds):
                return await method(*args, **kwargs)
            raise TimeoutError(f"{method.message.name} took longer than {seconds:g} s")
        except actors.Overloaded:
            # The call did not run, and a batch job would rather go slower than fail.
            await trio.sleep(_OVERLOAD_PAUSE_SECONDS)


class Tasks:
    """Keeps a queue for each combination of code, environment and needs. A project's functions share one."""

    def __init__(self, session: ClusterSession) -> None:
        self._session = session
        self.functions = Functions(session.endpoint)
        self._queues: dict[object, tuple[TaskQueue, Preferences]] = {}
        self._to_start: deque[Callable[[], Dispatcher]] = deque()
        self._changes = wire.ChangeNotifier()

    async def supervise(self) -> None:
        try:
            async with actors.open_supervisor() as supervisor:
                while True:
                    await self._changes.wait_until(lambda: self._to_start)
                    await supervisor.spawn(self._to_start.popleft(), restart="transient")
        finally:
            for queue, _ in self._queues.values():
                queue.fail_waiters(partial(actors.ActorUnreachable, queue.label, False, wire.ENDPOINT_CLOSED))

    def queue_for(
        self, function: Code, packed: Packed, needs: Needs, slot: Slot | None
    ) -> tuple[TaskQueue, Preferences]:
        path, env, registered, folder = function.path, packed.spec, function.registered, current_folder()
        code_key = path.bundle, path.script, env and env.digest, registered and registered.digest
        key = code_key, folder, tuple(sys.argv), needs.shape, needs.pack, needs.wait_for_node, slot
        if (found := self._queues.get(key)) is None:
            queue = TaskQueue(self._session.endpoint, path.qualname)
            creator = describe_creator(path, function.bundle)
            found = self._queues[key] = queue, creator.preferences
            code = replace(TASK_RUNNER.code, bundle=path.bundle, script=path.script)
            program = replace(TASK_RUNNER, code=code, folder=folder, env=env, registered=registered)
            program = replace(program, creator=creator)
            bundles, forget = [function.bundle, *packed.bundles], partial(self._queues.pop, key)
            self._to_start.append(
                partial(Dispatcher, self._session, queue, program, bundles, needs, slot, forget)
            )
            self._changes.notify()
        # The status and errors name a queue after the function that used it last.
        found[0].label = path.qualname
        return found
