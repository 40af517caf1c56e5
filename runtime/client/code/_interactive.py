"""Shipping classes and functions that have no file: those of a notebook, the REPL or `python -c`.

They are pickled, with the globals that they use, into a file in their bundle. Nothing else is ever unpickled.
The file is code, so only an authenticated spawn or task can carry it.
"""

import dis
import importlib
import io
import pickle
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, ForwardRef, get_args

import cloudpickle

import actors
from actors.wire import current_path

_PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}".encode()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Records which definitions are pickled by value, and which modules they refer to."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            self.definitions.append(value)
        elif isinstance(value, type | FunctionType):
            self.modules.add(str(value.__module__))
        elif isinstance(value, CodeType):
            instructions = dis.get_instructions(value)
            self.modules.update(each.argval for each in instructions if each.opname == "IMPORT_NAME")
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """Also loads what an earlier release pickled, when our modules had other names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("cloudpickle.cloudpickle", "subimport"):
            return _import_unless_moved
        return super().find_class(*current_path(f"{module}:{name}").split(":"))


def _import_unless_moved(name: str) -> ModuleType | None:
    """cloudpickle stores every submodule whose name a function mentions, though the code never uses it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if str(error.name).startswith(("actors.", "runtime.")):
            return None
        raise


def dump_definitions(roots: Iterable[Any]) -> tuple[bytes, set[str]]:
    """Return the file for `load_definitions`, and the top-level names of the modules that it needs."""
    namespace = vars(sys.modules["__main__"])
    names = {each.__qualname__: each for each in roots}
    label = next(iter(names))
    definitions: list[Any] = []
    while True:
        pickler = _Pickler(file := io.BytesIO())
        try:
            pickler.dump((names, definitions))
        except Exception as error:
            raise actors.SpawnFailed(
                f"{label} has no file, so it travels with the globals that it uses, and one of those "
                f"cannot: {error}. Pass that value as an argument, or make it where it is used."
            ) from error
        # Quoted annotations also name globals, which cloudpickle misses because no code refers to them.
        quoted = {word for each in pickler.definitions for word in _quoted_names(each)}
        missing = {name: namespace[name] for name in sorted(quoted - names.keys()) if name in namespace}
        if not missing and len(pickler.definitions) == len(definitions):
            packages = {each.partition(".")[0] for each in pickler.modules}
            return _PYTHON + b"\n" + file.getvalue(), packages
        names, definitions = names | missing, pickler.definitions


def load_definitions(data: bytes) -> None:
    """Unpickle the definitions into a new `__main__`, where the codec looks for the classes of messages."""
    python, _, pickled = data.partition(b"\n")
    if python != _PYTHON:
        raise actors.SpawnFailed(
            f"Code from a notebook or the REPL of {python.decode()} cannot run on this node's "
            f"{_PYTHON.decode()}. Use the same version, or put the code in a .py file."
        )
    names, definitions = _Unpickler(io.BytesIO(pickled)).load()
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update({each.__qualname__: each for each in definitions if isinstance(each, type)} | names)
    for each in definitions:
        if isinstance(each, FunctionType):
            each.__globals__.update(names | each.__globals__)


def _quoted_names(definition: Any) -> Iterator[str]:
    pending = list(getattr(definition, "__annotations__", {}).values())
    while pending:
        hint = pending.pop()
        if isinstance(hint, str | ForwardRef):
            yield from re.findall(r"(?<![.\w])\w+", hint if isinstance(hint, str) else hint.__forward_arg__)
        else:
            pending += hint if isinstance(hint, list) else get_args(hint)
