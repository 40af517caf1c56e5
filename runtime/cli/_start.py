"""`runtime start` and `runtime token`."""

import math
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import click
import trio

from actors.wire import format_url, parse_url
from runtime.base import _tls
from runtime.base._addresses import LOOPBACK, host_facing
from runtime.base._errors import NoCluster
from runtime.base._hardware import node_resources
from runtime.base._home import DaemonRecord, Home, Listening
from runtime.base._resources import Resources
from runtime.base._secrets import metrics_token
from runtime.base._tls import TlsFiles
from runtime.base._waiting import first_of
from runtime.cli._failures import CommandFailed
from runtime.cli._options import ADDRESS, CPUS, DEFAULT_HTTP_PORT, DEFAULT_PORT, HOST, LABELS, PORT, RESOURCES
from runtime.cli._output import examples, say, table
from runtime.cli._progress import progress
from runtime.cli._signals import run, wait_for_signal
from runtime.client._connect import connect, find_token, missing_token
from runtime.launch._starter import START_SECONDS, StartedDaemon, open_daemon, open_head_and_node, show_exit
from runtime.model._cluster_file import ClusterFile, load_config
from runtime.model._daemons import STOP_SCALING, HeadSpec, NodeSpec
from runtime.model._needs import Labels
from runtime.model._store_url import PostgresUrl

_POLL_SECONDS = 0.05
_DASHBOARD_PORT = 7480


@dataclass(frozen=True)
class _Request:
    """What `runtime start` was asked for. None stands for an option that was left out."""

    home: Home
    resources: Resources
    tls: TlsFiles | None
    address: str | None
    labels: Labels
    host: str | None
    port: int | None
    http_port: int | None
    grpc_port: int
    dashboard_port: int | None
    block: bool

    def spec_fields(self, host: str, ports: tuple[int, ...]) -> dict[str, Any]:
        return {"home": str(self.home.path), "tethered": self.block, "host": host, "ports": ports}

    def node_spec(self, host: str, ports: tuple[int, ...], head_url: str, token: str) -> NodeSpec:
        return NodeSpec(
            **self.spec_fields(host, ports),
            head_url=head_url,
            token=token,
            resources=self.resources,
            labels=self.labels,
            beside_head=self.address is None,
            grpc_port=self.grpc_port,
        )


def _file_option(flag: str, variable: str, help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(flag, metavar="FILE", envvar=variable, help=f"{help} [default: {variable}]")


@click.command(
    epilog=examples(
        "runtime start",
        "runtime start --config cluster.toml --host 10.0.0.5",
        """runtime start --address ws://10.0.0.5:7420 --resources '{"GPU": 1}'  # with RUNTIME_TOKEN set""",
    )
)
@click.option("--cpus", type=CPUS, help="CPUs that the node offers. [default: all]")
@click.option(
    "--resources",
    type=RESOURCES,
    help="""Others, as '{"GPU": 1, "memory": "8GiB"}'. [default: the GPUs and memory that it finds]""",
)
@click.option("--labels", default="{}", type=LABELS, help="""The node's, as '{"zone": "a"}'.""")
@click.option(
    "--host",
    type=HOST,
    help=f"Where to listen. [default: {LOOPBACK}; when joining, the address that faces the head]",
)
@click.option(
    "--port",
    type=PORT,
    help=f"The head's port. 0 picks a free one, and keeps it across restarts. [default: {DEFAULT_PORT}]",
)
@click.option(
    "--http-port",
    type=PORT,
    help=f"The same for HTTP. [default: {DEFAULT_HTTP_PORT}; when joining, a free one]",
)
@click.option("--grpc-port", default="0", type=PORT, help="For gRPC. [default: a free one]")
@click.option(
    "--dashboard-port",
    type=PORT,
    help=f"For the dashboard and /metrics. [default: {_DASHBOARD_PORT} if it is free, or else any]",
)
@click.option(
    "--config", metavar="FILE", help="A cluster.toml with the cluster's settings, store and node types."
)
@click.option("--address", type=ADDRESS, help="Join this head as a node.")
@_file_option("--tls-ca", "RUNTIME_TLS_CA", "Use TLS, and trust this CA.")
@_file_option("--tls-cert", "RUNTIME_TLS_CERT", "This machine's certificate, for links, HTTP and gRPC.")
@_file_option("--tls-key", "RUNTIME_TLS_KEY", "Its key.")
@click.option("--tls-check-names", is_flag=True, help="Refuse a peer whose certificate does not name its host.")
@click.option("--block", is_flag=True, help="Stay in the foreground, and stop on Ctrl-C or SIGTERM.")
def start(
    cpus: float | None,
    resources: dict[str, float | str] | None,
    config: str | None,
    tls_ca: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    tls_check_names: bool,
    **options: Any,
) -> None:
    """Start a head and a node, or join a cluster as a node.

    After a crash of either, the same command brings back the one that is missing.
    """
    offered = node_resources(cpus, resources)
    tls = _tls.tls_from_paths(tls_ca, tls_cert, tls_key, tls_check_names)
    request = _Request(Home.default(), offered, tls, **options)
    if request.address is None:
        run(_start_cluster, request, load_config(config))
    elif request.port is not None or config is not None:
        raise click.UsageError("--port and --config belong to the head, so they cannot go with --address")
    elif request.dashboard_port is not None:
        raise click.UsageError("the dashboard is the head's, so --dashboard-port cannot go with --address")
    else:
        run(_join, request, request.address)
    # The daemons have started, so a late Ctrl-C must not turn the exit code into a failure.
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@click.command(epilog=examples("runtime token", "runtime token --metrics"))
@click.option("--metrics", is_flag=True, help="Print a token that can read /metrics and do nothing else.")
def token(metrics: bool) -> None:
    """Print the token that other machines need as RUNTIME_TOKEN."""
    home = Home.default()
    if (found := home.read_token()) is None:
        raise CommandFailed(f"there is no token in {home.path}; `runtime start` makes one")
    say(metrics_token(found) if metrics else found)


async def _start_cluster(request: _Request, config: ClusterFile) -> None:
    home = request.home
    async with AsyncExitStack() as stack:
        with home.lock_start():
            old_head, old_node = _find_survivors(home)
            token = _choose_token(home)
            last = home.listening()
            host = request.host or (last.host if last and (old_head or old_node) else LOOPBACK)
            url = home.head_url() or ""
            tls = _choose_tls_files(request, url, resuming=bool(old_head or old_node))
            if not old_head:
                _check_same_store(home, config.store, resuming=old_node is not None)
            head = node = None
            if old_head:
                node = await stack.enter_async_context(open_daemon("node", home, tls))
            elif old_node:
                head = await stack.enter_async_context(open_daemon("head", home, tls))
            else:
                head, node = await stack.enter_async_context(open_head_and_node(home, tls))
            if head is not None:
                ports = _head_ports(request, host, url, tls, node_is_waiting=old_node is not None)
                spec = HeadSpec(
                    **request.spec_fields(host, ports),
                    settings=config.settings,
                    scaling=config.scaling,
                    store=config.store,
                    dashboard_ports=_dashboard_ports(request),
                )
                async with progress("Starting the head"):
                    url = await head.configure(spec)
            if node is not None:
                ports = _choose_ports(request.http_port, DEFAULT_HTTP_PORT, last.http_port if last else None)
                async with progress("Starting the node"):
                    http_url = await node.configure(request.node_spec(host, ports, url, token))
            else:
                assert old_node is not None
                async with progress("Waiting for the node to rejoin"):
                    http_url = await _wait_rejoined(old_node, url, token, tls)
            home.set_listening(Listening(host, int(http_url.rpartition(":")[2])))

        started = [each for each in (head, node) if each is not None]
        summary = table(
            ("  Address", url),
            ("  HTTP", http_url),
            ("  Logs", home.logs),
            ("  To watch", "runtime dashboard"),
            ("  To join", f"runtime start --address {url}"),
            ("", "with RUNTIME_TOKEN set to what `runtime token` prints here"),
        )
        if tls is not None:
            summary.append("  A node that joins also needs --tls-ca, --tls-cert and --tls-key.")
        _warn_if_exposed(host, tls)
        if host == LOOPBACK:
            summary.append("  It listens on loopback; for other machines to reach it, start it with --host.")
        await _detach_or_block(request, started, summary)


async def _join(request: _Request, address: str) -> None:
    tls = _tls.choose_tls(address, request.tls, request.home.tls_files)
    _tls.check_node_tls(tls)
    try:
        facing = await host_facing(address)
    except OSError as error:
        raise NoCluster(address, False, str(error)) from None
    if (token := find_token()) is None:
        raise missing_token(address)
    async with open_daemon("node", request.home, tls) as node:
        host, ports = request.host or facing, (request.http_port or 0,)
        async with progress("Starting the node"):
            http_url = await node.configure(request.node_spec(host, ports, address, token))
        summary = table(("  Joined", address), ("  HTTP", http_url), ("  Logs", request.home.logs))
        _warn_if_exposed(host, tls)
        await _detach_or_block(request, [node], summary)


def _find_survivors(home: Home) -> tuple[DaemonRecord | None, DaemonRecord | None]:
    """Return the running head and the node that was started with it. Fail if both are running."""
    head = next(iter(home.running("head")), None)
    node = next((each for each in home.running("node") if each.is_beside_head), None)
    if head and node:
        raise CommandFailed(f"a cluster is already running at {home.head_url()}; `runtime stop` ends it")
    return head, node


def _choose_token(home: Home) -> str:
    """Return the home's token. A different RUNTIME_TOKEN is an error, because clients would send that."""
    wanted = os.environ.get("RUNTIME_TOKEN", "").strip()
    token = home.ensure_token(wanted)
    if wanted and wanted != token:
        raise CommandFailed(
            f"RUNTIME_TOKEN is not the token in {home.path}; unset it, or use another RUNTIME_HOME"
        )
    return token


def _choose_tls_files(request: _Request, last_url: str, *, resuming: bool) -> TlsFiles | None:
    """Choose the TLS files. If part of the cluster still runs, that part decides whether to use TLS."""
    tls = request.tls
    if resuming and last_url:
        if tls is not None and not _tls.is_secure(last_url):
            raise CommandFailed(
                f"part of the cluster at {last_url} still runs without TLS; run `runtime stop` first"
            )
        tls = _tls.choose_tls(last_url, tls, request.home.tls_files)
    elif tls is None and _tls.is_secure(last_url):
        say("Warning: this cluster last ran with TLS, and is starting without it.", error=True)
    _tls.check_node_tls(tls)
    return tls


def _check_same_store(home: Home, store: PostgresUrl | None, *, resuming: bool) -> None:
    """With another store, every key would seem to have lost its state."""
    last, wanted = home.postgres(), str(store) if store else None
    if last == wanted or not (last or home.key_store.exists()):
        return
    change = f"keyed state is in {last or home.key_store}, and this start would use {wanted or 'SQLite'}"
    if resuming:
        raise CommandFailed(f"{change}; give the same --config as before, or run `runtime stop` first")
    say(f"Warning: {change}. `runtime store backup` and `restore` move it.", error=True)


def _warn_if_exposed(host: str, tls: TlsFiles | None) -> None:
    if warning := _tls.exposure_warning(host, secure=tls is not None):
        say(f"Warning: {warning}.", error=True)


def _head_ports(
    request: _Request, host: str, last_url: str, tls: TlsFiles | None, *, node_is_waiting: bool
) -> tuple[int, ...]:
    last_port = parse_url(last_url)[1] if last_url else None
    if not node_is_waiting or last_port is None:
        return _choose_ports(request.port, DEFAULT_PORT, last_port)
    if format_url("wss" if tls else "ws", host, request.port or last_port) != last_url:
        raise CommandFailed(
            f"a node is waiting for its head at {last_url}; leave out --host and --port, "
            "or run `runtime stop` first"
        )
    return (last_port,)


def _dashboard_ports(request: _Request) -> tuple[int, ...]:
    if request.dashboard_port is not None:
        return (request.dashboard_port,)
    leave_default = request.port == 0 or _DASHBOARD_PORT in (request.http_port, request.grpc_port)
    return (0,) if leave_default else (_DASHBOARD_PORT, 0)


def _choose_ports(asked: int | None, default: int, last: int | None) -> tuple[int, ...]:
    """Return the ports to try, in order of preference."""
    if asked == 0 and last is not None:
        return last, 0
    return (default if asked is None else asked,)


async def _wait_rejoined(node: DaemonRecord, url: str, token: str, tls: TlsFiles | None) -> str:
    """Wait until a surviving node has joined the new head, and return the node's HTTP URL."""
    with trio.move_on_after(START_SECONDS):
        async with connect(url, token=token, tls=tls) as cluster:
            while node.is_running():
                for each in (await cluster.status()).nodes:
                    if each.pid == node.pid and each.state == "alive":
                        return each.http_url
                await trio.sleep(_POLL_SECONDS)
    raise CommandFailed(f"the node (pid {node.pid}) did not rejoin; run `runtime stop` and start again")


async def _wait_ended(daemon: StartedDaemon) -> None:
    await daemon.process.wait()


async def _detach_or_block(request: _Request, started: Sequence[StartedDaemon], summary: list[str]) -> None:
    """Report the start. Then detach the daemons, or with --block, wait for a signal or for one to end."""
    for each in started:
        each.detached = not request.block
        each.drain_seconds = math.inf  # The work's own timeouts rule, or else a second signal.
    what = " and ".join(f"the {each.role} (pid {each.process.pid})" for each in started)
    how_to_stop = "Ctrl-C" if request.block else "`runtime stop`"
    say(f"Started {what}. Stop with {how_to_stop}.", *summary)
    if request.block:
        received = await first_of(wait_for_signal, *(partial(_wait_ended, each) for each in started))
        for each in started:
            # SIGTERM may be an eviction or a restart, after which the next head adopts the provider's nodes.
            if each.role == "head" and received == signal.SIGINT:
                each.process.send_signal(STOP_SCALING)
            # An exit code of zero means that the daemon was asked to stop, as by `runtime stop`.
            if code := each.process.returncode:
                raise CommandFailed(f"the {each.role} died ({show_exit(code)}); see {each.log}")
