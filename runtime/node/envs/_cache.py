"""A folder of entries, named by content, that several processes fill, pin and evict from.

All of its state is on disk, so it outlives an environment agent, and the nodes of one machine share it:

    KEY/                       an entry, whose modification time is its last use
    .pins/KEY~PID~STAMP~HOLDER an empty file, which counts for as long as that process lives
    .drafts/NAME/              work in progress, for as long as some process has it locked
"""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import trio

from actors.wire import current_actor_host
from runtime.base._platform import process_start
from runtime.model._env_spec import digest_of

logger = logging.getLogger("runtime.envs")

R = TypeVar("R")
Args = TypeVarTuple("Args")

_CLEAN_UP_SECONDS = 30.0
_LOCK_POLL_SECONDS = 0.05


async def off_loop(function: Callable[[*Args], R], *args: *Args) -> R:
    """Call `function` on a thread. A simulation calls it directly, or its clock would jump meanwhile."""
    if not current_actor_host().threads:
        return function(*args)
    return await trio.to_thread.run_sync(function, *args, abandon_on_cancel=True)


class Cache:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self._max_bytes = max_bytes
        self._pins = folder / ".pins"
        self._drafts = folder / ".drafts"
        self._sizes: dict[str, int] = {}
        self._tidying = trio.Lock()

    @contextlib.contextmanager
    def pinned(self, key: str, holder: str) -> Iterator[None]:
        """Keep an entry, which need not exist yet, from eviction. One holder has one pin."""
        pin = self._pins / f"{key}~{os.getpid()}~{_stamp(os.getpid())}~{holder}"
        with self._lock_pins():
            pin.touch()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.utime(self.folder / key)
            with contextlib.suppress(OSError):
                pin.unlink()

    @contextlib.asynccontextmanager
    async def open_draft(self, name: str) -> AsyncIterator[Path]:
        """Yield a new folder that is deleted after the block. First wait for any other draft of this name.

        Even a unique name can be busy, as `tidy` takes a draft that is not yet locked for an abandoned one.
        """
        while True:
            with self._try_draft(name) as draft:
                if draft is not None:
                    try:
                        yield draft
                    finally:
                        with trio.move_on_after(_CLEAN_UP_SECONDS, shield=True):
                            await off_loop(shutil.rmtree, draft, True)
                    return
            await trio.sleep(_LOCK_POLL_SECONDS)

    async def tidy(self) -> list[str]:
        """Delete abandoned drafts, and unpinned entries from the least recently used, down to the limit."""
        async with self._tidying:
            try:
                return await off_loop(self._evict)
            except OSError as error:
                logger.warning("cannot evict from %s: %s", self.folder, error)
                return []

    @contextlib.contextmanager
    def _try_draft(self, name: str) -> Iterator[Path | None]:
        draft = self._drafts / name
        with contextlib.ExitStack() as stack:
            self._drafts.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):  # `exist_ok` raises if it is deleted meanwhile
                draft.mkdir()
            try:
                is_ours = stack.enter_context(_lock(draft))
            except FileNotFoundError:
                is_ours = False
            if not is_ours:
                yield None
                return
            try:
                # Use a new subfolder, because a killed agent's installer may still write to its old one.
                (inner := draft / secrets.token_hex(4)).mkdir()
                yield inner
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def _evict(self) -> list[str]:
        for draft in self._drafts.glob("*"):
            with contextlib.suppress(FileNotFoundError), _lock(draft) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(draft, ignore_errors=True)
        last_uses = {}
        for entry in self.folder.glob("[!.]*"):
            with contextlib.suppress(FileNotFoundError):
                last_uses[entry.name] = entry.stat().st_mtime_ns
        pinned = self._pinned_keys()
        self._sizes = {
            key: self._sizes[key] if key in self._sizes else _size_of(self.folder / key) for key in last_uses
        }
        evicted = []
        for key in sorted(last_uses.keys() - pinned, key=last_uses.__getitem__):
            if sum(self._sizes.values()) > self._max_bytes and self._remove(key):
                del self._sizes[key]
                evicted.append(key)
        return evicted

    def _remove(self, key: str) -> bool:
        # Rename it first. That works on a full disk, and nobody sees a half-deleted entry.
        trash = self._drafts / secrets.token_hex(8)
        with self._lock_pins():
            if key in self._pinned_keys():
                return False
            self._drafts.mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                (self.folder / key).rename(trash)
        shutil.rmtree(trash, ignore_errors=True)
        return True

    def _pinned_keys(self) -> set[str]:
        keys = set()
        for pin in self._pins.glob("*~*~*~*"):
            key, pid, stamp, _ = pin.name.split("~", 3)
            if pid.isdigit() and _stamp(int(pid)) == stamp:
                keys.add(key)
            else:
                pin.unlink(missing_ok=True)
        return keys

    def _lock_pins(self) -> contextlib.AbstractContextManager[bool]:
        """This lock is held for only a few system calls at a time, so an event loop may block on it."""
        self._pins.mkdir(mode=0o700, parents=True, exist_ok=True)
        return _lock(self._pins, wait=True)


@contextlib.contextmanager
def _lock(folder: Path, *, wait: bool = False) -> Iterator[bool]:
    """Lock a folder against other processes, and yield whether that succeeded."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        is_locked = False
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous holder may have deleted the folder, and someone may have made another since.
            is_locked = os.path.samestat(os.fstat(fd), folder.stat())
        yield is_locked
    finally:
        # Closing is not enough while a child that is being started has a copy of the descriptor.
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


def _stamp(pid: int) -> str:
    return digest_of(process_start(pid))[:8]


def _size_of(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
