"""One process's connection to a cluster, whether it is a client or a worker."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import partial
from typing import Any, TypeVarTuple

import trio

import actors
from actors import wire
from actors.basics import dataclass
from runtime.base._errors import NoAnswer, NoCluster, NoLeadingHead
from runtime.base._settings import Settings, limits_of
from runtime.base._waiting import forward_changes, persistently
from runtime.client.code._capture import capture
from runtime.client.code._creator import describe_creator
from runtime.client.code._digests import digest_parts
from runtime.client.code._registrations import current_registrations
from runtime.client.code._script import is_interactive
from runtime.client.code._snapshots import take_snapshot, with_classes
from runtime.client.code._unshipped import code_table_of, is_simulated
from runtime.client.envs._shipping import Shipper
from runtime.client.serving._handles import Routers
from runtime.client.session._lender import Lender
from runtime.client.sharing._sharer import Sharer
from runtime.model._bundle import Bundle
from runtime.model._env import Env
from runtime.model._jobs import attempt_of
from runtime.model._needs import Needs
from runtime.model._specs import MAX_PROGRAM_BYTES, ActorSpec, Exit, Program
from runtime.services._cluster_info import ClusterInfoService
from runtime.services._directory import DirectoryService, Listing
from runtime.services._jobs import JobsService
from runtime.services._scheduling import AutoscalerService, SchedulerService
from runtime.services._serving import ControllerService
from runtime.services._store import StoreService

Args = TypeVarTuple("Args")

_SPEC_OVERHEAD_BYTES = 16 * 1024

_CLEANUP_SECONDS = 3.0
"""How long cancelled code waits for the head to confirm a clean-up."""


@dataclass(eq=False, repr=False)
class ClusterSession:
    """Holds this process's refs to the head's services, its routers and its background tasks."""

    endpoint: wire.Endpoint
    head: wire.Address
    settings: Settings
    http_url: str | None
    console: wire.Address | None
    _nursery: trio.Nursery
    grpc_address: str | None = None

    def __post_init__(self) -> None:
        endpoint, head = self.endpoint, self.head
        self.cluster_info = ClusterInfoService.at(endpoint, head)
        self.directory = DirectoryService.at(endpoint, head)
        self.controller = ControllerService.at(endpoint, head)
        self.routers = Routers(endpoint, wire.Service(head, ControllerService.published_as))
        self.scheduler = SchedulerService.at(endpoint, head)
        self.autoscaler = AutoscalerService.at(endpoint, head)
        self.jobs = JobsService.at(endpoint, head)
        self.lender = Lender(self.scheduler)
        self.tasks: object = None
        """The `Tasks` of this process. It is made on first use, because most workers run no tasks."""
        self.owns_actors = False
        self._context = copy_context()
        self.shipper = Shipper(StoreService.at(endpoint, head), is_simulated(endpoint))
        node = None if self.owner_client else endpoint.address.witness
        self.sharer = Sharer(endpoint, self.settings, node, self.start_in_background)

    def in_this_process(self) -> "ClusterSession":
        """Return this session, or in a forked child, the child's own session with the same cluster."""
        return _child_sessions[wire.reconnect_endpoint(self.endpoint)] if self.endpoint.is_inherited else self

    @property
    def all_heads(self) -> str:
        """The address for a process that starts now, which has the standby heads too."""
        return self.endpoint.leaders.all_urls(self.head.url)

    @property
    def owner(self) -> str:
        return str(self.endpoint.address.id)

    @property
    def owner_client(self) -> wire.Address | None:
        return self.endpoint.address if self.endpoint.address.witness == self.head else None

    def route(self, id: str, label: str) -> wire.RemoteRoute:
        return self.endpoint.route(id, label, wire.Service(self.head, DirectoryService.published_as))

    async def ship(
        self,
        cls: type[actors.Actor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        env: Env | None = None,
        is_replica: bool = False,
        uploads: bool = True,
    ) -> Program:
        """Check and encode the constructor's arguments, and upload the code and the environment's files."""
        interface = wire.interface_of(cls)
        if not (is_replica and interface.options.keyed):
            interface.check_unkeyed()
        if is_replica:  # Copying a gigabyte, only to refuse it, would take many seconds.
            at_least = interface.constructor.size_of_buffers(args, kwargs, self.endpoint)
            self.check_program_size(at_least, cls.__name__)
        arguments = interface.constructor.encode_arguments(args, kwargs, self.endpoint)
        self.check_program_size(len(arguments), cls.__name__)
        grace, stall_timeout = float(interface.options.grace), interface.options.stall_timeout
        if (table := code_table_of(self.endpoint)) is not None:
            program = Program(wire.qualified_name(cls), table.path_of(cls), arguments, grace)
            program = replace(program, creator=describe_creator(program.code, None))
            digests = digest_parts(program, None, interface.constructor.signature) if is_replica else None
            packed = await self.shipper.pack(env)
            return replace(program, stall_timeout=stall_timeout, digests=digests, env=packed.spec)
        classes = {type(value) for value in (*args, *kwargs.values())}
        snapshot, modules = take_snapshot(cls, by_value=False)
        if not is_interactive():  # A notebook's classes are in the bundle.
            snapshot, more = with_classes(snapshot, {cls, *classes})
            modules |= more
        if snapshot is not None:
            size = len(arguments) + sum(map(len, snapshot.globals.values()))
            self.check_program_size(size, f"the globals that {cls.__name__} uses")
        if registered := current_registrations():
            modules |= set(registered.modules)
        path, bundle = capture(cls, classes, modules)
        program = Program(wire.qualified_name(cls), path, arguments, grace, snapshot=snapshot)
        program = replace(program, stall_timeout=stall_timeout, registered=registered)
        program = replace(program, creator=describe_creator(path, bundle, cls if is_replica else None))
        if is_replica:
            program = replace(program, digests=digest_parts(program, bundle, interface.constructor.signature))
        return await self.ship_program(program, bundle, env, uploads)

    def check_program_size(self, size: int, label: str) -> None:
        """A program travels in one message, and the head stores it whole."""
        most = self.settings.max_message_size
        if size > (limit := min(most, MAX_PROGRAM_BYTES) - _SPEC_OVERHEAD_BYTES):
            remedy = "load large data in the constructor, from a file or a URL"
            raise actors.EncodingError(
                f"a message for {label} is {size:,} bytes, and the limit is {limit:,}; {remedy}"
                + (", or raise max_message_size" if most < MAX_PROGRAM_BYTES else "")
            )

    async def ship_program(
        self, program: Program, code: Bundle | None, env: Env | None, uploads: bool = True
    ) -> Program:
        """Upload the code and the environment's files, and return `program` with that environment."""
        packed = await self.shipper.pack(env)
        if uploads:
            await self.shipper.upload([code, *packed.bundles])
        return replace(program, folder=current_folder(), env=packed.spec)

    def start_in_background(self, function: Callable[[], Awaitable[None]]) -> None:
        """Run `function` in the session's nursery and context, so that it outlives the caller."""
        if not self.endpoint.closed:
            self._context.run(self._nursery.start_soon, function)

    def new_spec(self, cls: type, name: str | None, program: Program, needs: Needs) -> ActorSpec:
        """Describe a new actor that this process owns. `name` is used only in the actor's label."""
        id = self.endpoint.actor_host.new_id()
        spec = ActorSpec(id, wire.actor_label(cls, name, id), program, needs, console=self.console)
        bases = tuple(wire.qualified_name(each) for each in cls.__mro__[1:] if issubclass(each, actors.Actor))
        spec, ancestors = replace(spec, bases=bases), wire.current_lineage()
        return replace(spec, owner=self.owner, owner_client=self.owner_client, ancestors=ancestors)

    async def create(self, spec: ActorSpec, *, get_existing: bool = False) -> Listing:
        """Start an actor. If this fails or is cancelled, remove the actor, unless others may share it."""
        self.lender.refuse_own_slot(spec.slot)
        self.owns_actors |= spec.owner is not None
        chain = tuple((actor, turn, label) for actor, turn, label in wire.current_chain())
        try:
            with wire.unwrap_actor_errors(), self.lender.waiting():
                outcome = await self.directory.create(spec, chain, get_existing)
        except (actors.SpawnFailed, actors.NameTaken):
            raise
        except BaseException:
            undo = self.directory.withdraw if get_existing else self.directory.retire
            await self.finish_even_if_cancelled(undo, spec.id)
            raise
        if isinstance(outcome, Exit):
            raise outcome.as_spawn_error(spec.label, self.endpoint)
        return outcome

    async def head_answers(self) -> bool:
        with suppress(actors.ActorDied, actors.ActorUnreachable), trio.move_on_after(_CLEANUP_SECONDS):
            await self.cluster_info.introduce(None)
            return True
        return False

    async def stop_owned_actors(self) -> None:
        """Stop this client's actors. If the head is down, it stops them when the client lease expires."""
        await self.endpoint.flush()
        if self.owns_actors:
            if await self.head_answers():
                with suppress(actors.ActorDied, actors.ActorUnreachable):
                    await self.directory.release(self.owner, True)
            self.owns_actors = False

    async def finish_even_if_cancelled(
        self, cleanup: Callable[[*Args], Awaitable[object]], *args: *Args
    ) -> None:
        """Call the head even if the caller is cancelled. A slow call goes on in the background."""
        done = trio.Event()

        async def run() -> None:
            await persistently(cleanup, *args)
            done.set()

        if not self.endpoint.closed:
            self._nursery.start_soon(run)
            with trio.move_on_after(_CLEANUP_SECONDS, shield=True):
                await done.wait()


@asynccontextmanager
async def open_session(
    endpoint: wire.Endpoint,
    head: wire.Address,
    settings: Settings,
    http_url: str | None,
    console: wire.Address | None,
) -> AsyncIterator[ClusterSession]:
    endpoint.service_timeout = settings.head_timeout
    async with wire.open_shielded_nursery() as nursery:
        session = ClusterSession(endpoint, head, settings, http_url, console, nursery)
        if (outer := worker_session()) is not None and outer.endpoint.token == endpoint.token:
            session.shipper.inherited = outer.shipper.inherited
        if session.owner_client is not None and (attempt := attempt_of(session.owner)):
            session.shipper.inherited = await session.jobs.env_of(attempt)
        reopen = partial(_open_in_child, endpoint.reopen, head, settings, http_url, console)

        async def tell_children(heads: wire.GroupView) -> None:
            endpoint.reopen = partial(reopen, heads)

        # This is pickled with every ref, so it is plain data that a takeover does not change.
        def known_heads() -> wire.GroupView:
            return wire.GroupView(endpoint.leaders.group_id, tuple(sorted(endpoint.leaders.members)))

        await tell_children(known_heads())
        nursery.start_soon(forward_changes, endpoint.leaders.changes, known_heads, tell_children)
        nursery.start_soon(session.routers.run)
        nursery.start_soon(session.routers.reporter.run)
        nursery.start_soon(session.lender.run)
        token = _current.set(session)
        try:
            yield session
        finally:
            _current.reset(token)
            await session.routers.reporter.send_last_report()


_child_sessions: dict[wire.Endpoint, ClusterSession] = {}


@asynccontextmanager
async def _open_in_child(
    reopen: Callable[..., Any],
    head: wire.Address,
    settings: Settings,
    http_url: str | None,
    console: wire.Address | None,
    heads: wire.GroupView,
    token: str,
) -> AsyncIterator[wire.Endpoint]:
    """Connect a child process as a client. It asks the head nothing, so it works while the head is down."""
    async with (
        reopen(token, witness=head, limits=limits_of(settings)) as endpoint,
        open_session(endpoint, head, settings, http_url, console) as session,
    ):
        endpoint.leaders.adopt(heads)
        _child_sessions[endpoint] = session
        yield endpoint
        await session.stop_owned_actors()


def current_folder() -> str | None:
    """Return the working directory, or None if it has been deleted."""
    with suppress(OSError):
        return os.getcwd()
    return None


async def reach_head(endpoint: wire.Endpoint, head: wire.Address) -> None:
    """Raise at once, without the usual retries, if there is no head or it has another token."""
    try:
        await endpoint.identify(head.url)
    except wire.NoLeader as error:
        raise NoLeadingHead(head.url, False, error.reason) from None
    except actors.ActorUnreachable as error:
        raise (NoAnswer if error.__cause__ else NoCluster)(head.url, False, error.reason) from None


_current: ContextVar[ClusterSession | None] = ContextVar("current_session", default=None)


def current_session() -> ClusterSession:
    session = _current.get()
    if session is None:
        raise RuntimeError(
            "there is no current cluster outside a worker or a connection; use runtime.connect()"
        )
    return session.in_this_process()


def simulated_session() -> ClusterSession | None:
    """Return the current session if it is with a simulated cluster."""
    session = _current.get()
    return session if session is not None and is_simulated(session.endpoint) else None


def worker_session() -> ClusterSession | None:
    """Return the current session if this process is a worker, and None if it is a client."""
    session = _current.get()
    return session if session is not None and session.owner_client is None else None
