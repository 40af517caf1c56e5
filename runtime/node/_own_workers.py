"""Keeping a node's own workers running, with or without a head: its ingresses and environment agent."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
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
from runtime.model.serving._ingress_loads import IngressLoads
from runtime.node._agent import Agent
from runtime.node._ingress_ports import IngressFiles
from runtime.node.envs._agent import EnvAgent
from runtime.services._ingress import IngressService, Probe
from runtime.services._membership import MembershipService
from runtime.services._serving import ControllerService, IngressKeeperService

logger = logging.getLogger("runtime")

_INGRESS_GRACE_SECONDS = 5.0
"""This only covers the last bytes of replies, since the requests have ended before it begins."""
_INGRESS_START_SECONDS = 3.0
_INGRESS_HUNG_SECONDS = 20.0
_PROBES_SECONDS = 1.0


class _OwnWorker:
    """One of the node's own actors, in a worker process that is restarted whenever it dies."""

    def __init__(self, agent: Agent, label: str, program: Program) -> None:
        self.assignment = Assignment(ActorSpec(wire.current_actor_host().new_id(), label, program), 1)
        self.location: wire.Location | None = None
        self.last_death: actors.Cause | None = None
        self.changes = wire.ChangeNotifier()
        self._agent = agent

    async def keep_running(
        self, what: str, fds: Sequence[int] = (), on_exit: Callable[[], None] = lambda: None
    ) -> None:
        """Run until the node drains. There is no restart limit, as the node is useful even without it."""
        failures = FailureCount()
        while True:
            began = trio.current_time()
            exit = await self._agent.launch_own(self.assignment, list(fds))
            if isinstance(exit, wire.Location):
                self.location = exit
                self.changes.notify()
                exit = await self._agent.wait_exit(self.assignment.worker)
            on_exit()
            self.location, self.last_death = None, exit.cause
            self.changes.notify()
            if isinstance(exit.cause, actors.NodeLost):
                return
            logger.error("restarting %s: %s\n%s", what, exit.cause, exit.stderr)
            failures.add_death(trio.current_time() - began)
            await trio.sleep(wire.restart_backoff(failures.earlier, wire.current_actor_host().random))
            self.assignment = Assignment(self.assignment.spec, self.assignment.incarnation + 1)


class IngressKeeper(IngressKeeperService, concurrency=4, grace=_INGRESS_GRACE_SECONDS + 5):
    """Runs the ingresses. The node holds the socket of each, so connections queue there during a restart."""

    def __init__(
        self, endpoint: wire.Endpoint, agent: Agent, head: wire.Address, files: IngressFiles
    ) -> None:
        self._endpoint = endpoint
        self._agent = agent
        self._controller = ControllerService.at(endpoint, head)
        self._membership = MembershipService.at(endpoint, head)
        self._files = files
        self._loads = IngressLoads.open(files.loads)
        program = own_program("runtime.ingress._server:Ingress", grace=_INGRESS_GRACE_SECONDS)
        self._workers = [_OwnWorker(agent, "Ingress", program) for _ in files.listeners]
        self._needed = trio.Event()
        self._routes: bytes | None = None
        self._restarting = trio.CancelScope()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._for_each, self._wait_for_routes)
            nursery.start_soon(self._for_each, self._report_deaths)
            nursery.start_soon(self._run_once_needed)
            yield
        # A crashed agent has ended the ingresses itself, and is not restarted until this actor has stopped.
        await first_of(partial(self._for_each, self._stop), partial(actors.wait_dead, self._agent))

    async def place_of(self, worker: str) -> int:
        return [each.assignment.worker for each in self._workers].index(worker)

    async def keep_routes(self, routes: bytes) -> None:
        self._routes = routes

    async def kept_routes(self) -> bytes | None:
        return self._routes

    async def give_notice(self, quiet_seconds: float) -> None:
        """Have the ingresses turn unready, and wait until the node's other workers may stop."""
        if self._needed.is_set():
            # Clients may be waiting in the socket's queue for an ingress that is starting.
            with trio.move_on_after(_INGRESS_START_SECONDS):
                for worker in self._workers:
                    await worker.changes.wait_until(lambda: worker.location)  # noqa: B023
        self._restarting.cancel()
        # Each ingress has seen only some of a load balancer's probes, and so cannot tell their rhythm.
        probes: list[Probe] = []
        if len(self._workers) > 1:
            with trio.move_on_after(_PROBES_SECONDS):
                await self._for_each(partial(self._collect_probes, probes))
        await self._for_each(partial(self._ask, lambda ingress: ingress.give_notice(quiet_seconds, probes)))

    async def finish(self) -> None:
        """Have the ingresses close their ports, and wait for their last requests."""
        await self._for_each(partial(self._ask, lambda ingress: ingress.finish()))

    async def _for_each(self, function: Callable[[int], Awaitable[None]]) -> None:
        async with wire.open_nursery() as nursery:
            for place in range(len(self._workers)):
                nursery.start_soon(function, place)

    def _service_at(self, place: int) -> IngressService | None:
        location = self._workers[place].location
        address = None if location is None else location.address
        return None if address is None else IngressService.at(self._endpoint, address)

    async def _collect_probes(self, probes: list[Probe], place: int) -> None:
        if (ingress := self._service_at(place)) is not None:
            with contextlib.suppress(actors.ActorDied, actors.ActorUnreachable):
                probes.extend(await ingress.recent_probes())

    async def _ask(self, ask: Callable[[IngressService], Awaitable[bool]], place: int) -> None:
        """Ask one ingress again and again, until it answers True."""
        if (ingress := self._service_at(place)) is not None:
            with contextlib.suppress(actors.ActorDied, actors.ActorUnreachable, trio.TooSlowError):
                while True:
                    with trio.fail_after(_INGRESS_HUNG_SECONDS):
                        if await ask(ingress):
                            return
        # Nothing will answer, so clients must go to another ingress or be refused, and not wait in the queue.
        self._workers[place].location = None
        self._loads.clear(place)
        stop_listening(self._files.listeners[place])

    async def _stop(self, place: int) -> None:
        await self._agent.halt(self._workers[place].assignment.worker, actors.Stopped("supervisor"))
        await self._agent.wait_exit(self._workers[place].assignment.worker)

    async def _report_deaths(self, place: int) -> None:
        """The requests that die with an ingress are in no count, so its death has to be an event."""
        worker, node, cause = self._workers[place], str(self._endpoint.address.node), None
        while True:
            await worker.changes.wait_until(lambda: worker.last_death is not cause)
            if not isinstance(cause := worker.last_death, actors.NodeLost | actors.Stopped):
                with contextlib.suppress(
                    actors.ActorError
                ):  # A head of an earlier release has no such method.
                    id = worker.assignment.spec.id
                    await persistently(self._membership.report_ingress_death, node, id, str(cause))

    async def _run_once_needed(self) -> None:
        """Start the ingresses at the first route or connection, so that unused ones cost no process."""
        with self._restarting:
            connections = (partial(trio.lowlevel.wait_readable, each) for each in self._files.listeners)
            await first_of(self._needed.wait, *connections)
            self._needed.set()
            await self._for_each(self._keep_running)

    async def _keep_running(self, place: int) -> None:
        fds, forget = self._files.given_to(place), partial(self._loads.clear, place)
        forget()
        await self._workers[place].keep_running("the ingress", fds, forget)

    async def _wait_for_routes(self, place: int) -> None:
        """Ask the controller even if the ingress is running, as this call makes deploys wait for it."""
        worker = self._workers[place]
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
