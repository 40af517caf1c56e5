"""Which files are the project's own, and which of them a set of modules needs."""

import ast
import functools
import importlib.machinery
import importlib.util
import os
import re
import stat
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import actors
from actors.wire import SCRIPT_MODULE_NAME, BoundedDict
from runtime.client.code._originals import originals

MIB = 1024 * 1024
MAX_BUNDLE_BYTES = 32 * MIB
MAX_DATA_FILE_BYTES = 1 * MIB

_ON_EVERY_WORKER = frozenset({"actors", "runtime"})
_STDLIB = f"{os.path.realpath(sysconfig.get_path('stdlib'))}/"
_CODE_SUFFIXES = (".py", *importlib.machinery.EXTENSION_SUFFIXES)
_SKIPPED_FOLDERS = frozenset({"__pycache__", "node_modules", "site-packages"})
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
# `re` finds a plain word ten times as fast as a pattern that starts with a choice.
_KEYWORDS = re.compile(rb"from"), re.compile(rb"import")
_IMPORT = re.compile(rb"from[\s\\]+([\w\x80-\xff]+)|import\b((?:[^\r\n\\#;]+|\\\s*)+)")
_BEFORE_A_STATEMENT = b"\n\r;:\xbf"
_DYNAMIC_IMPORT = re.compile(rb"""import(?:_module|(?<=__import)__)\(\s*f?["'](\w+)[."']""")
_NAME = re.compile(rb"[\w\x80-\xff]+")

_words_by_source: BoundedDict[int, tuple[str, ...]] = BoundedDict(4096)


def is_own(module_name: str, location: Path) -> bool:
    """Whether a worker would lack this module: it is not the standard library's, nor installed, nor ours."""
    return (
        module_name.partition(".")[0] not in _ON_EVERY_WORKER
        and not {"site-packages", "dist-packages"} & set(location.parts)
        and location.exists()
        and not f"{os.path.realpath(location)}/".startswith(_STDLIB)
    )


def is_provided(top_name: str) -> bool:
    """Whether a worker has its own module of this name, which a shipped file must not hide."""
    if top_name in sys.stdlib_module_names or top_name in _ON_EVERY_WORKER:
        return True
    return any(not is_own(top_name, location) for location in locate(top_name))


def locate(top_name: str) -> list[Path]:
    """Return a top-level module's file, or a package's folders, without importing anything."""
    if module := sys.modules.get(top_name):
        attributes = getattr(module, "__dict__", {})
        folders, file = attributes.get("__path__"), attributes.get("__file__")
    else:
        try:
            spec = importlib.util.find_spec(top_name)
        except (ImportError, ValueError):
            spec = None
        if spec is None:
            return []
        folders, file = spec.submodule_search_locations, spec.origin if spec.has_location else None
    if folders:
        return [Path(folder) for folder in folders]
    return [originals.copy_of(Path(file))] if file else []


class _File(NamedTuple):
    path: str
    size: int

    @classmethod
    def at(cls, path: Path) -> "_File":
        return cls(str(path), path.stat().st_size)

    def read(self) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            return file.readall()


def collect(seeds: dict[str, Path], packages: Iterable[str]) -> dict[str, bytes]:
    """Read `seeds`, the top-level `packages`, and every own package that any of their files imports.

    A package is taken whole, so relative imports need no following.
    """

    @functools.cache
    def is_ours(name: str) -> bool:
        return any(is_own(name, location) for location in locate(name))

    found = {name: _File.at(path) for name, path in seeds.items()}
    taken: dict[str, _File] = {}
    files: dict[str, bytes] = {}
    pending, visited = set(packages), {"__main__", SCRIPT_MODULE_NAME}
    while True:
        pending -= visited
        visited |= pending
        for top in sorted(pending):
            found = _files_of(top) | found
        if not (found := {name: file for name, file in found.items() if name not in taken}):
            break
        taken |= found
        _check_size(taken)
        files |= {name: file.read() for name, file in found.items()}
        pending = _imported_by((files[name] for name in found if name.endswith(".py")), visited, is_ours)
    files = dict(sorted(files.items()))
    if any(name.endswith(".py") and _asks_for_metadata(data) for name, data in files.items()):
        from runtime.client.code._metadata import metadata_of

        files |= metadata_of({os.path.dirname(each.path) for each in taken.values()})
    return files


def _asks_for_metadata(source: bytes) -> bool:
    return (b"importlib" in source and b"metadata" in source) or b"pkg_resources" in source


def _files_of(top_name: str) -> dict[str, _File]:
    files: dict[str, _File] = {}
    for location in locate(top_name):
        if not is_own(top_name, location):
            continue
        if location.is_dir():
            portion = dict(_walk(str(location), top_name, frozenset()))
            # Any folder can pass for a namespace package, so ship only those that contain code.
            if any(name.endswith(_CODE_SUFFIXES) for name in portion):
                files = portion | files
        else:
            suffix = next((suffix for suffix in _CODE_SUFFIXES if location.name.endswith(suffix)), None)
            files[top_name + (suffix or location.suffix)] = _File.at(location)
    return files


def _walk(folder: str, prefix: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[tuple[str, _File]]:
    status = os.stat(folder)
    if (real := (status.st_dev, status.st_ino)) in ancestors or not os.access(folder, os.R_OK | os.X_OK):
        return
    entries = list(os.scandir(folder))
    if any(each.name in _ENVIRONMENT_MARKERS for each in entries):
        return
    for entry in entries:
        # Unprintable names include those that are not valid UTF-8, which could not be sent.
        if entry.name.startswith(".") or entry.name in _SKIPPED_FOLDERS or not entry.name.isprintable():
            continue
        try:
            status = entry.stat()
        except OSError:  # It is a link to nothing, or has just been deleted.
            continue
        name = f"{prefix}/{entry.name}"
        if stat.S_ISDIR(status.st_mode):
            yield from _walk(entry.path, name, ancestors | {real})
        elif _is_worth_shipping(entry.path, status):
            yield name, _File(entry.path, status.st_size)


def _is_worth_shipping(path: str, status: os.stat_result) -> bool:
    if not stat.S_ISREG(status.st_mode) or not os.access(path, os.R_OK) or path.endswith(".pyc"):
        return False
    return path.endswith(_CODE_SUFFIXES) or status.st_size <= MAX_DATA_FILE_BYTES


def _check_size(files: dict[str, _File]) -> None:
    sizes = sorted(((file.size, name) for name, file in files.items()), reverse=True)
    total = sum(size for size, _ in sizes)
    if total > MAX_BUNDLE_BYTES:
        largest = ", ".join(f"{name} ({size / MIB:.2f} MiB)" for size, name in sizes[:5])
        raise actors.SpawnFailed(
            f"The code to ship is {total / MIB:.1f} MiB in {len(sizes)} files, over the limit of "
            f"{MAX_BUNDLE_BYTES // MIB} MiB. The largest are {largest}. Move data out of the package, "
            "or install the package on every node."
        )


def _imported_by(sources: Iterable[bytes], known: set[str], is_ours: Callable[[str], bool]) -> set[str]:
    """Return the project's packages that `sources` import, beyond `known`."""
    found: set[str] = set()
    for source in sources:
        # Parsing takes a second for each megabyte, so parse only the files in which a search finds a match.
        names = set(_words_of_imports(source)) - known - found
        if any(not name.isascii() or is_ours(name) for name in names):
            found.update(filter(is_ours, _imported_names(source)))
    return found


def _words_of_imports(source: bytes) -> tuple[str, ...]:
    key = hash(source)  # The source itself would be kept alive.
    if (words := _words_by_source.get(key)) is None:
        found = {*_NAME.findall(b" ".join(_import_texts(source))), *_DYNAMIC_IMPORT.findall(source)}
        _words_by_source.put(key, words := tuple(sys.intern(each.decode("latin-1")) for each in found))
    return words


def _import_texts(source: bytes) -> Iterator[bytes]:
    """Yield the names in every absolute import, and in some text that only looks like one."""
    for keyword in _KEYWORDS:
        for start in map(re.Match.start, keyword.finditer(source)):
            before = source[max(0, start - 40) : start].rstrip(b" \t\f")[-1:]
            if before in _BEFORE_A_STATEMENT and (match := _IMPORT.match(source, start)):
                yield match[1] or match[2]


@functools.lru_cache(maxsize=4096)
def _imported_names(source: bytes) -> frozenset[str]:
    """The top-level names in a file's absolute imports, wherever in the file they are."""
    pending: list[ast.AST] = [parse(source)]
    names = []
    while pending:
        match node := pending.pop():
            case ast.Import(names=aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(module=str(module), level=0):
                names.append(module)
            case _:
                pending += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
    names += [each.decode() for each in _DYNAMIC_IMPORT.findall(source)]
    return frozenset(name.partition(".")[0] for name in names)


def parse(source: bytes) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])  # The worker reports the error if it ever imports this file.
