"""Running functions on the cluster."""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import trio

import actors
from actors.wire import (
    ENDPOINT_CLOSED,
    BoundedDict,
    ChangeNotifier,
    SignatureCodec,
    call_target,
    function_codec,
    interface_of,
    split_partial,
)
from runtime.client.code._capture import capture
from runtime.client.envs._shipping import Packed
from runtime.client.session._session import ClusterSession, current_folder
from runtime.client.tasks._dispatcher import Dispatcher
from runtime.client.tasks._queue import TaskQueue
from runtime.model._bundle import Bundle, CodePath
from runtime.model._env import Env
from runtime.model._needs import Needs
from runtime.model._specs import Program
from runtime.services._tasks import TASK_RUNNER, TaskRunnerService, Unsendable

_RUN = interface_of(TaskRunnerService).message("run")


@dataclass(frozen=True)
class _Function:
    path: CodePath
    bundle: Bundle | None
    codec: SignatureCodec


class Tasks:
    """A process has one queue for each code, environment and needs. Functions of one project share it."""

    def __init__(self, session: ClusterSession) -> None:
        self._session = session
        self._functions: BoundedDict[object, _Function] = BoundedDict(1024)
        self._queues: dict[object, TaskQueue] = {}
        self._to_start: deque[tuple[object, Program, list[Bundle | None], Needs]] = deque()
        self._changes = ChangeNotifier()

    async def run(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        needs: Needs,
        env: Env | None,
        retries: int,
        seconds: float | None,
    ) -> Any:
        function, args, kwargs = split_partial(function, args)
        await trio.lowlevel.checkpoint_if_cancelled()
        signature = function, frozenset(map(type, (*args, *kwargs.values())))
        known = self._functions.get(signature) or self._capture(*signature)
        packed = await self._session.shipper.pack(env)
        endpoint = self._session.endpoint
        message = (
            known.path.module,
            known.path.qualname,
            known.codec.encode_arguments(args, kwargs, endpoint),
            seconds,
        )
        for attempts_left in range(retries, -1, -1):
            try:
                with self._session.lender.waiting():
                    reply = await call_target(self._queue_for(known, packed, needs), _RUN, message, {})
                break
            except (actors.ActorDied, actors.ActorUnreachable) as error:
                # Attempts that did not start were sent again without our hearing of it.
                if not error.may_have_run:
                    error.may_have_run = attempts_left < retries
                    raise
                if not attempts_left:
                    error.add_note(f"This was the task {known.path.qualname}; for a task, pass retries=N.")
                    raise
        if isinstance(reply, Unsendable):
            raise actors.EncodingError(reply.problem, reply.path)
        return known.codec.decode_result(reply, endpoint)

    async def supervise(self) -> None:
        try:
            async with actors.open_supervisor() as supervisor:
                while True:
                    await self._changes.wait_until(lambda: self._to_start)
                    key, program, bundles, needs = self._to_start.popleft()
                    forget = functools.partial(self._queues.pop, key)
                    await supervisor.spawn(
                        Dispatcher,
                        self._session,
                        self._queues[key],
                        program,
                        bundles,
                        needs,
                        forget,
                        restart="transient",
                    )
        finally:
            for queue in self._queues.values():
                queue.fail_waiters(
                    functools.partial(actors.ActorUnreachable, queue.label, False, ENDPOINT_CLOSED)
                )

    def _capture(self, function: Callable[..., Any], types: frozenset[type]) -> _Function:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"expected a function, or a functools.partial of one, not {function!r}")
        known = _Function(*capture(function, types), function_codec(function))
        self._functions.put((function, types), known)
        return known

    def _queue_for(self, function: _Function, packed: Packed, needs: Needs) -> TaskQueue:
        path, env = function.path, packed.spec
        key = path.bundle, path.script, env and env.digest, needs.shape, needs.pack, needs.wait_for_node
        queue = self._queues.get(key)
        if queue is None:
            queue = self._queues[key] = TaskQueue(self._session.endpoint, path.qualname)
            code = replace(TASK_RUNNER.code, bundle=path.bundle, script=path.script)
            program = replace(TASK_RUNNER, code=code, folder=current_folder(), env=env)
            self._to_start.append((key, program, [function.bundle, *packed.bundles], needs))
            self._changes.notify()
        # Demands and errors go by the latest function's name.
        queue.label = path.qualname
        return queue


def tasks_of(session: ClusterSession) -> Tasks:
    """Made on first use, as most workers run none."""
    if not isinstance(session.tasks, Tasks):
        session.tasks = Tasks(session)
        session.start_in_background(session.tasks.supervise)
    return session.tasks
