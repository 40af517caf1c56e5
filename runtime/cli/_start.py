"""`runtime start` and `runtime token`."""

import math
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, BinaryIO, Literal

import click
import trio

from actors.wire import format_url, parse_url
from runtime.base import _tls
from runtime.base._addresses import LOOPBACK, host_facing
from runtime.base._daemon_records import DaemonRecord, Role
from runtime.base._errors import NoCluster
from runtime.base._hardware import node_resources
from runtime.base._home import Home, Listening
from runtime.base._secrets import metrics_token
from runtime.base._settings import ConfigError
from runtime.base._tls import TlsFiles
from runtime.base._waiting import first_of
from runtime.cli._failures import CommandFailed
from runtime.cli._options import ADDRESS, CPUS, DEFAULT_HTTP_PORT, DEFAULT_PORT, HOST, LABELS, PORT, RESOURCES
from runtime.cli._output import examples, say, table
from runtime.cli._progress import progress
from runtime.cli._signals import run, wait_for_signal
from runtime.cli._start_request import Request
from runtime.client._connect import connect, find_token, missing_token
from runtime.launch._starter import (
    START_SECONDS,
    StartedDaemon,
    open_daemon,
    open_forked,
    show_exit,
    supervise,
)
from runtime.launch._supervised import find_restarted_join, find_supervisor, wait_settled
from runtime.model._cluster_file import ClusterFile, load_config
from runtime.model._daemons import STOP_SCALING, HeadSpec
from runtime.model._store_url import PostgresUrl

_POLL_SECONDS = 0.05
_DASHBOARD_PORT = 7480
_ROLES: tuple[Literal["head", "node"], ...] = "head", "node"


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
@click.option("--tls-check-names", is_flag=True, help="Check the host names in peers' certificates.")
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

    Either is restarted if it dies, unless you give --block. If the same cluster is already running, this
    succeeds, and if a part of it has been stopped, this starts that part.
    """
    offered = node_resources(cpus, resources)
    tls = _tls.tls_from_paths(tls_ca, tls_cert, tls_key, tls_check_names)
    named = (*(resources or ()), *(() if cpus is None else ("CPU",)))
    request = Request(Home.default(), offered, named, tls, config is not None, **options)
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


async def _start_cluster(request: Request, config: ClusterFile) -> None:
    home = request.home
    async with AsyncExitStack() as stack:
        with await _lock_start(home):
            old_head = await _find_survivor(home, "head")
            # A node that is being restarted waits for its head, so without one we cannot wait for the node.
            old_node = await _find_survivor(home, "node", for_restart=old_head is not None)
            has_node = bool(old_node or find_supervisor(home, "node"))
            resuming = bool(old_head or has_node)
            had_token, token = home.read_token() is not None, _choose_token(home)
            last = home.listening()
            options = dict(last.options) if last and resuming else {}
            host = request.host or (last.host if last and resuming else LOOPBACK)
            url = home.own_head_url() or ""
            if old_head and has_node:
                if request.block:
                    raise CommandFailed(f"a cluster is already running at {url}; `runtime stop` ends it")
                request.check_same(config, options, url)
            tls = _choose_tls_files(request, url, resuming=resuming)
            if not old_head:
                _check_same_store(home, config.store, resuming=has_node)
            missing = [
                role for role, is_there in zip(_ROLES, (old_head, has_node), strict=True) if not is_there
            ]
            started = await _open_daemons(stack, request, missing, tls)
            if not old_head:
                ports = _head_ports(request, host, url, tls, node_is_waiting=has_node)
                spec = HeadSpec(
                    **request.spec_fields(host, ports),
                    settings=config.settings,
                    scaling=config.scaling,
                    store=config.store,
                    dashboard_ports=_dashboard_ports(request),
                )
                try:
                    async with progress("Starting the head"):
                        url = await started[0].configure(spec)
                except Exception:
                    # The other heads may have refused it, and it must not stand in the way of theirs.
                    if config.store is not None and not had_token:
                        home.forget_token()
                    raise
                options |= request.head_options(host, started[0].ready, tls, config)
            if not has_node:
                ports = _choose_ports(request.http_port, DEFAULT_HTTP_PORT, last.http_port if last else None)
                async with progress("Starting the node"):
                    http_url = await started[-1].configure(request.node_spec(host, ports, url, token))
                options |= request.node_options(started[-1].ready)
            else:
                async with progress("Waiting for the node to rejoin"):
                    old_node = old_node or await _find_survivor(home, "node")
                    http_url = await _wait_rejoined(old_node, url, token, tls)
            if not request.block:
                await supervise(home, started)
            options |= {f"{each.role} is supervised": str(each.is_supervised) for each in started}
            home.set_listening(Listening(host, int(http_url.rpartition(":")[2]), options))

        summary = table(
            ("  Address", url),
            ("  HTTP", http_url),
            ("  Logs", home.logs),
            ("  To watch", "runtime dashboard"),
            ("  To join", f"runtime start --address {url}"),
            ("", "with RUNTIME_TOKEN set to what `runtime token` prints here"),
        )
        for leader in filter(None, (each.ready.leader for each in started)):
            summary.append(f"  This head stands by for {leader}.")
        if tls is not None:
            summary.append("  A node that joins also needs --tls-ca, --tls-cert and --tls-key.")
        _warn_if_exposed(host, tls)
        _warn_if_unsupervised(home, options)
        if host == LOOPBACK:
            summary.append("  It listens on loopback; for other machines to reach it, start it with --host.")
        if started:
            await _report_and_block(request, started, summary)
        else:
            assert old_head is not None and old_node is not None
            what = f"The head (pid {old_head.pid}) and the node (pid {old_node.pid})"
            say(f"{what} are already running. Stop with `runtime stop`.", *summary)


async def _join(request: Request, address: str) -> None:
    home = request.home
    tls = _tls.choose_tls(address, request.tls, home.tls_files)
    _tls.check_node_tls(tls)
    try:
        facing = await host_facing(address)
    except OSError as error:
        raise NoCluster(address, False, str(error)) from None
    if (token := find_token()) is None:
        raise missing_token(address)
    # A script that kills a node and repeats its command wants that node back, and not a second one.
    if not request.block and (supervisor := find_restarted_join(home, request.join_digest())):
        async with progress("Waiting for the node to rejoin"):
            if restarted := await wait_settled(home, supervisor, "node"):
                http_url = await _wait_rejoined(restarted, address, token, tls)
        if restarted:
            summary = table(("  Joined", address), ("  HTTP", http_url), ("  Logs", home.logs))
            say(
                f"The node (pid {restarted.pid}) has just been restarted. Stop with `runtime stop`.", *summary
            )
            return
    async with AsyncExitStack() as stack:
        [node] = await _open_daemons(stack, request, ["node"], tls)
        host, ports = request.host or facing, (request.http_port or 0,)
        async with progress("Starting the node"):
            http_url = await node.configure(request.node_spec(host, ports, address, token))
        if not request.block:
            await supervise(home, [node], request.join_digest())
        summary = table(("  Joined", address), ("  HTTP", http_url), ("  Logs", home.logs))
        _warn_if_exposed(host, tls)
        await _report_and_block(request, [node], summary)


async def _lock_start(home: Home) -> BinaryIO:
    with trio.move_on_after(2 * START_SECONDS):
        while (lock := home.try_lock_start()) is None:  # noqa: ASYNC110 (another process holds it)
            await trio.sleep(_POLL_SECONDS)
        return lock
    raise ConfigError(f"Another `runtime start` is under way in {home.path}; let it finish.")


async def _find_survivor(home: Home, role: Role, *, for_restart: bool = True) -> DaemonRecord | None:
    """Return the running head, or the node that was started with it, once its supervisor is done with it."""
    if supervisor := find_supervisor(home, role):
        async with progress(f"Waiting for the {role}, which is restarting or stopping"):
            if found := await wait_settled(home, supervisor, role, for_restart=for_restart):
                return found
    return next((each for each in home.running(role) if role == "head" or each.is_beside_head), None)


async def _open_daemons(
    stack: AsyncExitStack, request: Request, roles: Sequence[Literal["head", "node"]], tls: TlsFiles | None
) -> list[StartedDaemon]:
    if request.block and len(roles) == 1:  # It needs no parent, either to share imports or to restart it.
        return [await stack.enter_async_context(open_daemon(roles[0], request.home, tls))]
    return await stack.enter_async_context(open_forked(roles, request.home, tls)) if roles else []


def _warn_if_unsupervised(home: Home, options: dict[str, str]) -> None:
    lost = [r for r in _ROLES if options.get(f"{r} is supervised") == "True" and not find_supervisor(home, r)]
    if lost:
        say(
            f"Warning: the supervisor is gone, so nothing restarts the {' or the '.join(lost)} after a "
            "crash. `runtime stop` and `runtime start` bring it back.",
            error=True,
        )


def _choose_token(home: Home) -> str:
    """Return the home's token. A different RUNTIME_TOKEN is an error, because clients would send that."""
    wanted = os.environ.get("RUNTIME_TOKEN", "").strip()
    token = home.ensure_token(wanted)
    if wanted and wanted != token:
        raise CommandFailed(
            f"RUNTIME_TOKEN is not the token in {home.path}; unset it, or use another RUNTIME_HOME"
        )
    return token


def _choose_tls_files(request: Request, last_url: str, *, resuming: bool) -> TlsFiles | None:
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
    """With another store, every deployment and every key's state would seem to be lost."""
    last, wanted = home.postgres(), str(store) if store else None
    files = " and ".join(str(each) for each in (home.store, home.key_store) if each.exists())
    if last == wanted or not (last or files):
        return
    change = f"this cluster's state is in {last or files}, and this start would use {wanted or 'SQLite'}"
    if resuming:
        raise CommandFailed(f"{change}; give the same --config as before, or run `runtime stop` first")
    say(f"Warning: {change}. Unless you have moved it, use `runtime store backup` and `restore`.", error=True)


def _warn_if_exposed(host: str, tls: TlsFiles | None) -> None:
    if warning := _tls.exposure_warning(host, secure=tls is not None):
        say(f"Warning: {warning}.", error=True)


def _head_ports(
    request: Request, host: str, last_url: str, tls: TlsFiles | None, *, node_is_waiting: bool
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


def _dashboard_ports(request: Request) -> tuple[int, ...]:
    if request.dashboard_port is not None:
        return (request.dashboard_port,)
    leave_default = request.port == 0 or _DASHBOARD_PORT in (request.http_port, request.grpc_port)
    return (0,) if leave_default else (_DASHBOARD_PORT, 0)


def _choose_ports(asked: int | None, default: int, last: int | None) -> tuple[int, ...]:
    """Return the ports to try, in order of preference."""
    if asked == 0 and last is not None:
        return last, 0
    return (default if asked is None else asked,)


async def _wait_rejoined(node: DaemonRecord | None, url: str, token: str, tls: TlsFiles | None) -> str:
    """Wait until a surviving node has joined the new head, and return the node's HTTP URL."""
    with trio.move_on_after(START_SECONDS):
        async with connect(url, token=token, tls=tls) as cluster:
            while node and node.is_running():
                for each in (await cluster.status()).nodes:
                    # Agents in containers often have the same pid.
                    is_here = each.http_url == node.details.get("http_url", each.http_url)
                    if is_here and each.pid == node.pid and each.state == "alive":
                        return each.http_url
                await trio.sleep(_POLL_SECONDS)
    raise CommandFailed("the node did not rejoin; run `runtime stop` and start again")


async def _wait_ended(daemon: StartedDaemon) -> None:
    await daemon.process.wait()


async def _report_and_block(request: Request, started: Sequence[StartedDaemon], summary: list[str]) -> None:
    """Report the start. With --block, then wait for a signal or for one to end."""
    for each in started:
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
