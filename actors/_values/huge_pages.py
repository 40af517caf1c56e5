"""Keeping a large segment in pages of 2 MiB, where Linux allows it.

With small pages, making, mapping and freeing 200 MB takes longer than reading it twenty times on two cores.
Most systems do not give a memory file huge pages by themselves, but they do when asked with MADV_COLLAPSE.

They pay only for memory that is used again. A virtual machine may give its free huge pages back to its host,
and the first write to one then takes six times as long as with small pages.
"""

import ctypes
import mmap
import os
import re
import sys
from functools import cache

_HUGE_PAGE = 2 * 1024**2
_SMALLEST_BYTES = 4 * _HUGE_PAGE
_STEP = 8 * _HUGE_PAGE
_MADV_COLLAPSE = 25
_MAP_FIXED = 0x10


def suits_huge_pages(size: int) -> bool:
    return size >= _SMALLEST_BYTES and _is_supported()


@cache
def _is_supported() -> bool:
    # Before 6.11, /proc/self/pagemap shows a huge page of a file as if this process had written to it.
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return sys.platform == "linux" and version >= (6, 11) and mmap.PAGESIZE == 4096 and sys.maxsize > 2**32


def round_to_huge_pages(size: int) -> int:
    """Linux starts an anonymous mapping of such a size at a huge page, which it does not do for a file's."""
    return size + -size % _HUGE_PAGE


def map_over(address: int, length: int, fd: int, protection: int) -> None:
    """Replace the start of a mapping of ours with a private mapping of a file."""
    flags = mmap.MAP_PRIVATE | _MAP_FIXED
    if _libc().mmap(address, length, protection, flags, fd, 0) != address:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def move_to_huge_pages(fd: int, size: int) -> None:
    """Move the first `size` bytes of a memory file to huge pages, as far as the kernel can spare them."""
    if not suits_huge_pages(size):
        return
    size -= size % _HUGE_PAGE
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as window:
        address = ctypes.addressof(ctypes.c_char.from_buffer(window))
        map_over(address, size, fd, mmap.PROT_READ)
        for start in range(0, size, _STEP):
            # `window.madvise` would hold the GIL.
            if _libc().madvise(address + start, min(_STEP, size - start), _MADV_COLLAPSE):
                return


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    libc.mmap.restype = ctypes.c_void_p
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return libc
