"""Giving shipped modules the `__file__` that they have in the client, on a node that has the same files.

Code finds its data, and writes its results, beside `__file__`. In the bundle's folder it would find only what
was shipped, and what it wrote would be lost.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType


class _Loader(SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        """Refuse bytecode that is older than its source, so that it is compiled again.

        Python compares only sizes and whole seconds, and so would run the old code after a quick edit.
        """
        if path.endswith(".pyc") and os.stat(path).st_mtime_ns < os.stat(self.path).st_mtime_ns:
            raise FileNotFoundError(path)
        return super().get_data(path)


class Originals:
    """An import hook. The code always comes from the bundle, or from a file with the same bytes."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        """The unpacked bundle of this worker."""
        self.paths: dict[str, str] = {}
        self._copies: dict[Path, Path] = {}

    def install(self, folder: Path, paths: dict[str, str], *, packages: bool) -> None:
        """Without `packages`, packages stay in the bundle, whose data files do not change or go away."""
        self.folder = folder
        self.paths = {name: path for name, path in paths.items() if packages or name.endswith(".py")}
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        # This finds the modules that only `importlib` names, which are not shipped.
        for name, path in self.paths.items():
            if name.endswith(".py") and self.of(folder / name) == Path(path):
                sys.path += {str(Path(path).parent)}.difference(sys.path)

    def of(self, copy: Path) -> Path:
        """Return the client's own file for a shipped one, if it is here and unchanged, or else the copy."""
        if self.folder is None or not copy.is_relative_to(self.folder):
            return copy
        top, *rest = copy.relative_to(self.folder).parts
        try:
            original = Path(self.paths[top], *rest)
            if original.read_bytes() != copy.read_bytes():
                return copy
        except (KeyError, OSError):
            return copy
        self._copies[original] = copy
        return original

    def copy_of(self, file: Path) -> Path:
        """Undo `of`. A worker ships the code that it runs, although the original may have been edited."""
        return self._copies.get(file, file)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top not in self.paths and f"{top}.py" not in self.paths:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None and type(spec.loader) is SourceFileLoader:
            spec.origin = str(self.of(Path(spec.origin)))
            spec.loader = _Loader(name, spec.origin)
        return spec


originals = Originals()
