"""What processes cost. CPU time says more than the clock on a machine that is doing anything else."""

import os
import re
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import psutil
import trio

import runtime

_LONG_TIMEOUTS = {
    f"{name}_timeout": 300
    for name in ("silence", "handshake", "unreachable", "node", "restart", "head", "lease")
}
_SETTLING_SECONDS = 8
_IDLE_SECONDS = 31
"""One whole round of the rarest work: the check of a resting link, and a node's question about strays."""
_PER_SECOND = {"ms": 1e3, "µs": 1e6}
_ROLES = {
    "runtime-pair": "parent",
    "runtime-head": "head",
    "runtime-node": "node",
    "fork-server": "node",
    "Ingress": "ingress",
}


def cpu_seconds(pid):
    """From the process's own CPU clock, since /proc counts in hundredths of a second."""
    try:
        return time.clock_gettime(~pid << 3 | 2)
    except OSError:  # It has just ended.
        return 0.0


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def pids_by_role():
    """This process and its descendants. "node" is the agent and its fork server."""
    found = defaultdict(list, client=[os.getpid()])
    for process in psutil.Process().children(recursive=True):
        try:
            found[_ROLES.get(process.name(), "workers")].append(process.pid)
        except psutil.NoSuchProcess:
            continue
    return found


def check(found, expected):
    if found != expected:
        raise AssertionError(f"expected {expected!r:.200}, and got {found!r:.200}")


def open_quiet_cluster(**settings):
    return runtime.open_cluster(settings=runtime.Settings(scaling_events=False, **settings))


class Meter:
    """`effort` scales the repeats and the idle spells."""

    def __init__(self, effort=1, open_cluster=open_quiet_cluster, heartbeat_seconds=1.0):
        self.rows = {}
        self.patient_settings = {**_LONG_TIMEOUTS, "heartbeat_interval": heartbeat_seconds}
        """For the trials that can fill a small machine."""
        self.open_cluster = open_cluster
        self._effort = effort

    def repeats(self, usual):
        return max(1, round(usual * self._effort))

    @contextmanager
    def cpu(self, work, count, unit, *roles):
        """The CPU time that the block costs each role, divided by `count`. They must outlive the block."""
        pids = pids_by_role()
        before = {pid: cpu_seconds(pid) for role in roles for pid in pids[role]}
        # Looking for the processes is not part of the client's work.
        before[os.getpid()] = time.process_time()
        yield
        own = time.process_time()
        pids = pids_by_role()
        for role in roles:
            spent = sum(
                (own if role == "client" else cpu_seconds(pid)) - before.get(pid, 0) for pid in pids[role]
            )
            self.rows[f"{work}: {role} CPU, {unit}"] = spent / count * _PER_SECOND[unit]

    async def idle(self, work, count, *roles):
        await trio.sleep(_SETTLING_SECONDS * self._effort)
        with self.cpu(work, count * _IDLE_SECONDS * self._effort, "ms", *roles):
            await trio.sleep(_IDLE_SECONDS * self._effort)
