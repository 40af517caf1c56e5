"""Starting a node's environment agent when it is first needed, and again whenever it dies."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import trio

import actors
from actors.wire import Endpoint, Service, interface_of, qualified_name
from runtime.base._settings import Settings
from runtime.model._specs import own_program
from runtime.node._agent import Agent
from runtime.node._own_process import OwnProcess
from runtime.node.envs._agent import EnvAgent


class EnvAgentKeeper(actors.Actor, concurrency=65536, grace=0):
    """The client's `Locator`."""

    def __init__(self, endpoint: Endpoint, agent: Agent, folder: Path, settings: Settings) -> None:
        self._endpoint = endpoint
        self._agent = agent
        self._arguments = folder, settings
        self._process: OwnProcess | None = None

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as self._nursery:
            yield

    async def locate(self, seconds: float) -> Service | str:
        process = self._process or self._start()
        with trio.move_on_after(seconds):
            await process.changes.wait_until(lambda: process.location)
        if process.location is not None and process.location.address is not None:
            return Service(process.location.address, process.assignment.spec.id)
        return (
            f"it is being restarted: {process.last_death}" if process.last_death else "it is still starting"
        )

    async def replace(self, hung: Service) -> None:
        await self._agent.kill_now(str(hung.address.id), actors.Stalled())

    def _start(self) -> OwnProcess:
        interface = interface_of(EnvAgent)
        program = replace(
            own_program(qualified_name(EnvAgent), grace=interface.options.grace),
            arguments=interface.constructor.encode_arguments(self._arguments, {}, self._endpoint),
        )
        self._process = OwnProcess(self._agent, "EnvAgent", program)
        self._nursery.start_soon(self._process.keep, "the environment agent", self._agent.launch_own)
        return self._process
