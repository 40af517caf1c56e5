"""Putting a worker's process into its environment."""

import os
import site
import sys
import sysconfig
import time
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path

from runtime.node.envs._protocol import packages_of, python_of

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


def put_node_behind(variables: MutableMapping[str, str]) -> None:
    """Change the node's variables to suit a virtual environment."""
    # The environment has these folders behind its own, where they cannot hide a pin.
    variables.pop("PYTHONPATH", None)
    variables["PATH"] = os.pathsep.join([variables.get("PATH", os.defpath), sysconfig.get_path("scripts")])


def activate(variables: Mapping[str, str], folders: Folders) -> None:
    """Set the variables that the fork server lacks, and those that pass the rest on to subprocesses."""
    if folders.venv is not None and Path(sys.prefix).resolve() != Path(folders.venv).resolve():
        _enter(Path(folders.venv))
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


def _enter(venv: Path) -> None:
    """Make a process of the node's Python what it would be had the environment's started it."""
    put_node_behind(os.environ)
    library = sysconfig.get_path("stdlib")
    standard = [each for each in sys.path if each == library or each.endswith("/lib-dynload")]
    sys.path[:] = [*standard, str(packages_of(venv)), *(each for each in sys.path if each not in standard)]
    sys.executable = str(python_of(venv))
    sys.prefix = sys.exec_prefix = str(venv)
    site.PREFIXES[:] = [sys.prefix]
    sysconfig.get_config_vars().update(dict.fromkeys(("base", "platbase"), sys.prefix))


def _expand(variables: Mapping[str, str], base: Mapping[str, str]) -> dict[str, str]:
    """Only a variable's own name, as in PATH="/opt/bin:${PATH}", so that other values stay as they are."""
    return {name: value.replace(f"${{{name}}}", base.get(name, "")) for name, value in variables.items()}


def _prepend(name: str, folders: list[Path]) -> None:
    os.environ[name] = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))
