"""What a simulated cluster decides for the code that runs in it: its ticks, its randomness, its threads."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from random import Random
from threading import Event
from typing import Protocol

import trio


class Simulation(Protocol):
    def next_tick(self, seconds: float) -> trio.CancelScope: ...
    def new_random(self) -> Random: ...
    def waiting_for_loop(self, woken: Event) -> AbstractContextManager[None]: ...
    def note_executor_job(self, is_done: Callable[[], bool], fd: int) -> None:
        """An asyncio loop has given a thread some work. `fd` becomes readable when the loop has news."""


current_simulation: ContextVar[Simulation | None] = ContextVar("current_simulation", default=None)


async def tick(seconds: float) -> None:
    """Sleep between two rounds of periodic work, such as heartbeats.

    While nothing happens in a simulated cluster, all ticks come late together. So whatever measures silence
    must count ticks, and whatever must be on time must use `trio.sleep`.
    """
    if (simulation := current_simulation.get()) is None:
        await trio.sleep(seconds)
    else:
        with simulation.next_tick(seconds):
            await trio.sleep_forever()


def next_tick(seconds: float) -> trio.CancelScope:
    """Return a scope that ends when `tick(seconds)` would."""
    simulation = current_simulation.get()
    return trio.move_on_after(seconds) if simulation is None else simulation.next_tick(seconds)


def new_random() -> Random:
    simulation = current_simulation.get()
    return Random() if simulation is None else simulation.new_random()


def waiting_for_loop(woken: Event) -> AbstractContextManager[None]:
    """Mark a block in which this thread can do nothing until the loop sets `woken`."""
    simulation = current_simulation.get()
    return nullcontext() if simulation is None else simulation.waiting_for_loop(woken)
