"""The user's script: its file, its name in a bundle, and its `if __name__ == "__main__":` block."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType

from actors.wire import SCRIPT_MODULE_NAME
from runtime.client.code._originals import originals
from runtime.client.code._sources import is_provided, parse


def file_of(module: ModuleType) -> Path | None:
    file = getattr(module, "__file__", None)
    # Python 3.13's REPL is itself a `__main__.py`.
    if not file or _package_of(module) == "_pyrepl":
        return None
    path = originals.copy_of(Path(file))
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


def main_script_name() -> str | None:
    """The `script_name` of this process's script, or None in an interactive session."""
    main = sys.modules["__main__"]
    return None if (file := file_of(main)) is None else script_name(main, file)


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
        if isinstance(each, ast.Compare):
            operands = [each.left, *each.comparators]
            texts = [part.value for part in ast.walk(each) if isinstance(part, ast.Constant)]
            if any(map(_is_name, operands)) and {"__main__", SCRIPT_MODULE_NAME}.intersection(texts):
                yield each


def _is_name(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "__name__"


def compile_for_worker(source: bytes, file: str) -> tuple[CodeType, str]:
    """Compile a script so that its guard is false, and return the `__name__` that it can then have.

    Libraries look for the name `__main__`. joblib, for one, sends the functions of that module by value, and
    expects its own workers to be able to import those of any other.
    """
    tree = ast.parse(source, file)
    lines = [number for number, line in enumerate(source.splitlines(), 1) if b"__name__" in line]
    name = SCRIPT_MODULE_NAME  # A script with no guard may leave it to a library to compare its name.
    for statement in tree.body:
        if any(statement.lineno <= each <= (statement.end_lineno or 0) for each in lines):
            name = "__main__" if is_guard(statement) else name
            for comparison in list(_name_comparisons(statement)):
                comparison.left, *comparison.comparators = (
                    ast.copy_location(ast.Constant(SCRIPT_MODULE_NAME), each) if _is_name(each) else each
                    for each in (comparison.left, *comparison.comparators)
                )
    return compile(tree, file, "exec", dont_inherit=True), name


def syntax_of(module: ModuleType) -> ast.Module:
    file = file_of(module)
    return parse(file.read_bytes() if file and file.is_file() else b"")
