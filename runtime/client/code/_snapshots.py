"""Taking a `Snapshot` of what a worker cannot import, and restoring it in the worker."""

import functools
import importlib
import logging
import os
import sys
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import actors
from actors.wire import BoundedDict, module_name_of
from runtime.base._platform import variables_at_start
from runtime.client.code._globals import Owner, Reach, Watched, is_importable
from runtime.client.code._guard import importing_user_code
from runtime.client.code._randomness import warn_of_copied_generators
from runtime.model._snapshot import Snapshot

logger = logging.getLogger("runtime")


class Uses(NamedTuple):
    """The globals and the environment variables that some code uses, and that the program may change."""

    globals: list[Watched]
    variables: set[str]

    def are_as_imported(self) -> bool:
        return not self.variables and not any(map(Watched.is_changed, self.globals))


_reported: set[str] = set()
_restored: dict[str, int] = {}
"""In a worker: the hash of the pickle that each global was last set from."""
_uses: BoundedDict[object, Uses] = BoundedDict(1024)


class _Variables:
    """Tells the variables that the program set from those that describe its machine, such as HOME."""

    def __init__(self) -> None:
        self._at_start: dict[str, str] | None = None
        self._fixed: Container[str] = ()
        self._restored: list[str] = []

    def start_worker(self, fixed: Container[str]) -> None:
        """`fixed` has the variables that the work's `env` or its grant decides."""
        self._at_start, self._fixed = dict(os.environ), fixed

    def changed(self, names: set[str]) -> dict[str, str | None]:
        if names and self._at_start is None:
            self._at_start = variables_at_start()
        values = {name: os.environ.get(name) for name in sorted(names)}
        return {
            name: value
            for name, value in values.items()
            if value != (self._at_start or {}).get(name) and not name.startswith("RUNTIME_")
        }

    def restore(self, values: dict[str, str | None]) -> None:
        undone = {name: (self._at_start or {}).get(name) for name in self._restored}
        self._restored = [name for name in values if name not in self._fixed]
        for name, value in (undone | {name: values[name] for name in self._restored}).items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


variables = _Variables()


def take_snapshot(target: Any, *, by_value: bool) -> tuple[Snapshot | None, set[str]]:
    """Return the snapshot that `target` needs now, if any, and the names of the modules that it refers to."""
    function, modules, roots = None, set[str](), [target]
    if by_value:
        from runtime.client.code._pickling import dump

        function, modules, roots = dump(target, name_of(target))
    watched, names = uses_of(roots)
    snapshot = Snapshot(function, variables=variables.changed(names))
    for each in filter(Watched.is_changed, watched):
        _add_global(snapshot, modules, each.owner, each.name)
    return snapshot if function or snapshot.globals or names else None, modules


def with_classes(snapshot: Snapshot | None, classes: Iterable[type]) -> tuple[Snapshot | None, set[str]]:
    """Add the classes of arguments that a worker cannot import, such as a notebook's."""
    modules: set[str] = set()
    for cls in classes:
        if module_name_of(cls) == "__main__" and not is_importable(cls) and "<" not in cls.__qualname__:
            old = snapshot or Snapshot()
            snapshot = replace(old, globals=dict(old.globals))
            _add_global(snapshot, modules, sys.modules["__main__"], cls.__qualname__.partition(".")[0])
    return snapshot, modules


def name_of(function: object) -> str:
    name = getattr(function, "__qualname__", None)
    return name if isinstance(name, str) else type(function).__qualname__


def what_is_called(function: Any) -> Any:
    """Return the function whose signature a call has: for a callable object, its `__call__`."""
    return function if hasattr(function, "__qualname__") else function.__call__


def uses_of(roots: list[Any]) -> Uses:
    # The key has no lambda in it, only its code, so that the cache does not keep what it captured alive.
    key = tuple(each.__code__ if _is_local(each) else each for each in roots)
    if (uses := _uses.get(key)) is None:
        reach = Reach(roots)
        _uses.put(key, uses := Uses(reach.watched(), reach.variables))
        warn_of_copied_generators(reach, uses.globals)
    return uses


def _is_local(value: object) -> bool:
    return isinstance(value, FunctionType) and "<" in value.__qualname__


def _add_global(snapshot: Snapshot, modules: set[str], owner: Owner, name: str) -> None:
    if name not in vars(owner):
        return
    from runtime.client.code._pickling import dump

    is_module = isinstance(owner, ModuleType)
    module = module_name_of(owner) if not is_module else owner.__name__
    path = f"{module}:{name}" if is_module else f"{module}:{owner.__qualname__}.{name}"
    try:
        snapshot.globals[path], used, _ = dump(vars(owner)[name], name)
        modules |= {module, *used}
    except actors.SpawnFailed as error:
        # Do not fail, since the worker may make its own, or never run the line that uses it.
        _report_once(path, error.__cause__ or error)


def _report_once(path: str, error: BaseException) -> None:
    if path not in _reported:
        _reported.add(path)
        logger.warning(
            "Your program sets the global %s after its imports, and workers cannot get that value: %s. They "
            "have it only as an import leaves it. Pass what they need as an argument.",
            path.removeprefix("__main__:").replace(":", "."),
            error,
        )


def restore_globals(snapshot: Snapshot) -> None:
    variables.restore(snapshot.variables)
    for path, data in snapshot.globals.items():
        # A value that the caller has not changed is left alone, since the worker may be using it as a cache.
        if _restored.get(path) != hash(data):
            from runtime.client.code._pickling import load

            module, _, qualname = path.partition(":")
            *parents, name = qualname.split(".")
            with importing_user_code(f"The module {module}"):
                value = load(data)()
                owner = functools.reduce(getattr, parents, importlib.import_module(module))
            _assign(owner, name, value)
            _restored[path] = hash(data)


def restore_function(data: bytes) -> Callable[[], Any]:
    """Return a function that returns the task. Call it before each use of the task."""
    from runtime.client.code._pickling import load

    with importing_user_code("A module that the task uses"):
        return load(data)


def _assign(owner: Any, name: str, value: Any) -> None:
    """Change a container in place, because other modules may have imported it by name."""
    old = vars(owner).get(name)
    if sum(each is old for each in list(vars(owner).values())) > 1:  # as after `CONFIG = DEFAULTS`
        setattr(owner, name, value)
    elif type(old) is type(value) and type(old) in (dict, set):
        old.clear()
        old.update(value)
    elif type(old) is type(value) is list:
        old[:] = value
    else:
        setattr(owner, name, value)
