"""The actor, in the head and in every node, that reads its machine's logs and keeps them within bounds."""

import contextlib
import fcntl
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

import actors
from actors.wire import BoundedDict, tick
from runtime.base._platform import process_start
from runtime.base._settings import Settings
from runtime.base.logs._files import Header, open_log, rotate_in_place
from runtime.base.logs._query import matches
from runtime.services._observing import Chunk, LogKeeperService

MAX_FILES = 5000
SWEEP_SECONDS = 30.0
_HELD_OPEN = ("head.log", "node.log", "store.log", "commands.log")
_NEVER_PRUNED = (*_HELD_OPEN, "events.log")
_BYTES_PER_READ = 1024 * 1024


class LogKeeper(LogKeeperService, concurrency=16, grace=0):
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder = folder
        self._settings = settings
        self._headers: BoundedDict[str, Header] = BoundedDict(2 * MAX_FILES)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._sweep_forever)
            yield

    async def identify_folder(self) -> str:
        # Cloned machines can have the same name, but they did not boot together.
        return f"{socket.gethostname()}:{process_start(1)}:{self._folder}"

    async def folder(self) -> str:
        return str(self._folder)

    async def read(self, query: str, offsets: dict[str, int], lines: int | None, most: int) -> list[Chunk]:
        found = (await self._find(query))[-most:]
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

    async def _find(self, query: str) -> list[tuple[float, Path]]:
        found = []
        for name in self._list():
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

    def _list(self) -> list[str]:
        with contextlib.suppress(OSError):
            return os.listdir(self._folder)
        return []

    async def _sweep_forever(self) -> None:
        while True:
            await tick(SWEEP_SECONDS)
            with contextlib.suppress(OSError):
                folder = os.open(self._folder, os.O_RDONLY)
                try:
                    # If this fails, another daemon of this home is sweeping.
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    await self._sweep()
                finally:
                    os.close(folder)

    async def _sweep(self) -> None:
        for path in (self._folder / name for name in _HELD_OPEN):
            with contextlib.suppress(OSError):
                if path.stat().st_size > self._settings.max_log_file_size:
                    await rotate_in_place(path)
        files = []
        for number, name in enumerate(self._list()):
            if number % 200 == 0:
                await trio.lowlevel.checkpoint()
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(self._folder, name))
                files.append((status.st_mtime, name, status.st_size))
        size, count = sum(size for _, _, size in files), len(files)
        for _, name, file_size in sorted(files):
            if size <= self._settings.max_log_folder_size and count <= MAX_FILES:
                break
            if name.endswith((".log", ".log.1")) and name not in _NEVER_PRUNED:
                with contextlib.suppress(OSError):
                    (self._folder / name).unlink()
                    size, count = size - file_size, count - 1
                await trio.lowlevel.checkpoint()
