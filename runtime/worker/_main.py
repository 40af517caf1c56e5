"""A worker process: it runs one incarnation of one actor."""

import contextlib
import gc
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import trio

import actors
from actors import Cause, wire
from runtime.base._platform import keep_freed_memory, set_process_name
from runtime.base._settings import limits_of
from runtime.base._tls import inherited_tls
from runtime.base._waiting import forward_changes, persistently
from runtime.client.code._load import load
from runtime.client.code._registrations import inherit_registrations
from runtime.client.code._unshipped import code_table_of, is_simulated
from runtime.client.session._session import ClusterSession, open_session
from runtime.model._specs import Exit
from runtime.services._agent import AgentService
from runtime.services._base import start_service
from runtime.services._observing import ObserverService
from runtime.services._worker import (
    BOOT,
    WorkerBoot,
    WorkerService,
    change_pulse,
    replica_pulse_seconds,
    stall_timeout_of,
)
from runtime.worker._setup import (
    enter_environment,
    handle_dump_signal,
    imitate_creator,
    set_up_telemetry,
    share_variables,
)
from runtime.worker.serving._asgi import with_app
from runtime.worker.serving._errors import log_handlers_errors
from runtime.worker.serving._ingress_methods import ingress_methods
from runtime.worker.serving._replica import Replica

_ALLOCATIONS_PER_COLLECTION = 10_000
"""With Python's default, the objects of a hundred requests in flight trigger several collections, which
cost an ingress or a keyed replica 8% of its time."""


def main(argument: bytes, memory: memoryview, fds: list[int]) -> int:
    """Run a worker in a process that the fork server has just forked, and return its exit code."""
    boot: WorkerBoot = BOOT.decode(argument)
    program = boot.assignment.spec.program
    set_process_name(program.code.qualname)
    variables = program.env.variables if program.env else {}
    granted = share_variables(boot.assignment.grant, boot.node.gpu_devices, os.environ | variables)
    os.environ.update(granted)
    with contextlib.suppress(OSError):
        os.chdir(program.folder or ".")
    enter_environment(variables, boot.env_folders)
    imitate_creator(boot.assignment.spec, boot.code_folder, {*variables, *granted})
    serve = partial(serve_worker, boot, memory, fds, on_actor_host=partial(handle_dump_signal, memory))
    if fds:  # Only the ingress is given sockets, and its servers need asyncio.
        from runtime.worker._guest import run_as_guest

        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        keep_freed_memory()  # Otherwise page faults take a third of the time of a 1 MB request.
        run_as_guest(serve)
    else:
        trio.run(serve)
    return 0


async def serve_worker(
    boot: WorkerBoot,
    memory: memoryview,
    fds: list[int],
    network: wire.Network | None = None,
    on_actor_host: Callable[[wire.ActorHost], None] = lambda actor_host: None,
) -> None:
    node, assignment, spec = boot.node, boot.assignment, boot.assignment.spec
    actor_host = wire.ActorHost(node=node.agent.node, limits=limits_of(node.settings))
    with wire.use_actor_host(actor_host):
        on_actor_host(actor_host)
        async with (
            wire.open_endpoint(
                node.token,
                host=node.host,
                network=network,
                id=assignment.worker,
                witness=node.agent,
                started_calls=memory,
                tls=inherited_tls(node.head.url),
            ) as endpoint,
            open_session(endpoint, node.head, node.settings, node.http_url, spec.console) as session,
        ):
            endpoint.leaders.adopt(boot.heads)
            session.grpc_address = node.grpc_address
            session.shipper.inherited = spec.program.env
            agent = AgentService.at(endpoint, node.agent)
            exit = await _Incarnation(boot, session, agent, memory).run(fds)
            if spec.replica is not None and isinstance(exit.cause, actors.Stopped):
                endpoint.exit_cause = exit.cause  # Routers would otherwise log a death.
            last = wire.read_metrics(actor_host, (wire.metered_name(spec.label, spec.id), spec.id))
            if last.totals:
                observer = ObserverService.at(endpoint, node.agent)
                with contextlib.suppress(actors.ActorError):
                    await actors.tell(observer.take_last, assignment.worker, last)
            await persistently(agent.report_ended, assignment.worker, exit)


class _Incarnation:
    def __init__(
        self, boot: WorkerBoot, session: ClusterSession, agent: AgentService, memory: memoryview
    ) -> None:
        self._boot = boot
        self._spec = boot.assignment.spec
        self._session = session
        self._endpoint = session.endpoint
        self._agent = agent
        self._memory = memory
        self._ready = trio.Event()
        self._replica_pulse_seconds = replica_pulse_seconds(self._spec, boot.node.settings)
        self._quick_pulse_seconds = min(
            boot.node.settings.heartbeat_interval / 2, self._replica_pulse_seconds
        )

    async def run(self, fds: list[int]) -> Exit:
        change_pulse(self._memory)
        try:
            actor, construct = await self._prepare(fds)
        except (Exception, SystemExit) as error:
            return Exit(actors.Crashed.from_error(error), wire.encode_error(error, self._endpoint))
        if not is_simulated(self._endpoint):  # Such a worker shares the test's process.
            set_up_telemetry(self._spec, self._endpoint.actor_host.node, self._boot.node.settings)
        # A pool's owner is its caller, and would be shown each error twice.
        if self._spec.replica is not None and not self._spec.replica.in_pool:
            log_handlers_errors(self._endpoint.actor_host, self._spec.id)
        self._endpoint.actor_host.on_stall = actor.kill
        async with actors.open_supervisor() as supervisor, actors.open_background() as nursery:
            await start_service(supervisor, self._endpoint, Worker, actor, self._memory)
            if self._spec.replica is not None:
                stall_timeout = stall_timeout_of(self._spec, self._boot.node.settings)
                await start_service(supervisor, self._endpoint, Replica, actor, self._endpoint, stall_timeout)
            nursery.start_soon(self._report_start, actor)
            nursery.start_soon(self._report_stopping_children, actor.actor_host)
            nursery.start_soon(self._keep_pulse, actor)
            cause = await actor.run(construct, self._ready.set, self._boot.assignment.chain)
        if self._ready.is_set():
            # Report the start again, in case the actor ended before the first report was sent.
            await self._report_start(actor)
            return Exit(cause, was_cut=actor.was_cut)
        return Exit(cause, None if actor.error is None else wire.encode_error(actor.error, self._endpoint))

    async def _prepare(self, fds: list[int]) -> tuple[wire.RunningActor, Callable[[], actors.Actor]]:
        spec, folder = self._spec, self._boot.code_folder
        if spec.program.registered is not None:
            inherit_registrations(spec.program.registered)
        table, code = code_table_of(self._endpoint), spec.program.code
        cls = (table and table.find(code.module, code.qualname)) or load(
            code,
            Path(folder) if folder else None,
            self._boot.env_folders.importable,
            spec.program.snapshot,
        )
        interface = wire.interface_of(cls)
        codec, arguments = interface.constructor, spec.program.arguments
        args, kwargs = (
            await wire.decode_fetching(codec.decode_arguments, arguments, self._endpoint)
            if arguments
            else ((), {})
        )
        role = spec.replica
        actor = wire.RunningActor(
            self._endpoint.actor_host,
            interface,
            id=spec.id,
            label=spec.label,
            ref=wire.make_ref(cls, self._session.route(spec.id, spec.label)),
            ancestors=spec.ancestors,
            concurrency=role.concurrency if role else None,
            max_ongoing=role.max_ongoing if role else None,
            elastic=role is not None and role.elastic,
            extra_methods=ingress_methods(interface) if role else None,
            grace=spec.program.grace,
            incarnation=self._boot.assignment.incarnation,
        )
        actor.teardown_grace = spec.teardown_grace
        construct = partial(cls, *fds, *args, **kwargs)
        if role is not None and interface.options.keyed:
            from runtime.worker.keyed._host import KeyedHost  # Other workers need none of this.

            if not is_simulated(self._endpoint):
                gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
            host = KeyedHost(self._session, role.deployment, actor, construct, ingress_methods(interface))
            return actor, lambda: host
        return actor, partial(with_app, construct) if role else construct

    async def _report_start(self, actor: wire.RunningActor) -> None:
        await self._ready.wait()
        assignment = self._boot.assignment
        location = actor.location(assignment.incarnation)
        location = replace(location, address=self._endpoint.address, lost_nodes=assignment.lost_nodes)
        if not actor.mailbox.refusing:
            self._session.route(actor.id, actor.label).move_to(location)
        await persistently(self._agent.report_started, assignment.worker, location)

    async def _report_stopping_children(self, host: wire.ActorHost) -> None:
        async def report(deadline: float) -> None:
            worker, seconds = self._boot.assignment.worker, deadline - trio.current_time()
            await persistently(self._agent.report_stopping_children, worker, seconds)

        await forward_changes(host.children_stopping, lambda: host.children_stop_by, report)

    async def _keep_pulse(self, actor: wire.RunningActor) -> None:
        """The node agent cannot ask for a pulse while the actor starts or ends, so keep one up then."""
        mailbox, changes = actor.mailbox, wire.ChangeNotifier()
        mailbox.on_refusal = changes.notify
        while not mailbox.refusing:
            change_pulse(self._memory, mailbox.load > 0)
            if not self._ready.is_set():
                pause = wire.next_tick(self._quick_pulse_seconds)
            elif self._spec.replica is not None:
                pause = wire.next_tick(self._replica_pulse_seconds)
            else:
                pause = trio.CancelScope()
            with pause:
                await changes.wait_until(lambda: mailbox.refusing)
        change_pulse(self._memory, True)
        await wire.tick(self._quick_pulse_seconds)  # Most actors have ended by then.
        await self._report_ending(actor)

    async def _report_ending(self, actor: wire.RunningActor) -> None:
        """The actor is ending, perhaps by itself. Tell the agent, which kills it if it hangs."""
        told: Cause | None = None
        async with actors.open_background() as nursery:
            while True:
                change_pulse(self._memory, True)
                if told is None or (
                    isinstance(told, actors.Stopped) and isinstance(actor.cause, actors.Stalled)
                ):
                    told = actor.cause or actors.Crashed("TimeoutError", "it crashed, and its clean-up hung")
                    halt = partial(self._agent.halt, self._boot.assignment.worker, told)
                    nursery.start_soon(partial(persistently, halt))
                await wire.tick(self._quick_pulse_seconds)


class Probe(actors.Actor):
    """Does nothing. A node starts it to see whether it can start workers at all."""


class Worker(WorkerService, grace=0):
    """Passes the node agent's halts on to the actor in this process."""

    def __init__(self, actor: wire.RunningActor, memory: memoryview) -> None:
        self._actor = actor
        self._memory = memory

    async def halt(self, cause: Cause) -> None:
        self._actor.halt(cause)

    async def pulse(self) -> None:
        change_pulse(self._memory, self._actor.mailbox.load > 0)
