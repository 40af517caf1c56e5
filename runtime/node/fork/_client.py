"""The Trio side of the fork server: starts it, replaces it if it dies, and asks it for workers."""

import array
import contextlib
import errno
import math
import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import field
from functools import partial
from typing import NoReturn, Self

import trio

import actors
from actors.basics import dataclass
from runtime.base import _platform
from runtime.node.fork._process import ForkedProcess
from runtime.node.fork._protocol import MAX_FDS, REQUEST
from runtime.node.fork._server import serve

SPARE_SECONDS = 2.0
"""A launch that comes this soon after another leaves a spare, which waits this long for the next."""
_STOP_SECONDS = 5.0
_KILL_SECONDS = 2.0
_POLL_SECONDS = 0.002
_OUTPUT_TAIL_BYTES = 4000


class Preforked:
    """A fork server that is forked from this process, so that it need not import its modules again.

    Make it before running Trio or starting a thread. It stands in for the server's `trio.Process`.
    """

    def __init__(self, entry: str) -> None:
        self.control, far_control = socket.socketpair()
        self.output_fd = _platform.open_anonymous_file()
        self._returncode: int | None = None
        with far_control:
            self._pid = os.fork()
            if self._pid == 0:
                self._become_server(entry, far_control)

    @property
    def returncode(self) -> int | None:
        if self._returncode is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            self._returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self._returncode

    async def wait(self) -> int:
        """Poll for the exit code. This is called only when the server is about to end."""
        while (code := self.returncode) is None:  # noqa: ASYNC110
            await trio.sleep(_POLL_SECONDS)
        return code

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            os.kill(self._pid, number)

    def _become_server(self, entry: str, control: socket.socket) -> NoReturn:
        try:
            os.setsid()
            self.control.close()
            nothing = os.open(os.devnull, os.O_RDONLY)
            for source, target in (nothing, 0), (self.output_fd, 1), (self.output_fd, 2):
                os.dup2(source, target)
            os.close(nothing)
            os.close(self.output_fd)
            serve(entry, control)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


class _Server:
    """A handle on one fork server process."""

    def __init__(self, process: trio.Process | Preforked, control: socket.socket, output_fd: int) -> None:
        self.process = process
        self._control = trio.socket.from_stdlib_socket(control)
        self._output_fd: int | None = output_fd
        self._last_output = ""
        self._sending = trio.Lock()

    @classmethod
    async def start(cls, entry: str, python: str, variables: Mapping[str, str] | None) -> Self:
        control, far_control = socket.socketpair()
        with far_control, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(control)
            output_fd = _platform.open_anonymous_file()
            on_failure.callback(os.close, output_fd)
            # Trio spawns from a pool thread that soon ends, so the server cannot have a parent-death
            # signal. It watches the control socket instead.
            process = await trio.lowlevel.open_process(
                [python, "-P", "-m", "runtime.node.fork._server", entry, str(far_control.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output_fd,
                stderr=output_fd,
                pass_fds=[far_control.fileno()],
                env=variables,
                start_new_session=True,
            )
            on_failure.pop_all()
        return cls(process, control, output_fd)

    async def request_fork(self, memory_size: int, is_spare: bool, fds: list[int]) -> None:
        if len(fds) > MAX_FDS:
            raise OSError(errno.EINVAL, f"A worker can be given {MAX_FDS} descriptors, not {len(fds)}")
        request = REQUEST.pack(memory_size, is_spare, len(fds))
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))
        async with self._sending:
            if self._control.fileno() == -1:
                raise BrokenPipeError
            try:
                await self._control.sendmsg([request], [rights])
            except trio.ClosedResourceError:
                raise BrokenPipeError from None

    async def explain_dropped_request(self) -> str:
        # A dying server's sockets close a moment before it can be reaped.
        with trio.move_on_after(_KILL_SECONDS):
            returncode = await self.process.wait()
            self._collect_output()
            return f"The fork server ended with code {returncode}. {self._last_output}".strip()
        return "The fork server dropped a request; it may be out of file descriptors."

    async def stop(self) -> None:
        self._control.close()
        # A server that is still importing does not read the socket, so it needs a signal too.
        for number, seconds in (signal.SIGTERM, _STOP_SECONDS), (signal.SIGKILL, _KILL_SECONDS):
            self.process.send_signal(number)
            with trio.move_on_after(seconds, shield=True):
                await self.process.wait()
        self._collect_output()

    def _collect_output(self) -> None:
        if self._output_fd is not None:
            start = max(0, os.fstat(self._output_fd).st_size - _OUTPUT_TAIL_BYTES)
            self._last_output = os.pread(self._output_fd, _OUTPUT_TAIL_BYTES, start).decode(errors="replace")
            os.close(self._output_fd)
            self._output_fd = None


@dataclass(eq=False)
class _Spare:
    """A process that has been asked for ahead of the next launch. It knows nothing of what it will run."""

    process: ForkedProcess | None = None
    """None until the request has been sent."""
    is_taken: trio.Event = field(default_factory=trio.Event)


class Launcher:
    """Starts worker processes. A simulated cluster substitutes its own `launch` and its own processes."""

    def __init__(
        self, start: Callable[[], Awaitable[_Server]], nursery: trio.Nursery, server: _Server
    ) -> None:
        self._start = start
        self._nursery = nursery
        self._server = server
        self._replacing = trio.Lock()
        self._processes: set[ForkedProcess] = set()
        self._stopped = False
        self._launched_at = -math.inf
        self._spare: _Spare | None = None

    async def launch(self, argument: bytes, *, memory_size: int, fds: Sequence[int] = ()) -> ForkedProcess:
        """Start a process, or raise `OSError`. Cancellation leaves no process behind.

        The child gets copies of `fds`; the caller still has to close its own.
        """
        if not fds and (process := self._take_spare(memory_size)):
            with contextlib.suppress(OSError):  # It has died, or was never forked.
                async with _closing_on_error(process):
                    await process.send_argument(argument)
                    await process.wait_started()
                    return self._watch(process)
        # A server that has just died still looks alive, so it takes a second try to be sure.
        for _ in range(2):
            server = await self._live_server()
            try:
                process = await self._request(server, memory_size, fds, is_spare=False)
                async with _closing_on_error(process):
                    await process.wait_started()
                    await process.send_argument(argument)
                    return self._watch(process)
            except ConnectionError:
                problem = await server.explain_dropped_request()
        raise OSError(problem)

    def expect_another(self, memory_size: int) -> None:
        """Call this after a launch. If launches come one after another, the next finds a process ready.

        Forking, and copying the pages that a worker touches, is otherwise a third of the time to start one.
        """
        now = trio.current_time()
        if now - self._launched_at < SPARE_SECONDS and self._spare is None and not self._stopped:
            self._spare = _Spare()
            self._nursery.start_soon(self._keep_spare, self._spare, memory_size)
        self._launched_at = now

    async def stop(self) -> None:
        self._stopped = True
        try:
            await self._server.stop()
            with trio.move_on_after(_KILL_SECONDS, shield=True):
                for process in list(self._processes):
                    await process.wait()
        finally:
            for process in list(self._processes):
                process.close()

    async def _live_server(self) -> _Server:
        async with self._replacing:
            if self._server.process.returncode is not None and not self._stopped:
                await self._server.stop()
                self._server = await self._start()
                if self._stopped:  # `stop` ran during the start, and saw only the old server.
                    await self._server.stop()
            self._check_not_stopped()
            return self._server

    def _take_spare(self, memory_size: int) -> ForkedProcess | None:
        spare = self._spare
        if spare is None or spare.process is None or len(spare.process.memory) != memory_size:
            return None
        self._spare = None
        spare.is_taken.set()
        return spare.process

    async def _keep_spare(self, spare: _Spare, memory_size: int) -> None:
        try:
            with contextlib.suppress(OSError):  # The next launch will meet the same error, and report it.
                spare.process = await self._request(self._server, memory_size, (), is_spare=True)
                with trio.move_on_after(SPARE_SECONDS):
                    await spare.is_taken.wait()
        finally:
            if not spare.is_taken.is_set():
                self._spare = None
                if spare.process is not None:
                    spare.process.close()

    async def _request(
        self, server: _Server, memory_size: int, fds: Sequence[int], *, is_spare: bool
    ) -> ForkedProcess:
        process = ForkedProcess(memory_size, on_close=self._processes.discard)
        async with _closing_on_error(process):
            await server.request_fork(memory_size, is_spare, [*process.child_fds, *fds])
        process.close_child_fds()
        return process

    def _watch(self, process: ForkedProcess) -> ForkedProcess:
        self._check_not_stopped()
        self._processes.add(process)
        # Always have a waiter, because that is what kills the worker's group if the server dies.
        self._nursery.start_soon(process.wait, name=f"wait for worker {process.pid}")
        return process

    def _check_not_stopped(self) -> None:
        if self._stopped:
            raise OSError("The fork server has been shut down")


@asynccontextmanager
async def _closing_on_error(process: ForkedProcess) -> AsyncIterator[None]:
    try:
        yield
    except BaseException:
        await process.aclose()
        raise


@asynccontextmanager
async def open_fork_server(
    entry: str,
    *,
    python: str = sys.executable,
    variables: Mapping[str, str] | None = None,
    preforked: Preforked | None = None,
) -> AsyncIterator[Launcher]:
    """Start a fork server, and yield a launcher whose processes each call `entry`.

    `entry` is "module:function". It takes `(argument: bytes, memory: memoryview, fds: list[int])` and returns
    the exit code. Its module is imported once, in the background, and must not start threads. A spare
    runs the module's generator `warm_up`, if it has one. Leaving the block kills every process that was
    launched, and their descendants. `preforked` is used as the first server. `variables` replaces this
    process's environment variables.
    """
    start = partial(_Server.start, entry, python, variables)
    async with actors.open_background() as nursery:
        server = _Server(preforked, preforked.control, preforked.output_fd) if preforked else await start()
        launcher = Launcher(start, nursery, server)
        try:
            yield launcher
        finally:
            await launcher.stop()
