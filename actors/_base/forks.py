"""Keeping a forked child away from what belongs to its parent.

A child has copies of the parent's refs, sockets and Trio run, and using any of them would disturb the parent.
So an object that could do that notes `forks.depth` when it is made, and is inherited once the depth differs.
"""

import os
import sys
import weakref
from typing import Protocol

import sniffio

from actors._base.trio_internals import private_of_trio


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


class _Forks:
    depth = 0
    """How many forks lie between this process and the one that imported this module."""


forks = _Forks()
_parents_only: "weakref.WeakSet[_HasDescriptor]" = weakref.WeakSet()


def close_in_children(file: _HasDescriptor) -> None:
    """Close a socket or pipe in each forked child, whose copy would hide this process's end from the peer."""
    _parents_only.add(file)


def _leave_parent() -> None:
    forks.depth += 1
    if descriptors := [fd for file in _parents_only if (fd := file.fileno()) >= 0]:
        # Keep the numbers taken, because the inherited objects may still close them.
        with open(os.devnull, "rb") as nothing:
            for fd in descriptors:
                os.dup2(nothing.fileno(), fd, inheritable=False)
    _parents_only.clear()
    # Trio's thread-local state would make the child take itself for a task or a thread of the parent's run.
    feature = "forking a process that uses Trio"
    vars(private_of_trio("trio._core._run", "GLOBAL_RUN_CONTEXT", feature)).clear()
    vars(private_of_trio("trio._threads", "PARENT_TASK_DATA", feature)).clear()
    sniffio.thread_local.name = None
    if sys.version_info < (3, 13) and (pools := sys.modules.get("concurrent.futures.thread")):
        # A child that was forked on a pool's thread would try to join that thread, itself, when it exits.
        pools._threads_queues.clear()


os.register_at_fork(after_in_child=_leave_parent)
