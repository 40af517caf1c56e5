"""Gathering what a worker needs in order to import one of this process's classes or functions."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from types import FunctionType
from typing import Any

import actors
from actors.wire import module_name_of
from runtime.client.code._globals import is_importable
from runtime.client.code._outline import outline_of
from runtime.client.code._script import file_of, is_interactive, script_name
from runtime.client.code._sources import collect, is_own, is_provided
from runtime.model._bundle import DEFINITIONS_FILE, PRELOAD_FILE, Bundle, CodePath, bundle_of, unpack


def capture(
    target: type | Callable[..., Any], also: Iterable[type] = (), modules: Iterable[str] = ()
) -> tuple[CodePath, Bundle | None]:
    """Name `target` and gather the project's own modules that it, the classes in `also` and `modules` need.

    The files are read on the first call for a target; later calls return the same snapshot.
    Raises `SpawnFailed` if a worker could not import `target`.
    """
    also = sorted(also, key=str)
    if not _is_interactive(target):
        _check_importable(target)
    path, bundle = gather(module_name_of(target), target.__qualname__, also, modules, target)
    if by_value := [each for each in (target, *also) if _is_interactive(each)]:
        from runtime.client.code._pickling import dump_definitions

        # This is not cached, because running a notebook cell again may have changed a global.
        definitions, packages = dump_definitions(by_value)
        files = collect({}, packages) | (bundle.files if bundle else {})
        bundle = bundle_of(files | {DEFINITIONS_FILE: definitions})
        path = replace(path, bundle=bundle.digest)
    return path, bundle


def study_script(code_cache: Path) -> None:
    """If the script defines an actor, do ahead some of the work of shipping it to a node on this machine.

    A private cluster's start leaves this process idle for long enough, and this saves a tenth of the time to
    the first reply. What is kept is found by the files' contents, so `capture` still sees later edits.
    """
    main = sys.modules["__main__"]
    classes = (each for each in list(vars(main).values()) if issubclass(type(each), type))
    if any(issubclass(each, actors.Actor) and each.__module__ == "__main__" for each in classes):
        with contextlib.suppress(actors.SpawnFailed, OSError):  # A spawn will report it.
            if bundle := _gather.__wrapped__(frozenset({"__main__"}), frozenset(), None)[0]:
                unpack(bundle, code_cache)
                outline_of(main)


def _is_interactive(target: object) -> bool:
    return isinstance(target, type | FunctionType) and target.__module__ == "__main__" and is_interactive()


def gather(
    module: str, qualname: str, also: Iterable[type], modules: Iterable[str], target: object = None
) -> tuple[CodePath, Bundle | None]:
    """Gather the files for code in `module` that also uses `modules`, and whose arguments are of `also`."""
    preloaded = frozenset(map(module_name_of, also))
    names = frozenset({module, *preloaded, *modules})
    # A module that is reloaded gets a new spec, and its files are then read again.
    versions = frozenset(id(getattr(sys.modules.get(name), "__spec__", None)) for name in names)
    bundle, script = _gather(names, preloaded - {module}, (target, versions))
    return CodePath(module, qualname, bundle.digest if bundle else None, script), bundle


@functools.lru_cache(maxsize=256)
def _gather(names: frozenset[str], also: frozenset[str], version: object) -> tuple[Bundle | None, str | None]:
    seeds: dict[str, Path] = {}
    packages = set()
    preload = []
    script = None
    for name in sorted(names):
        module = sys.modules.get(name)
        if module is None or (file := file_of(module)) is None:
            if name != "__main__":
                packages.add(name.partition(".")[0])
            continue
        if name == "__main__":
            script = script_name(module, file)
            seeds[script] = file
            if "/" in script:
                packages.add(script.partition("/")[0])
        elif is_own(name, file):
            packages.add(name.partition(".")[0])
            # Add the file itself, because its package may not lead to a module that was loaded by path.
            if file.suffix == ".py":
                ending = "/__init__.py" if hasattr(module, "__path__") else ".py"
                seeds[name.replace(".", "/") + ending] = file
            if name in also:
                preload.append(name)

    files = collect(seeds, packages)
    if not files:
        return None, None
    if preload:
        files[PRELOAD_FILE] = "\n".join(preload).encode()
    return bundle_of(files), script


def _check_importable(target: object) -> None:
    qualname = getattr(target, "__qualname__", None)
    if not isinstance(qualname, str):
        raise actors.SpawnFailed(
            f"{target!r} has no name that a worker could import. Pass a class or a function that is "
            "defined at the top level of a module."
        )
    name = module_name_of(target)
    module = sys.modules.get(name)
    if "<lambda>" in qualname:
        problem = "it is a lambda. Define it with `def` at the top level of a module"
    elif "<locals>" in qualname:
        problem = "it is defined inside a function. Move it to the top level of its module"
    elif module is None or (file_of(module) is None and not is_provided(name.partition(".")[0])):
        problem = "it was not defined in a file. Put it in a .py file and import it from there"
    elif not is_importable(target) and getattr(module, qualname, None) is not target:
        problem = (
            f"{name}.{qualname} is not that object. Pass the class or function that the module has "
            "under that name, not a method of an instance or a definition that has been replaced"
        )
    else:
        return
    raise actors.SpawnFailed(f"A worker cannot import {qualname}: {problem}.")
