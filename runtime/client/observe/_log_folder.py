"""Reading the logs of this machine, for its log keeper, or for `runtime logs` while the head is down."""

import contextlib
import os
from pathlib import Path

import trio

from actors.wire import BoundedDict
from runtime.base.logs._files import Header, open_log
from runtime.base.logs._query import matches
from runtime.services._observing import Chunk

_HEADERS_KEPT = 10_000
_BYTES_PER_READ = 1024 * 1024


class LogFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._headers: BoundedDict[str, Header] = BoundedDict(_HEADERS_KEPT)

    async def read(self, query: str, offsets: dict[str, int], lines: int | None, most: int) -> list[Chunk]:
        found = (await self.find(query))[-most:]
        chunks = []
        for modified, path in found:
            with contextlib.suppress(OSError), open_log(path) as log:
                offset = offsets.get(path.name)
                if offset is None:
                    offset = log.start if lines is None else log.offset_of_last(lines)
                elif not log.start <= offset <= log.end:
                    offset = log.start
                data = log.read(offset, _BYTES_PER_READ // len(found))
                header = log.header
                chunks.append(Chunk(path.name, header.label, header.id, modified, offset, data, log.end))
            await trio.lowlevel.checkpoint()
        return chunks

    async def find(self, query: str) -> list[tuple[float, Path]]:
        """Return the matching logs, each after the time of its last write, and in that order."""
        found = []
        for name in self.list_names():
            with contextlib.suppress(OSError):
                header = await self._read_header(name) if name.endswith(".log") else None
                if header is not None and matches(query, header.label, header.id, header.class_name):
                    found.append(((self._folder / name).stat().st_mtime, self._folder / name))
        return sorted(found)

    async def _read_header(self, name: str) -> Header:
        if (header := self._headers.get(name)) is None:
            await trio.lowlevel.checkpoint()
            with open_log(self._folder / name) as log:
                header = log.header
            # A file without an id may be new, and not yet written to by the node that made it.
            if header.id:
                self._headers.put(name, header)
        return header

    def list_names(self) -> list[str]:
        with contextlib.suppress(OSError):
            return os.listdir(self._folder)
        return []
