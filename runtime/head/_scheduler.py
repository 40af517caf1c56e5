"""The actor around `Placement`."""

import trio

import actors
from runtime._errors import Infeasible
from runtime._resources import Resources
from runtime._status import Demand
from runtime.autoscaler._verdict import why_infeasible
from runtime.head._placement import Placement


class Scheduler(actors.Actor, concurrency=1_000_000, grace=0):
    def __init__(self) -> None:
        self._placement = Placement()
        self._waiters: dict[str, trio.Event] = {}

    async def open_node(self, id: str, resources: Resources) -> None:
        self._wake(self._placement.open_node(id, resources))

    async def close_node(self, id: str) -> None:
        self._placement.close_node(id)

    async def check_feasible(self, label: str, resources: Resources) -> None:
        if resources and (reason := why_infeasible(resources, self._placement.totals())):
            raise Infeasible(f"{label} cannot start: {reason}")

    async def reserve(self, key: str, resources: Resources, group: str | None) -> str:
        """Wait for a node with room. Follow with `release`, even if this is cancelled."""
        self._waiters[key] = placed = trio.Event()
        try:
            self._wake(self._placement.request(key, resources, group))
            await placed.wait()
        finally:
            del self._waiters[key]
        return self._placement.placed[key]

    async def claim(self, key: str, resources: Resources, group: str | None, node: str) -> None:
        self._placement.claim(key, resources, group, node)

    async def release(self, key: str) -> None:
        self._wake(self._placement.release(key))

    async def usage(self) -> dict[str, Resources]:
        return self._placement.usage()

    async def demands(self) -> list[Demand]:
        nodes = self._placement.totals()
        return [
            Demand(
                resources, count, "infeasible" if not nodes or why_infeasible(resources, nodes) else "busy"
            )
            for resources, count in self._placement.demands()
        ]

    def _wake(self, keys: list[str]) -> None:
        for key in keys:
            if key in self._waiters:
                self._waiters[key].set()
