"""A starter's handle on a head or node that `runtime.launch._pair` forks."""

import contextlib
import os
import struct
from typing import NamedTuple

import trio

from runtime.base._pipes import open_pipe
from runtime.base._platform import process_start

NUMBER = struct.Struct("!i")


class Descriptors(NamedTuple):
    """Each role's are one argument, with commas between."""

    stdin: int
    stdout: int
    stderr: int
    news: int
    """Gets two `NUMBER`s: its pid, and in the end its return code."""


UNKNOWN_EXIT = 256
"""Somebody killed the parent, which alone could have told."""

_ORPHAN_POLL_SECONDS = 0.02


class PairMember:
    """It stands in for a `trio.Process`. Set `parent` once that has been given `far_ends`."""

    parent: trio.Process

    def __init__(self, log_fd: int, ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> None:
        """Closing each stack closes that side's ends of the pipes."""
        self.stdin, far_stdin = open_pipe(ours, theirs, we_read=False)
        self.stdout, far_stdout = open_pipe(ours, theirs, we_read=True)
        self._news, far_news = open_pipe(ours, theirs, we_read=True)
        self.far_ends = Descriptors(far_stdin, far_stdout, log_fd, far_news)
        self.returncode: int | None = None
        self._pid = 0
        self._started: str | None = None
        self._is_orphan = False

    @property
    def pid(self) -> int:
        """Zero until it has been forked."""
        self._take_news()
        return self._pid

    async def wait(self) -> int:
        """For one task at a time."""
        await trio.lowlevel.checkpoint()
        self._take_news()
        while self.returncode is None:
            if self._is_orphan:
                await trio.sleep(_ORPHAN_POLL_SECONDS)
            else:
                await trio.lowlevel.wait_readable(self._news.fileno())
            self._take_news()
        return self.returncode

    def send_signal(self, number: int) -> None:
        if not self.pid:
            self.parent.send_signal(number)
        elif self._is_running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def _is_running(self) -> bool:
        return self._started is not None and process_start(self._pid) == self._started

    def _take_news(self) -> None:
        while self.returncode is None and not self._is_orphan:
            try:
                data = os.read(self._news.fileno(), NUMBER.size)
            except BlockingIOError:
                return
            if not data:
                self._is_orphan = True
            elif self._pid:
                [self.returncode] = NUMBER.unpack(data)
            else:
                [self._pid] = NUMBER.unpack(data)
                self._started = process_start(self._pid)
        if self.returncode is None and not self._is_running():
            self.returncode = UNKNOWN_EXIT
