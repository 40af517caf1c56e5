"""Starting and stopping head and node processes from outside."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal, cast

import trio

from actors.wire import close_in_children
from runtime.base._home import Home
from runtime.base._settings import ConfigError
from runtime.base._tls import TLS_VARIABLES, TlsFiles, tls_variables
from runtime.launch._pair_member import UNKNOWN_EXIT, PairMember
from runtime.model._daemons import DRAIN_SECONDS, HURRY_SECONDS, DaemonSpec, Ready, frame, receive_framed

START_SECONDS = 60.0


class StartedDaemon:
    """A head or node process. It imports its modules, and then waits for `configure`."""

    def __init__(self, role: str, home: Home, process: trio.Process | PairMember) -> None:
        self.role = role
        self.process = process
        self.detached = False
        self.drain_seconds = DRAIN_SECONDS
        self.log = _log_of(role, home)

    async def configure(self, spec: DaemonSpec) -> str:
        """Send the spec, wait until the daemon is ready, and return its URL. Raises `ConfigError`."""
        process = self.process
        assert process.stdin is not None and process.stdout is not None
        outcome = None
        with trio.move_on_after(START_SECONDS), contextlib.suppress(trio.BrokenResourceError):
            await process.stdin.send_all(frame(spec))
            outcome = await receive_framed(process.stdout, Ready | str)
        if isinstance(outcome, Ready):
            return outcome.url
        if outcome:
            raise ConfigError(outcome)
        # Quote the log, because a private cluster's is deleted before anyone could read it.
        lines = self.log.read_text(errors="replace").strip().splitlines() or ["(empty)"]
        raise ConfigError(f"The {self.role} did not start. {self.log} ends: {lines[-1]}")


@asynccontextmanager
async def open_daemon(
    role: Literal["head", "node"], home: Home, tls: TlsFiles | None = None
) -> AsyncIterator[StartedDaemon]:
    """Start a daemon, and stop it when the block ends unless it has been marked `detached`."""
    with _log_of(role, home).open("ab") as log:
        process = await _run_module([f"runtime.{role}"], home, tls, stdout=subprocess.PIPE, stderr=log)
    async with _manage(role, home, process) as daemon:
        yield daemon


@asynccontextmanager
async def open_head_and_node(
    home: Home, tls: TlsFiles | None = None
) -> AsyncIterator[tuple[StartedDaemon, StartedDaemon]]:
    """Like `open_daemon` for a head and then a node, but with one interpreter that forks both."""
    with contextlib.ExitStack() as ours:
        with contextlib.ExitStack() as theirs:
            logs = [theirs.enter_context(_log_of(role, home).open("ab")) for role in ("head", "node")]
            head, node = (PairMember(log.fileno(), ours, theirs) for log in logs)
            program = ["runtime.launch._pair", *(",".join(map(str, each.far_ends)) for each in (head, node))]
            fds = [*head.far_ends, *node.far_ends]
            parent = await _run_module(program, home, tls, stdout=logs[0], stderr=logs[0], pass_fds=fds)
        assert parent.stdin is not None
        close_in_children(cast(trio.lowlevel.FdStream, parent.stdin))
        head.parent = node.parent = parent
        try:
            async with _manage("head", home, head) as outer, _manage("node", home, node) as inner:
                yield outer, inner
        finally:
            await _end_now(parent)
            await trio.aclose_forcefully(parent.stdin)


def _log_of(role: str, home: Home) -> Path:
    return home.logs / f"{role}.log"


async def _run_module(
    arguments: list[str], home: Home, tls: TlsFiles | None, **descriptors: Any
) -> trio.Process:
    await trio.lowlevel.checkpoint_if_cancelled()
    # Workers inherit the variables and may print them to a log, so leave out the token.
    withheld = ("RUNTIME_TOKEN", *TLS_VARIABLES)
    variables = {name: value for name, value in os.environ.items() if name not in withheld}
    # Shielded, because cancellation in the middle would lose track of the process.
    with trio.fail_after(START_SECONDS, shield=True):
        return await trio.lowlevel.open_process(
            [sys.executable, "-P", "-m", *arguments],
            stdin=subprocess.PIPE,
            env={**variables, **tls_variables(tls), "RUNTIME_HOME": str(home.path)},
            # Its own session, so that Ctrl-C reaches only the launcher, which stops things in order.
            start_new_session=True,
            **descriptors,
        )


@asynccontextmanager
async def _manage(role: str, home: Home, process: trio.Process | PairMember) -> AsyncIterator[StartedDaemon]:
    """After the block, drain and stop the daemon unless it is detached. An error skips the drain."""
    daemon = StartedDaemon(role, home, process)
    close_in_children(cast(trio.lowlevel.FdStream, process.stdin))  # A tethered daemon ends when this closes.
    try:
        yield daemon
        if not daemon.detached:
            process.send_signal(signal.SIGTERM)
            with trio.move_on_after(daemon.drain_seconds):
                await process.wait()
    finally:
        if not daemon.detached:
            await _end_now(process)
        for pipe in process.stdin, process.stdout:
            assert pipe is not None
            await trio.aclose_forcefully(pipe)


def show_exit(returncode: int) -> str:
    if returncode == UNKNOWN_EXIT:
        return "or was stopped; its parent, which would know, was killed"
    return f"signal {-returncode}" if returncode < 0 else f"exit code {returncode}"


async def _end_now(process: trio.Process | PairMember) -> None:
    """Stop a daemon without a drain, which is what a second signal asks for. Kill it if that fails."""
    for signals in (signal.SIGTERM, signal.SIGINT), (signal.SIGKILL,):
        for each in signals:
            process.send_signal(each)
        with trio.move_on_after(HURRY_SECONDS, shield=True):
            await process.wait()
