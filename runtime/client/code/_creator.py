"""Describing this process as the `Creator` of a worker."""

import ast
import functools
import os
import re
import sys
from pathlib import Path

from runtime.client.code._globals import Reach
from runtime.client.code._originals import originals
from runtime.client.code._preferences import current_preferences
from runtime.client.code._script import file_of, is_guard
from runtime.client.code._sources import locate, parse
from runtime.model._bundle import Bundle, CodePath
from runtime.model._creator import Creator

# The names by which code reads its arguments, with argparse, click, docopt, absl, pydantic and others.
_ARGUMENT_READERS = frozenset(
    {"argv", "parse_args", "parse_known_args", "parse_intermixed_args", "parse_known_intermixed_args"}
    | {
        "standalone_mode",
        "docopt",
        "FLAGS",
        "cli_parse_args",
        "parse_args_into_dataclasses",
        "from_cli",
        "tyro",
    }
)
_MENTIONS_A_READER = re.compile("|".join(sorted(_ARGUMENT_READERS)).encode())


def describe_creator(path: CodePath, bundle: Bundle | None, replica: type | None = None) -> Creator:
    arguments = tuple(os.fsencode(str(each)) for each in sys.argv)
    reads = replica is not None and bundle is not None and _reads_arguments(replica, path, bundle)
    return Creator(arguments, reads, _originals(path, bundle), current_preferences())


def _originals(path: CodePath, bundle: Bundle | None) -> dict[str, str]:
    found = {}
    for name in {name.partition("/")[0] for name in bundle.files} if bundle else ():
        module = name.removesuffix(".py")
        places: list[Path | None] = []
        if name == path.script:
            places = [file_of(sys.modules["__main__"])]
        elif module.isidentifier():
            places = [*locate(module)]
        if len(places) == 1 and places[0] is not None and str(places[0]).isprintable():
            found[name] = originals.paths.get(name) or os.path.abspath(places[0])
    return dict(sorted(found.items()))


def _reads_arguments(cls: type, path: CodePath, bundle: Bundle) -> bool:
    """Whether importing or using `cls` may read the program's arguments.

    A script that parses its options only in `main()` does not count, since no worker runs that.
    """
    sources = {name: data for name, data in bundle.files.items() if name.endswith(".py")}
    if not any(map(_MENTIONS_A_READER.search, sources.values())):
        return False
    used = set(Reach([cls]).names)
    definitions: list[tuple[str, frozenset[str]]] = []
    pending = {
        each for each in sources if each == path.script or _module_word(each) in path.module.split(".")
    }
    seen: set[str] = set()
    while pending:
        seen |= pending
        for name in pending:
            on_import, defined, imported = _outline(sources[name])
            used |= on_import
            definitions += defined
            pending = pending | {each for each in sources if _module_word(each) in imported}
        pending -= seen
    while more := {word for name, words in definitions if name in used for word in words} - used:
        used |= more
    return not used.isdisjoint(_ARGUMENT_READERS)


def _module_word(file: str) -> str:
    return file.removesuffix("/__init__.py").removesuffix(".py").rpartition("/")[2]


@functools.lru_cache(maxsize=256)
def _outline(source: bytes) -> tuple[set[str], list[tuple[str, frozenset[str]]], set[str]]:
    """Return the names that a file uses on import, the names in each definition, and the words it imports."""
    on_import, defined, imported = set[str](), [], set[str]()
    for node in (tree := parse(source)).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.append((node.name, _words(node)))
        elif not is_guard(node):
            on_import |= _words(node)
    for each in ast.walk(tree):
        if isinstance(each, ast.alias | ast.ImportFrom):
            imported.update((each.name if isinstance(each, ast.alias) else each.module or "").split("."))
    return on_import, defined, imported


def _words(node: ast.AST) -> frozenset[str]:
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.keyword: "arg"}
    return frozenset(getattr(each, fields[type(each)]) for each in ast.walk(node) if type(each) in fields)
