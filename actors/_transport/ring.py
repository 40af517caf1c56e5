"""A ring buffer in shared memory, through which large payloads pass to a process on the same machine.

The reader copies each piece out before it acknowledges the frame that names it, so a user's value never
points into the ring. The memory has no name, and the kernel frees it once both ends have closed it or died.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import sys
import weakref
from typing import Self

RING_BYTES = 8 * 1024**2

_NAME = "trio-actors-ring"
_NONCE_BYTES = 16
_MAX_RINGS = 32
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2
_rings: "weakref.WeakSet[RingWriter]" = weakref.WeakSet()


class RingWriter:
    def __init__(self, fd: int) -> None:
        self._fd: int | None = fd
        self._memory = mmap.mmap(fd, 0)
        self._memory[:_NONCE_BYTES] = nonce = os.urandom(_NONCE_BYTES)
        self.offer = [os.getpid(), fd, nonce]
        """The arguments for `RingReader.open` in the other process."""
        self.accepted = False
        self.written = 0
        self._freed = 0
        self._origin = 0
        """The value that `written` had when writing last began at the start of the memory."""
        self._has_pages = False

    @classmethod
    def create(cls) -> Self | None:
        """Make a ring. Return None if the system has no memfd, or if this process has too many rings."""
        # Conda's Pythons are built against a C library too old to give them `os.memfd_create`.
        memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
        if memfd_create is None or len(_rings) >= _MAX_RINGS:
            return None
        if (fd := memfd_create(_NAME.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
            return None
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            on_failure.callback(os.close, fd)
            os.fchmod(fd, 0o600)
            os.ftruncate(fd, RING_BYTES)
            # A reader would die of SIGBUS if it shrank.
            fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK)
            _rings.add(ring := cls(fd))
            on_failure.pop_all()
            return ring
        return None

    @property
    def has_room(self) -> bool:
        return self.written - self._freed < RING_BYTES

    def note_answer(self, accepted: bool) -> None:
        self.accepted = accepted
        self._close_fd()

    def write(self, data: memoryview) -> tuple[int, int]:
        """Take as much of `data` as fits in one piece, and return where it starts and its length."""
        if self.written == self._freed:
            self._origin = self.written  # so that the same pages are used again, while they are in cache
        start = (self.written - self._origin) % RING_BYTES
        length = min(len(data), RING_BYTES - start, RING_BYTES - (self.written - self._freed))
        self._memory[start : start + length] = data[:length]
        self.written += length
        self._has_pages = True
        return start, length

    def free_up_to(self, written: int) -> None:
        self._freed = max(self._freed, written)

    def give_back_pages(self) -> None:
        if self._has_pages and self.written == self._freed:
            self._has_pages = False
            with contextlib.suppress(OSError):
                self._memory.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        _rings.discard(self)
        self._close_fd()
        self._memory.close()

    def _close_fd(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


class RingReader(mmap.mmap):
    @classmethod
    def open(cls, pid: int, fd: int, nonce: bytes) -> Self | None:
        """Map a writer's ring. Return None if the writer is on another machine, container or account."""
        path = f"/proc/{pid:d}/fd/{fd:d}"
        with contextlib.suppress(OSError, ValueError):
            if os.readlink(path).startswith(f"/memfd:{_NAME} "):
                with open(path, "rb", buffering=0) as file:
                    if file.read(_NONCE_BYTES) == nonce:
                        return cls(file.fileno(), RING_BYTES, access=mmap.ACCESS_READ)
        return None

    def view(self, start: int, length: int) -> memoryview:
        """A view of one piece. Release it before calling `close`."""
        return memoryview(self)[start : start + length]
