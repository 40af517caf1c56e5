"""The import statements in a module's source, and running those that are written only for type checkers.

A class that is imported under `TYPE_CHECKING` is missing from a process that receives an instance of it. Such
an import is run only once a value needs it, because its author may have wanted to avoid a slow library.
What is imported is always named by the receiver's own code, and never by a message.
"""

import ast
import importlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from actors._base.tracebacks import is_users_file


class SourceImport(NamedTuple):
    module: str
    member: str | None
    """The name after `import` in a `from` statement."""
    alias: str | None
    is_for_type_checkers: bool

    @property
    def bound_name(self) -> str:
        return self.alias or self.member or self.module.partition(".")[0]

    def run(self) -> object:
        """Import it, and return what the statement would assign to `bound_name`."""
        if self.member is not None:
            return getattr(__import__(self.module, fromlist=[self.member]), self.member)
        module = importlib.import_module(self.module)
        return module if self.alias else sys.modules[self.bound_name]


_unread_sources: dict[tuple[str, str], None] = {}
_not_run: dict[SourceImport, None] = {}


def note_unresolved_annotation(namespace: Mapping[str, Any]) -> None:
    """Note that the module with these globals has an annotation that names something which it lacks."""
    _unread_sources[_source_of(namespace)] = None


def import_for_class(name: str) -> Iterator[None]:
    """Run the type checkers' imports that may define the class `module:name`, and yield after each one."""
    for source in list(_unread_sources):
        _not_run.update(dict.fromkeys(each for each in _read(*source) if each.is_for_type_checkers))
        _unread_sources.pop(source, None)
    module, _, qualname = name.partition(":")
    for each in sorted(_not_run, key=lambda each: each.module != module):
        package = each.module.partition(".")[0]
        if package == module.partition(".")[0] or each.member == qualname or is_project_module(package):
            # It may exist only as a stub, or be a script that exits. The caller reports a missing class.
            with suppress(Exception, SystemExit):
                each.run()
            _not_run.pop(each, None)
            yield


def names_for_type_checkers(namespace: Mapping[str, Any], wanted: set[str]) -> dict[str, object]:
    """Run the type checkers' imports that define the `wanted` names, and return their values."""
    found = {}
    for each in imports_of(namespace):
        if each.is_for_type_checkers and each.bound_name in wanted:
            with suppress(Exception, SystemExit):
                found[each.bound_name] = each.run()
    return found


def imports_of(namespace: Mapping[str, Any]) -> tuple[SourceImport, ...]:
    """Every import in the source of the module with these globals, wherever in the file it is."""
    return _read(*_source_of(namespace))


def is_project_module(name: str) -> bool:
    """Whether a module is the user's own, and not part of Python, of this library or of an installed one."""
    try:
        file = getattr(sys.modules.get(name), "__file__", None)
        file = file or getattr(importlib.util.find_spec(name), "origin", None) or ""
    except (ImportError, ValueError):
        return False
    is_installed = {"site-packages", "dist-packages"} & set(file.split(os.sep))
    is_standard = file.startswith(sysconfig.get_path("stdlib") + os.sep)
    return file.endswith(".py") and is_users_file(file) and not is_installed and not is_standard


def _source_of(namespace: Mapping[str, Any]) -> tuple[str, str]:
    return str(namespace.get("__file__") or ""), str(namespace.get("__package__") or "")


@lru_cache(maxsize=1024)
def _read(file: str, package: str) -> tuple[SourceImport, ...]:
    try:
        with open(file, "rb") as source:
            return tuple(_imports_under(ast.parse(source.read()), package, False))
    except (OSError, SyntaxError, ValueError, ImportError):
        return ()


def _imports_under(node: ast.AST, package: str, guarded: bool) -> Iterator[SourceImport]:
    if isinstance(node, ast.Import):
        yield from (SourceImport(each.name, None, each.asname, guarded) for each in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from (SourceImport(module, each.name, each.asname, guarded) for each in node.names)
    elif not isinstance(node, ast.expr):
        is_guard = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
        for child in ast.iter_child_nodes(node):
            yield from _imports_under(child, package, guarded or is_guard)
