"""The memory files that hold shared values, and their reuse.

Filling new pages takes several times as long as copying, so a process keeps a large file for a moment after
it has released the value, and writes the next value there. That must never change what somebody still reads.
So every reader has a shared `flock`, which the kernel keeps until its last descriptor and mapping are gone,
and a file is reused only if no such lock is left. A file ends with the id of the value that it holds now.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from typing import NamedTuple

import trio

from actors import wire
from runtime.base import _platform
from runtime.services._sharing import Ticket

_NAME = "trio-actors-shared-value"
_SPARE_SECONDS = 2.0
_MAX_SPARES = 8


class _Spare(NamedTuple):
    fd: int
    size: int
    until: float


class MemoryFiles:
    def __init__(self) -> None:
        self.spares: list[_Spare] = []

    def take_spare(self, ticket: Ticket) -> int | None:
        """Return a file of about the right size that no process reads any more.

        Free files of other sizes are closed on the way, so that spares never add to the peak of memory.
        """
        needed = _file_size(ticket)
        for spare in self.spares[:]:
            with suppress(OSError):
                fcntl.flock(spare.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.pwrite(spare.fd, bytes(len(ticket.id)), spare.size - len(ticket.id))
                fcntl.flock(spare.fd, fcntl.LOCK_UN)
                self.spares.remove(spare)
                if needed <= spare.size <= needed * 1.25:
                    return spare.fd
                os.close(spare.fd)
        return None

    def close_spares(self, *, only_expired: bool = False) -> None:
        while self.spares and (not only_expired or self.spares[0].until <= trio.current_time()):
            os.close(self.spares.pop(0).fd)

    @contextmanager
    def filling(
        self, ticket: Ticket, spare: int | None, until_released: AsyncExitStack
    ) -> Iterator["NewFile"]:
        """Yield a file to fill with `write`. That fails if memory is short, where a mapping gets SIGBUS."""
        fd = _platform.open_memory_file(_NAME) if spare is None else spare
        file = NewFile(fd, ticket, is_reused=spare is not None)
        with ExitStack() as on_failure:
            on_failure.callback(os.close, writer := file.fd)
            yield file
            size = max(_file_size(ticket), os.fstat(writer).st_size)
            file.write(size - len(ticket.id), ticket.id)
            reader = open_file(os.getpid(), writer, ticket) if wire.suits_huge_pages(ticket.size) else None
            _platform.seal_memory_file(writer, may_write=reader is not None)
            on_failure.pop_all()
        if reader is not None:
            until_released.callback(self._add_spare, writer, size)
            file.fd = reader
        until_released.callback(os.close, file.fd)

    def _add_spare(self, fd: int, size: int) -> None:
        self.spares.append(_Spare(fd, size, trio.current_time() + _SPARE_SECONDS))
        if len(self.spares) > _MAX_SPARES:
            os.close(self.spares.pop(0).fd)


class NewFile:
    def __init__(self, fd: int, ticket: Ticket, *, is_reused: bool) -> None:
        self.fd = fd
        """Once the file is filled, this is the descriptor to read it through."""
        self._ticket = ticket
        self._is_reused = is_reused

    def prepare(self) -> None:
        """Give huge pages to a file that is reused, since more values are likely to follow. This blocks."""
        if self._is_reused:
            wire.move_to_huge_pages(self.fd, self._ticket.size)

    def write(self, start: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self.fd, rest[: 1024**3], start)
            start, rest = start + written, rest[written:]


def open_file(pid: int, fd: int, ticket: Ticket) -> int | None:
    """Open a process's file for reading. Return None if it is out of reach, or holds another value."""
    if (reader := _platform.reopen_memory_file(pid, fd, _NAME)) is None:
        return None
    with suppress(OSError):
        fcntl.flock(reader, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if os.pread(reader, len(ticket.id), os.fstat(reader).st_size - len(ticket.id)) == ticket.id:
            return reader
    os.close(reader)
    return None


def _file_size(ticket: Ticket) -> int:
    """Sizes are rounded up, so that a slightly larger value fits too."""
    size = ticket.size + len(ticket.id)
    return size + -size % 1024**2 if wire.suits_huge_pages(ticket.size) else size
