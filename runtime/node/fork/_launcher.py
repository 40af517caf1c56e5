"""What a node agent needs from whatever starts its workers."""

from collections.abc import Sequence
from typing import Protocol

import trio


class Process(Protocol):
    """A worker process. Its stdin is /dev/null."""

    pid: int
    memory: memoryview
    """Writable bytes shared with the child, zeroed at first. They outlast the child, until `aclose`."""
    stdout: trio.abc.ReceiveStream
    stderr: trio.abc.ReceiveStream
    out_of_memory: bool
    """After `wait`: whether the kernel killed it for want of memory."""

    async def wait(self) -> int:
        """The exit code, or minus the signal. Any number of tasks may wait."""

    def kill(self) -> None:
        """SIGKILL the child and its process group. Does nothing after its death."""

    def dump_stack(self) -> None:
        """Make the child write every thread's Python stack to its stderr, even if the GIL is held."""

    async def aclose(self) -> None:
        """Kill the child if it lives, and free its pipes and memory, even when cancelled."""


class Launcher(Protocol):
    async def launch(self, argument: bytes, *, memory_size: int, fds: Sequence[int] = ()) -> Process:
        """Start a process, or raise `OSError`. Cancellation leaves no process behind.

        The child gets copies of `fds`; the caller still has to close its own.
        """
