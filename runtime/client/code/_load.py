"""The worker's side: importing what a `CodePath` names."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import marshal
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import actors
from actors.wire import RELEASE, SCRIPT_MODULE_NAME, current_path
from runtime.client.code._guard import importing_user_code
from runtime.client.code._originals import originals
from runtime.client.code._script import compile_for_worker
from runtime.client.code._snapshots import restore_globals
from runtime.model._bundle import DEFINITIONS_FILE, PRELOAD_FILE, CodePath
from runtime.model._snapshot import Snapshot


def load(
    path: CodePath, folder: Path | None, ahead: Sequence[Path] = (), snapshot: Snapshot | None = None
) -> Any:
    """Import the class or function, from `folder` if it came with a bundle.

    Modules are looked for first in `ahead`, the folders that the user has asked for by name.
    A module is imported once per process, so a process should only ever load from one bundle.
    """
    for each in filter(None, [folder, *reversed(ahead)]):
        put_first_on_path(each)
    if folder is not None:
        if path.script is not None:
            package = path.script.rpartition("/")[0].replace("/", ".")
            with importing_user_code("The script" if path.script == "__main__.py" else path.script):
                file = originals.of(_best_copy(path.script, folder, ahead))
                run_script(file, package, cache=folder / "__pycache__")
        if (folder / PRELOAD_FILE).exists():
            for name in (folder / PRELOAD_FILE).read_text("utf-8").splitlines():
                _import(name)
        if (folder / DEFINITIONS_FILE).exists():
            from runtime.client.code._pickling import load_definitions

            load_definitions((folder / DEFINITIONS_FILE).read_bytes())
    elif path.bundle is not None:
        raise ValueError(f"Loading {path.qualname} needs the folder of bundle {path.bundle}")
    if snapshot is not None:
        restore_globals(snapshot)

    # A spec from the store may name one of our own actors, such as a job's runner, by an earlier path.
    module_name, qualname = current_path(f"{path.module}:{path.qualname}").split(":")
    module = _import(module_name)
    try:
        # A pickled definition is stored under its whole qualified name, even if that has dots.
        return vars(module).get(qualname) or functools.reduce(getattr, qualname.split("."), module)
    except AttributeError as error:
        raise actors.SpawnFailed(
            f"{path.qualname} is not in {path.module} as a worker imports it. Define it at the top "
            'level, not under `if __name__ == "__main__":`; if the module is installed, check that '
            "this node has the same version."
        ) from error


def _best_copy(script: str, folder: Path, ahead: Sequence[Path]) -> Path:
    """Prefer an identical copy of the script in `ahead`, because that copy has its data files beside it."""
    source = (folder / script).read_bytes()
    copies = (each / script for each in ahead)
    return next((copy for copy in copies if copy.is_file() and copy.read_bytes() == source), folder / script)


def put_first_on_path(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()


def run_script(file: Path, package: str, cache: Path | None = None) -> ModuleType:
    """Run `file` once as this process's `__main__`, but skip its `if __name__ == "__main__":` block.

    The compiled code is kept in the folder `cache`, if there is one.
    """
    if getattr(sys.modules["__main__"], "__file__", None) == str(file):
        return sys.modules["__main__"]
    code, name = _compile_once(file, cache) if cache else compile_for_worker(file.read_bytes(), str(file))
    script = ModuleType(name)
    script.__file__ = str(file)
    if package:  # Set the module up as `python -m` would.
        importlib.import_module(package)
        script.__package__ = package
        script.__spec__ = importlib.util.spec_from_file_location(f"{package}.{file.stem}", file)

    replaced = {name: sys.modules[name] for name in ("__main__", SCRIPT_MODULE_NAME) if name in sys.modules}
    sys.modules["__main__"] = sys.modules[SCRIPT_MODULE_NAME] = script
    try:
        exec(code, vars(script))
    except BaseException:
        del sys.modules[SCRIPT_MODULE_NAME]
        sys.modules.update(replaced)
        raise
    return script


def _compile_once(file: Path, cache: Path) -> tuple[CodeType, str]:
    """Keep the compiled script for the next worker. Compiling it was a tenth of a worker's start."""
    source, compiler = file.read_bytes(), (RELEASE, importlib.util.MAGIC_NUMBER, sys.flags.optimize)
    kept = cache / f"{hashlib.sha256(ascii((file, compiler)).encode() + source).hexdigest()[:32]}.script"
    with contextlib.suppress(OSError, EOFError, ValueError, TypeError):
        code, name = marshal.loads(kept.read_bytes())
        return code, name
    compiled = compile_for_worker(source, str(file))
    with contextlib.suppress(OSError):
        cache.mkdir(exist_ok=True)
        (draft := kept.with_suffix(f".{os.urandom(8).hex()}")).write_bytes(marshal.dumps(compiled))
        draft.replace(kept)
    return compiled


def _import(name: str) -> ModuleType:
    with importing_user_code(f"The module {name}"):
        return importlib.import_module(name)
