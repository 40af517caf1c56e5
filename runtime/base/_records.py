"""The small, versioned JSON files of a home."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from runtime.base._settings import ConfigError
from runtime.base._tables import converter

T = TypeVar("T")

_FORMAT_VERSION = 1


class DamagedRecord(ConfigError):
    def __init__(self, file: Path) -> None:
        super().__init__(f"{file} is damaged; stop the cluster and delete it, and a new one will be made.")


def read_record(file: Path, cls: type[T], *, key: str | None = None) -> T | None:
    """Read the file's record, or one `key` of it, as a `cls`. Return None if there is no such file."""
    try:
        record = json.loads(file.read_bytes())
        if converter().structure(record["version"], int) <= _FORMAT_VERSION:
            return converter().structure(record if key is None else record[key], cls)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"Cannot read {file} ({error.strerror}); check RUNTIME_HOME.") from error
    except (ValueError, TypeError, KeyError, ExceptionGroup):
        raise DamagedRecord(file) from None
    raise ConfigError(
        f"{file} was written by a newer release; upgrade trio-actors, or set RUNTIME_HOME to another folder."
    )


def write_record(file: Path, /, **fields: object) -> None:
    with draft_record(file, **fields) as draft:
        draft.replace(file)


@contextlib.contextmanager
def draft_record(file: Path, /, **fields: object) -> Iterator[Path]:
    """Write a record to a private (0600) temporary file beside `file`, for the caller to move into place."""
    fd, name = tempfile.mkstemp(dir=file.parent, prefix=f".{file.name}.", suffix=".draft")
    try:
        with open(fd, "w", encoding="utf-8") as draft:
            draft.write(json.dumps({"version": _FORMAT_VERSION, **fields}) + "\n")
            draft.flush()
            os.fsync(fd)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
