"""Ways of waiting that the control plane shares."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple

import outcome
import trio

from actors import ActorDied, ActorUnreachable
from actors.wire import ChangeNotifier, open_nursery

R = TypeVar("R")
Args = TypeVarTuple("Args")


async def persistently(call: Callable[[*Args], Awaitable[R]], *args: *Args) -> R:
    """Repeat an idempotent call until its service answers. The caller's scope is the bound."""
    while True:
        try:
            return await call(*args)
        except (ActorDied, ActorUnreachable):
            await trio.sleep(0.2)


async def forward_changes(
    changes: ChangeNotifier, read: Callable[[], R | None], send: Callable[[R], Awaitable[object]]
) -> None:
    """Send each new value that `read` gives, other than None. One that is overtaken meanwhile is skipped."""
    passed = None
    while True:
        await changes.wait_until(lambda: read() not in (None, passed))  # noqa: B023
        passed = read()
        assert passed is not None
        await send(passed)


async def first_of(*waits: Callable[[], Awaitable[Any]]) -> Any:
    """The result or error of whichever finishes first. The others are cancelled."""
    outcomes: list[outcome.Outcome[Any]] = []

    async def run(wait: Callable[[], Awaitable[Any]]) -> None:
        try:
            outcomes.append(outcome.Value(await wait()))
        except Exception as error:
            outcomes.append(outcome.Error(error))
        nursery.cancel_scope.cancel()

    async with open_nursery() as nursery:
        for wait in waits:
            nursery.start_soon(run, wait)
    # Waits on one peer fail together, and their callers expect one error, not a group.
    return next((each for each in outcomes if isinstance(each, outcome.Error)), outcomes[0]).unwrap()
