"""The options of `run` and `map`."""

import math
from collections.abc import Awaitable, Callable
from typing import Any

import trio

import actors
from actors.wire import BoundMessage
from runtime.base._checks import check_amount, check_count
from runtime.client.tasks._tasks import Tasks
from runtime.model._env import WorkOptions
from runtime.model._needs import check_needs

_OVERLOAD_PAUSE_SECONDS = 0.05


class TaskOptions(WorkOptions, total=False):
    retries: int
    """How often to run it again if its worker dies meanwhile (0). More declares it idempotent."""
    timeout: float | None
    """Seconds that it may run, not counting its wait for a worker, before `TimeoutError`."""


def prepare(
    tasks: Tasks, function: Callable[..., Any], options: TaskOptions
) -> Callable[..., Awaitable[Any]]:
    """`function` as an async one that runs on the cluster."""
    needs = check_needs(options, TaskOptions, {"CPU": 1})
    check_count("retries", retries := options.get("retries", 0), 0)
    if (seconds := options.get("timeout")) is not None:
        check_amount("timeout", seconds)
    if not isinstance(function, BoundMessage):
        return lambda *args: tasks.run(function, args, needs, options.get("env"), retries, seconds)
    if refused := options.keys() - {"timeout"}:
        raise TypeError(f"{min(refused)} is for functions; a method runs where its actor or deployment does")
    if function.message.stream:
        raise TypeError(f"{function!r} is a stream, and has no one result")

    async def call(*args: Any) -> Any:
        while True:
            try:
                with trio.move_on_after(math.inf if seconds is None else seconds):
                    return await function(*args)
                raise TimeoutError(f"{function.message.name} took longer than {seconds:g} s")
            except actors.Overloaded:
                # It did not run, and a batch job would rather go slower than fail.
                await trio.sleep(_OVERLOAD_PAUSE_SECONDS)

    return call
