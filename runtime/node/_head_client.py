"""A node's side of its membership."""

import contextlib
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

import actors
from actors.wire import Endpoint
from runtime.base._waiting import persistently
from runtime.model._specs import NodeInfo
from runtime.node._agent import Agent
from runtime.services._agent import Superseded
from runtime.services._directory import DirectoryService
from runtime.services._membership import MembershipService
from runtime.services._worker import NodeConfig

_FAREWELL_SECONDS = 1.0
_BEATS_BETWEEN_CHECKS = 30


class HeadClient(actors.Actor):
    """Sends heartbeats, for as long as it takes a lost head to return, and ends disowned workers."""

    def __init__(
        self, endpoint: Endpoint, config: NodeConfig, info: NodeInfo, agent: Agent, expelled: trio.Event
    ) -> None:
        self._membership = MembershipService.at(endpoint, config.head)
        self._directory = DirectoryService.at(endpoint, config.head)
        self._interval = config.settings.heartbeat_interval
        self._info = info
        self._agent = agent
        self._expelled = expelled
        self._draining = False
        self._epoch: int | None = None
        """That of the head which answered our latest whole heartbeat."""

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        await self._report()
        async with actors.open_background() as nursery:
            nursery.start_soon(self._beat)
            yield

    async def announce_drain(self) -> None:
        """Each heartbeat says so too, for a head that is down now or is restarted later."""
        self._draining = True
        with trio.move_on_after(_FAREWELL_SECONDS), contextlib.suppress(actors.ActorError):
            await self._membership.drain(self._info.id)

    async def leave(self) -> None:
        with trio.move_on_after(_FAREWELL_SECONDS), contextlib.suppress(actors.ActorError):
            await self._membership.leave(self._info.id)

    async def _beat(self) -> None:
        checked: tuple[int, list[str]] | None = None
        for beat in itertools.count():
            if not await self._report():
                break
            # A stray comes of a new head or a late launch. The head is spared asking when there was neither.
            workers = await self._agent.list_workers()
            if workers and ((self._epoch, workers) != checked or beat % _BEATS_BETWEEN_CHECKS == 0):
                with contextlib.suppress(actors.ActorDied, actors.ActorUnreachable, Superseded):
                    epoch, strays = await self._directory.find_strays(self._info.id, workers)
                    for stray in strays:
                        await self._agent.halt(stray, actors.Killed(), epoch)
                    checked = epoch, workers
            await trio.sleep(self._interval)
        self._expelled.set()

    async def _report(self) -> bool:
        """False if this node has been declared dead, by a head that still has the say."""
        known = await self._agent.follow(0)
        is_routine = known == self._epoch and not self._draining
        if is_routine and await persistently(self._membership.brief_heartbeat, self._info.id, known):
            return True
        epoch, is_member = await persistently(self._membership.heartbeat, self._info, known, self._draining)
        self._epoch = epoch
        return await self._agent.follow(epoch) > epoch or is_member
