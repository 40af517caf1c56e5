"""The chain of calls that are waiting for the running code. It is used to detect deadlocks."""

from typing import TypeAlias

import trio

from actors._calls.scope import current_actor

# One step for each waiting call, oldest first: the actor's id, the turn that the call holds, and a label.
CallChain: TypeAlias = tuple[tuple[str, int, str], ...]

LIFESPAN_TURN = 0
"""The turn number for an actor's set-up or clean-up, during which it handles no calls."""

MAX_CHAIN = 32

# The chain of each task that is running a handler or a lifespan. Other tasks find theirs through their
# parents. A context variable would be wrong: a task that a handler starts in a longer-lived nursery inherits
# the handler's context, although the handler does not wait for it.
chains: dict[trio.lowlevel.Task, CallChain] = {}


def extend_chain(chain: CallChain, actor_id: str, turn: int, label: str) -> CallChain:
    step = actor_id, turn, label
    return (*chain[1 - MAX_CHAIN :], step) if chain else (step,)


def current_chain() -> CallChain:
    """The calls that are waiting for the current task."""
    if current_actor.get() is None:
        return ()
    task = trio.lowlevel.current_task()
    certainly_awaited = True
    while (chain := chains.get(task)) is None:
        certainly_awaited &= task.eventual_parent_nursery is not None
        if task.parent_nursery is None:
            return ()
        task = task.parent_nursery.parent_task
    # A lifespan does not wait for its background tasks, which usually run on after its `yield`.
    return () if chain and chain[-1][1] == LIFESPAN_TURN and not certainly_awaited else chain


def is_in_lifespan_of(actor_id: str, chain: CallChain) -> bool:
    return any(id == actor_id and turn == LIFESPAN_TURN for id, turn, _ in chain)


def show_chain(chain: CallChain, last: str) -> str:
    return " -> ".join([*(label for _, _, label in chain), last])
