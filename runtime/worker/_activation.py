"""Putting a worker's process into its environment."""

import os
import site
import sys
import sysconfig
import time
from collections.abc import Mapping
from pathlib import Path

from runtime.model._env_layout import (
    READ_AT_START,
    Folders,
    expand_variables,
    packages_of,
    put_node_behind,
    python_of,
)


def activate(variables: Mapping[str, str], folders: Folders) -> None:
    """Set the variables that the fork server lacks, and those that pass the rest on to subprocesses."""
    if folders.venv is not None and Path(sys.prefix).resolve() != Path(folders.venv).resolve():
        _enter(Path(folders.venv))
    later = {name: each for name, each in variables.items() if not name.startswith(READ_AT_START)}
    os.environ.update(expand_variables(later, os.environ))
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


def _prepend(name: str, folders: list[Path]) -> None:
    os.environ[name] = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))
