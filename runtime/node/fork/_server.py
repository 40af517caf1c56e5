"""The fork server: imports the worker's code once, then forks, watches and reaps workers.

It has one thread and serves without Trio. So a fork is safe, and a worker's parent-death signal, which
follows the forking *thread*, comes only when the server really ends.
"""

import contextlib
import errno
import gc
import importlib
import os
import selectors
import signal
import socket
import sys
import time
from typing import NoReturn

from actors.basics import dataclass
from runtime.base import _platform
from runtime.node.fork._child import Entry, Launch, flush_stdio, reset_signals, run_child
from runtime.node.fork._protocol import MAX_FDS, REQUEST, Report, kill_group, send_report

_CLIENT_CHECK_SECONDS = 1.0
_SHUTDOWN_SECONDS = 4.0


@dataclass
class _Worker:
    pid: int
    lifeline: socket.socket
    oom_kills_at_start: int
    killed_by_us: bool = False


class _Server:
    def __init__(self, control: socket.socket, entry: Entry, parent_pid: int) -> None:
        self._control = control
        self._entry = entry
        self._parent_pid = parent_pid
        self._workers: dict[int, _Worker] = {}
        self._oom_kills_explained = 0
        self._stopping = False
        # Not epoll, whose registrations a fork would share with the child.
        self._selector = selectors.PollSelector()
        self._signals, self._signal_writer = socket.socketpair()

    def run(self) -> None:
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self._stop())
        self._selector.register(self._control, selectors.EVENT_READ)
        self._selector.register(self._signals, selectors.EVENT_READ)
        try:
            # A fork of the client can hold the control socket open after the client's death.
            while not self._stopping and os.getppid() == self._parent_pid:
                self._handle_events()
        finally:
            self._end_all_descendants()

    def _stop(self) -> None:
        self._stopping = True

    def _handle_events(self) -> None:
        for key, _ in self._selector.select(_CLIENT_CHECK_SECONDS):
            if key.fileobj is self._control:
                self._handle_request()
            elif key.fileobj is self._signals:
                self._signals.recv(4096)
                self._reap()
            elif key.data.lifeline.fileno() != -1:  # It is closed if this batch reaped the worker.
                self._handle_command(key.data)

    def _handle_request(self) -> None:
        request, fds, _, _ = socket.recv_fds(self._control, REQUEST.size, MAX_FDS)
        if not request:
            self._stop()
        if not fds:
            return
        memory_size, is_spare, fd_count = REQUEST.unpack(request)
        launch = Launch(os.getpid(), socket.socket(fileno=fds[0]), memory_size, is_spare, fds[1:])
        try:
            if len(fds) < fd_count:  # the kernel drops those that we have no room for
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            self._fork(launch)
        except OSError as error:
            with launch.lifeline:
                send_report(launch.lifeline, Report.NOT_STARTED, error.errno or errno.EIO)
        finally:
            for fd in launch.fds:
                os.close(fd)

    def _fork(self, launch: Launch) -> None:
        oom_kills = _platform.oom_kill_count()
        pid = os.fork()
        if pid == 0:
            run_child(self._entry, launch, self._close_sockets)
        self._workers[pid] = _Worker(pid, launch.lifeline, oom_kills)
        self._selector.register(launch.lifeline, selectors.EVENT_READ, self._workers[pid])

    def _close_sockets(self) -> None:
        lifelines = [worker.lifeline for worker in self._workers.values()]
        for sock in (self._control, self._signals, self._signal_writer, *lifelines):
            sock.close()

    def _handle_command(self, worker: _Worker) -> None:
        try:
            command = worker.lifeline.recv(4096)
        except ConnectionError:
            command = b""
        if command:
            os.kill(worker.pid, _platform.STACK_DUMP_SIGNAL)
        else:
            self._kill(worker)

    def _kill(self, worker: _Worker) -> None:
        if not worker.killed_by_us:
            worker.killed_by_us = True
            self._selector.unregister(worker.lifeline)
            os.kill(worker.pid, signal.SIGKILL)  # it may not have made its group yet
            kill_group(worker.pid)

    def _reap(self) -> bool:
        """Collect dead children and kill what they left behind. Returns whether any child remains."""
        try:
            while (dead := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = dead
                _platform.remove_leftovers_of(pid)
                if worker := self._workers.pop(pid, None):
                    self._report_death(worker, os.waitstatus_to_exitcode(status))
        except ChildProcessError:
            return False
        # Live workers adopt their own orphans, so any other child of ours belonged to a dead one.
        # Once we kill that child, we adopt its children and kill them in turn.
        for pid in _platform.child_pids():
            if pid not in self._workers:
                with contextlib.suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
                kill_group(pid)
        return True

    def _report_death(self, worker: _Worker, returncode: int) -> None:
        kill_group(worker.pid)
        report = Report.EXITED
        if not worker.killed_by_us:
            self._selector.unregister(worker.lifeline)
            if returncode == -signal.SIGKILL and self._claim_oom_kill(worker):
                report = Report.OUT_OF_MEMORY
        with worker.lifeline:
            send_report(worker.lifeline, report, returncode)

    def _claim_oom_kill(self, worker: _Worker) -> bool:
        """Return whether the kernel killed this worker for memory. Each counted kill explains one death."""
        explained = max(self._oom_kills_explained, worker.oom_kills_at_start)
        if _platform.oom_kill_count() <= explained:
            return False
        self._oom_kills_explained = explained + 1
        return True

    def _end_all_descendants(self) -> None:
        for worker in self._workers.values():
            self._kill(worker)
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        while self._reap() and time.monotonic() < deadline:
            time.sleep(0.002)


def serve(entry_name: str, control: socket.socket) -> NoReturn:
    parent_pid = os.getppid()
    control.set_inheritable(False)
    reset_signals()
    _platform.set_process_name("fork-server")
    _platform.adopt_orphans()
    _platform.raise_descriptor_limit()

    module, _, function = entry_name.partition(":")
    gc.disable()  # These imports make no garbage, and an environment's first worker waits for them.
    imported = importlib.import_module(module)
    entry = Entry(getattr(imported, function), getattr(imported, "warm_up", tuple))
    flush_stdio()  # Otherwise every child would write the buffered output again.
    gc.freeze()  # a collection in a child would otherwise copy every page that holds an object
    gc.enable()
    _Server(control, entry, parent_pid).run()
    os._exit(0)  # the client is waiting, and tearing down the imports is slow


if __name__ == "__main__":
    serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
