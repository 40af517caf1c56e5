"""An endpoint: a process's listener and its links."""

import contextvars
import itertools
import logging
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar, cast

import trio

from actors._base.addresses import Address, Location, Service
from actors._base.bounded_dict import BoundedDict
from actors._base.causes import Cause, NodeLost, ProcessExited
from actors._base.errors import ActorUnreachable, EncodingError, WrongRelease
from actors._base.forks import close_in_children, forks
from actors._base.limits import Limits
from actors._base.nurseries import open_nursery, open_shielded_nursery
from actors._base.quick_dataclass import dataclass
from actors._calls.actor import Actor
from actors._calls.calling import CallTarget
from actors._calls.descriptions import Description
from actors._calls.outgoing import CallChannel, Outgoing
from actors._calls.refs import make_ref, target_of
from actors._calls.scope import CallScope, current_actor
from actors._local.host import ActorHost, Loopback, current_actor_host
from actors._local.running_actor import RunningActor
from actors._local.supervisor import open_supervisor
from actors._remote.leaders import Leaders
from actors._remote.link import GAVE_UP, Link
from actors._remote.reconnector import Reachability, Reconnector
from actors._remote.registry import REGISTRY_SERVICE, Registry
from actors._remote.targets import ENDPOINT_CLOSED, RemoteRoute, ServiceTarget
from actors._remote.tickets import Opener
from actors._transport.frames import HostLoop
from actors._transport.framing import ConnectionBroken
from actors._transport.handshake import Hello, ServerHandshake, Welcome, client_handshake
from actors._transport.kept_replies import ReplyKeeper
from actors._transport.network import Network, TcpNetwork
from actors._transport.pending_handshakes import PendingHandshakes
from actors._transport.started_calls import DeathNotice, StartedCalls, StartedCallsSnapshot
from actors._transport.tls import Tls
from actors._transport.websocket import open_websocket
from actors._values.references import RefBase

logger = logging.getLogger("actors")

_SECONDS_BETWEEN_REFUSALS_LOGGED = 600

A = TypeVar("A", bound=Actor)

open_endpoints: list["Endpoint"] = []
"""Those of this process, and in a forked child also those that were open in its parent."""


@dataclass(eq=False, repr=False)
class Endpoint:
    """Makes refs work between this process and others. Get one from `open_endpoint`."""

    _nursery: trio.Nursery
    network: Network
    address: Address
    token: str
    limits: Limits
    started_calls: StartedCalls
    reply_keeper: ReplyKeeper | None
    tls: Tls | None
    reopen: Opener
    """How a child process opens an endpoint of its own, to use the refs of this one."""

    def __post_init__(self) -> None:
        self.actor_host: ActorHost = current_actor_host()
        self.service_timeout = self.limits.restart_timeout
        """How long a call waits for a service that is down."""
        self.host_loop: HostLoop | None = None
        """Set this if Trio is a guest on an asyncio loop. New connections are then read from that loop."""
        self.has_imported: Callable[[type], bool] | None = None
        """The test network sets this, to refuse the classes that a worker would not have imported."""
        self.closed = False
        self.exit_cause: Cause = ProcessExited()
        """What peers are told when the endpoint closes."""
        self.fork_depth = forks.depth
        self.fetch_shared: Callable[[list[bytes]], Awaitable[None]] | None = None
        """A cluster's session sets this. See `FetchingContext`."""
        self.target_kinds: dict[str, Callable[[Description], CallTarget]] = {
            "actor": self._restore_route,
            "service": self._restore_service,
        }
        self._context = contextvars.copy_context()
        self._context.run(current_actor.set, None)
        self._loopback = Loopback(self)
        self._reconnectors: dict[str | None, Reconnector] = {}
        self._sessions = itertools.count(1)
        self._departed: BoundedDict[str | None, DeathNotice] = BoundedDict(4096)
        self._lost_nodes: BoundedDict[str | None, DeathNotice] = BoundedDict(4096)
        self.leaders = Leaders(self)
        self._published: dict[str, str] = {}
        self._routes = weakref.WeakValueDictionary[str, RemoteRoute]()
        self._services = weakref.WeakValueDictionary[Service, ServiceTarget]()
        self._handshakes = PendingHandshakes()
        self._refusals_logged: BoundedDict[str, float] = BoundedDict(1024)

    site = property(lambda self: self.actor_host)  # For stored notebook code, as in `ActorHost`.

    @property
    def is_inherited(self) -> bool:
        return self.fork_depth != forks.depth

    @property
    def registry(self) -> Service:
        return Service(self.address, REGISTRY_SERVICE)

    def publish(self, name: str, ref: Actor) -> None:
        """Let other processes reach an actor of this one as `Service(address, name)`."""
        self._published[name] = target_of(ref).id

    def withdraw(self, name: str) -> None:
        """Undo `publish`. Callers wait for the service as they do before it is first published."""
        del self._published[name]

    def service(self, cls: type[A], service: Service) -> A:
        """A ref to whatever is published as `service`."""
        return make_ref(cls, self._service_target(service))

    def route(self, id: str, label: str, home: Service) -> RemoteRoute:
        """The route to the actor `id`, whose `ActorRegistry` is published as `home`."""
        route = self._routes.get(id)
        if route is None:
            route = self._routes[id] = RemoteRoute(self, id, label, home)
        return route

    def open_channel(self, id: str, label: str, location: Location) -> CallChannel:
        self.block_nodes(location.lost_nodes)
        peer = location.address or self.address
        notice = self._lost_nodes.get(peer.node)
        outgoing = self.outgoing_to(peer) if notice is None else self._closed_outgoing(peer, notice)
        return CallChannel(outgoing, id, label, location.window, location.at_once)

    def block_nodes(self, nodes: tuple[str, ...]) -> None:
        """Fail the calls pending on these dead nodes, and never call them again, even if they answer."""
        for node in nodes:
            if self._lost_nodes.get(node) is None:
                self._lost_nodes.put(node, notice := DeathNotice(NodeLost(node)))
                for reconnector in list(self._reconnectors.values()):
                    if reconnector.link.peer.node == node:
                        reconnector.link.close(notice)

    def outgoing_to(self, peer: Address) -> Outgoing:
        if peer.id == self.address.id:
            return self._loopback.outgoing
        if peer.id not in self._reconnectors:
            close_reason = ENDPOINT_CLOSED if self.closed else self._departed.get(peer.id)
            if close_reason is not None:
                return self._closed_outgoing(peer, close_reason)
            self._add_link(peer)
        reconnector = self._reconnectors[peer.id]
        reconnector.use()
        return reconnector.link.outgoing

    def reach(self, peer: Address) -> Reachability:
        """Return the state of the connection to `peer`. This opens a link if there is none."""
        self.outgoing_to(peer)
        return self._reconnectors[peer.id].reach if peer.id in self._reconnectors else "refused"

    async def wait_silent(self, peer: Address) -> None:
        """Wait until `peer`, or its node, hangs up or misses a heartbeat. This opens a link if need be."""
        self.outgoing_to(peer)
        if (reconnector := self._reconnectors.get(peer.id)) is not None:
            await reconnector.wait_silent()
        elif peer.id == self.address.id:
            await trio.sleep_forever()

    def reconnector_of(self, peer: Address) -> Reconnector | None:
        return self._reconnectors.get(peer.id)

    def links(self) -> list[Link]:
        return [reconnector.link for reconnector in self._reconnectors.values()]

    async def identify(self, url: str) -> Address:
        """Find the process that answers at `url`, or that leads its group. `url` may be a list with commas.

        Raises ActorUnreachable or Unauthorized.
        """
        return await self.leaders.find(url)

    async def greet(self, url: str) -> Welcome:
        """Ask who is at `url`. ActorUnreachable has a `__cause__` only if the connection was accepted."""
        deadline = trio.current_time() + self.limits.handshake_timeout
        try:
            with trio.fail_at(deadline):
                stream = await self.network.connect(url)
            async with open_websocket(stream, url, deadline, self.tls) as websocket:
                welcome = await client_handshake(websocket, self.token, url, Hello(self.address))
        except ConnectionBroken as error:
            raise ActorUnreachable(url, False, str(error)) from error
        except (OSError, trio.TooSlowError) as error:
            reason = "nothing is listening" if isinstance(error, ConnectionRefusedError) else str(error)
            raise ActorUnreachable(url, False, reason or "connecting timed out") from None
        return welcome

    async def flush(self) -> None:
        """Wait a bounded time for the tells sent so far to arrive."""
        async with open_nursery() as nursery:
            for route in self._routes.values():
                if (channel := route.ready()) is not None and channel.busy:
                    nursery.start_soon(route.flush)

    def count_unanswered(self, actor_id: str) -> int:
        return sum(each.link.outgoing.count_unanswered(actor_id) for each in self._reconnectors.values())

    def find_running_actor(self, actor_id: str) -> RunningActor | None:
        return self.actor_host.running_actors.get(self._published.get(actor_id, actor_id))

    def via_for(self, target: CallTarget, scope: CallScope) -> str | None:
        """Return `Description.via` for a ref to `target` that is sent through `scope`, if it may be."""
        if scope is self.actor_host:
            return self.address.id
        if cast(Endpoint, scope).token != self.token:
            raise EncodingError(f"the ref to {target.label} belongs to another cluster")
        return None

    def restore(self, description: list[Any]) -> RefBase:
        return self.actor_host.restore(description, self)

    def forget(self, link: Link, close_reason: DeathNotice | str) -> None:
        del self._reconnectors[link.peer.id]
        if isinstance(close_reason, DeathNotice):
            self._departed.put(link.peer.id, DeathNotice(close_reason.cause))

    def _restore_route(self, description: Description) -> RemoteRoute:
        assert description.home is not None
        route = self.route(description.id, description.label, description.home)
        if description.hint is not None:
            route.take_hint(description.hint)
        return route

    def _restore_service(self, description: Description) -> ServiceTarget:
        assert description.home is not None
        return self._service_target(description.home)

    def _service_target(self, service: Service) -> ServiceTarget:
        target = self._services.get(service)
        if target is None:
            target = self._services[service] = ServiceTarget(self, service)
        return target

    def _closed_outgoing(self, peer: Address, close_reason: DeathNotice | str) -> Outgoing:
        outgoing = Link(self, peer, 0).outgoing
        outgoing.close(close_reason)
        return outgoing

    def _add_link(self, peer: Address) -> Link:
        reconnector = self._reconnectors[peer.id] = Reconnector(self, Link(self, peer, next(self._sessions)))
        self.start_task(reconnector.run)
        return reconnector.link

    def start_task(self, function: Callable[..., Any], *args: object) -> None:
        self._context.run(self._nursery.start_soon, function, *args)

    async def _serve(self, listener: trio.abc.Listener[trio.abc.Stream]) -> None:
        try:
            async with open_supervisor() as supervisor:
                self.publish(REGISTRY_SERVICE, await supervisor.spawn(Registry, self, name=REGISTRY_SERVICE))
                while True:
                    await self._handshakes.make_room()
                    try:
                        self.start_task(self._answer, await listener.accept(), self._handshakes.enter())
                    except OSError as error:
                        logger.error("cannot accept a connection: %s", error)
                        await trio.sleep(0.1)
        finally:
            self.closed = True

    async def _answer(self, stream: trio.abc.Stream, scope: trio.CancelScope) -> None:
        deadline = trio.current_time() + self.limits.handshake_timeout
        if isinstance(stream, trio.SocketStream):
            close_in_children(stream.socket)
        try:
            with scope:
                async with open_websocket(stream, None, deadline, self.tls) as websocket:
                    handshake = ServerHandshake(websocket, self.token)
                    link = self._link_for(await handshake.receive())
                    self._handshakes.leave(scope)
                    session = link.session if link else None
                    await handshake.answer(Welcome(self.address, session, self.leaders.view()))
                    if link is not None:
                        await link.carry(websocket, we_dialled=False)
        except WrongRelease as error:
            # A node of the first release dials again ten times a second.
            now, last = trio.current_time(), self._refusals_logged.get(str(error))
            if last is None or now - last >= _SECONDS_BETWEEN_REFUSALS_LOGGED:
                self._refusals_logged.put(str(error), now)
                logger.warning("refused a connection: %s", error)
        except Exception as error:
            # Any error that a peer's bytes cause must end only that connection.
            level = logging.DEBUG if isinstance(error, ConnectionBroken) else logging.WARNING
            logger.log(level, "dropped a connection: %r", error)
        finally:
            self._handshakes.leave(scope)

    def _link_for(self, hello: Hello) -> Link | None:
        if hello.recipient != self.address.id or self.closed:
            return None
        link = self._reconnectors[hello.sender.id].link if hello.sender.id in self._reconnectors else None
        if link is not None and link.peer_session not in (None, hello.session):
            if hello.session < (link.peer_session or 0):
                return None
            link.close(GAVE_UP)
            link = None
        if hello.resumes is not None and (link is None or link.session != hello.resumes):
            return None
        if link is None:
            self._departed.discard(hello.sender.id)
            link = self._add_link(hello.sender)
            link.we_dialled = False
        link.pair_with(hello.session)
        return link

    def stop_serving(self) -> None:
        """Answer nothing more. The callers hear of this process's end when the endpoint's block ends."""
        self.closed = True
        for link in self.links():
            link.incoming.close()

    async def _say_goodbye(self) -> None:
        self.stop_serving()
        links = self.links()
        notice = DeathNotice(self.exit_cause, StartedCallsSnapshot.read(self.started_calls.memory))
        # A link keeps flushing for as long as its peer reads, so a slow peer needs this overall bound.
        with trio.move_on_after(self.limits.restart_timeout, shield=True):
            async with open_nursery() as nursery:
                for link in links:
                    nursery.start_soon(link.say_goodbye, notice)


@asynccontextmanager
async def open_endpoint(
    token: str,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    network: Network | None = None,
    id: str | None = None,
    witness: Address | None = None,
    limits: Limits | None = None,
    started_calls: memoryview | None = None,
    tls: Tls | None = None,
) -> AsyncIterator[Endpoint]:
    """Listen for other processes that hold `token`. Links keep working while the block is cancelled.

    `witness` is the process that reports this one's death, and `started_calls` is the `WITNESSED_BYTES` of
    memory that are shared with it. With `tls`, the endpoint neither accepts nor makes a connection in plain
    text.
    """
    if not token:
        raise ValueError("the token must not be empty")
    network = network or TcpNetwork()
    actor_host = current_actor_host()
    limits = limits or actor_host.limits
    listener, url = await network.listen(host, port)
    id = id or actor_host.new_id()
    try:
        async with open_shielded_nursery() as nursery:
            address = Address(url if tls is None else tls.secure_url(url), id, actor_host.node, witness)
            reopen = partial(open_endpoint, host=host, limits=limits, tls=tls)
            table = StartedCalls(started_calls)
            keeper = None if started_calls is None else ReplyKeeper(started_calls)
            endpoint = Endpoint(nursery, network, address, token, limits, table, keeper, tls, reopen)
            actor_host.endpoints[id] = endpoint
            endpoint.start_task(endpoint._serve, listener)
            open_endpoints.append(endpoint)
            try:
                yield endpoint
            finally:
                open_endpoints.remove(endpoint)
                await endpoint._say_goodbye()
    finally:
        actor_host.endpoints.pop(id, None)
        await trio.aclose_forcefully(listener)
