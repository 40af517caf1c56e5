"""Reading an `Env`'s files into bundles."""

import gzip
import os
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from runtime.base._errors import EnvSetupFailed
from runtime.base._pip_settings import installer_variables
from runtime.base._text import decode_text
from runtime.client.envs._requirements import Requirements
from runtime.client.envs._versioned import build_sources, needs_repository
from runtime.model._bundle import EXECUTABLES_FILE, Bundle, bundle_of
from runtime.model._env import Env
from runtime.model._env_spec import EnvSpec

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MIB = 1024 * 1024
MAX_PACKED_BYTES = 128 * MIB

_ALWAYS_SKIPPED = frozenset({".git", "__pycache__", EXECUTABLES_FILE})
_SKIPPED_IF_HOLDING = ("pyvenv.cfg", "conda-meta", "head.sqlite")
"""A folder with one of these is a virtual or conda environment, or a RUNTIME_HOME, which has the token."""

_Rules = tuple[tuple[Path, "GitIgnoreSpec"], ...]
"""Each .gitignore that applies, with its folder, the innermost first."""


def pack(env: Env, spec: EnvSpec) -> tuple[EnvSpec, list[Bundle]]:
    """Return `spec` with the packages and files that `env` overrides, and the bundles that hold them."""
    bundles = []

    def add(option: str, paths: dict[str, Path]) -> str:
        bundles.append(_read(option, paths))
        return bundles[-1].digest

    try:
        folder = None if env.working_dir is None else _find("working_dir", env.working_dir)
        if folder is not None:
            if not folder.is_dir():
                raise EnvSetupFailed(f"working_dir must be a folder, and {folder} is a file.")
            spec = replace(spec, working_dir=add("working_dir", dict(_files_in(folder, ""))))
        if env.py_modules is not None:
            modules = _module_files([_find("py_modules", each) for each in env.py_modules])
            spec = replace(spec, py_modules=add("py_modules", modules) if modules else None)
        if env.pip is not None:
            found = Requirements(folder, {**os.environ, **spec.variables})
            found.add(cast(Sequence[str], env.pip))
            with tempfile.TemporaryDirectory() as scratch:
                paths = dict(_local_files(found, installer_variables(spec.variables), Path(scratch)))
                packages = found.packages(add("pip", paths) if paths else None)
            spec = replace(spec, packages=packages if found.requirements else None)
    except OSError as error:
        raise EnvSetupFailed(f"Cannot read {error.filename} for the environment: {error.strerror}.") from None
    return spec, bundles


def _local_files(found: Requirements, chosen: dict[str, str], scratch: Path) -> Iterator[tuple[str, Path]]:
    for prefix, path in found.local.items():
        if prefix.endswith(".tar.gz") and not path.name.lower().endswith((".tar.gz", ".tgz")):
            yield prefix, _as_gzip(path, scratch / prefix.replace("/", "-"))
        elif not path.is_dir():
            yield prefix, path
        elif needs_repository(path):
            built = build_sources(path, scratch, found.options_here, os.environ, chosen, found.secrets)
            yield from ((f"{prefix}/{name}", file) for name, file in built.items())
        else:
            yield from _files_in(path, f"{prefix}/")


def _as_gzip(archive: Path, copy: Path) -> Path:
    """pip takes a tar file with any compression, and uv takes only gzip."""
    try:
        with tarfile.open(archive) as tar, gzip.GzipFile(copy, "wb", mtime=0) as compressed:
            assert tar.fileobj is not None
            tar.fileobj.seek(0)
            while block := tar.fileobj.read(MIB):
                compressed.write(block)
    except (tarfile.TarError, EOFError):
        raise EnvSetupFailed(f"pip names {archive}, which is damaged or is not a tar file.") from None
    return copy


def source_files(env: Env) -> Iterator[Path]:
    """Yield the Python and requirements files of `env`. Other files, such as logs, may change at any time."""
    for given in filter(None, (env.working_dir, *(env.py_modules or ()))):
        path = _find("the environment", given)
        files = [file for _, file in _files_in(path, "")] if path.is_dir() else [path]
        yield from (each for each in files if each.suffix == ".py")
    folder = None if env.working_dir is None else _find("working_dir", env.working_dir)
    found = Requirements(folder, os.environ)
    with suppress(EnvSetupFailed, OSError):
        found.add(cast(Sequence[str], env.pip or ()))
    yield from found.files()


def _find(option: str, given: str | os.PathLike[str]) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if not path.exists():
        raise EnvSetupFailed(f"{option} names {path}, which does not exist.")
    return path


def _module_files(modules: list[Path]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    taken: dict[str, Path] = {}
    for path in modules:
        name = path.name.removesuffix(".py")
        if not name.isidentifier() or not (path.is_dir() or path.suffix == ".py"):
            raise EnvSetupFailed(
                f"py_modules names {path}, which `import` could not find. Name a package's own folder "
                "or a .py file; a wheel or a project belongs in pip."
            )
        if taken.setdefault(name, path) != path:
            raise EnvSetupFailed(f"py_modules has two modules named {name}: {taken[name]} and {path}.")
        files.update(_files_in(path, f"{name}/") if path.is_dir() else {path.name: path})
    return files


def _files_in(folder: Path, prefix: str) -> Iterator[tuple[str, Path]]:
    return _walk(folder, prefix, _rules_above(folder), frozenset())


def _rules_above(folder: Path) -> _Rules:
    """Return the enclosing repository's ignore rules, or none if they would ignore `folder` itself."""
    if (folder / ".git").exists():
        return ()
    rules: _Rules = ()
    for parent in folder.parents:
        rules += _rules_of(parent)
        if (parent / ".git").exists():
            return () if _is_ignored(folder, True, rules) else rules
    return ()


def _rules_of(folder: Path) -> _Rules:
    file = folder / ".gitignore"
    if not file.is_file():
        return ()
    from pathspec import GitIgnoreSpec

    patterns = []
    for line in decode_text(file.read_bytes(), errors="replace").splitlines():
        with suppress(ValueError):  # Git also skips a faulty line.
            GitIgnoreSpec.from_lines([line])
            patterns.append(line)
    return ((folder, GitIgnoreSpec.from_lines(patterns)),)


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for base, patterns in rules:
        verdict = patterns.check_file(path.relative_to(base).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False


def _walk(folder: Path, prefix: str, rules: _Rules, ancestors: frozenset[Path]) -> Iterator[tuple[str, Path]]:
    rules, ancestors = _rules_of(folder) + rules, ancestors | {folder.resolve()}
    for path in sorted(folder.iterdir()):
        is_folder = os.path.isdir(path)
        if path.name in _ALWAYS_SKIPPED or _is_ignored(path, is_folder, rules):
            continue
        if is_folder:
            leads_back = any(each.is_relative_to(path.resolve()) for each in ancestors)
            if not leads_back and not any((path / marker).exists() for marker in _SKIPPED_IF_HOLDING):
                yield from _walk(path, f"{prefix}{path.name}/", rules, ancestors)
        elif os.path.isfile(path):
            yield prefix + path.name, path


def _read(option: str, paths: dict[str, Path]) -> Bundle:
    stats = {name: path.stat() for name, path in paths.items()}
    if (total := sum(each.st_size for each in stats.values())) > MAX_PACKED_BYTES:
        names = sorted(stats, key=lambda name: -stats[name].st_size)[:5]
        largest = ", ".join(f"{paths[name]} ({stats[name].st_size / MIB:.1f} MiB)" for name in names)
        raise EnvSetupFailed(
            f"{option} holds {total / MIB:.1f} MiB, over the limit of {MAX_PACKED_BYTES // MIB} MiB. The "
            f"largest files are {largest}. List them in .gitignore, or put them where every node can "
            "read them."
        )
    for name, path in paths.items():
        if any("\ud800" <= character <= "\udfff" for character in name):
            raise EnvSetupFailed(
                f"The name of {str(path)!a} is not UTF-8; rename it, or list it in .gitignore."
            )
    files = {name: path.read_bytes() for name, path in paths.items()}
    if executables := [name for name in sorted(stats) if stats[name].st_mode & 0o100]:
        files[EXECUTABLES_FILE] = "\0".join(executables).encode()
    return bundle_of(files)
