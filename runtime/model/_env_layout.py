"""Where the parts of an environment are on a node, and which variables a process needs in it."""

import os
import sysconfig
from collections.abc import Mapping, MutableMapping
from pathlib import Path

from actors.basics import dataclass

NODE_PTH = "zz-node.pth"
"""The file in an environment that puts the node's packages on the path, after its own."""

_READ_AT_START = (
    *("PYTHON", "LD_", "DYLD_", "MALLOC_", "GLIBC_", "LANG", "LC_", "LOCPATH", "OPENSSL_"),
    *("MSGPACK_", "TRIO_"),  # for modules that a fork server has imported already
)


@dataclass(frozen=True)
class Folders:
    venv: str | None = None
    working_dir: str | None = None
    py_modules: str | None = None

    @property
    def importable(self) -> list[Path]:
        return [Path(each) for each in (self.working_dir, self.py_modules) if each is not None]


def python_of(venv: Path) -> Path:
    return venv / "bin" / "python"


def packages_of(venv: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(venv)}))


def is_whole(venv: Path) -> bool:
    """Return whether an environment is intact. Someone may have deleted parts of it by hand."""
    return python_of(venv).exists() and (venv / "pyvenv.cfg").exists() and (venv / "lib").exists()


def start_variables(variables: Mapping[str, str], base: Mapping[str, str]) -> dict[str, str]:
    """Pick the variables that are read only as a process starts, and so need a fork server of their own."""
    return _expand({name: each for name, each in variables.items() if name.startswith(_READ_AT_START)}, base)


def later_variables(variables: Mapping[str, str], base: Mapping[str, str]) -> dict[str, str]:
    """Pick the other variables, which a worker can set after it has been forked."""
    later = {name: each for name, each in variables.items() if not name.startswith(_READ_AT_START)}
    return _expand(later, base)


def put_node_behind(variables: MutableMapping[str, str]) -> None:
    """Change the node's variables so that a virtual environment's packages and scripts come first."""
    # The environment already searches these folders after its own, so they cannot hide a pinned package.
    variables.pop("PYTHONPATH", None)
    variables["PATH"] = os.pathsep.join([variables.get("PATH", os.defpath), sysconfig.get_path("scripts")])


def _expand(variables: Mapping[str, str], base: Mapping[str, str]) -> dict[str, str]:
    """Expand a variable's references to itself, as in PATH="/opt/bin:${PATH}", and nothing else."""
    return {name: value.replace(f"${{{name}}}", base.get(name, "")) for name, value in variables.items()}
