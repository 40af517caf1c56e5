"""Checks that a block of a test leaves nothing behind. They only look: nothing is killed or closed."""

import contextlib
import gc
import os
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator

import psutil
import trio

from actors._local.inspection import descendants
from actors._local.runners import is_idle_runner

_PATIENCE_SECONDS = 5.0
_LOOK_INTERVAL_SECONDS = 0.01
_ENVIRONMENT_READS = 50


class LeakError(AssertionError):
    """Something that was started or opened inside the checked block is still there."""


@contextlib.contextmanager
def check_process_leaks(*, patience: float = _PATIENCE_SECONDS) -> Iterator[None]:
    """Raise `LeakError` if the `with` block leaves processes, file descriptors or threads behind.

    They get `patience` real seconds to end. If the block raises, nothing is checked.
    """
    with _watch_process() as find_leaks:
        yield
        for _ in _while_leaking(find_leaks, patience):
            time.sleep(_LOOK_INTERVAL_SECONDS)


@contextlib.asynccontextmanager
async def check_leaks(*, patience: float = _PATIENCE_SECONDS) -> AsyncIterator[None]:
    """The `async with` form of `check_process_leaks`. It also finds leaked Trio tasks."""
    root = trio.lowlevel.current_root_task()
    assert root is not None
    tasks_before = set(descendants(root))
    with _watch_process() as find_process_leaks:

        def find_leaks() -> list[str]:
            new = (task for task in descendants(root) if task not in tasks_before)
            tasks = [f"task {task.name}" for task in new if not is_idle_runner(task)]
            return tasks + find_process_leaks()

        yield
        for _ in _while_leaking(find_leaks, patience):
            await _let_tasks_run()


def _while_leaking(find_leaks: Callable[[], list[str]], patience: float) -> Iterator[None]:
    waited = 0.0  # The search itself is not counted, since with many processes it can take seconds.
    while leaks := find_leaks():
        if waited >= patience:
            raise LeakError("\n  ".join([f"Still there {patience:g} s after the block ended:", *leaks]))
        began = time.monotonic()
        yield
        waited += time.monotonic() - began


async def _let_tasks_run() -> None:
    # Trio must never be idle here: an autojump clock would fire the test's timeouts, and would let
    # a leaked task finish its sleep and get away.
    until = time.monotonic() + _LOOK_INTERVAL_SECONDS
    while time.monotonic() < until:
        await trio.lowlevel.checkpoint()
        time.sleep(0.0002)  # noqa: ASYNC251


@contextlib.contextmanager
def _watch_process() -> Iterator[Callable[[], list[str]]]:
    """Yields a function that describes the processes, descriptors and threads that are new."""
    pids_before = _pids()
    fds_before = _open_fds()
    threads_before = set(threading.enumerate())
    collected = False

    def find_leaks() -> list[str]:
        nonlocal collected
        if not collected and _open_fds() - fds_before:
            collected = True
            gc.collect()  # a descriptor that only garbage holds is as good as closed
        threads = [each for each in threading.enumerate() if each not in threads_before]
        return [
            *_describe_processes(_pids() - pids_before, marker),
            *(_describe_fd(fd) for fd, _, _ in sorted(_open_fds() - fds_before)),
            *(f"thread {thread.name}" for thread in threads if not _is_exempt(thread)),
        ]

    # A daemon is no longer our descendant, but it keeps our environment variables. Each block sets a variable
    # of its own, so checks can nest, and other tests' processes are never blamed on this one.
    marker = f"ACTORS_LEAK_CHECK_{secrets.token_hex(8).upper()}"
    os.environ[marker] = "1"
    try:
        yield find_leaks
    finally:
        os.environ.pop(marker, None)


def _pids() -> set[int]:
    """A cluster's spare worker ends by itself, so it counts only from when an actor takes it."""
    return {pid for pid in psutil.pids() if not _is_spare(pid)}


def _is_spare(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", "rb", buffering=0) as name:
        return name.read(16) == b"spare-worker\n"
    return False


def _describe_processes(pids: set[int], marker: str) -> Iterator[str]:
    for pid in sorted(pids):
        with contextlib.suppress(psutil.Error):  # it has just ended, or it is another user's
            process = psutil.Process(pid)
            descends_from_us = any(parent.pid == os.getpid() for parent in process.parents())
            if process.status() == psutil.STATUS_ZOMBIE:
                # Any other zombie is dead, and for its own parent to collect.
                if process.ppid() == os.getpid():
                    yield f"process {pid} ({process.name()}), dead but never waited for"
            elif descends_from_us or _has_variable(process, marker):
                yield f"process {pid}: {' '.join(process.cmdline())[:200]}"


def _has_variable(process: psutil.Process, name: str) -> bool:
    # A new daemon is often in the middle of an exec, when its environment reads as empty or cut short.
    previous = None
    for _ in range(_ENVIRONMENT_READS):
        environment = process.environ()
        if name in environment:
            return True
        is_kernel_thread = not environment and not process.exe()
        if is_kernel_thread or (environment and environment == previous):
            break
        if not environment:
            time.sleep(0.002)
        previous = environment
    return False


def _open_fds() -> set[tuple[int, int, int]]:
    """Each descriptor with its device and inode, because a closed one's number is soon reused."""
    found = set()
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor
            status = os.fstat(fd)
            found.add((fd, status.st_dev, status.st_ino))
    return found


def _describe_fd(fd: int) -> str:
    try:
        return f"file descriptor {fd}: {os.readlink(f'/dev/fd/{fd}')}"
    except OSError:
        return f"file descriptor {fd}"


def _is_exempt(thread: threading.Thread) -> bool:
    """Whether this is a thread that Trio's pool keeps, or a foreign one whose end Python cannot see."""
    target_module = getattr(getattr(thread, "_target", None), "__module__", None)
    return target_module == "trio._core._thread_cache" or isinstance(thread, threading._DummyThread)
