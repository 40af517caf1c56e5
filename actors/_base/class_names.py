"""Names of classes as they travel, and the way back that imports nothing."""

import sys

# A worker loads the user's script under this name, as multiprocessing does, so that the
# script's `__main__` guard stays shut.
SCRIPT_ALIAS = "__mp_main__"


def module_name_of(definition: object) -> str:
    name = str(getattr(definition, "__module__", None))
    return "__main__" if name == SCRIPT_ALIAS else name


def qualified_name(cls: type) -> str:
    return sys.intern(f"{module_name_of(cls)}:{cls.__qualname__}")  # Every ref holds one.


def find_class(name: str) -> type | None:
    """The class with this `qualified_name`, if its module is already imported."""
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        # Not getattr: a module's `__getattr__` may import.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def printable(text: str) -> str:
    """`text` with lone surrogates escaped, so that it can be written anywhere."""
    return text.encode(errors="backslashreplace").decode()
