"""The `module:name` paths by which messages name classes, and how to find a class without importing it."""

import sys
from collections.abc import Iterable
from types import FunctionType

from actors._base.old_paths import current_path

# A worker loads the user's script under this name, as multiprocessing does, so that the code under `if
# __name__ == "__main__"` does not run.
SCRIPT_MODULE_NAME = "__mp_main__"


def module_name_of(definition: object) -> str:
    name = str(getattr(definition, "__module__", None))
    return "__main__" if name == SCRIPT_MODULE_NAME else name


def qualified_name(cls: type) -> str:
    return sys.intern(f"{module_name_of(cls)}:{cls.__qualname__}")  # Interned, since every ref holds one.


def find_class(name: str) -> type | None:
    """The class with this `qualified_name`, if its module is already imported. An old path works too."""
    return _find_imported(name) or _find_imported(current_path(name))


def _find_imported(name: str) -> type | None:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        # Avoid getattr, because a module's `__getattr__` may import.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def set_public_module(module: str, values: Iterable[object]) -> None:
    """Give the classes and functions among `values` the `__module__` from which users import them.

    Tracebacks, pickles and messages then name them by a path that stays valid when their files move.
    """
    for value in values:
        if isinstance(value, type):
            private = value.__module__
            methods = (getattr(member, "__func__", member) for member in vars(value).values())
            own = [each for each in methods if isinstance(each, FunctionType) and each.__module__ == private]
            set_public_module(module, own)
        if isinstance(value, type | FunctionType):
            value.__module__ = module


def printable(text: str) -> str:
    """`text` with lone surrogates escaped, so that it can be written anywhere."""
    return text.encode(errors="backslashreplace").decode()
