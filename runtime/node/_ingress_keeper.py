"""Keeping a node's ingress running, with or without a head."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import actors
from runtime._specs import Program
from runtime.code import CodePath
from runtime.node._agent import Agent
from runtime.node._own_process import OwnProcess

INGRESS_KEEPER = "ingress"

_MODULE = "runtime.serve.ingress._server"
_GRACE_SECONDS = 20.0


class IngressKeeper(actors.Actor, grace=_GRACE_SECONDS + 5):
    """The agent holds the listening socket, so connections wait in its backlog during a restart."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        program = Program(f"{_MODULE}:Ingress", CodePath(_MODULE, "Ingress", None), None, _GRACE_SECONDS)
        self._process = OwnProcess(agent, "Ingress", program)
        self._routes: bytes | None = None

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._process.keep, "the ingress", self._agent.launch_ingress)
            yield
        await self._agent.halt(self._process.assignment.worker, actors.Stopped("supervisor"))
        await self._agent.wait_exit(self._process.assignment.worker)

    @actors.idempotent
    async def keep_routes(self, routes: bytes) -> None:
        """What the ingress knows, for the next one to go by if the head is down."""
        self._routes = routes

    @actors.idempotent
    async def kept_routes(self) -> bytes | None:
        return self._routes
