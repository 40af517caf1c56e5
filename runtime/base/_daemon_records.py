"""The folder `daemons/` of a home, which lists the processes that were started from it.

Machines and containers may share a home, and a pid means something only where it was given out. So a record
says where it was written, and its process holds a lock on it, which tells the others that it is still in use.
"""

import contextlib
import fcntl
import os
import secrets
from dataclasses import field
from pathlib import Path
from typing import BinaryIO, Literal

from actors.basics import dataclass
from runtime.base._platform import is_of_this_boot, machine_name, pid_namespace, process_start
from runtime.base._records import DamagedRecord, draft_record, read_record

Role = Literal["head", "node", "store", "supervisor"]

_DOUBTFUL_RECORDS_KEPT = 256


@dataclass(frozen=True)
class DaemonRecord:
    """A head, a node, a key store or a supervisor that was started from a home."""

    role: Role
    pid: int
    details: dict[str, str] = field(hash=False)
    started: str = field(repr=False)
    """The process's start stamp, which distinguishes it from a later process with the same pid."""
    machine: str = ""
    namespace: str = ""
    """The pid namespace. Release 0.1.0 recorded neither this nor the machine."""

    @property
    def is_beside_head(self) -> bool:
        """Whether this is the node that was started together with the head."""
        return self.details.get("beside_head") == "True"

    def is_running(self) -> bool:
        return self.namespace in ("", pid_namespace()) and process_start(self.pid) == self.started

    def signal(self, sig: int) -> None:
        """Send a signal to the daemon, unless it has ended."""
        if self.is_running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, sig)


class OwnRecord:
    """This process's record."""

    def __init__(self, folder: Path, role: Role) -> None:
        # No file name is used twice, so deleting a stale record can never remove a new one.
        self.file = folder / f"{role}-{os.getpid()}-{secrets.token_hex(4)}.json"
        self._role = role
        self._lock: BinaryIO | None = None

    def write(self, details: dict[str, str]) -> None:
        pid = os.getpid()
        place = {"started": process_start(pid), "machine": machine_name(), "namespace": pid_namespace()}
        with draft_record(self.file, role=self._role, pid=pid, details=details, **place) as draft:
            lock = draft.open("ab")
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.replace(self.file)
        self.close()
        self._lock = lock

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def remove(self) -> None:
        self.close()
        self.file.unlink(missing_ok=True)


def read_daemons(folder: Path) -> list[DaemonRecord]:
    """List the daemons that run here or may run elsewhere, and delete the records of the others."""
    daemons, doubtful = [], []
    for file in sorted(folder.glob("*.json")):
        try:
            daemon = read_record(file, DaemonRecord)
        except DamagedRecord:
            daemon = None
        if daemon is None or _has_ended(daemon, file):
            file.unlink(missing_ok=True)
            continue
        daemons.append(daemon)
        if not daemon.is_running() and not _is_locked(file):
            with contextlib.suppress(OSError):
                doubtful.append((file.stat().st_mtime, file))
    # A file system may not show one machine's locks to another, so these go only once they are many.
    for _, file in sorted(doubtful)[:-_DOUBTFUL_RECORDS_KEPT]:
        file.unlink(missing_ok=True)
    return daemons


def _has_ended(daemon: DaemonRecord, file: Path) -> bool:
    has_our_kernel = is_of_this_boot(daemon.started)
    if has_our_kernel and daemon.namespace in ("", pid_namespace()):
        return not daemon.is_running()
    # It is from another container, from before a reboot, or from another machine.
    return (has_our_kernel or daemon.machine == machine_name()) and not _is_locked(file)


def _is_locked(file: Path) -> bool:
    try:
        with file.open("rb") as opened:
            fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
            # Its process may have just replaced the file, and let go of the old one.
            return not os.path.samestat(os.fstat(opened.fileno()), file.stat())
    except OSError as error:
        return isinstance(error, BlockingIOError)
