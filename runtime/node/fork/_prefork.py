"""A fork server split off from a process that has imported the same modules, to save doing so again."""

import os
import signal
import socket
import traceback
from typing import NoReturn

import trio

from runtime.base import _platform
from runtime.node.fork._server import serve

_POLL_SECONDS = 0.002


class Preforked:
    """Make it before running Trio or starting a thread. It stands in for the server's `trio.Process`."""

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
        """By polling, as it is only awaited when it is about to end."""
        while (code := self.returncode) is None:  # noqa: ASYNC110
            await trio.sleep(_POLL_SECONDS)
        return code

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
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
