"""Ways of waiting that the control plane shares."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple

import trio

from actors import ActorDied, ActorUnreachable
from actors.wire import open_nursery

R = TypeVar("R")
Args = TypeVarTuple("Args")


async def persistently(call: Callable[[*Args], Awaitable[R]], *args: *Args) -> R:
    """Repeat an idempotent call until its service answers. The caller's scope is the bound."""
    while True:
        try:
            return await call(*args)
        except (ActorDied, ActorUnreachable):
            await trio.sleep(0.2)


async def first_of(*waits: Callable[[], Awaitable[Any]]) -> Any:
    """The result of whichever finishes first. The others are cancelled."""
    results = []

    async def run(wait: Callable[[], Awaitable[Any]]) -> None:
        results.append(await wait())
        nursery.cancel_scope.cancel()

    async with open_nursery() as nursery:
        for wait in waits:
            nursery.start_soon(run, wait)
    return results[0]
