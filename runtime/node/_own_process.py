"""Keeping one of a node's own actors running in a process of its own, with or without a head."""

import logging
from collections.abc import Awaitable, Callable

import trio

from actors import Cause, NodeLost
from actors.wire import ChangeNotifier, Location, current_actor_host
from runtime.base._failure_run import FailureRun
from runtime.model._specs import ActorSpec, Assignment, Exit, Program
from runtime.node._agent import Agent

logger = logging.getLogger("runtime")


class OwnProcess:
    def __init__(self, agent: Agent, label: str, program: Program) -> None:
        self.assignment = Assignment(ActorSpec(current_actor_host().new_id(), label, program), 1)
        self.location: Location | None = None
        self.last_death: Cause | None = None
        self.changes = ChangeNotifier()
        self._agent = agent

    async def keep(self, what: str, launch: Callable[[Assignment], Awaitable[Location | Exit]]) -> None:
        """Until the node drains. There is no budget, as a node without it is still of use to its workers."""
        failures = FailureRun()
        while True:
            began = trio.current_time()
            exit = await launch(self.assignment)
            if isinstance(exit, Location):
                self.location = exit
                self.changes.notify()
                exit = await self._agent.wait_exit(self.assignment.worker)
            self.location, self.last_death = None, exit.cause
            self.changes.notify()
            if isinstance(exit.cause, NodeLost):
                return
            logger.error("restarting %s: %s\n%s", what, exit.cause, exit.stderr)
            await trio.sleep(failures.note(trio.current_time() - began, current_actor_host().random))
            self.assignment = Assignment(self.assignment.spec, self.assignment.incarnation + 1)
