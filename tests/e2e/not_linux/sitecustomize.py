"""With this folder on PYTHONPATH, our code finds none of what Linux has and macOS lacks.

Other libraries still find Linux, since they have their own code for macOS, which cannot run here.
"""

import errno
import fcntl
import importlib.util
import mmap
import os
import select
import signal
import socket
import sys

_OURS = tuple(os.path.dirname(importlib.util.find_spec(name).origin) for name in ("actors", "runtime"))
_LINUX_FOLDERS = "/proc", "/sys", "/dev/shm", "/etc/machine-id"
_LINUX_FUNCTIONS = "prctl", "memfd_create", "malloc_trim", "mallopt", "fallocate", "syscall"
_LINUX_NAMES = {
    os: (
        *("memfd_", "MFD_", "sched_getaffinity", "sched_setaffinity", "pidfd_", "eventfd", "timerfd"),
        *("splice", "copy_file_range", "posix_fallocate", "posix_fadvise", "fdatasync", "getrandom"),
        *("pipe2", "waitid", "O_TMPFILE", "O_PATH", "O_DIRECT"),
    ),
    signal: ("SIGRTMIN", "SIGRTMAX", "SIGPWR", "pidfd_", "sigtimedwait", "sigwaitinfo"),
    mmap: ("MADV_REMOVE", "MADV_HUGEPAGE", "MADV_DONTFORK", "MAP_POPULATE"),
    fcntl: ("F_ADD_SEALS", "F_SEAL_", "F_SETPIPE_SZ"),
    socket: ("SO_PEERCRED", "TCP_USER_TIMEOUT", "TCP_KEEPIDLE", "TCP_QUICKACK", "TCP_CORK", "MSG_CMSG_"),
    select: ("epoll", "EPOLL", "POLLRDHUP"),
}


def _is_from_us():
    frame = sys._getframe(1).f_back
    return frame is not None and frame.f_code.co_filename.startswith(_OURS)


def _is_for_us():
    """Whether our code is what asks, itself or through the standard library."""
    frame = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
        if "importlib" in frame.f_code.co_filename:
            return False
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(_OURS)


def _hide(module, prefixes):
    hidden = {name: vars(module).pop(name) for name in list(vars(module)) if name.startswith(prefixes)}

    def look_up(name):
        if name not in hidden or _is_from_us():
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return hidden[name]

    module.__getattr__ = look_up


def _look_up_in_sys(name):
    if name != "platform":
        raise AttributeError(f"module 'sys' has no attribute {name!r}")
    return "darwin" if _is_from_us() else "linux"


def _refuse(event, arguments):
    if event == "ctypes.dlsym" and arguments[1] in _LINUX_FUNCTIONS and _is_for_us():
        raise AttributeError(f"symbol not found: {arguments[1]}")
    is_about_file = event in ("open", "os.listdir", "os.scandir")
    if is_about_file and str(arguments[0]).startswith(_LINUX_FOLDERS) and _is_for_us():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), arguments[0])


def _readlink(path, *, dir_fd=None, real=os.readlink):
    if str(path).startswith(_LINUX_FOLDERS) and _is_for_us():  # It has no audit event.
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return real(path, dir_fd=dir_fd)


for _module, _prefixes in _LINUX_NAMES.items():
    _hide(_module, _prefixes)
del sys.platform
sys.__getattr__ = _look_up_in_sys
os.readlink = _readlink
sys.addaudithook(_refuse)
