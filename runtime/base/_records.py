"""The small, versioned JSON files of a home."""

import contextlib
import dataclasses
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

from runtime.base._settings import ConfigError

T = TypeVar("T")

_FORMAT_VERSION = 1
_syncs = True


class DamagedRecord(ConfigError):
    def __init__(self, file: Path) -> None:
        super().__init__(f"{file} is damaged; stop the cluster and delete it, and a new one will be made.")


def read_record(file: Path, cls: type[T], *, key: str | None = None) -> T | None:
    """Read the file's record, or one `key` of it, as a `cls`. Return None if there is no such file."""
    try:
        record = json.loads(file.read_bytes())
        if structure(record["version"], int) <= _FORMAT_VERSION:
            return cast(T, structure(record if key is None else record[key], cls))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"Cannot read {file} ({error.strerror}); check RUNTIME_HOME.") from error
    except (ValueError, TypeError, KeyError):
        raise DamagedRecord(file) from None
    raise ConfigError(
        f"{file} was written by a newer release; upgrade trio-actors, or set RUNTIME_HOME to another folder."
    )


def structure(value: Any, cls: Any) -> Any:
    """Make a `cls` from parsed JSON, or raise `TypeError`. Keys that a later release has added are ignored.

    Every process reads records, and importing cattrs for them would add 3% to a cluster's start and memory.
    """
    kind, parts = get_origin(cls) or cls, get_args(cls)
    if dataclasses.is_dataclass(cls) and type(value) is dict:
        fields = (each for each in dataclasses.fields(cls) if each.name in value)
        return kind(**{each.name: structure(value[each.name], each.type) for each in fields})
    if kind is dict and type(value) is dict:
        return {key: structure(each, parts[1]) for key, each in value.items()}
    if kind is list and type(value) is list:
        return [structure(each, parts[0]) for each in value]
    types = parts if kind is UnionType else (int, float) if kind is float else (kind,)
    if type(value) in types or (kind is Literal and value in parts):
        return value
    raise TypeError(f"expected {cls}")


def skip_syncs() -> None:
    """Call this in a daemon whose home is temporary, and so need not survive a power cut."""
    global _syncs
    _syncs = False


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
            if _syncs:
                os.fsync(fd)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
