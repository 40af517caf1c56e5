"""Keeping a node's ingress running, with or without a head."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

import actors
from actors.wire import Location, current_site
from runtime._failure_run import FailureRun
from runtime._specs import ActorSpec, Assignment, Program
from runtime.code import CodePath
from runtime.node._agent import Agent

logger = logging.getLogger("runtime")

INGRESS_KEEPER = "ingress"

_MODULE = "runtime.serve.ingress._server"
_GRACE_SECONDS = 20.0


class IngressKeeper(actors.Actor, grace=_GRACE_SECONDS + 5):
    """The agent holds the listening socket, so connections wait in its backlog during a restart."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        program = Program(f"{_MODULE}:Ingress", CodePath(_MODULE, "Ingress", None), None, _GRACE_SECONDS)
        self._spec = ActorSpec(current_site().new_id(), "Ingress", program)
        self._assignment = Assignment(self._spec, 1)
        self._routes: bytes | None = None

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._keep)
            yield
        await self._agent.halt(self._assignment.worker, actors.Stopped("supervisor"))
        await self._agent.wait_exit(self._assignment.worker)

    @actors.idempotent
    async def keep_routes(self, routes: bytes) -> None:
        """What the ingress knows, for the next one to go by if the head is down."""
        self._routes = routes

    @actors.idempotent
    async def kept_routes(self) -> bytes | None:
        return self._routes

    async def _keep(self) -> None:
        # No budget: a node without its ingress is still of use to its workers.
        failures = FailureRun()
        while True:
            began = trio.current_time()
            exit = await self._agent.launch_ingress(self._assignment)
            if isinstance(exit, Location):
                exit = await self._agent.wait_exit(self._assignment.worker)
            logger.error("restarting the ingress: %s\n%s", exit.cause, exit.stderr)
            await trio.sleep(failures.note(trio.current_time() - began, current_site().random))
            self._assignment = Assignment(self._spec, self._assignment.incarnation + 1)
