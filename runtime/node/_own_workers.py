"""Keeping a node's own workers running, with or without a head: its ingress and its environment agent."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import trio

import actors
from actors import wire
from runtime.base._failure_count import FailureCount
from runtime.base._platform import stop_listening
from runtime.base._settings import Settings
from runtime.base._waiting import first_of, persistently
from runtime.model._specs import ActorSpec, Assignment, Program, own_program
from runtime.node._agent import Agent
from runtime.node.envs._agent import EnvAgent
from runtime.services._ingress import IngressService
from runtime.services._serving import ControllerService, IngressKeeperService

logger = logging.getLogger("runtime")

_INGRESS_GRACE_SECONDS = 5.0
"""This only covers the last bytes of replies, since the requests have ended before it begins."""
_INGRESS_START_SECONDS = 3.0
_INGRESS_HUNG_SECONDS = 20.0


class _OwnWorker:
    """One of the node's own actors, in a worker process that is restarted whenever it dies."""

    def __init__(self, agent: Agent, label: str, program: Program) -> None:
        self.assignment = Assignment(ActorSpec(wire.current_actor_host().new_id(), label, program), 1)
        self.location: wire.Location | None = None
        self.last_death: actors.Cause | None = None
        self.changes = wire.ChangeNotifier()
        self._agent = agent

    async def keep_running(self, what: str, *, is_ingress: bool = False) -> None:
        """Run until the node drains. There is no restart limit, as the node is useful even without it."""
        failures = FailureCount()
        while True:
            began = trio.current_time()
            exit = await self._agent.launch_own(self.assignment, is_ingress)
            if isinstance(exit, wire.Location):
                self.location = exit
                self.changes.notify()
                exit = await self._agent.wait_exit(self.assignment.worker)
            self.location, self.last_death = None, exit.cause
            self.changes.notify()
            if isinstance(exit.cause, actors.NodeLost):
                return
            logger.error("restarting %s: %s\n%s", what, exit.cause, exit.stderr)
            failures.add_death(trio.current_time() - began)
            await trio.sleep(wire.restart_backoff(failures.earlier, wire.current_actor_host().random))
            self.assignment = Assignment(self.assignment.spec, self.assignment.incarnation + 1)


class IngressKeeper(IngressKeeperService, concurrency=4, grace=_INGRESS_GRACE_SECONDS + 5):
    """Runs the ingress. The node holds its socket, so connections queue there during a restart."""

    def __init__(
        self, endpoint: wire.Endpoint, agent: Agent, controller: ControllerService, listener_fd: int
    ) -> None:
        self._endpoint = endpoint
        self._agent = agent
        self._controller = controller
        self._listener_fd = listener_fd
        program = own_program("runtime.ingress._server:Ingress", grace=_INGRESS_GRACE_SECONDS)
        self._worker = _OwnWorker(agent, "Ingress", program)
        self._needed = trio.Event()
        self._routes: bytes | None = None
        self._restarting = trio.CancelScope()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._wait_for_routes)
            nursery.start_soon(self._run_once_needed)
            yield
        # A crashed agent has ended the ingress itself, and is not restarted until this actor has stopped.
        await first_of(self._stop_ingress, partial(actors.wait_dead, self._agent))

    async def _stop_ingress(self) -> None:
        await self._agent.halt(self._worker.assignment.worker, actors.Stopped("supervisor"))
        await self._agent.wait_exit(self._worker.assignment.worker)

    async def keep_routes(self, routes: bytes) -> None:
        self._routes = routes

    async def kept_routes(self) -> bytes | None:
        return self._routes

    async def give_notice(self, quiet_seconds: float) -> None:
        """Have the ingress turn unready, and wait until the node's other workers may stop."""
        worker = self._worker
        if self._needed.is_set():
            # Clients may be waiting in the socket's queue for an ingress that is starting.
            with trio.move_on_after(_INGRESS_START_SECONDS):
                await worker.changes.wait_until(lambda: worker.location)
        self._restarting.cancel()
        await self._ask_until_done(lambda ingress: ingress.give_notice(quiet_seconds))

    async def finish(self) -> None:
        """Have the ingress close its ports, and wait for its last requests."""
        await self._ask_until_done(lambda ingress: ingress.finish())

    async def _ask_until_done(self, ask: Callable[[IngressService], Awaitable[bool]]) -> None:
        if (location := self._worker.location) is not None and location.address is not None:
            ingress = IngressService.at(self._endpoint, location.address)
            with contextlib.suppress(actors.ActorDied, actors.ActorUnreachable, trio.TooSlowError):
                while True:
                    with trio.fail_after(_INGRESS_HUNG_SECONDS):
                        if await ask(ingress):
                            return
        # Nothing will answer, so clients must be refused, and not left waiting in the socket's queue.
        self._worker.location = None
        stop_listening(self._listener_fd)

    async def _run_once_needed(self) -> None:
        """Start the ingress at the first route or connection, so that an unused one costs no process."""
        with self._restarting:
            await first_of(self._needed.wait, partial(trio.lowlevel.wait_readable, self._listener_fd))
            self._needed.set()
            await self._worker.keep_running("the ingress", is_ingress=True)

    async def _wait_for_routes(self) -> None:
        """Ask the controller even if the ingress is running, as this call makes deploys wait for it."""
        worker = self._worker
        await first_of(
            partial(persistently, self._controller.wait_until_needed, worker.assignment.worker),
            partial(worker.changes.wait_until, lambda: worker.last_death),
        )
        self._needed.set()


class EnvAgentKeeper(actors.Actor, concurrency=65536, grace=0):
    """Starts the environment agent when it is first needed. This is the `Locator` of `EnvClient`."""

    def __init__(self, endpoint: wire.Endpoint, agent: Agent, folder: Path, settings: Settings) -> None:
        self._endpoint = endpoint
        self._agent = agent
        self._arguments = folder, settings
        self._worker: _OwnWorker | None = None

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as self._nursery:
            yield

    async def locate(self, seconds: float) -> wire.Service | str:
        worker = self._worker or self._start()
        with trio.move_on_after(seconds):
            await worker.changes.wait_until(lambda: worker.location)
        if worker.location is not None and worker.location.address is not None:
            return wire.Service(worker.location.address, worker.assignment.spec.id)
        return f"it is being restarted: {worker.last_death}" if worker.last_death else "it is still starting"

    async def replace(self, hung: wire.Service) -> None:
        await self._agent.kill_now(str(hung.address.id), actors.Stalled())

    def _start(self) -> _OwnWorker:
        interface = wire.interface_of(EnvAgent)
        program = own_program("runtime.node.envs._agent:EnvAgent", grace=interface.options.grace)
        arguments = interface.constructor.encode_arguments(self._arguments, {}, self._endpoint)
        self._worker = _OwnWorker(self._agent, "EnvAgent", replace(program, arguments=arguments))
        self._nursery.start_soon(self._worker.keep_running, "the environment agent")
        return self._worker
