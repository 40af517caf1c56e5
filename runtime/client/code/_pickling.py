"""Pickling code that a worker cannot import: lambdas, closures, callable objects and a notebook's cells.

Whatever a worker can import is pickled by name, so that there is one copy of each class in the worker. These
pickles are code. They travel only from a client to the workers that it starts, in a spawn or a task.
"""

import functools
import importlib
import inspect
import io
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, ForwardRef, TypedDict, get_args, is_typeddict

import cloudpickle

import actors
from actors.wire import (
    SCRIPT_MODULE_NAME,
    PickledNames,
    annotations_of,
    current_path,
    module_name_of,
    name_to_send,
    reduce_forward_ref,
    settle_annotations,
)
from runtime.client.code._globals import is_importable, names_in
from runtime.client.code._script import is_interactive

_PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}".encode()
_VALUE = "<value>"


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Records the classes and functions that it meets, and the modules that they refer to."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []
        """The classes and functions that are pickled by value."""
        self.qualnames: list[str] = []
        """Their qualified names, which cloudpickle does not keep for classes."""
        self.imported: list[Any] = []
        self.modules: set[str] = set()
        self.has_code = False

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if issubclass(cls, ModuleType):
            self.modules.add(value.__name__)
        elif issubclass(cls, type | FunctionType):
            self.modules.add(module := module_name_of(value))
            if not is_importable(value):
                settle_annotations(value)
                if is_typeddict(value) and "__orig_bases__" not in vars(value):
                    # cloudpickle rebuilds the class from this attribute, which Python 3.11 does not set.
                    value.__orig_bases__ = (TypedDict,)
                if module == "__main__" or "<" in value.__qualname__:
                    self.definitions.append(value)
                    self.qualnames.append(value.__qualname__)
            elif module != __name__:
                self.imported.append(value)
                if module == "__main__":  # cloudpickle would copy it
                    return NotImplemented
        elif cls is ForwardRef:
            return reduce_forward_ref(value)
        elif cls is CodeType:
            self.has_code = True
            self.modules |= names_in(value).imports
        elif cls in (MethodType, BuiltinMethodType) and not isinstance(value.__self__, ModuleType):
            # `random.random` is a method of a hidden object. A copy would give every task the same numbers.
            home, name = type(value.__self__).__module__, getattr(value, "__name__", "")
            if getattr(sys.modules.get(home), name, None) is value and home != "__main__":
                return getattr, (sys.modules[home], name)
        elif callable(value) and cls.__module__ == "functools" and hasattr(value, "__wrapped__"):
            if is_importable(value):
                self.modules.add(module_name_of(value))
                self.imported.append(value)
            elif hasattr(value, "cache_parameters"):
                return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


class _NamingPickler(_Pickler):
    """Leaves out shared values, which travel by name."""

    def __init__(self, file: io.BytesIO, shared: PickledNames) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_id(self, value: Any) -> Any:
        return self._shared.persistent_id(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Unpickler(pickle.Unpickler):
    """Also loads what an earlier release pickled, when our modules had other names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("cloudpickle.cloudpickle", "subimport"):
            return _import_unless_moved
        return super().find_class(*current_path(f"{module}:{name}").split(":"))

    def persistent_load(self, key: Any) -> Any:
        shared = PickledNames.current()
        assert shared is not None, "only a task's pickles name shared values"
        return shared.persistent_load(key)


def _import_unless_moved(name: str) -> ModuleType | None:
    """cloudpickle stores every submodule whose name a function mentions, though the code never uses it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if str(error.name).startswith(("actors.", "runtime.")):
            return None
        raise


def dump(value: object, label: str) -> tuple[bytes, set[str], list[Any]]:
    """Return the pickle for `load`, the modules that it needs, and the classes and functions in it."""
    data, pickler = _dump({_VALUE: value}, label)
    for each in pickler.definitions:
        if isinstance(each, type):
            name_to_send(each)  # so that this process knows the class in a result
    functions = [each for each in pickler.definitions if not isinstance(each, type)]
    return data, pickler.modules, [*functions, *pickler.imported]


def dump_definitions(roots: Iterable[Any]) -> tuple[bytes, set[str]]:
    """Return the file for `load_definitions`, and the top-level names of the modules that it needs."""
    names = {each.__qualname__: each for each in roots}
    data, pickler = _dump(names, next(iter(names)))
    return data, {each.partition(".")[0] for each in pickler.modules}


def _dump(names: dict[str, Any], label: str) -> tuple[bytes, _Pickler]:
    namespace = vars(sys.modules["__main__"]) if is_interactive() else {}
    while True:
        file, shared = io.BytesIO(), PickledNames.current()
        pickler = _NamingPickler(file, shared) if shared and shared.may_find_any else _Pickler(file)
        file.write(_PYTHON + b"\n")
        try:
            # The lists are filled while `names` is pickled, and so are complete when their own turn comes.
            pickler.dump((names, pickler.definitions, pickler.qualnames))
        except Exception as error:
            raise actors.SpawnFailed(
                f"{label} travels with the values that it uses, and {_culprit(names.values())} cannot be "
                f"sent: {error}. Make that value where it is used, or pass what it is made from. In a "
                "worker, the cluster is `runtime.current_cluster()`."
            ) from error
        # Quoted annotations also name globals, which cloudpickle misses because no code refers to them.
        quoted = {word for each in pickler.definitions for word in _quoted_names(each)}
        missing = {name: namespace[name] for name in sorted(quoted - names.keys()) if name in namespace}
        if not missing:
            # Only code is tied to a version of Python.
            return file.getvalue()[0 if pickler.has_code else len(_PYTHON) :], pickler
        names = names | missing


def _culprit(values: Iterable[Any]) -> str:
    """Name the captured variable or the attribute that cannot be pickled."""
    for value in values:
        value = getattr(value, "__self__", value)
        parts = dict(getattr(value, "__dict__", {}))
        if isinstance(value, FunctionType):
            used = names_in(value.__code__).globals & value.__globals__.keys()
            parts |= {name: value.__globals__[name] for name in used}
            parts |= zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        for name, part in parts.items():
            try:
                _Pickler(io.BytesIO()).dump(part)
            except Exception:
                return f"`{name}`"
    return "one of those"


def load(data: bytes) -> Callable[[], Any]:
    """Unpickle what `dump` made. Calling the result names its definitions, and returns the value."""
    names, definitions = _unpickle(data)
    value = names.pop(_VALUE)
    function = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    if function is not None and function in definitions and not is_interactive():
        # Annotations and `eval` can name globals that the code does not.
        home = getattr(sys.modules.get(module_name_of(function)), "__dict__", {})
        function.__globals__.update(home | function.__globals__)

    def use() -> Any:
        _publish(names, definitions)
        return value

    return use


def load_definitions(data: bytes) -> None:
    """Unpickle what `dump_definitions` made, into a new `__main__`."""
    sys.modules[SCRIPT_MODULE_NAME] = sys.modules["__main__"] = ModuleType("__main__")
    _publish(*_unpickle(data))


def _unpickle(data: bytes) -> tuple[dict[str, Any], list[Any]]:
    file = io.BytesIO(data)
    if (python := file.readline().strip()) not in (_PYTHON, b""):
        raise actors.SpawnFailed(
            f"A lambda, a closure or a notebook's code from {python.decode()} cannot run on this node's "
            f"{_PYTHON.decode()}. Use the same version, or define it at the top level of a .py file."
        )
    names, definitions, *qualnames = _Unpickler(file).load()  # An earlier release stored only two parts.
    for each, qualname in zip(definitions, *qualnames, strict=True) if qualnames else ():
        each.__qualname__ = qualname
    for each in definitions:
        if isinstance(each, FunctionType):
            each.__globals__.update(names | each.__globals__)
            each.__globals__.pop(_VALUE, None)
    return names, definitions


def _publish(names: dict[str, Any], definitions: list[Any]) -> None:
    """Put definitions where the codec looks for classes, and where multiprocessing looks for functions."""
    main = vars(sys.modules["__main__"])
    for each in reversed(definitions):
        if module_name_of(each) == "__main__" and "<" not in each.__qualname__:
            # A decorated function has the name of the one that it wraps, which must not replace it.
            if is_interactive() or not is_importable(main.get(each.__qualname__)):
                main[each.__qualname__] = each
        elif isinstance(each, type):
            name_to_send(each)
    main.update(names)


def _quoted_names(definition: Any) -> Iterator[str]:
    # Reading `__annotations__` would add it to a class that has none, whose next pickle would then differ.
    pending = list(annotations_of(definition).values())
    while pending:
        hint = pending.pop()
        if isinstance(hint, str | ForwardRef):
            yield from re.findall(r"(?<![.\w])\w+", hint if isinstance(hint, str) else hint.__forward_arg__)
        else:
            pending += hint if isinstance(hint, list) else get_args(hint)
