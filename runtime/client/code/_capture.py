"""Gathering what a worker needs in order to import one of this process's classes or functions."""

import functools
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import actors
from actors.wire import module_name_of
from runtime.client.code._sources import collect, is_own, is_provided
from runtime.model._bundle import DEFINITIONS_FILE, PRELOAD_FILE, Bundle, CodePath, bundle_of


def capture(target: type | Callable[..., Any], also: Iterable[type] = ()) -> tuple[CodePath, Bundle | None]:
    """Name `target` and gather the project's own modules that it, and the classes in `also`, need.

    The files are read on the first call for a target; later calls return the same snapshot.
    Raises `SpawnFailed` if a worker could not import `target`.
    """
    also = sorted(also, key=str)
    if not _is_interactive(target):
        _check_importable(target)
    path, bundle = _capture(target, frozenset(module_name_of(cls) for cls in also))
    if by_value := [each for each in (target, *also) if _is_interactive(each)]:
        from runtime.client.code._interactive import dump_definitions

        # This is not cached, because running a notebook cell again may have changed a global.
        definitions, packages = dump_definitions(by_value)
        files = collect({}, packages) | (bundle.files if bundle else {})
        bundle = bundle_of(files | {DEFINITIONS_FILE: definitions})
        path = replace(path, bundle=bundle.digest)
    return path, bundle


def _is_interactive(target: object) -> bool:
    return (
        isinstance(target, type | FunctionType)
        and target.__module__ == "__main__"
        and _file_of(sys.modules["__main__"]) is None
    )


@functools.lru_cache(maxsize=256)
def _capture(target: Any, also: frozenset[str]) -> tuple[CodePath, Bundle | None]:
    target_module = module_name_of(target)
    seeds: dict[str, Path] = {}
    packages = set()
    preload = []
    script = None
    for name in sorted({target_module, *also}):
        module = sys.modules.get(name)
        if module is None or (file := _file_of(module)) is None:
            continue
        if name == "__main__":
            script = _script_name(module, file)
            seeds[script] = file
            if "/" in script:
                packages.add(script.partition("/")[0])
        elif is_own(name, file):
            packages.add(name.partition(".")[0])
            # Add the file itself, because its package may not lead to a module that was loaded by path.
            if file.suffix == ".py":
                ending = "/__init__.py" if hasattr(module, "__path__") else ".py"
                seeds[name.replace(".", "/") + ending] = file
            if name != target_module:
                preload.append(name)

    files = collect(seeds, packages)
    if not files:
        return CodePath(target_module, target.__qualname__, None), None
    if preload:
        files[PRELOAD_FILE] = "\n".join(preload).encode()
    bundle = bundle_of(files)
    return CodePath(target_module, target.__qualname__, bundle.digest, script), bundle


def _check_importable(target: object) -> None:
    qualname = getattr(target, "__qualname__", None)
    if not isinstance(qualname, str):
        raise actors.SpawnFailed(
            f"{target!r} has no name that a worker could import. Pass a class or a function that is "
            "defined at the top level of a module."
        )
    name = module_name_of(target)
    module = sys.modules.get(name)
    found: object = module
    for part in qualname.split("."):
        found = getattr(found, part, None)

    if "<lambda>" in qualname:
        problem = "it is a lambda. Define it with `def` at the top level of a module"
    elif "<locals>" in qualname:
        problem = "it is defined inside a function. Move it to the top level of its module"
    elif module is None or (_file_of(module) is None and not is_provided(name.partition(".")[0])):
        problem = "it was not defined in a file. Put it in a .py file and import it from there"
    elif found != target:  # not `is`: a class method is a new object each time
        problem = (
            f"{name}.{qualname} is not that object. Pass the class or function that the module has "
            "under that name, not a method of an instance or a definition that has been replaced"
        )
    else:
        return
    raise actors.SpawnFailed(f"A worker cannot import {qualname}: {problem}.")


def _file_of(module: ModuleType) -> Path | None:
    file = getattr(module, "__file__", None)
    # Python 3.13's REPL is itself a `__main__.py`.
    if not file or _package_of(module) == "_pyrepl":
        return None
    path = Path(file)
    # An installed module may be inside an archive, but a script is read from its file.
    return path if module is not sys.modules["__main__"] or path.is_file() else None


def _package_of(module: ModuleType) -> str:
    spec = getattr(module, "__spec__", None)
    return spec.parent or "" if spec else ""


def _script_name(module: ModuleType, file: Path) -> str:
    """Choose the script's path in the bundle. Its folder names the package for relative imports."""
    if package := _package_of(module):
        return f"{package.replace('.', '/')}/{file.name}"
    # Keep the script's own name, unless that would hide a module or the file would not count as source.
    return file.name if file.suffix == ".py" and not is_provided(file.stem) else "__main__.py"
