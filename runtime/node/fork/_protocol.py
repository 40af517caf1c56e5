"""What the fork server and its client say to each other.

A launch is one `REQUEST` on the control socket, with descriptors attached. The first of them is
the worker's *lifeline*, a socket on which the client reads `REPORT`s and writes `DUMP_STACK`. The
end of a lifeline's input means "kill this worker"; the end of the control socket's, "kill them all".
A *spare* is forked before its argument is known, and warms up while it waits for that.
Only the server signals a worker, because only a parent knows that a pid has not been reused.
"""

import contextlib
import enum
import mmap
import os
import signal
import socket
import struct

# The memory's size, whether this is a spare, and the number of descriptors. These are the lifeline, the
# pipe that carries the argument, the memory, stdout and stderr, and then the caller's.
REQUEST = struct.Struct("!Q?H")
MAX_FDS = 253  # the most that Linux passes in one message

ARGUMENT_SIZE = struct.Struct("!Q")
"""Comes before the argument, so that a child can tell a whole one from a launch that was given up."""

REPORT = struct.Struct("!Bi")
DUMP_STACK = b"d"


class Report(enum.IntEnum):
    """The kinds of report. Each is sent with the number that its comment names."""

    STARTED = 1  # the pid
    NOT_STARTED = 2  # an errno
    EXITED = 3  # the return code
    OUT_OF_MEMORY = 4  # the return code


def send_report(lifeline: socket.socket, report: Report, number: int) -> None:
    with contextlib.suppress(ConnectionError):  # The client has closed its end.
        lifeline.send(REPORT.pack(report, number))


def kill_group(leader: int) -> None:
    # The group may be empty by now, or hold only processes of another user.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


class FileMemory(mmap.mmap):
    """Memory that a worker shares with its node agent. Large replies are kept further on in its `file`."""

    def __init__(self, fd: int, length: int) -> None:
        self.file = open(fd, "r+b", buffering=0)  # noqa: SIM115  # It takes over the descriptor.
