"""The file of a backup, which is the same for both stores.

After one line that says what it is and its version, it has frames. Each is a length, a CRC-32 and a msgpack
array of a kind and its rows. The last frame counts the others, so a file that is cut short is noticed. A
later release can add kinds of rows, which this one refuses.
"""

import os
import re
import struct
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgpack

from runtime.base._settings import ConfigError
from runtime.store._sql import Row

_VERSION = 2
"""Version 1 had only keyed state, and its rows are still valid."""
_FIRST_LINE = re.compile(rb"trio-actors backup (\d{1,9})\n")
_HEADER = struct.Struct("!QI")
_FRAME_BYTES = 1024**2
_FRAME_ROWS = 2000
_END = "end"


def write_backup(path: Path, parts: Iterable[tuple[str, Iterable[Row]]]) -> None:
    """Write the rows of each kind. The file appears, or replaces an earlier backup, only once it is whole."""
    try:
        if path.exists() and not (path.is_file() and (not path.stat().st_size or _is_backup(path))):
            raise ConfigError(f"{path} exists and is not a backup; choose another name.")
        target = path.resolve()
        fd, draft = tempfile.mkstemp(dir=target.parent, prefix=".backup-", suffix=".draft")
        try:
            with open(fd, "wb") as file:
                file.write(b"trio-actors backup %d\n" % _VERSION)
                count = 0
                for kind, rows in parts:
                    for frame in _frames(rows):
                        _write_frame(file, kind, frame)
                        count += 1
                _write_frame(file, _END, [(count,)])
                file.flush()
                os.fsync(fd)
            os.replace(draft, target)
            _sync_folder(target.parent)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot write {path} ({error.strerror}); choose another place.") from None


def read_backup(path: Path, kinds: Collection[str]) -> Iterator[tuple[str, list[Row]]]:
    """Yield each frame's kind and rows. Raises `ConfigError` on reaching any fault."""
    newer = ConfigError(f"{path} was written by a newer release; upgrade trio-actors.")
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is not a plain file; name one that `runtime store backup` wrote.")
        with path.open("rb") as file:
            if (version := _read_version(file)) is None:
                raise ConfigError(f"{path} is not a backup; name a file that `runtime store backup` wrote.")
            if version > _VERSION:
                raise newer
            size, count = os.fstat(file.fileno()).st_size, 0
            while (frame := _read_frame(file, size))[0] != _END:
                if frame[0] not in kinds:
                    raise newer
                count += 1
                yield frame
            if frame[1] != [(count,)] or file.read(1):
                raise ValueError("its frames do not add up")
    except OSError as error:
        raise ConfigError(f"Cannot read {path} ({error.strerror}); check the path.") from None
    except (ValueError, TypeError, struct.error):
        raise ConfigError(f"{path} is cut short or damaged; use another copy of it.") from None


def _is_backup(path: Path) -> bool:
    with path.open("rb") as file:
        return _read_version(file) is not None


def _read_version(file: BinaryIO) -> int | None:
    found = _FIRST_LINE.fullmatch(file.readline(64))
    return int(found[1]) if found else None


def _frames(rows: Iterable[Row]) -> Iterator[list[Row]]:
    frame: list[Row] = []
    size = 0
    for row in rows:
        frame.append(row)
        size += sum(len(each) for each in row if type(each) is bytes)
        if size >= _FRAME_BYTES or len(frame) == _FRAME_ROWS:
            yield frame
            frame, size = [], 0
    if frame:
        yield frame


def _write_frame(file: BinaryIO, kind: str, rows: list[Row]) -> None:
    body = msgpack.packb((kind, rows))
    file.writelines((_HEADER.pack(len(body), zlib.crc32(body)), body))


def _read_frame(file: BinaryIO, file_size: int) -> tuple[str, list[Row]]:
    length, checksum = _HEADER.unpack(file.read(_HEADER.size))
    if length > file_size - file.tell() or zlib.crc32(body := file.read(length)) != checksum:
        raise ValueError("a frame is damaged")
    kind, rows = msgpack.unpackb(body, use_list=False)
    return kind, list(rows)


def _sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
