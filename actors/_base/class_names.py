"""The `module:name` paths by which messages name classes, and how to find a class without importing it."""

import sys

from actors._base.old_paths import current_path
from actors._base.source_imports import import_for_class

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


def find_annotated_class(name: str) -> type | None:
    """Like `find_class`, but also finds a class that this process's code imports only for type checkers."""
    if (found := find_class(name)) is None:
        found = next(filter(None, (find_class(name) for _ in import_for_class(name))), None)
    return found


def _find_imported(name: str) -> type | None:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        # Avoid getattr, because a module's `__getattr__` may import.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def printable(text: str) -> str:
    """`text` with lone surrogates escaped, so that it can be written anywhere."""
    return text.encode(errors="backslashreplace").decode()
