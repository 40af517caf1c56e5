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
from actors.wire import tick
from runtime.base._platform import process_start
from runtime.base._settings import Settings
from runtime.base.logs._files import rotate_in_place
from runtime.client.observe._log_folder import LogFolder
from runtime.daemon._log_search import find_failures, search_logs
from runtime.services._observing import Chunk, Excerpt, LogKeeperService

MAX_FILES = 5000
SWEEP_SECONDS = 30.0
_HELD_OPEN = ("head.log", "node.log", "store.log", "commands.log")
_NEVER_PRUNED = (*_HELD_OPEN, "events.log")


class LogKeeper(LogKeeperService, concurrency=16, grace=0):
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder = folder
        self._settings = settings
        self._logs = LogFolder(folder)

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
        return await self._logs.read(query, offsets, lines, most)

    async def search(self, query: str, terms: list[str], lines: int) -> list[Excerpt]:
        return await search_logs(await self._logs.find(query), terms, lines)

    async def find_failure(self, query: str, lines: int) -> list[Excerpt]:
        return await find_failures(await self._logs.find(query), lines)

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
        for number, name in enumerate(self._logs.list_names()):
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
