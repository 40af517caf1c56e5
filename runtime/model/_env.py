"""`Env`: the packages, variables and files that a piece of work needs in its process."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from actors.basics import dataclass
from runtime.base._public import public
from runtime.base._secrets import redact
from runtime.model._gangs import Slot
from runtime.model._needs import NeedsOptions

PathText: TypeAlias = str | os.PathLike[str]


@public
@dataclass(frozen=True, repr=False, kw_only=True)
class Env:
    """Packages, variables and files for an actor, a task or a deployment, on whichever node it runs.

    For example, `env=Env(pip=["emoji"], env_vars={"MODE": "fast"})`. A field that is left out is inherited
    from the actor or task that starts the work. Files are read when the `Env` is first used on a connection;
    make a new one to have them read again.
    """

    pip: Sequence[PathText] | PathText | None = None
    """Requirement strings, requirements files and local wheels."""
    env_vars: Mapping[str, str | None] | None = None
    """Environment variables to add to the inherited ones. A value of None drops an inherited variable."""
    working_dir: PathText | None = None
    """A folder whose copy is the worker's current directory, and first on its `sys.path`."""
    py_modules: Sequence[PathText] | None = None
    """Package folders and .py files, each importable under its own name."""

    def __post_init__(self) -> None:
        if self.pip is not None:
            object.__setattr__(self, "pip", _texts("pip", self.pip))
        if self.env_vars is not None:
            object.__setattr__(self, "env_vars", _check_variables(self.env_vars))
        if self.working_dir is not None:
            object.__setattr__(self, "working_dir", _text("working_dir", self.working_dir))
        if self.py_modules is not None:
            object.__setattr__(self, "py_modules", _texts("py_modules", self.py_modules))

    def __repr__(self) -> str:
        shown = {
            "pip": self.pip and [redact(each) for each in _texts("pip", self.pip)],
            "env_vars": self.env_vars and dict.fromkeys(self.env_vars, "***"),
            "working_dir": self.working_dir,
            "py_modules": self.py_modules and list(self.py_modules),
        }
        return f"Env({', '.join(f'{name}={value!r}' for name, value in shown.items() if value is not None)})"


class WorkOptions(NeedsOptions, total=False):
    env: Env | None
    """The work's packages, variables and files. By default it inherits those of whatever starts it."""


class SpawnOptions(WorkOptions, total=False):
    slot: Slot | None
    """A slot from `Cluster.reserve`. The work runs on the slot's node, and has all its resources."""


def _text(option: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise TypeError(f"{option} takes text or paths, not {type(value).__name__}")
    if not text.strip() or "\0" in text:
        raise ValueError(f"{option} cannot hold an empty text or a NUL character")
    return text


def _texts(option: str, values: object) -> tuple[str, ...]:
    if isinstance(values, str | os.PathLike):
        values = [values]
    if isinstance(values, Mapping | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{option} takes a list, not {type(values).__name__}")
    return tuple(_text(option, value) for value in values)


def _check_variables(variables: object) -> dict[str, str | None]:
    """Errors here quote no value, and no faulty name, which may be a whole NAME=VALUE with a secret."""
    if not isinstance(variables, Mapping):
        raise TypeError(f'env_vars takes a mapping, as in {{"MODE": "fast"}}, not {type(variables).__name__}')
    for name, value in variables.items():
        if not (isinstance(name, str) and name and name.isprintable() and "=" not in name):
            raise ValueError("a name in env_vars must be printable text with no '='")
        if not isinstance(value, str | None):
            raise TypeError(f"env_vars[{name!r}] must be text, not {type(value).__name__}; use str()")
        if value is not None and "\0" in value:
            raise ValueError(f"env_vars[{name!r}] has a NUL character, which no process can be given")
    return dict(variables)
