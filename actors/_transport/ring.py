"""Memory shared with a process on the same machine, through which large payloads pass in pieces.

The reader copies each piece out before it acknowledges the frame that names it, so nothing that a user
holds is ever in here. The memory has no name: the kernel frees it once both ends have let go, or died.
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
        """What `RingReader.open` takes."""
        self.accepted = False
        self.written = 0
        self._freed = 0
        self._origin = 0
        """The count of bytes written that corresponds to the start of the memory."""
        self._has_pages = False

    @classmethod
    def create(cls) -> Self | None:
        """None where there is no such thing, or this process has enough of them."""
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


class RingReader:
    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory

    @classmethod
    def open(cls, pid: int, fd: int, nonce: bytes) -> Self | None:
        """None if the writer is on another machine, in another container, or another user's."""
        path = f"/proc/{pid:d}/fd/{fd:d}"
        with contextlib.suppress(OSError, ValueError):
            if os.readlink(path).startswith(f"/memfd:{_NAME} "):
                with open(path, "rb", buffering=0) as file:
                    if file.read(_NONCE_BYTES) == nonce:
                        return cls(mmap.mmap(file.fileno(), RING_BYTES, access=mmap.ACCESS_READ))
        return None

    def view(self, start: int, length: int) -> memoryview:
        """To be released before `close`."""
        return memoryview(self._memory)[start : start + length]

    def close(self) -> None:
        self._memory.close()
