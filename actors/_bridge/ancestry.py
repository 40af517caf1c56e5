"""Finding the calls that are waiting for an asyncio task, so that deadlocks are detected there too."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from actors._calls.chains import LIFESPAN_TURN, CallChain

# The tasks that are running a handler or a lifespan.
asyncio_chains: dict[asyncio.Future[Any], CallChain] = {}


def asyncio_chain() -> CallChain:
    """Find the chain by following who awaits this task. Context variables reach unawaited tasks too."""
    pending: list[tuple[Any, bool]] = [(asyncio.current_task(), True)]
    seen = set()
    while pending:
        future, certainly_awaited = pending.pop()
        if (chain := asyncio_chains.get(future)) is not None:
            # A lifespan does not wait for the tasks in its group, which usually run on after its `yield`.
            return () if chain and chain[-1][1] == LIFESPAN_TURN and not certainly_awaited else chain
        if future not in seen:
            seen.add(future)
            pending += [(waiter, certainly_awaited and certain) for waiter, certain in _waiters(future)]
    return ()


def _waiters(future: object) -> Iterator[tuple[object, bool]]:
    """Yield what waits for `future`. Only its private list of callbacks shows that on every Python."""
    for callback, _ in getattr(future, "_callbacks", None) or ():
        owner = getattr(callback, "__self__", None)
        if isinstance(owner, asyncio.Task):
            yield owner, True
        elif isinstance(owner, asyncio.TaskGroup):
            yield getattr(owner, "_parent_task", None), False
        elif getattr(getattr(callback, "func", callback), "__module__", None) == "asyncio.tasks":
            # `gather`, `wait`, `wait_for` and `shield` each complete a future that their callback holds.
            yield from ((held, True) for held in _held_by(callback) if isinstance(held, asyncio.Future))


def _held_by(callback: object) -> Iterator[object]:
    yield from getattr(callback, "args", ())
    for cell in getattr(callback, "__closure__", None) or ():
        with suppress(ValueError):  # the cell is empty
            yield cell.cell_contents
