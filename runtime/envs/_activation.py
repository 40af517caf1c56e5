"""Putting a worker's process into its environment."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_READ_AT_START = (
    *("PYTHON", "LD_", "DYLD_", "MALLOC_", "GLIBC_", "LANG", "LC_", "LOCPATH", "OPENSSL_"),
    *("MSGPACK_", "TRIO_"),  # for modules that a fork server has imported already
)


@dataclass(frozen=True)
class Folders:
    """Where the parts of an environment are on one node."""

    venv: str | None = None
    working_dir: str | None = None
    py_modules: str | None = None

    @property
    def importable(self) -> list[Path]:
        return [Path(each) for each in (self.working_dir, self.py_modules) if each is not None]


def start_variables(variables: Mapping[str, str], base: Mapping[str, str]) -> dict[str, str]:
    """Those that would do nothing in a forked process, and so call for a fork server that has them."""
    return _expand({name: each for name, each in variables.items() if name.startswith(_READ_AT_START)}, base)


def activate(variables: Mapping[str, str], folders: Folders) -> None:
    """Set the variables that the fork server lacks, and those that pass the rest on to subprocesses."""
    later = {name: each for name, each in variables.items() if not name.startswith(_READ_AT_START)}
    os.environ.update(_expand(later, os.environ))
    if "TZ" in variables:
        time.tzset()
    if folders.venv is not None:
        os.environ["VIRTUAL_ENV"] = folders.venv
        _prepend("PATH", [Path(folders.venv, "bin")])
    if folders.importable:
        _prepend("PYTHONPATH", folders.importable)
    if folders.working_dir is not None:
        os.chdir(folders.working_dir)
        os.environ["PWD"] = folders.working_dir


def _expand(variables: Mapping[str, str], base: Mapping[str, str]) -> dict[str, str]:
    """Only a variable's own name, as in PATH="/opt/bin:${PATH}", so that other values stay as they are."""
    return {name: value.replace(f"${{{name}}}", base.get(name, "")) for name, value in variables.items()}


def _prepend(name: str, folders: list[Path]) -> None:
    os.environ[name] = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))
