"""Killing a worker when memory runs low, before the kernel does. The kernel might kill the node agent."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import trio

import actors
from actors.basics import dataclass
from runtime.base import _platform
from runtime.base._settings import Settings
from runtime.client.sharing._holder import Holder
from runtime.node._agent import Agent

logger = logging.getLogger("runtime")

_FASTEST_GROWTH_BYTES_PER_SECOND = 4 * 1024**3
_SHORTEST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 1.0
# Where the kernel would kill the whole node, the guard must get there first even when a worker grows quickly.
_SHORTEST_PAUSE_IN_GROUP_SECONDS = 0.01
_MARGIN_IN_GROUP_BYTES = 256 * 1024**2


@dataclass(frozen=True)
class Footprint:
    worker: str
    held: int
    """The bytes of memory that the worker and its subprocesses use."""
    reserved: int


def choose_victim(footprints: Sequence[Footprint], excess: int) -> Footprint | None:
    """Return the worker furthest over its reservation, or None if killing cannot free `excess` bytes."""
    if excess <= 0 or sum(each.held for each in footprints) < excess:
        return None
    return max(footprints, key=lambda each: each.held - each.reserved)


class MemoryGuard(actors.Actor, grace=0):
    def __init__(self, agent: Agent, settings: Settings, holder: Holder | None = None) -> None:
        self._agent = agent
        self._settings = settings
        self._holder = holder
        self._dies_as_group = _platform.oom_kills_whole_group()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._watch)
            yield

    async def _watch(self) -> None:
        shortest = _SHORTEST_PAUSE_IN_GROUP_SECONDS if self._dies_as_group else _SHORTEST_PAUSE_SECONDS
        while True:
            seconds_to_fill = await self._enforce_limits() / _FASTEST_GROWTH_BYTES_PER_SECOND
            await trio.sleep(min(max(seconds_to_fill, shortest), _LONGEST_PAUSE_SECONDS))

    async def _enforce_limits(self) -> int:
        """Kill one worker if a limit is exceeded. Return the bytes to spare under the tightest limit."""
        own_limit = self._settings.worker_memory_limit
        levels, footprints = self._read_levels(), []
        if own_limit or any(spare < 0 for spare, _ in levels):
            footprints = await self._measure_workers()
            # Measuring takes a while. If memory was freed meanwhile, no worker should be killed.
            levels = self._read_levels()
        if own_limit:
            shared = self._holder.held_bytes if self._holder else 0
            spare = own_limit - shared - sum(each.held for each in footprints)
            users = (
                f"the node's workers and {_in_mib(shared)} of shared values"
                if shared
                else "the node's workers"
            )
            levels.append((spare, f"{users} passed worker_memory_limit, {_in_mib(own_limit)}"))
        spare, reason = min(levels, default=(_FASTEST_GROWTH_BYTES_PER_SECOND, ""))
        if (victim := choose_victim(footprints, -spare)) is not None:
            cause = actors.OutOfMemory(f"killed by its node agent at {_in_mib(victim.held)}, as {reason}")
            logger.warning("worker %s: %s", victim.worker, cause)
            # Wait for the death, or the next check would count its memory and kill another worker.
            await self._agent.kill_now(victim.worker, cause)
        return spare

    def _read_levels(self) -> list[tuple[int, str]]:
        """Return, for each of the machine's limits, the bytes to spare and the reason to give for a kill."""
        return [
            (self._allowed_of(size) - used, f"the node had used {used / size:.0%} of its {_in_mib(size)}")
            for used, size in _platform.memory_levels()
            if self._settings.memory_threshold < 1
        ]

    def _allowed_of(self, size: int) -> int:
        margin = min(_MARGIN_IN_GROUP_BYTES, size // 4) if self._dies_as_group else 0
        return min(int(size * self._settings.memory_threshold), size - margin)

    async def _measure_workers(self) -> list[Footprint]:
        workers = await self._agent.list_processes()
        held = await trio.to_thread.run_sync(_platform.memory_of_groups, {pid for _, pid, _ in workers})
        return [Footprint(id, held[pid], reserved) for id, pid, reserved in workers if held[pid]]


def _in_mib(size: int) -> str:
    return f"{size / 1024**2:,.0f} MiB"
