"""Which clients are alive. A client lease lasts for as long as the client's process is seen to exist."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import actors
from actors import wire
from runtime.base._settings import Settings

_REFUSALS_THAT_MEAN_DEATH = 2


class ClientLeases(wire.DeathReporter):
    """A client that is busy or in a debugger keeps its client lease, as it still accepts connections."""

    def __init__(self, endpoint: wire.Endpoint, settings: Settings) -> None:
        super().__init__(wire.ChangeNotifier())
        self._endpoint = endpoint
        self._settings = settings
        self._holders: dict[str | None, wire.Address] = {}
        self._expired: wire.BoundedDict[str | None, wire.DeathNotice] = wire.BoundedDict(4096)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as self._nursery:
            yield

    async def hold(self, client: wire.Address) -> None:
        """Give `client` a client lease, if it has none."""
        self._expired.discard(client.id)
        self._hold(client)

    async def wait_expired(self, client: wire.Address) -> None:
        await self.hold(client)
        await self._changes.wait_until(lambda: client.id not in self._holders)

    async def clients(self) -> list[wire.Address]:
        return list(self._holders.values())

    def status_of(self, process: wire.Address, abandoned: list[tuple[int, int]]) -> wire.ProcessStatus:
        reach = self._endpoint.reach(process)
        if reach != "connected" and (notice := self._expired.get(process.id)):
            return notice
        self._hold(process)
        return "stalled" if reach == "mute" else None

    def _hold(self, client: wire.Address) -> None:
        if client.id not in self._holders:
            self._holders[client.id] = client
            self._nursery.start_soon(self._watch, client)

    async def _watch(self, client: wire.Address) -> None:
        # Time is counted in ticks, so that no client lease expires while the head is paused or down.
        tick = self._settings.heartbeat_interval / 2
        refusals, seconds_absent = 0, 0.0
        while refusals < _REFUSALS_THAT_MEAN_DEATH and seconds_absent <= self._settings.lease_timeout:
            await wire.tick(tick)
            reach = self._endpoint.reach(client)
            refusals = refusals + 1 if reach == "refused" else 0
            seconds_absent = seconds_absent + tick if reach == "unknown" else 0
        del self._holders[client.id]
        cause = actors.ProcessExited() if refusals else actors.NodeLost(client.url)
        self._expired.put(client.id, wire.DeathNotice(cause))
        self._changes.notify()
