"""A node's supervision tree, and the loop in which the node joins the cluster."""

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import trio

import actors
from actors import wire
from actors.basics import dataclass
from runtime.base._hardware import gpu_devices
from runtime.base._home import Home, KnownHeads
from runtime.base._settings import ConfigError, Settings, limits_of
from runtime.base._tls import inherited_tls
from runtime.base._waiting import first_of, forward_changes, persistently
from runtime.base.logs._format import log_as_json
from runtime.client.session._session import reach_head
from runtime.client.sharing._holder import Holder, Sharing
from runtime.model._daemons import NodeSpec
from runtime.model._specs import NodeInfo
from runtime.node._agent import Agent, AgentMemory
from runtime.node._head_client import HeadClient
from runtime.node._ingress_ports import open_ingress_files
from runtime.node._memory import MemoryGuard
from runtime.node._own_workers import EnvAgentKeeper, IngressKeeper
from runtime.node.envs._client import EnvClient
from runtime.node.fork._client import Launcher
from runtime.services._base import start_service
from runtime.services._cluster_info import ClusterInfoService
from runtime.services._worker import NodeConfig

logger = logging.getLogger("runtime")

_QUIET_SECONDS = 1.0
"""A stopping node serves as before until it has had no request for this long."""
_PRIVATE_QUIET_SECONDS = 0.1


@dataclass(frozen=True)
class Machine:
    """What a node needs from its operating system. A simulation passes fakes."""

    launcher: Launcher
    http_url: str
    grpc_address: str | None = None
    ingress_fds: tuple[int, ...] = ()
    """The HTTP and gRPC sockets. Without them the node runs no ingress."""
    network: wire.Network | None = None
    has_memory_gauge: bool = False
    gpus: tuple[str, ...] | None = None
    """The devices that the node has claimed. By default it numbers them from zero."""
    after_join: Callable[[wire.Endpoint, Settings], Awaitable[None]] | None = None
    can_share_port: bool = False
    """Whether the HTTP socket is a real one, whose port several ingresses could share."""


async def run_node(
    spec: NodeSpec, machine: Machine, stop_requested: trio.Event, on_joined: Callable[[], None]
) -> None:
    """Run a node until it is asked to stop. If the head declares it dead, it joins again under a new id."""
    head = wire.Address(spec.head_url)
    # Nobody watches a restart, so it waits for a head that is away.
    is_first_join = not spec.restarts
    while not stop_requested.is_set():
        host, tls = wire.ActorHost(), inherited_tls(head.url)
        host.node = host.new_id()[:12]
        with wire.use_actor_host(host), trio.CancelScope() as life:
            async with wire.open_endpoint(
                spec.token, host=spec.host, network=machine.network, id=host.node, witness=head, tls=tls
            ) as endpoint:
                # The head that this node was given may have been replaced since, and be down.
                # Only a person's start may take it to another cluster.
                known = Home(spec.home).heads().beside(wire.split_urls(head.url))
                endpoint.leaders.adopt(
                    wire.GroupView("" if is_first_join else known.cluster, tuple(known.urls))
                )
                if is_first_join:
                    await reach_head(endpoint, head)
                    is_first_join = False
                async with _open_tree(endpoint, spec, machine) as expelled:
                    on_joined()
                    await first_of(stop_requested.wait, expelled.wait, partial(_record_heads, endpoint, spec))
                    if expelled.is_set():
                        logger.error(
                            "the head has declared this node dead; ending its workers and joining afresh"
                        )
                        life.cancel()


async def _record_heads(endpoint: wire.Endpoint, spec: NodeSpec) -> None:
    """Keep the list of heads in the home, for this machine's commands and for this node's successors."""
    home, leaders, given = Home(spec.home), endpoint.leaders, wire.split_urls(spec.head_url)

    def read() -> KnownHeads:
        # A successor finds the list by the address that it is given, which the heads may not list.
        urls = list(dict.fromkeys([*leaders.members, *given])) if leaders.members else []
        return KnownHeads(leaders.group_id, urls)

    async def record(heads: KnownHeads) -> None:
        try:
            if heads != home.heads().beside(given):
                home.set_heads(heads)
        except (OSError, ConfigError) as error:
            logger.warning("cannot record the cluster's heads: %s", error)

    await forward_changes(leaders.changes, read, record)


@asynccontextmanager
async def _open_tree(endpoint: wire.Endpoint, spec: NodeSpec, machine: Machine) -> AsyncIterator[trio.Event]:
    """Start the node's actors and join the cluster. Drain the node and leave when the block ends.

    Yields an event that is set if the head declares this node dead. The node does not drain then.
    """
    head, home, address = wire.Address(spec.head_url), Home(spec.home), endpoint.address
    settings = (await persistently(ClusterInfoService.at(endpoint, head).introduce, None)).settings
    endpoint.actor_host.limits = endpoint.limits = limits_of(settings)
    if settings.json_logs:
        log_as_json("node", endpoint.actor_host.node)
    http_url, grpc_address = machine.http_url, machine.grpc_address
    pid, gpus = os.getpid(), gpu_devices(spec.resources) if machine.gpus is None else machine.gpus
    config = NodeConfig(spec.token, spec.host, address, head, http_url, settings, grpc_address, gpus)
    info = NodeInfo(address, pid, spec.resources, http_url, spec.beside_head, grpc_address, spec.labels)
    expelled = trio.Event()
    async with AsyncExitStack() as after_tree, actors.open_supervisor("rest_for_one") as tree:
        agent = await start_service(
            tree, endpoint, Agent, endpoint, config, home, machine.launcher, AgentMemory()
        )
        endpoint.publish(wire.DEATH_REPORTER_SERVICE, agent)
        keeper = await tree.spawn(EnvAgentKeeper, endpoint, agent, home.envs, settings, name="env-agent")
        await start_service(tree, endpoint, EnvClient, endpoint, keeper, settings)
        holder = Holder(endpoint, settings, address)
        await start_service(tree, endpoint, Sharing, holder)
        head_client = await tree.spawn(HeadClient, endpoint, config, info, agent, expelled, name="head")
        if machine.after_join is not None:
            await machine.after_join(endpoint, settings)
        ingress = None
        if machine.ingress_fds:
            http, grpc = machine.ingress_fds
            files = after_tree.enter_context(
                open_ingress_files(http, grpc, settings, can_share_port=machine.can_share_port)
            )
            ingress = await start_service(tree, endpoint, IngressKeeper, endpoint, agent, head, files)
        if machine.has_memory_gauge:
            await tree.spawn(MemoryGuard, agent, settings, holder, name="memory")
        yield expelled
        if not expelled.is_set():
            await head_client.announce_drain()
            if ingress is not None:
                # The client of a private cluster is usually the block that has just ended.
                await ingress.give_notice(_PRIVATE_QUIET_SECONDS if spec.temporary_home else _QUIET_SECONDS)
            await agent.drain(spare_own=True)
            if ingress is not None:
                await ingress.finish()
                await actors.stop(ingress)
            await agent.drain(spare_own=False)
            await head_client.leave()
