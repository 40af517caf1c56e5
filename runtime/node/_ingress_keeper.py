"""Keeping a node's ingress running, with or without a head."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import trio

import actors
from runtime.base._waiting import first_of, persistently
from runtime.model._specs import own_program
from runtime.node._agent import Agent
from runtime.node._own_process import OwnProcess
from runtime.services._serving import ControllerService, IngressKeeperService

_GRACE_SECONDS = 20.0


class IngressKeeper(IngressKeeperService, grace=_GRACE_SECONDS + 5):
    """The agent holds the listening socket, so connections wait in its backlog during a start or restart."""

    def __init__(self, agent: Agent, controller: ControllerService, listener_fd: int) -> None:
        self._agent = agent
        self._controller = controller
        self._listener_fd = listener_fd
        program = own_program("runtime.ingress._server:Ingress", grace=_GRACE_SECONDS)
        self._process = OwnProcess(agent, "Ingress", program)
        self._needed = trio.Event()
        self._routes: bytes | None = None

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._wait_for_routes)
            nursery.start_soon(self._keep_once_needed)
            yield
        await self._agent.halt(self._process.assignment.worker, actors.Stopped("supervisor"))
        await self._agent.wait_exit(self._process.assignment.worker)

    async def keep_routes(self, routes: bytes) -> None:
        self._routes = routes

    async def kept_routes(self) -> bytes | None:
        return self._routes

    async def _keep_once_needed(self) -> None:
        """A cluster that serves nothing is spared a process."""
        await first_of(self._needed.wait, partial(trio.lowlevel.wait_readable, self._listener_fd))
        await self._process.keep("the ingress", self._agent.launch_ingress)

    async def _wait_for_routes(self) -> None:
        """Also once a connection has started the ingress, since this is what makes a deploy wait for it."""
        process = self._process
        await first_of(
            partial(persistently, self._controller.wait_until_needed, process.assignment.worker),
            partial(process.changes.wait_until, lambda: process.last_death),
        )
        self._needed.set()
