"""The launcher's handle on a head or node that `runtime.launch._pair` forks."""

import contextlib
import os
import struct
from typing import NamedTuple

import trio

from runtime.base._pipes import open_pipe
from runtime.base._platform import process_start

NUMBER = struct.Struct("!i")


class Descriptors(NamedTuple):
    """The descriptors of the head or of the node. They are passed as one comma-separated argument."""

    stdin: int
    stdout: int
    stderr: int
    reports: int
    """The pair writes two `NUMBER`s here: the process's pid, and later its return code."""


UNKNOWN_EXIT = 256
"""The return code if the pair's parent was killed, as only the parent can learn the real one."""

_ORPHAN_POLL_SECONDS = 0.02


class PairMember:
    """Stands in for a `trio.Process`. Start the pair with `far_ends`, and then set `parent`."""

    parent: trio.Process

    def __init__(self, log_fd: int, ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> None:
        """Closing each stack closes that side's ends of the pipes."""
        self.stdin, far_stdin = open_pipe(ours, theirs, we_read=False)
        self.stdout, far_stdout = open_pipe(ours, theirs, we_read=True)
        self._reports, far_reports = open_pipe(ours, theirs, we_read=True)
        self.far_ends = Descriptors(far_stdin, far_stdout, log_fd, far_reports)
        self.returncode: int | None = None
        self._pid = 0
        self._start_stamp: str | None = None
        self._is_orphan = False

    @property
    def pid(self) -> int:
        """The process's pid, or zero until it has been forked."""
        self._read_reports()
        return self._pid

    async def wait(self) -> int:
        """Wait for the return code. Only one task may wait at a time."""
        await trio.lowlevel.checkpoint()
        self._read_reports()
        while self.returncode is None:
            if self._is_orphan:
                await trio.sleep(_ORPHAN_POLL_SECONDS)
            else:
                await trio.lowlevel.wait_readable(self._reports.fileno())
            self._read_reports()
        return self.returncode

    def send_signal(self, number: int) -> None:
        if not self.pid:
            self.parent.send_signal(number)
        elif self._is_running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def _is_running(self) -> bool:
        return self._start_stamp is not None and process_start(self._pid) == self._start_stamp

    def _read_reports(self) -> None:
        while self.returncode is None and not self._is_orphan:
            try:
                data = os.read(self._reports.fileno(), NUMBER.size)
            except BlockingIOError:
                return
            if not data:
                self._is_orphan = True
            elif self._pid:
                [self.returncode] = NUMBER.unpack(data)
            else:
                [self._pid] = NUMBER.unpack(data)
                self._start_stamp = process_start(self._pid)
        if self.returncode is None and not self._is_running():
            self.returncode = UNKNOWN_EXIT
