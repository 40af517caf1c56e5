"""Keeping a node's ingress running, with or without a head."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

import actors
from actors.wire import Location, backoff, current_site
from runtime._specs import ActorSpec, Assignment, Program
from runtime.code import CodePath
from runtime.node._agent import Agent

logger = logging.getLogger("runtime")

_MODULE = "runtime.serve.ingress._server"
_GRACE_SECONDS = 20.0
_HEALTHY_AFTER_SECONDS = 10.0


class IngressKeeper(actors.Actor, grace=_GRACE_SECONDS + 5):
    """The agent holds the listening socket, so connections wait in its backlog during a restart."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        program = Program(f"{_MODULE}:Ingress", CodePath(_MODULE, "Ingress", None), None, _GRACE_SECONDS)
        self._spec = ActorSpec(current_site().new_id(), "Ingress", program)
        self._assignment = Assignment(self._spec, 1)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._keep)
            yield
        await self._agent.halt(self._assignment.worker, actors.Stopped("supervisor"))
        await self._agent.wait_exit(self._assignment.worker)

    async def _keep(self) -> None:
        # No budget: a node without its ingress is still of use to its workers.
        failures = 0
        while True:
            began = trio.current_time()
            exit = await self._agent.launch_ingress(self._assignment)
            if isinstance(exit, Location):
                exit = await self._agent.wait_exit(self._assignment.worker)
            logger.error("restarting the ingress: %s\n%s", exit.cause, exit.stderr)
            failures = 0 if trio.current_time() - began > _HEALTHY_AFTER_SECONDS else failures
            await trio.sleep(backoff(failures, current_site().random))
            failures += 1
            self._assignment = Assignment(self._spec, self._assignment.incarnation + 1)
