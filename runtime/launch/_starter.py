"""Starting and stopping head and node processes from outside."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import trio

from actors.basics import close_in_children
from runtime.base._home import Home
from runtime.base._settings import ConfigError
from runtime.base._tls import TLS_VARIABLES, TlsFiles, tls_variables
from runtime.launch._pair_member import UNKNOWN_EXIT, PairMember
from runtime.model._daemons import (
    DRAIN_SECONDS,
    HURRY_SECONDS,
    DaemonSpec,
    HeadSpec,
    NodeSpec,
    Ready,
    Supervision,
    frame,
    receive_framed,
)

START_SECONDS = 60.0
_POLL_SECONDS = 0.002


class StartedDaemon:
    """A head or node process. It imports its modules, and then waits for `configure`."""

    ready: Ready
    """Its answer to `configure`."""

    def __init__(self, role: str, home: Home, process: trio.Process | PairMember) -> None:
        self.role = role
        self.process = process
        self.detached = False
        self.is_supervised = False
        self.restart_spec: HeadSpec | NodeSpec | None = None
        """The spec that starts it again on the same ports, unless its settings say not to."""
        self.drain_seconds = DRAIN_SECONDS
        self.log = log_of(role, home)

    async def configure(self, spec: DaemonSpec) -> str:
        """Send the spec, wait until the daemon is ready, and return its URL. Raises `ConfigError`."""
        process = self.process
        assert process.stdin is not None and process.stdout is not None
        outcome = None
        with trio.move_on_after(START_SECONDS), contextlib.suppress(trio.BrokenResourceError):
            await process.stdin.send_all(frame(spec))
            outcome = await receive_framed(process.stdout, Ready | str)
        if isinstance(outcome, Ready):
            self.ready, self.restart_spec = outcome, _spec_for_restart(spec, outcome)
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
    with log_of(role, home).open("ab") as log:
        process = await _run_module([f"runtime.{role}"], home, tls, stdout=subprocess.PIPE, stderr=log)
    async with _manage(role, home, process) as daemon:
        yield daemon


@asynccontextmanager
async def open_forked(
    roles: Sequence[Literal["head", "node"]], home: Home, tls: TlsFiles | None = None
) -> AsyncIterator[list[StartedDaemon]]:
    """Like `open_daemon` for each role in turn, but with one interpreter that forks them all."""
    with contextlib.ExitStack() as ours:
        with contextlib.ExitStack() as theirs:
            logs = {role: theirs.enter_context(log_of(role, home).open("ab")) for role in roles}
            members = {role: PairMember(log.fileno(), ours, theirs) for role, log in logs.items()}
            arguments = [",".join(map(str, (role, *each.far_ends))) for role, each in members.items()]
            fds, log = [fd for each in members.values() for fd in each.far_ends], logs[roles[0]]
            program = ["runtime.launch._pair", *arguments]
            parent = await _run_module(program, home, tls, stdout=log, stderr=log, pass_fds=fds)
        assert parent.stdin is not None
        close_in_children(cast(trio.lowlevel.FdStream, parent.stdin))
        daemons: list[StartedDaemon] = []
        try:
            async with contextlib.AsyncExitStack() as stack:
                for role, member in members.items():
                    member.parent = parent
                    daemons.append(await stack.enter_async_context(_manage(role, home, member)))
                yield daemons
        finally:
            if not any(each.is_supervised for each in daemons):
                await _end_now(parent)
            await trio.aclose_forcefully(parent.stdin)


def open_head_and_node(
    home: Home, tls: TlsFiles | None = None
) -> contextlib.AbstractAsyncContextManager[list[StartedDaemon]]:
    return open_forked(("head", "node"), home, tls)


async def supervise(home: Home, daemons: Sequence[StartedDaemon], options: str = "") -> None:
    """Detach the daemons of one `open_forked`, and have their parent restart those whose settings say so."""
    if wanted := [each for each in daemons if each.restart_spec is not None]:
        member = wanted[0].process
        assert isinstance(member, PairMember) and member.parent.stdin is not None
        parent, specs = member.parent, {each.role: each.restart_spec for each in wanted if each.restart_spec}
        with trio.move_on_after(START_SECONDS) as scope:
            with contextlib.suppress(trio.BrokenResourceError):
                await member.parent.stdin.send_all(frame(Supervision(specs, options)))
            # `runtime stop` finds the supervisor by its record, so the start is not over until that is there.
            while all(each.pid != parent.pid for each in home.running("supervisor")):
                if parent.returncode is not None:
                    scope.cancel()
                await trio.sleep(_POLL_SECONDS)
        if scope.cancelled_caught:
            raise ConfigError(f"The supervisor did not start; see {daemons[0].log}.")
    for each in daemons:
        each.detached, each.is_supervised = True, each in wanted


def _spec_for_restart(spec: DaemonSpec, ready: Ready) -> HeadSpec | NodeSpec | None:
    ports = (int(ready.url.rpartition(":")[2]),)
    if isinstance(spec, HeadSpec) and spec.settings.restart_daemons:
        return replace(spec, ports=ports, dashboard_ports=(ready.second_port,))
    if isinstance(spec, NodeSpec) and ready.wants_restart:
        return replace(spec, ports=ports, grpc_port=ready.second_port)
    return None


def log_of(role: str, home: Home) -> Path:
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
