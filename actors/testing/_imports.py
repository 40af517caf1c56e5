"""Which of the project's modules a simulated host would have imported, if it were a worker.

Hosts share the test's modules. A worker has only those that its actor's code leads to, and refuses a value
whose class is in any other.
"""

import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType

from actors._base.source_imports import imports_of, is_project_module


class HostImports:
    def __init__(self) -> None:
        self._reached = {"__main__"}
        self._pending: list[str] = []

    def add(self, classes: Iterable[type]) -> None:
        self._pending += {base.__module__ for cls in classes for base in cls.__mro__} - self._reached

    def has(self, cls: type) -> bool:
        module = cls.__module__
        if module in self._reached or not is_project_module(module):
            return True
        not_loaded = []
        while self._pending and module not in self._reached:
            name = self._pending.pop()
            if name not in sys.modules:
                not_loaded.append(name)  # A function may import it later.
            elif name not in self._reached:
                self._reached.add(name)
                self._pending += _modules_used_by(name)
        self._pending[:0] = dict.fromkeys(not_loaded)
        return module in self._reached


def _modules_used_by(name: str) -> set[str]:
    used = {name.rpartition(".")[0]}
    if is_project_module(name):
        namespace = vars(sys.modules[name])
        for each in imports_of(namespace):
            used |= {each.module, f"{each.module}.{each.member}"}
        # These cover what the module imported by calling a function.
        used |= {
            each.__name__
            for each in namespace.values()
            if isinstance(each, ModuleType) and not each.__name__.startswith(f"{name}.")
        }
        used |= {each.__module__ for each in namespace.values() if isinstance(each, type | FunctionType)}
    return used
