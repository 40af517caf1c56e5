"""Forking daemons and learning how they end. Their parent runs neither Trio nor a thread, so it can fork."""

import contextlib
import mmap
import os
import signal
from functools import partial

from actors.basics import dataclass
from runtime.daemon._process import on_stop_signal

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT


@dataclass(eq=False)
class Child:
    pid: int
    _stop_flag: mmap.mmap
    returncode: int | None = None

    @property
    def was_told_to_stop(self) -> bool:
        """This stays true if the child then fails, or is killed, as it drains."""
        return bool(self._stop_flag[0]) or self.returncode in (0, *(-each for each in STOP_SIGNALS))


class Children:
    def __init__(self) -> None:
        self.wakeup, self._wake = os.pipe()
        """This becomes readable at each signal, and so when a child ends or is told to stop."""
        for fd in self.wakeup, self._wake:
            os.set_blocking(fd, False)
        self._living: dict[int, Child] = {}
        self._first_handlers = {each: signal.getsignal(each) for each in (signal.SIGCHLD, *STOP_SIGNALS)}
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def fork(self, stdin: int, stdout: int, stderr: int) -> Child | None:
        """Fork a process in a session of its own. Return None in that process."""
        stop_flag = mmap.mmap(-1, 1)
        # The child must not run the parent's handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            if pid := os.fork():
                self._living[pid] = Child(pid, stop_flag)
                return self._living[pid]
            signal.set_wakeup_fd(-1)
            for number, handler in self._first_handlers.items():
                signal.signal(number, handler)
            os.setsid()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        for target, source in enumerate((stdin, stdout, stderr)):
            os.dup2(source, target)
        os.close(self.wakeup)
        os.close(self._wake)
        on_stop_signal.append(partial(_tell_parent, stop_flag))
        return None

    def reap(self) -> list[Child]:
        """Return the children that have ended since the last call."""
        with contextlib.suppress(BlockingIOError):
            os.read(self.wakeup, 4096)
        ended = []
        while self._living and (dead := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append(self._living.pop(dead[0]))
            ended[-1].returncode = os.waitstatus_to_exitcode(dead[1])
        return ended


def _tell_parent(stop_flag: mmap.mmap) -> None:
    stop_flag[0] = 1
    # If the parent is gone, this signal does no harm to the process that has taken its place.
    with contextlib.suppress(OSError):
        os.kill(os.getppid(), signal.SIGCHLD)
