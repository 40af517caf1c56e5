"""Which files are the project's own, and which of them a set of modules needs."""

import ast
import functools
import importlib.machinery
import importlib.util
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import actors
from actors.wire import SCRIPT_MODULE_NAME
from runtime.client.code._originals import originals

MIB = 1024 * 1024
MAX_BUNDLE_BYTES = 32 * MIB
MAX_DATA_FILE_BYTES = 1 * MIB

_ON_EVERY_WORKER = frozenset({"actors", "runtime"})
_STDLIB = Path(sysconfig.get_path("stdlib")).resolve()
_CODE_SUFFIXES = (".py", *importlib.machinery.EXTENSION_SUFFIXES)
_SKIPPED_FOLDERS = frozenset({"__pycache__", "node_modules", "site-packages"})
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
# Matches every absolute import, and also some text that only looks like one.
_IMPORT = re.compile(
    rb"(?:^|[\r;:\xbf])[ \t\f]*(?=from[\s\\]+([\w\x80-\xff]+)|import\b((?:[^\r\n\\#;]|\\\s*)+))", re.MULTILINE
)
_DYNAMIC_IMPORT = re.compile(rb"""(?:import_module|__import__)\(\s*f?["'](\w+)[."']""")
_NAME = re.compile(rb"[\w\x80-\xff]+")


def is_own(module_name: str, location: Path) -> bool:
    """Whether a worker would lack this module: it is not the standard library's, nor installed, nor ours."""
    return (
        module_name.partition(".")[0] not in _ON_EVERY_WORKER
        and location.exists()
        and not location.resolve().is_relative_to(_STDLIB)
        and not {"site-packages", "dist-packages"} & set(location.parts)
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


def collect(seeds: dict[str, Path], packages: Iterable[str]) -> dict[str, bytes]:
    """Read `seeds`, the top-level `packages`, and every own package that any of their files imports.

    A package is taken whole, so relative imports need no following.
    """
    paths = dict(seeds)
    pending = {*packages, *_imported_by(seeds, set())}
    visited = {"__main__", SCRIPT_MODULE_NAME}
    while pending := pending - visited:
        visited |= pending
        found = {name: path for top in sorted(pending) for name, path in _files_of(top).items()}
        paths = found | paths
        _check_size(paths)
        pending = _imported_by(found, visited)
    _check_size(paths)
    files = {name: paths[name].read_bytes() for name in sorted(paths)}
    if any(name.endswith(".py") and _asks_for_metadata(data) for name, data in files.items()):
        from runtime.client.code._metadata import metadata_of

        files |= metadata_of(list(paths.values()))
    return files


def _asks_for_metadata(source: bytes) -> bool:
    return (b"importlib" in source and b"metadata" in source) or b"pkg_resources" in source


def _files_of(top_name: str) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for location in locate(top_name):
        if not is_own(top_name, location):
            continue
        if location.is_dir():
            portion = dict(_walk(location, top_name, frozenset()))
            # Any folder can pass for a namespace package, so ship only those that contain code.
            if any(name.endswith(_CODE_SUFFIXES) for name in portion):
                files = portion | files
        else:
            suffix = next((suffix for suffix in _CODE_SUFFIXES if location.name.endswith(suffix)), None)
            files[top_name + (suffix or location.suffix)] = location
    return files


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[tuple[str, Path]]:
    real = folder.resolve()
    if real in ancestors or not os.access(folder, os.R_OK | os.X_OK):
        return
    if any((folder / marker).exists() for marker in _ENVIRONMENT_MARKERS):
        return
    for path in folder.iterdir():
        # Unprintable names include those that are not valid UTF-8, which could not be sent.
        if path.name.startswith(".") or path.name in _SKIPPED_FOLDERS or not path.name.isprintable():
            continue
        name = f"{prefix}/{path.name}"
        if os.path.isdir(path):
            yield from _walk(path, name, ancestors | {real})
        elif _is_worth_shipping(path):
            yield name, path


def _is_worth_shipping(path: Path) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK) or path.suffix == ".pyc":
        return False
    return path.name.endswith(_CODE_SUFFIXES) or path.stat().st_size <= MAX_DATA_FILE_BYTES


def _check_size(paths: dict[str, Path]) -> None:
    sizes = sorted(((path.stat().st_size, name) for name, path in paths.items()), reverse=True)
    total = sum(size for size, _ in sizes)
    if total > MAX_BUNDLE_BYTES:
        largest = ", ".join(f"{name} ({size / MIB:.2f} MiB)" for size, name in sizes[:5])
        raise actors.SpawnFailed(
            f"The code to ship is {total / MIB:.1f} MiB in {len(sizes)} files, over the limit of "
            f"{MAX_BUNDLE_BYTES // MIB} MiB. The largest are {largest}. Move data out of the package, "
            "or install the package on every node."
        )


def _imported_by(files: dict[str, Path], known: set[str]) -> set[str]:
    """Return the project's packages that `files` import, beyond `known`. It may add other imported names."""

    @functools.cache
    def is_ours(name: str) -> bool:
        return any(is_own(name, location) for location in locate(name))

    found: set[str] = set()
    for source in (path.read_bytes() for name, path in files.items() if name.endswith(".py")):
        # Parsing takes a second for each megabyte, so parse only the files in which a search finds a match.
        words = {word for match in _IMPORT.finditer(source) for word in _NAME.findall(match[1] or match[2])}
        words.update(_DYNAMIC_IMPORT.findall(source))
        names = {word.decode("latin-1") for word in words} - known - found
        if any(not name.isascii() or is_ours(name) for name in names):
            found |= _imported_names(source)
    return found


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
