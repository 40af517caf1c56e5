"""The worker's side: importing what a `CodePath` names."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import actors
from runtime.code._bundle import PRELOAD_FILE, CodePath
from runtime.code._guard import importing_user_code

# The name under which a script runs in a worker, so that its `__main__` guard stays shut.
# It is multiprocessing's, and the one that `actors` takes to mean `__main__`.
SCRIPT_ALIAS = "__mp_main__"


def load(path: CodePath, folder: Path | None) -> Any:
    """Import the class or function, from `folder` if it came with a bundle.

    A module is imported once per process, so a process should only ever load from one bundle.
    """
    if folder is not None:
        put_first_on_path(folder)
        if path.script is not None:
            package = path.script.rpartition("/")[0].replace("/", ".")
            with importing_user_code("The script" if path.script == "__main__.py" else path.script):
                run_script(folder / path.script, package)
        if (folder / PRELOAD_FILE).exists():
            for name in (folder / PRELOAD_FILE).read_text("utf-8").splitlines():
                _import(name)
    elif path.bundle is not None:
        raise ValueError(f"Loading {path.qualname} needs the folder of bundle {path.bundle}")

    module = _import(path.module)
    try:
        return functools.reduce(getattr, path.qualname.split("."), module)
    except AttributeError as error:
        raise actors.SpawnFailed(
            f"{path.qualname} is not in {path.module} as a worker imports it. Define it at the top "
            'level, not under `if __name__ == "__main__":`; if the module is installed, check that '
            "this node has the same version."
        ) from error


def put_first_on_path(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()


def run_script(file: Path, package: str) -> ModuleType:
    """Make `file` this process's `__main__` without opening its guard. Does nothing a second time."""
    if getattr(sys.modules["__main__"], "__file__", None) == str(file):
        return sys.modules["__main__"]
    script = ModuleType(SCRIPT_ALIAS)
    script.__file__ = str(file)
    if package:  # as `python -m` would have it
        importlib.import_module(package)
        script.__package__ = package
        script.__spec__ = importlib.util.spec_from_file_location(f"{package}.{file.stem}", file)

    replaced = {name: sys.modules[name] for name in ("__main__", SCRIPT_ALIAS) if name in sys.modules}
    sys.modules["__main__"] = sys.modules[SCRIPT_ALIAS] = script
    try:
        exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(script))
    except BaseException:
        del sys.modules[SCRIPT_ALIAS]
        sys.modules.update(replaced)
        raise
    return script


def _import(name: str) -> ModuleType:
    with importing_user_code(f"The module {name}"):
        return importlib.import_module(name)
