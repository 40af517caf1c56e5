"""What a supervisor's record says about its daemons, and how `runtime start` waits on that."""

import json
import signal
import time
from dataclasses import asdict

import trio

from actors.basics import dataclass
from runtime.base._daemon_records import DaemonRecord, Role
from runtime.base._home import Home
from runtime.base._records import structure
from runtime.base._settings import ConfigError
from runtime.launch._starter import START_SECONDS, log_of

RETRY_NOW = signal.SIGUSR1
"""Tells a supervisor to cut its backoff short."""

_POLL_SECONDS = 0.02
_RECENT_SECONDS = 60.0


@dataclass(frozen=True)
class Supervised:
    pid: int
    """Zero until the daemon is ready."""
    is_stopping: bool
    is_joined: bool
    """Whether this is a node that was started with `--address`."""
    failed_starts: int
    problem: str
    died_at: float


def describe(state: Supervised) -> str:
    return json.dumps(asdict(state))


def _state_of(supervisor: DaemonRecord, role: Role) -> Supervised | None:
    text = supervisor.details.get(role)
    return structure(json.loads(text), Supervised) if text else None


def find_supervisor(home: Home, role: Role) -> DaemonRecord | None:
    """Find the supervisor of the head, or of the node beside it."""
    for each in home.running("supervisor"):
        if (state := _state_of(each, role)) and not state.is_joined:
            return each
    return None


def find_restarted_join(home: Home, options: str) -> DaemonRecord | None:
    """Find the supervisor of a joined node with these options that is down, or has only just died."""
    for each in home.running("supervisor"):
        state = _state_of(each, "node")
        if state and each.details["options"] == options and not state.is_stopping:
            is_up = any(node.pid == state.pid for node in home.running("node"))
            if not is_up or time.time() - state.died_at < _RECENT_SECONDS:
                return each
    return None


async def wait_settled(
    home: Home, supervisor: DaemonRecord | None, role: Role, *, for_restart: bool = True
) -> DaemonRecord | None:
    """Wait out a restart or a stop. Return the daemon, or None if the supervisor no longer has it.

    Raises `ConfigError` if the next try to start the daemon fails.
    """
    failed_before = None
    with trio.move_on_after(START_SECONDS):
        while True:
            latest = [
                each for each in home.running("supervisor") if supervisor and each.pid == supervisor.pid
            ]
            if not latest or (state := _state_of(latest[0], role)) is None:
                return None
            if not state.is_stopping:
                daemon = next((each for each in home.running(role) if each.pid == state.pid), None)
                if daemon or not for_restart:
                    return daemon
                if failed_before is None and not state.pid:
                    failed_before = state.failed_starts
                    latest[0].signal(RETRY_NOW)
                # The first try after a death may find a port still held by the dying daemon's children.
                if (
                    failed_before is not None
                    and state.failed_starts > max(failed_before, 2)
                    and state.problem
                ):
                    raise ConfigError(
                        f"The {role} has died, and cannot start again: {state.problem.rstrip('.')}. Its "
                        "supervisor keeps trying; to start it with other options, run `runtime stop` first."
                    )
            await trio.sleep(_POLL_SECONDS)
    doing = "stopping" if state and state.is_stopping else "starting again"
    raise ConfigError(f"The {role} is still {doing}; see {log_of(role, home)}, or run `runtime stop`.")
