"""Keeping apart, in one process, projects that use the same module names, and versions of one project."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from runtime.client.code._sources import is_own


class Imports:
    """One project's own modules, import path and current folder, which are in force only while `active`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._modules: dict[str, ModuleType] = {}
        self._path = list(sys.path)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer_modules, outer_path = dict(sys.modules), list(sys.path)
        sys.modules.update(self._modules)
        sys.path[:] = self._path
        try:
            with contextlib.chdir(self.folder):
                yield
        finally:
            self._modules = {
                name: module
                for name, module in list(sys.modules.items())
                if module is not outer_modules.get(name) and _can_be_imported_again(name, module)
            }
            for name in self._modules:
                del sys.modules[name]
            sys.modules.update(outer_modules)
            self._path, sys.path[:] = list(sys.path), outer_path

    def locate(self, name: str) -> Path | None:
        """Return the local file that a bundle has under `name`, if it can be found."""
        scripts = (Path(vars(each).get("__file__") or "") for each in self._modules.values())
        places = [*(self.folder / entry / name for entry in self._path), *scripts]
        return next((each for each in places if each.as_posix().endswith(f"/{name}") and each.exists()), None)


def _can_be_imported_again(name: str, module: ModuleType) -> bool:
    """Whether this is the user's own Python code. Libraries and compiled modules often cannot load twice."""
    attributes = getattr(module, "__dict__", {})
    if file := attributes.get("__file__"):
        return str(file).endswith(".py") and is_own(name, Path(file))
    return any(is_own(name, Path(folder)) for folder in attributes.get("__path__") or ())
