"""In a newly forked worker: resetting the process, calling its entry function, and exiting."""

import atexit
import contextlib
import faulthandler
import logging
import os
import select
import signal
import socket
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from actors.basics import dataclass
from runtime.base import _platform
from runtime.node.fork._protocol import ARGUMENT_SIZE, FileMemory, Report, send_report


class Entry(NamedTuple):
    main: Callable[[bytes, memoryview, list[int]], int]
    warm_up: Callable[[], Iterable[None]]
    """A spare goes through these steps until its argument comes."""


@dataclass(frozen=True)
class Launch:
    server_pid: int
    lifeline: socket.socket
    memory_size: int
    is_spare: bool
    fds: list[int]  # the descriptors of the request, without the lifeline


def run_child(entry: Entry, launch: Launch, close_server_fds: Callable[[], None]) -> NoReturn:
    """Run the worker and exit. This must not return or raise, because its callers are the server's code."""
    code = 1
    try:
        reset_signals()
        close_server_fds()
        _forget_exit_handlers()
        code = int(_call_entry(entry, launch))
    except SystemExit as exit_request:
        if exit_request.code is None or isinstance(exit_request.code, int):
            code = exit_request.code or 0
        else:
            print(exit_request.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            flush_stdio()
            _shut_down_process_pools()
            atexit._run_exitfuncs()
            flush_stdio()
        finally:
            os._exit(code & 0xFF)


def reset_signals() -> None:
    """Handle signals as a fresh interpreter would, whatever was installed, ignored or blocked."""
    signal.set_wakeup_fd(-1)
    ignored_by_python = {signal.SIGPIPE, signal.SIGXFSZ}
    for number in range(1, signal.NSIG):
        if number not in ignored_by_python and signal.getsignal(number) not in (signal.SIG_DFL, None):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def flush_stdio() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # nobody reads it, or it was closed
            stream.flush()


def _call_entry(entry: Entry, launch: Launch) -> int:
    os.setsid()
    _platform.die_with_parent()
    if os.getppid() != launch.server_pid:
        return 1  # The server died before the parent-death signal was set.
    # Adopt our daemonised subprocesses, so that the server adopts only those of dead workers.
    _platform.adopt_orphans()

    argument_fd, memory_fd, stdout_fd, stderr_fd, *passed_fds = launch.fds
    _redirect_output(stdout_fd, stderr_fd)
    faulthandler.enable(file=2)
    faulthandler.register(_platform.STACK_DUMP_SIGNAL, file=2, all_threads=True)
    memory = memoryview(FileMemory(memory_fd, 0))[: launch.memory_size]
    for fd in memory_fd, *passed_fds:
        os.set_inheritable(fd, False)
    del sys.argv[1:]

    with launch.lifeline:
        # A spare reports last, so that the client can fork another if this one has died while it waited.
        if launch.is_spare:
            _warm_up(entry, argument_fd)
            argument = _read_argument(argument_fd)
            _platform.set_process_name("worker")
        send_report(launch.lifeline, Report.STARTED, os.getpid())
    if not launch.is_spare:
        argument = _read_argument(argument_fd)
    return 1 if argument is None else entry.main(argument, memory, passed_fds)


def _read_argument(argument_fd: int) -> bytes | None:
    with open(argument_fd, "rb") as pipe:
        header, argument = pipe.read(ARGUMENT_SIZE.size), b""
        if len(header) == ARGUMENT_SIZE.size:
            argument = pipe.read(*ARGUMENT_SIZE.unpack(header))
    return argument if header == ARGUMENT_SIZE.pack(len(argument)) else None


def _warm_up(entry: Entry, argument_fd: int) -> None:
    _platform.set_process_name("spare-worker")
    argument = select.poll()
    argument.register(argument_fd, select.POLLIN)
    for _ in entry.warm_up():
        if argument.poll(0):
            return


def _redirect_output(stdout_fd: int, stderr_fd: int) -> None:
    for name, target, fd in (("stdout", 1, stdout_fd), ("stderr", 2, stderr_fd)):
        os.dup2(fd, target)
        os.close(fd)
        stream = os.fdopen(
            target, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False
        )
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _shut_down_process_pools() -> None:
    """Tell executors' processes, such as joblib's, to exit. An exit handler would wait for them.

    An interpreter always runs these hooks. A worker otherwise does not, because they also wait for threads.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.active_children():
        for hook in reversed(vars(threading)["_threading_atexits"]):
            hook()


def _forget_exit_handlers() -> None:
    """Drop the server's exit handlers, but keep those of `logging` and `weakref` working."""
    atexit._clear()
    atexit.register(logging.shutdown)
    finalize: Any = weakref.finalize
    for inherited in list(finalize._registry):
        inherited.atexit = False
    finalize._registered_with_atexit = False
