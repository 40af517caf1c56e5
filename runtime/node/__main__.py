"""A node agent's process."""

import contextlib
import logging
import os
import socket

import trio

import actors
from actors.wire import WITNESS, Address, Service, Site, bind, format_url, open_endpoint, use_site
from runtime._daemon import Daemon, explain_bind_failure, run_daemon
from runtime._daemon_specs import NodeSpec, Ready
from runtime._hardware import gpu_devices
from runtime._home import Home
from runtime._session import reach_head
from runtime._settings import limits_of
from runtime._specs import NodeInfo
from runtime._waiting import first_of, persistently
from runtime.autoscaler.providers import INSTANCE_LABEL, NODE_TYPE_LABEL
from runtime.head._front import FRONT, Front
from runtime.node._agent import AGENT, Agent
from runtime.node._boot import WORKER_ENTRY, NodeFacts
from runtime.node._fork_client import open_fork_server
from runtime.node._head_client import HeadClient
from runtime.node._ingress_keeper import IngressKeeper
from runtime.node._launcher import Launcher

logger = logging.getLogger("runtime")


async def serve_node(spec: NodeSpec, daemon: Daemon) -> None:
    with (
        Home(spec.home).register(
            "node",
            beside_head=str(spec.beside_head),
            instance=spec.labels.get(INSTANCE_LABEL, ""),
            node_type=spec.labels.get(NODE_TYPE_LABEL, ""),
        ),
        _bind_http(spec) as http,
        _reserve_grpc(spec) as grpc,
    ):
        async with open_fork_server(WORKER_ENTRY) as launcher:
            while not daemon.stop_requested.is_set():
                await _be_a_member(spec, daemon, launcher, http, grpc)


async def _be_a_member(
    spec: NodeSpec, daemon: Daemon, launcher: Launcher, http: socket.socket, grpc: socket.socket
) -> None:
    """One life under one id. A node that has been declared dead can come back only as a new one."""
    head = Address(spec.head_url)
    site = Site()
    site.node = site.new_id()[:12]
    with use_site(site):
        async with open_endpoint(spec.token, host=spec.host, id=site.node, witness=head) as endpoint:
            if not daemon.reported:
                await reach_head(endpoint, head)
            settings = (
                await persistently(endpoint.service(Front, Service(head, FRONT)).introduce, None)
            ).settings
            site.limits = endpoint.limits = limits_of(settings)
            http_url = format_url("http", spec.host, http.getsockname()[1])
            grpc_address = format_url("grpc", spec.host, grpc.getsockname()[1]).removeprefix("grpc://")
            devices = gpu_devices(spec.resources)
            facts = NodeFacts(
                spec.token, spec.host, endpoint.address, head, http_url, settings, grpc_address, devices
            )
            info = NodeInfo(
                endpoint.address,
                os.getpid(),
                spec.resources,
                http_url,
                spec.beside_head,
                grpc_address,
                spec.labels,
            )
            expelled = trio.Event()
            async with actors.open_supervisor("rest_for_one") as supervisor:
                agent = await supervisor.spawn(
                    Agent,
                    endpoint,
                    facts,
                    Home(spec.home),
                    launcher,
                    [http.fileno(), grpc.fileno()],
                    name=AGENT,
                )
                endpoint.publish(AGENT, agent)
                endpoint.publish(WITNESS, agent)
                client = await supervisor.spawn(
                    HeadClient, endpoint, facts, info, agent, expelled, name="head"
                )
                ingress = await supervisor.spawn(IngressKeeper, agent, name="ingress")
                daemon.report(Ready(http_url))
                await first_of(daemon.stop_requested.wait, expelled.wait)
                if expelled.is_set():
                    logger.error(
                        "the head has declared this node dead; ending its workers and joining afresh"
                    )
                    await actors.stop(agent)
                else:
                    await client.announce_drain()
                    await actors.stop(ingress)
                    await agent.drain()
                    await client.leave()


def _bind_http(spec: NodeSpec) -> socket.socket:
    *preferred, last = spec.ports
    for port in preferred:
        with contextlib.suppress(OSError):
            return bind(spec.host, port)
    try:
        return bind(spec.host, last)
    except OSError as error:
        raise explain_bind_failure(spec.host, last, "--http-port", error) from None


def _reserve_grpc(spec: NodeSpec) -> socket.socket:
    """grpcio cannot be given a socket, so this one only keeps the port for each ingress to bind in turn."""
    try:
        # The reservation alone would share the port with another node's, and not be refused.
        with bind(spec.host, spec.grpc_port) as trial:
            family, address = trial.family, trial.getsockname()
        with contextlib.ExitStack() as on_failure:
            reservation = on_failure.enter_context(socket.socket(family))
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            reservation.bind(address)
            on_failure.pop_all()
    except OSError as error:
        raise explain_bind_failure(spec.host, spec.grpc_port, "--grpc-port", error) from None
    return reservation


if __name__ == "__main__":
    run_daemon("node", NodeSpec, serve_node)
