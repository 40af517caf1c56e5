"""What a simulation puts in place round its machines: a seeded order of tasks, ticks, and threads."""

import logging
import random
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, nullcontext
from threading import Event

import trio
import trio.testing

from actors import wire
from actors.testing.wire import current_simulation, private_of_trio
from runtime.testing._machines import Process, World, current_process
from runtime.testing._threads import Lockstep
from runtime.testing._ticks import Ticks


class _Hooks:
    """The `Simulation` that the code in the cluster sees."""

    def __init__(self, seed: int, ticks: Ticks | None, lockstep: Lockstep | None) -> None:
        self._seeds = random.Random(seed)
        self._lockstep = lockstep
        self._next_tick = trio.move_on_after if ticks is None else ticks.next

    def next_tick(self, seconds: float) -> trio.CancelScope:
        return self._next_tick(seconds)

    def new_random(self) -> random.Random:
        return random.Random(self._seeds.getrandbits(64))

    def waiting_for_loop(self, woken: Event) -> AbstractContextManager[None]:
        return nullcontext() if self._lockstep is None else self._lockstep.waiting_for_loop(woken)

    def note_executor_job(self, is_done: Callable[[], bool], fd: int) -> None:
        if self._lockstep is not None:
            self._lockstep.note_executor_job(is_done, fd)


@asynccontextmanager
async def open_world(
    seed: int, on_crash: Callable[[Process, Exception], None], ticks: Ticks | None = None
) -> AsyncIterator[World]:
    """Without `ticks`, periodic work is always on time. `on_crash` hears of each process that raises."""
    stir = ticks.stir if ticks else lambda: None
    lockstep = Lockstep(stir) if isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock) else None
    with ExitStack() as stack:
        stack.enter_context(_seeded_scheduler(seed))
        stack.callback(current_simulation.reset, current_simulation.set(_Hooks(seed, ticks, lockstep)))
        for instrument in filter(None, (ticks, lockstep)):
            trio.lowlevel.add_instrument(instrument)
            stack.callback(trio.lowlevel.remove_instrument, instrument)
        async with wire.open_shielded_nursery() as nursery:
            world = World(nursery, random.Random(seed), on_crash, stir)
            try:
                yield world
            finally:
                stack.enter_context(_silencing_the_dead())
                world.end()


@contextmanager
def _silencing_the_dead() -> Iterator[None]:
    """The tasks of killed processes still have to unwind, and would log that all their peers have gone."""

    def is_from_the_living(_: logging.LogRecord) -> bool:
        return (process := current_process.get()) is None or process.alive

    names = [
        name for name in logging.root.manager.loggerDict if name.partition(".")[0] in ("actors", "runtime")
    ]
    with ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            logger.addFilter(is_from_the_living)
            stack.callback(logger.removeFilter, is_from_the_living)
        yield


_outside: list[tuple[bool, object]] = []
"""How Trio ordered its tasks before each of the worlds that are open."""


@contextmanager
def _seeded_scheduler(seed: int) -> Iterator[None]:
    """Trio sorts each batch of tasks before it shuffles them, as it does for Hypothesis."""
    run = private_of_trio("trio._core", "_run", "a simulated cluster")
    _outside.append((run._ALLOW_DETERMINISTIC_SCHEDULING, run._r))
    run._ALLOW_DETERMINISTIC_SCHEDULING, run._r = True, random.Random(seed)
    try:
        yield
    finally:
        run._ALLOW_DETERMINISTIC_SCHEDULING, run._r = _outside.pop()
