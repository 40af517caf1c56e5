"""`open_cluster`, which starts a cluster that lasts for one block."""

import os
import shutil
import signal
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import trio

from actors.basics import from_any_loop
from runtime.base._hardware import node_resources
from runtime.base._home import Home
from runtime.base._public import public
from runtime.base._settings import Settings
from runtime.base._tls import TlsFiles, check_node_tls, load_tls
from runtime.client.code._guard import check_not_loading_script
from runtime.launch._starter import open_head_and_node
from runtime.model._daemons import STOP_SCALING, HeadSpec, NodeSpec
from runtime.model._needs import check_labels

if TYPE_CHECKING:
    from runtime.client._cluster import Cluster


@public
@from_any_loop
@asynccontextmanager
async def open_cluster(
    *,
    cpus: float | None = None,
    resources: Mapping[str, float | str] | None = None,
    labels: Mapping[str, str] | None = None,
    settings: Settings | None = None,
    config: str | os.PathLike[str] | None = None,
    http_port: int = 0,
    grpc_port: int = 0,
    tls: TlsFiles | None = None,
) -> AsyncIterator["Cluster"]:
    """Start a private cluster of one head and one node on loopback, and yield a `Cluster` for it.

        async with runtime.open_cluster(cpus=4) as cluster:
            counter = await cluster.spawn(Counter)
            await counter.add(5)

    The cluster's processes and files are removed when the block ends, or if this process is killed. To use a
    cluster that is already running, call `connect`.

    `cpus` and `resources` replace the amounts that are detected on this machine, and `labels` are the node's.
    `config` is the path of a cluster.toml, whose provider can add more nodes, and whose `[store]` keeps keyed
    state beyond the block. `settings` replaces that file's settings. A port of 0 means any free port. `tls`
    needs all three of its files.

    Raises `ConfigError` if a file is invalid, a port is taken, or the head or node does not start.
    """
    check_not_loading_script()
    check_node_tls(tls)
    node_labels = check_labels(labels)
    home = Home(tempfile.mkdtemp(prefix="trio-actors-"))
    try:
        async with open_head_and_node(home, tls) as (head, node):
            # Import after starting the daemons, so that their imports and ours run in parallel.
            import runtime.client._api  # noqa: F401  # Replies can hold only classes that have been imported.
            from actors.wire import Address
            from runtime.base._addresses import LOOPBACK
            from runtime.client._connect import open_client
            from runtime.client.code._capture import study_script
            from runtime.model._cluster_file import load_config

            from_file, scaling, store = load_config(config)
            offered = await trio.to_thread.run_sync(node_resources, cpus, resources)
            token = home.ensure_token()
            study_script(home.code)
            common: dict[str, Any] = {"home": str(home.path), "host": LOOPBACK}
            common |= {"tethered": True, "temporary_home": True}
            head_spec = HeadSpec(
                **common, ports=(0,), settings=settings or from_file, scaling=scaling, store=store
            )
            url = await head.configure(head_spec)
            node_spec = NodeSpec(
                **common,
                ports=(http_port,),
                head_url=url,
                token=token,
                resources=offered,
                labels=node_labels,
                beside_head=True,
                grpc_port=grpc_port,
            )
            await node.configure(node_spec)
            try:
                async with open_client(Address(url), token, LOOPBACK, tls=load_tls(tls)) as cluster:
                    yield cluster
            finally:
                head.process.send_signal(STOP_SCALING)
    finally:
        # If the head crashed, the nodes that its local provider started are still running.
        for orphan in home.running():
            orphan.signal(signal.SIGKILL)
        shutil.rmtree(home.path, ignore_errors=True)
