"""The actor that keeps a node in the cluster: it joins, sends heartbeats and leaves."""

import contextlib
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

import actors
from actors.wire import Endpoint, next_tick
from runtime.base._waiting import persistently
from runtime.model._specs import NodeInfo
from runtime.node._agent import Agent
from runtime.services._agent import Superseded
from runtime.services._directory import DirectoryService
from runtime.services._membership import MembershipService
from runtime.services._worker import NodeConfig

_NOTICE_TIMEOUT_SECONDS = 1.0
_BEATS_PER_STRAY_CHECK = 30


class HeadClient(actors.Actor):
    """Sends heartbeats, even while the head is down, and kills workers that the head does not know."""

    def __init__(
        self, endpoint: Endpoint, config: NodeConfig, info: NodeInfo, agent: Agent, expelled: trio.Event
    ) -> None:
        self._membership = MembershipService.at(endpoint, config.head)
        self._directory = DirectoryService.at(endpoint, config.head)
        self._interval = config.settings.heartbeat_interval
        self._leaders = endpoint.leaders
        self._info = info
        self._agent = agent
        self._expelled = expelled
        self._draining = False
        self._epoch: int | None = None
        """The epoch of the head that answered the latest full heartbeat."""

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        await self._heartbeat()
        async with actors.open_background() as nursery:
            nursery.start_soon(self._send_heartbeats)
            yield

    async def announce_drain(self) -> None:
        """Tell the head that this node is draining. Heartbeats repeat it, in case the head is down now."""
        self._draining = True
        with trio.move_on_after(_NOTICE_TIMEOUT_SECONDS), contextlib.suppress(actors.ActorError):
            await self._membership.drain(self._info.id)

    async def leave(self) -> None:
        with trio.move_on_after(_NOTICE_TIMEOUT_SECONDS), contextlib.suppress(actors.ActorError):
            await self._membership.leave(self._info.id)

    async def _send_heartbeats(self) -> None:
        checked: tuple[int, list[str]] | None = None
        for beat in itertools.count():
            if not await self._heartbeat():
                break
            # Only a new head or a late launch can leave a stray worker, so ask mostly after those.
            workers = await self._agent.list_workers()
            if workers and ((self._epoch, workers) != checked or beat % _BEATS_PER_STRAY_CHECK == 0):
                with contextlib.suppress(actors.ActorDied, actors.ActorUnreachable, Superseded):
                    epoch, strays = await self._directory.find_strays(self._info.id, workers)
                    for stray in strays:
                        await self._agent.halt(stray, actors.Killed(), epoch)
                    checked = epoch, workers
            # A new leader starts nothing until it has heard from the nodes.
            with next_tick(self._interval):
                await self._leaders.wait_leader_gone()
        self._expelled.set()

    async def _heartbeat(self) -> bool:
        """Send one heartbeat. Return False if the current head has declared this node dead."""
        known = await self._agent.follow(0)
        is_routine = known == self._epoch and not self._draining
        if is_routine and await persistently(self._membership.brief_heartbeat, self._info.id, known):
            return True
        epoch, is_member = await persistently(self._membership.heartbeat, self._info, known, self._draining)
        self._epoch = epoch
        return await self._agent.follow(epoch) > epoch or is_member
