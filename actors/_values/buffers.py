"""Memory for the large buffers of messages: the sender's snapshot of an array, and the receiver's array.

Faulting in new pages costs ten times as much as copying into them, and `malloc` gives the pages of a few
large buffers back as soon as they are freed. So while a link carries large messages, buffers that nothing
refers to any more are used again. That halves the time to send a DataFrame of 10 MB.
"""

import mmap
import sys
import threading
import weakref
from collections import deque

_LARGEST_REUSED_BYTES = 16 * 1024**2
_POOL_BYTES = 32 * 1024**2
_MAX_EXAMINED = 16


class _Block(bytearray):
    is_snapshot = False


class _MappedBlock(mmap.mmap):
    is_snapshot = False


class BufferPool:
    """The latest blocks, oldest first, whether or not they are still in use."""

    def __init__(self) -> None:
        self._blocks: deque[_Block] = deque()
        self._bytes = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> _Block:
        # Nobody waits for the lock, because a forked child may have inherited it while it was held.
        if not self._lock.acquire(blocking=False):
            return _Block(size)
        try:
            return self._take(size + -size % (1 << max(0, size.bit_length() - 4)))
        finally:
            self._lock.release()

    def _take(self, size: int) -> _Block:
        blocks = self._blocks
        for _ in range(min(len(blocks), _MAX_EXAMINED)):
            blocks.rotate(-1)
            # The two references are the deque's, and the argument of `getrefcount`. Each view adds one.
            if len(blocks[-1]) == size and sys.getrefcount(blocks[-1]) <= 2:
                return blocks[-1]
        blocks.append(block := _Block(size))
        self._bytes += size
        while self._bytes > _POOL_BYTES:
            self._bytes -= len(blocks.popleft())
        return block


_pool = weakref.ref(BufferPool())


def keep_buffers() -> BufferPool:
    """Reuse buffers for as long as anybody keeps a reference to the result."""
    global _pool
    _pool = weakref.ref(pool := _pool() or BufferPool())
    return pool


def allocate(size: int, *, is_snapshot: bool = False) -> memoryview:
    """Return a writable buffer. The caller must overwrite all of it."""
    block: _Block | _MappedBlock
    if size > _LARGEST_REUSED_BYTES:
        block = _MappedBlock(-1, size, mmap.MAP_PRIVATE)  # A `bytearray` would first be filled with zeros.
    else:
        block = pool.take(size) if (pool := _pool()) else _Block(size)
    block.is_snapshot = is_snapshot
    return memoryview(block)[:size]


def snapshot_of(view: memoryview) -> memoryview:
    """Return the bytes of a view in C order, in a form that nothing can change."""
    if view.c_contiguous and _is_snapshot(view.obj):
        return view.cast("B").toreadonly()
    if not view.c_contiguous:
        return memoryview(view.tobytes())
    copy = allocate(view.nbytes, is_snapshot=True)
    copy[:] = view.cast("B")
    return copy.toreadonly()


def _is_snapshot(owner: object) -> bool:
    return isinstance(owner, _Block | _MappedBlock) and owner.is_snapshot


def writable(view: memoryview) -> memoryview:
    """Return a received buffer itself if it may be written to, and otherwise a copy."""
    if not view.readonly:
        return view
    if view.nbytes < mmap.PAGESIZE or not view.c_contiguous:
        return memoryview(bytearray(view))
    copy = allocate(view.nbytes)
    copy[:] = view.cast("B")
    return copy
