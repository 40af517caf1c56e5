"""The entry point of a node agent's process: it binds the node's ports and runs the node."""

import contextlib
import os
import socket
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from actors.wire import format_url, listening_socket
from runtime.base._home import Home
from runtime.base._resources import check_resources
from runtime.base._secrets import PREVIOUS_TOKEN_VARIABLE
from runtime.base._tls import is_secure
from runtime.daemon._process import DaemonControl, bind_first_free, explain_bind_failure, run_daemon
from runtime.model._daemons import NodeSpec, Ready
from runtime.model._providers import INSTANCE_LABEL, NODE_TYPE_LABEL
from runtime.node._gpus import claim_gpus
from runtime.node._succession import Succession
from runtime.node._tree import Machine, run_node
from runtime.node.fork._client import Preforked, open_fork_server
from runtime.services._worker import WORKER_ENTRY


async def serve_node(fork_server: Preforked, spec: NodeSpec, daemon: DaemonControl) -> None:
    instance, node_type = spec.labels.get(INSTANCE_LABEL, ""), spec.labels.get(NODE_TYPE_LABEL, "")
    details = {"beside_head": str(spec.beside_head), "instance": instance, "node_type": node_type}
    with ExitStack() as stack:
        # The record outlasts the ports, so a start that finds no record also finds them free.
        stack.callback((record := Home(spec.home).new_record("node")).remove)
        http = stack.enter_context(bind_first_free(spec.host, spec.ports, "--http-port"))
        grpc = stack.enter_context(_reserve_grpc(spec))
        gpus = stack.enter_context(claim_gpus(Home(spec.home), spec))
        spec = replace(spec, resources=check_resources({**spec.resources, "GPU": len(gpus)}))
        scheme = "https" if is_secure(spec.head_url) else "http"
        http_url = format_url(scheme, spec.host, http.getsockname()[1])
        record.write({**details, "http_url": http_url})
        grpc_address = format_url("grpc", spec.host, grpc.getsockname()[1]).removeprefix("grpc://")
        async with open_fork_server(WORKER_ENTRY, preforked=fork_server) as launcher:
            ingress_fds = http.fileno(), grpc.fileno()
            succession = Succession(spec)
            machine = Machine(
                launcher,
                http_url,
                grpc_address,
                ingress_fds,
                has_memory_gauge=True,
                can_share_port=True,
                gpus=gpus,
                after_join=succession.report,
            )

            def on_joined() -> None:
                daemon.report(Ready(http_url, grpc.getsockname()[1], succession.wants_restart))

            await run_node(spec, machine, daemon.stop_requested, on_joined)


def _reserve_grpc(spec: NodeSpec) -> socket.socket:
    """Reserve the gRPC port. grpcio cannot be given a socket, so each ingress binds the port again."""
    try:
        # Listen first, to learn whether the port is free. SO_REUSEPORT would share it with another node.
        with listening_socket(spec.host, spec.grpc_port) as trial:
            family, address = trial.family, trial.getsockname()
        with contextlib.ExitStack() as on_failure:
            reservation = on_failure.enter_context(socket.socket(family))
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            reservation.bind(address)
            on_failure.pop_all()
    except OSError as error:
        raise explain_bind_failure(spec.host, spec.grpc_port, "--grpc-port", error) from None
    return reservation


def main() -> None:
    # Only the head needs it. Workers inherit the variables, and may print them to a log.
    os.environ.pop(PREVIOUS_TOKEN_VARIABLE, None)
    run_daemon("node", NodeSpec, partial(serve_node, Preforked(WORKER_ENTRY)))


if __name__ == "__main__":
    main()
