"""A node's supervision tree, and its lives as a member of the cluster."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass

import trio

import actors
from actors.wire import DEATH_REPORTER_SERVICE, ActorHost, Address, Network, open_endpoint, use_actor_host
from runtime.base._hardware import gpu_devices
from runtime.base._home import Home
from runtime.base._settings import limits_of
from runtime.base._tls import inherited_tls
from runtime.base._waiting import first_of, persistently
from runtime.base.logs._format import log_as_json
from runtime.client.session._session import reach_head
from runtime.model._daemons import NodeSpec
from runtime.model._specs import NodeInfo
from runtime.node._agent import Agent
from runtime.node._env_keeper import EnvAgentKeeper
from runtime.node._head_client import HeadClient
from runtime.node._ingress_keeper import IngressKeeper
from runtime.node._memory import MemoryGuard
from runtime.node.envs._client import EnvClient
from runtime.node.fork._launcher import Launcher
from runtime.services._agent import AgentService
from runtime.services._cluster_info import ClusterInfoService
from runtime.services._serving import ControllerService, IngressKeeperService
from runtime.services._worker import NodeConfig

logger = logging.getLogger("runtime")


@dataclass(frozen=True)
class Machine:
    """What a node takes from its operating system."""

    launcher: Launcher
    http_url: str
    grpc_address: str | None = None
    ingress_fds: tuple[int, ...] = ()
    """The HTTP and gRPC sockets. Without them the node runs no ingress."""
    network: Network | None = None
    has_memory_gauge: bool = False


async def run_node(
    spec: NodeSpec, machine: Machine, stop_requested: trio.Event, on_joined: Callable[[], None]
) -> None:
    """Be a member until asked to stop. A node that has been declared dead joins again as a new one."""
    first = True
    while not stop_requested.is_set():
        await _be_a_member(spec, machine, stop_requested, on_joined, first=first)
        first = False


async def _be_a_member(
    spec: NodeSpec,
    machine: Machine,
    stop_requested: trio.Event,
    on_joined: Callable[[], None],
    *,
    first: bool,
) -> None:
    head = Address(spec.head_url)
    actor_host = ActorHost()
    actor_host.node = actor_host.new_id()[:12]
    with use_actor_host(actor_host), trio.CancelScope() as life:
        async with open_endpoint(
            spec.token,
            host=spec.host,
            network=machine.network,
            id=actor_host.node,
            witness=head,
            tls=inherited_tls(head.url),
        ) as endpoint:
            if first:
                await reach_head(endpoint, head)
            settings = (await persistently(ClusterInfoService.at(endpoint, head).introduce, None)).settings
            actor_host.limits = endpoint.limits = limits_of(settings)
            if settings.json_logs:
                log_as_json("node", actor_host.node)
            config = NodeConfig(
                spec.token,
                spec.host,
                endpoint.address,
                head,
                machine.http_url,
                settings,
                machine.grpc_address,
                gpu_devices(spec.resources),
            )
            info = NodeInfo(
                endpoint.address,
                os.getpid(),
                spec.resources,
                machine.http_url,
                spec.beside_head,
                machine.grpc_address,
                spec.labels,
            )
            expelled = trio.Event()
            async with actors.open_supervisor("rest_for_one") as supervisor:
                agent = await supervisor.spawn(
                    Agent,
                    endpoint,
                    config,
                    Home(spec.home),
                    machine.launcher,
                    list(machine.ingress_fds),
                    name=AgentService.published_as,
                )
                endpoint.publish(AgentService.published_as, agent)
                endpoint.publish(DEATH_REPORTER_SERVICE, agent)
                keeper = await supervisor.spawn(
                    EnvAgentKeeper, endpoint, agent, Home(spec.home).envs, settings, name="env-agent"
                )
                endpoint.publish(
                    EnvClient.published_as,
                    await supervisor.spawn(
                        EnvClient, endpoint, keeper, settings, name=EnvClient.published_as
                    ),
                )
                client = await supervisor.spawn(
                    HeadClient, endpoint, config, info, agent, expelled, name="head"
                )
                ingress = None
                if machine.ingress_fds:
                    controller = ControllerService.at(endpoint, head)
                    ingress = await supervisor.spawn(
                        IngressKeeper,
                        agent,
                        controller,
                        machine.ingress_fds[0],
                        name=IngressKeeperService.published_as,
                    )
                    endpoint.publish(IngressKeeperService.published_as, ingress)
                if machine.has_memory_gauge:
                    await supervisor.spawn(MemoryGuard, agent, settings, name="memory")
                on_joined()
                await first_of(stop_requested.wait, expelled.wait)
                if expelled.is_set():
                    logger.error(
                        "the head has declared this node dead; ending its workers and joining afresh"
                    )
                    life.cancel()
                else:
                    await client.announce_drain()
                    if ingress is not None:
                        await actors.stop(ingress)
                    await agent.drain()
                    await client.leave()
