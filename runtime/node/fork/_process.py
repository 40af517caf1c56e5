"""The client's handle on one forked worker."""

import contextlib
import os
import signal
import socket
from collections.abc import Callable

import trio

from runtime.base import _platform
from runtime.base._pipes import open_pipe
from runtime.node.fork._protocol import ARGUMENT_SIZE, DUMP_STACK, REPORT, FileMemory, Report, kill_group

_DEATH_SECONDS = 5.0
_ORPHAN_POLL_SECONDS = 0.002


class ForkedProcess:
    """A worker process. This object is made before the fork, so `aclose` can undo a launch at any stage."""

    def __init__(self, memory_size: int, on_close: Callable[["ForkedProcess"], None]) -> None:
        self.pid = 0
        self.out_of_memory = False
        """After `wait`: whether the kernel killed the worker because memory ran out."""
        self._returncode: int | None = None
        self._start_stamp: str | None = None
        self._reading = trio.Lock()
        self._on_close = on_close
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            self._lifeline, far_lifeline = socket.socketpair()
            ours.callback(_close_socket, self._lifeline)
            theirs.enter_context(far_lifeline)
            self._lifeline.setblocking(False)

            # An empty file cannot be mapped.
            memory_fd = _platform.open_anonymous_file(max(memory_size, 1))
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(os.close, memory_fd)
                mapping = FileMemory(memory_fd, 0)
                on_failure.pop_all()
            self.memory = memoryview(mapping)[:memory_size]
            """Bytes shared with the worker, zeroed at first. They outlast the worker, until `aclose`."""
            ours.callback(_unmap, self.memory, mapping)

            self._argument_pipe, argument_fd = open_pipe(ours, theirs, we_read=False)
            self.stdout, stdout_fd = open_pipe(ours, theirs, we_read=True)
            self.stderr, stderr_fd = open_pipe(ours, theirs, we_read=True)
            self.child_fds = [far_lifeline.fileno(), argument_fd, memory_fd, stdout_fd, stderr_fd]
            self._our_ends, self._child_ends = ours.pop_all(), theirs.pop_all()

    def close_child_fds(self) -> None:
        """Call once the server has been sent them."""
        self._child_ends.close()

    async def wait_started(self) -> None:
        """Raises `ConnectionError` if the server has dropped the request."""
        match await self._read_report():
            case (Report.STARTED, pid):
                self.pid, self._start_stamp = pid, _platform.process_start(pid)
            case (Report.NOT_STARTED, code):
                raise OSError(code, f"Could not fork a worker: {os.strerror(code)}")
            case (_, returncode):
                raise OSError(f"A worker ended with code {returncode} as soon as it was forked")
            case None:
                raise ConnectionResetError("The fork server dropped the request")

    async def send_argument(self, argument: bytes) -> None:
        # If the child is dead already, its next report will say why.
        with contextlib.suppress(trio.BrokenResourceError):
            await self._argument_pipe.send_all(ARGUMENT_SIZE.pack(len(argument)) + argument)
        self._argument_pipe.close()

    async def wait(self) -> int:
        """Return the exit code, or minus the signal. Any number of tasks may wait."""
        # Whichever waiter comes first does the reading, so this works even when the others are cancelled.
        async with self._reading:
            if self._returncode is None:
                self._returncode = await self._learn_returncode()
            return self._returncode

    def kill(self) -> None:
        """Have the server SIGKILL the worker and its process group."""
        with contextlib.suppress(OSError):  # dead or closed already
            self._lifeline.shutdown(socket.SHUT_WR)

    def dump_stack(self) -> None:
        """Make the worker write every thread's Python stack to its stderr, even if the GIL is held."""
        with contextlib.suppress(OSError):
            self._lifeline.send(DUMP_STACK)

    async def aclose(self) -> None:
        """Kill the worker if it is alive, and free its pipes and memory, even when cancelled."""
        self.kill()
        try:
            if self.pid:
                with trio.move_on_after(_DEATH_SECONDS, shield=True):
                    await self.wait()
        finally:
            self.close()
        await trio.lowlevel.checkpoint()

    def close(self) -> None:
        """Free the pipes and memory without waiting. The server kills the worker when its lifeline closes."""
        if self._returncode is None:
            self._returncode = -signal.SIGKILL
        self._child_ends.close()
        self._our_ends.close()
        self._on_close(self)

    async def _learn_returncode(self) -> int:
        if report := await self._read_report():
            kind, returncode = report
            self.out_of_memory = kind == Report.OUT_OF_MEMORY
            return returncode
        # The server has died. Its death kills the worker, but not the worker's own children.
        if _platform.process_start(self.pid) in (self._start_stamp, None):
            kill_group(self.pid)
        # Callers take the shared memory as final, so the worker must really have stopped running.
        while self._start_stamp and _platform.process_start(self.pid) == self._start_stamp:  # noqa: ASYNC110
            await trio.sleep(_ORPHAN_POLL_SECONDS)
        return -signal.SIGKILL

    async def _read_report(self) -> tuple[int, int] | None:
        """Return the server's next report, or None once the lifeline has closed."""
        while self._lifeline.fileno() != -1:
            try:
                data = self._lifeline.recv(REPORT.size)
            except BlockingIOError:
                with contextlib.suppress(trio.ClosedResourceError):
                    await trio.lowlevel.wait_readable(self._lifeline)
            except ConnectionError:
                break
            else:
                return REPORT.unpack(data) if data else None
        return None


def _close_socket(sock: socket.socket) -> None:
    trio.lowlevel.notify_closing(sock)
    sock.close()


def _unmap(view: memoryview, mapping: FileMemory) -> None:
    mapping.file.close()
    # If someone still holds a view of the memory, it is unmapped when that view is released.
    with contextlib.suppress(BufferError):
        view.release()
        mapping.close()
