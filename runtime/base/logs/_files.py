"""Log files: their format, and how they are written, rotated and read.

A log is `NAME.log`, and once it has been rotated also `NAME.log.1`, which holds what came just before.
Each begins with a header line that says whose it is and how many bytes of the log came before it, so an
offset keeps its meaning through any number of rotations. A daemon's log has no header until it is rotated.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import BinaryIO

import trio

from actors.basics import dataclass

_HEADER_PREFIX = b"# trio-actors log, version 1: "
_MAX_HEADER = 16 * 1024
_BLOCK = 256 * 1024
_MAX_LOOK_BACK = 16 * _BLOCK


@dataclass(frozen=True)
class Header:
    label: str
    id: str = ""
    """The actor's id. It is empty in a daemon's log."""
    start: int = 0
    class_name: str = ""

    def encode(self) -> bytes:
        fields = {name: value for name, value in asdict(self).items() if value or name != "class_name"}
        return _HEADER_PREFIX + json.dumps(fields).encode() + b"\n"


@dataclass(frozen=True)
class _Part:
    file: BinaryIO
    header: Header
    header_size: int
    end: int


def _earlier_part(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


@contextlib.contextmanager
def _open_part(path: Path, mode: str = "rb") -> Iterator[_Part]:
    file: BinaryIO
    with path.open(mode, buffering=0) as file:  # type: ignore[assignment]
        line = b"".join(file.read(_MAX_HEADER).partition(b"\n")[:2])
        header, header_size = Header(path.name.partition(".")[0]), 0
        if line.startswith(_HEADER_PREFIX):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                fields = json.loads(line.removeprefix(_HEADER_PREFIX))
                header = Header(str(fields["label"]), str(fields["id"]), int(fields["start"]))
                header, header_size = replace(header, class_name=str(fields.get("class_name", ""))), len(line)
        yield _Part(file, header, header_size, header.start + os.fstat(file.fileno()).st_size - header_size)


class Log:
    """A reader for the parts of one log that are still on disk."""

    def __init__(self, parts: list[_Part]) -> None:
        self._parts = parts
        self.header = parts[-1].header
        self.start = parts[0].header.start
        self.end = parts[-1].end

    def read(self, offset: int, size: int) -> bytes:
        data = b""
        for part in self._parts:
            place = offset + len(data)
            if part.header.start <= place < part.end:
                position = part.header_size + place - part.header.start
                data += os.pread(part.file.fileno(), min(size - len(data), part.end - place), position)
        return data

    def offset_of_last(self, lines: int) -> int:
        floor = max(self.start, self.end - _MAX_LOOK_BACK)
        # The last byte ends the last line, whatever it is.
        end = self.end - 1
        while lines and end > floor:
            start = max(floor, end - _BLOCK)
            pieces = self.read(start, end - start).rsplit(b"\n", lines)
            if len(pieces) > lines:
                return start + len(pieces[0]) + 1
            lines, end = lines - len(pieces) + 1, start
        return floor if lines else self.end


@contextlib.contextmanager
def open_log(path: Path) -> Iterator[Log]:
    with contextlib.ExitStack() as stack:
        parts = [stack.enter_context(_open_part(path))]
        if parts[0].header.start:
            with contextlib.suppress(FileNotFoundError):
                earlier = stack.enter_context(_open_part(_earlier_part(path)))
                if earlier.end == parts[0].header.start:
                    parts.insert(0, earlier)
        yield Log(parts)


class LogWriter:
    """Writes an actor's log, which its incarnations on one machine share. A full disk only loses lines."""

    def __init__(self, folder: Path, label: str, id: str, max_size: int, class_name: str = "") -> None:
        stem = re.sub(r"[^A-Za-z0-9_.]+", "-", label)[:80].strip("-.")
        self.path = folder / (f"{stem}-{id}.log" if id else f"{stem}.log")
        self._header = Header(label, id, class_name=class_name)
        self._max_size = max_size
        self._is_mid_line = False
        self.write(b"")

    def write(self, data: bytes | bytearray) -> None:
        # The file is opened each time, because it may have been pruned, and a node has many quiet workers.
        with contextlib.suppress(OSError):
            if self.path.exists() and data and self.path.stat().st_size + len(data) > self._max_size:
                self._rotate()
            with self.path.open("ab") as file:
                file.write(data if file.tell() else self._header.encode() + data)
            self._is_mid_line = data[-1:] not in b"\n"

    def write_line(self, text: str) -> None:
        self.write(b"\n" * self._is_mid_line + text.encode(errors="backslashreplace") + b"\n")

    def discard_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            if self.path.stat().st_size <= len(self._header.encode()):
                self.path.unlink()

    def _rotate(self) -> None:
        with _open_part(self.path) as part:
            self._header = replace(self._header, start=part.end)
        self.path.replace(_earlier_part(self.path))


async def rotate_in_place(path: Path) -> None:
    """Rotate by copying and truncating, for a log that other processes hold open and append to."""
    with _open_part(path, "r+b") as part:
        part.file.seek(0)
        # If the disk has no room for the copy, the log must still be emptied.
        with contextlib.suppress(OSError), _earlier_part(path).open("wb") as copy:
            while block := part.file.read(_BLOCK):
                copy.write(block)
                if len(block) == _BLOCK:
                    await trio.lowlevel.checkpoint()
        header = replace(part.header, start=part.header.start + part.file.tell() - part.header_size).encode()
        os.pwrite(part.file.fileno(), header, 0)
        part.file.truncate(len(header))
