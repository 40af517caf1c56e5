"""The user's script: its file, its name in a bundle, and its `if __name__ == "__main__":` block."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from runtime.client.code._sources import is_provided, parse


def file_of(module: ModuleType) -> Path | None:
    file = getattr(module, "__file__", None)
    # Python 3.13's REPL is itself a `__main__.py`.
    if not file or _package_of(module) == "_pyrepl":
        return None
    path = Path(file)
    # An installed module may be inside an archive, but a script is read from its file.
    return path if module is not sys.modules["__main__"] or path.is_file() else None


def is_interactive() -> bool:
    """Whether this process is a notebook, the REPL or `python -c`, whose definitions have no file."""
    return file_of(sys.modules["__main__"]) is None


def script_name(module: ModuleType, file: Path) -> str:
    """Choose the script's path in the bundle. Its folder names the package for relative imports."""
    if package := _package_of(module):
        return f"{package.replace('.', '/')}/{file.name}"
    # Keep the script's own name, unless that would hide a module or the file would not count as source.
    return file.name if file.suffix == ".py" and not is_provided(file.stem) else "__main__.py"


def _package_of(module: ModuleType) -> str:
    spec = getattr(module, "__spec__", None)
    return spec.parent or "" if spec else ""


def is_guard(node: ast.AST) -> bool:
    """Whether this is `if __name__ == "__main__":`, alone or with more conditions."""
    return isinstance(node, ast.If) and any(
        isinstance(each.ops[0], ast.Eq | ast.In) for each in _name_comparisons(node.test)
    )


def _name_comparisons(node: ast.AST) -> Iterator[ast.Compare]:
    for each in ast.walk(node):
        if isinstance(each, ast.Compare) and any(map(_is_name, (each.left, *each.comparators))):
            yield each


def _is_name(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "__name__"


def syntax_of(module: ModuleType) -> ast.Module:
    file = file_of(module)
    return parse(file.read_bytes() if file and file.is_file() else b"")
