"""`runtime stop`."""

import contextlib
import signal
from collections.abc import Iterator
from functools import partial

import click
import psutil
import trio

from runtime.base._daemon_records import DaemonRecord, Role
from runtime.base._home import Home
from runtime.base._platform import process_start
from runtime.base._waiting import first_of
from runtime.cli._failures import CommandFailed
from runtime.cli._options import whole_number
from runtime.cli._output import examples, say
from runtime.cli._progress import progress
from runtime.cli._signals import run, wait_for_signal
from runtime.model._daemons import DRAIN_SECONDS, HURRY_SECONDS, STOP_SCALING

_POLL_SECONDS = 0.02
_EXIT_SECONDS = 10.0
_ORDER: tuple[Role, ...] = "head", "node", "store"


@click.command(epilog=examples("runtime stop", "runtime stop --timeout 0  # kill running work at once"))
@click.option(
    "--timeout",
    default=f"{DRAIN_SECONDS:g}",
    type=whole_number(0, 86_400, "SECONDS"),
    show_default=True,
    help="How long running work may take to finish before it is killed. Ctrl-C cuts it short.",
)
def stop(timeout: int) -> None:
    """Drain and end everything started from this RUNTIME_HOME.

    Deployments and restartable detached actors return at the next start.
    """
    home = Home.default()
    if daemons := home.running() or home.running("supervisor"):
        run(_stop, home, timeout)
        *others, last = (f"the {each.role} (pid {each.pid})" for each in reversed(daemons))
        say(f"Stopped {', '.join(others)} and {last}." if others else f"Stopped {last}.")
    else:
        say(f"Nothing is running from {home.path}.")


async def _stop(home: Home, drain_seconds: float) -> None:
    deadline = trio.current_time() + drain_seconds
    await _stop_supervisors(home)
    _signal(home.running("head"), STOP_SCALING)
    async with progress("Waiting for running work to finish; Ctrl-C kills it"):
        # Nodes stop first, because their actors may need the head while they drain. The last round is for
        # nodes that were still booting during the first.
        was_cut = await _stop_daemons(home.running("node"), deadline)
        for role in _ORDER:
            await _stop_daemons(home.running(role), deadline)
    if was_cut and drain_seconds:
        say("The drain was cut short, which killed whatever still ran. A longer --timeout lets it finish.")


async def _stop_supervisors(home: Home) -> None:
    """End them before their daemons, so that nothing is restarted, even if it has to be killed."""
    supervisors = home.running("supervisor")
    for number in signal.SIGTERM, signal.SIGKILL:
        _signal(supervisors, number)
        with trio.move_on_after(HURRY_SECONDS, shield=True):
            await _wait_ended(supervisors)


async def _stop_daemons(daemons: list[DaemonRecord], deadline: float) -> bool:
    """Return whether any of them had to be hurried."""
    descendants = set(_descendants(daemons))
    _signal(daemons, signal.SIGTERM)
    with trio.move_on_at(deadline):
        await first_of(partial(_wait_ended, daemons), wait_for_signal)
    was_cut = any(each.is_running() for each in daemons)
    # A second signal tells a daemon to stop at once.
    for harder, seconds in (signal.SIGINT, HURRY_SECONDS), (signal.SIGKILL, _EXIT_SECONDS):
        descendants.update(_descendants(daemons))
        _signal(daemons, harder)
        with trio.move_on_after(seconds, shield=True):
            await _wait_ended(daemons)
    await _wait_exited(descendants | {(each.pid, each.started) for each in daemons})
    return was_cut


def _signal(daemons: list[DaemonRecord], number: int) -> None:
    for each in daemons:
        each.signal(number)


async def _wait_ended(daemons: list[DaemonRecord]) -> None:
    while any(each.is_running() for each in daemons):  # noqa: ASYNC110 (they are not our children)
        await trio.sleep(_POLL_SECONDS)


def _descendants(daemons: list[DaemonRecord]) -> Iterator[tuple[int, str]]:
    """Yield the processes to wait for. They need no signal: each ends with its node, even a killed one."""
    # A head's key store outlives it if it is killed, and is stopped in its own round.
    stores = {each.pid for each in Home.default().running("store")}
    for daemon in filter(DaemonRecord.is_running, daemons):
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(daemon.pid).children(recursive=True):
                if child.pid not in stores and (started := process_start(child.pid)):
                    yield child.pid, started


async def _wait_exited(processes: set[tuple[int, str]]) -> None:
    deadline = trio.current_time() + _EXIT_SECONDS
    while left := sorted(pid for pid, started in processes if process_start(pid) == started):
        if trio.current_time() > deadline:
            raise CommandFailed(f"these processes did not end: {', '.join(map(str, left))}")
        await trio.sleep(_POLL_SECONDS)
