"""Finding the globals that a function or class uses, and that the program changes after its imports.

A worker imports the user's files, so it has each global as the import left it. That is right for a lock or a
connection, and wrong for `RATE = options.rate` in `main()`. This file finds the second kind without running
anything. It follows names from the function or class to the globals that it can reach, and then searches the
script, and the modules of those globals, for statements that assign to them or change them.
"""

import ast
import dis
import functools
import sys
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from actors.wire import module_name_of
from runtime.client.code._script import file_of, is_guard, syntax_of
from runtime.client.code._sources import is_own

Owner = ModuleType | type
Slot = tuple[Owner, str]
"""A global of a module, or an attribute of a class."""

_CHANGING_METHODS = frozenset(
    {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "reverse", "setdefault"}
    | {"sort", "update", "fit", "load_state_dict", "read", "read_dict", "read_file", "read_string"}
)
_MAX_ITEMS_FOLLOWED = 256
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@functools.lru_cache(maxsize=1024)
def is_own_module(module: ModuleType) -> bool:
    file = file_of(module)
    return file is not None and file.suffix == ".py" and is_own(module.__name__, file)


def _is_followed(module: object) -> bool:
    return isinstance(module, ModuleType) and (module is sys.modules["__main__"] or is_own_module(module))


def _is_own_class(value: object) -> bool:
    return issubclass(type(value), type) and _is_followed(sys.modules.get(module_name_of(value)))


@dataclass(frozen=True)
class _Names:
    globals: frozenset[str]
    every: frozenset[str]
    """All the names in the code, including those of attributes."""
    imports: frozenset[str]
    texts: frozenset[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> _Names:
    """The names that a function's code uses, with those of the functions and classes inside it."""
    inner = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    steps = list(dis.get_instructions(code))
    loads = {each.argval for each in steps if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    imports = {each.argval for each in steps if each.opname == "IMPORT_NAME"}
    texts = {each for each in code.co_consts if isinstance(each, str)}
    return _Names(
        frozenset(loads).union(*(each.globals for each in inner)),
        frozenset(code.co_names).union(*(each.every for each in inner)),
        frozenset(imports).union(*(each.imports for each in inner)),
        frozenset(texts).union(*(each.texts for each in inner)),
    )


class Reach:
    """The user's own functions, classes and globals that some roots can use."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.slots: dict[Slot, None] = {}
        self.functions: set[tuple[str, str]] = set()
        """The module and the qualified name of each function."""
        self.names: set[str] = set()
        self.variables: set[str] = set()
        """The strings in functions that read the environment, some of which name variables."""
        self._pending = list(roots)
        seen: dict[int, object] = {}
        while self._pending:
            if id(value := self._pending.pop()) not in seen:
                seen[id(value)] = value
                self._follow(value)

    def _follow(self, value: Any) -> None:
        # This avoids `isinstance` and `getattr`, which would run the code of a lazy proxy.
        cls: Any = type(value)
        if cls is FunctionType:
            self._follow_function(value)
        elif issubclass(cls, type):
            if _is_own_class(value):
                self._pending += value.__bases__
                for name in list(vars(value)):
                    self._add(value, name)
        elif cls in (MethodType, classmethod, staticmethod):
            self._pending += [value.__func__, getattr(value, "__self__", None)]
        elif cls is property:
            self._pending += [value.fget, value.fset]
        elif cls is functools.partial:
            self._pending += [value.func, value.args, value.keywords]
        elif cls in (dict, list, tuple):
            if len(value) <= _MAX_ITEMS_FOLLOWED:
                self._pending += value.values() if cls is dict else value
        elif not issubclass(cls, ModuleType):
            self._pending.append(cls)
            if cls.__dictoffset__ and cls.__getattribute__ is object.__getattribute__:
                held = getattr(value, "__dict__", {})
                self._pending += held.values() if _is_own_class(cls) else [held.get("__wrapped__")]
            if cls.__module__ == "functools":
                self._pending += [getattr(value, name, None) for name in ("__wrapped__", "func")]

    def _follow_function(self, function: FunctionType) -> None:
        self._pending.append(vars(function).get("__wrapped__"))
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        if module is None or not _is_followed(module):
            return
        names = names_in(function.__code__)
        self.functions.add((module.__name__, function.__code__.co_qualname.partition(".<locals>")[0]))
        self.names |= names.every
        if names.every & {"environ", "getenv"}:
            self.variables |= names.texts
        for cell in function.__closure__ or ():
            self._pending += [each for each in _contents(cell) if callable(each)]
        self._pending += [function.__defaults__, function.__kwdefaults__]
        # A function that was pickled has its own copies of its globals.
        if function.__globals__ is vars(module):
            for name in names.globals:
                self._add(module, name)
        others = [function.__globals__.get(name) for name in names.globals]
        self._pending += others
        others += [sys.modules.get(name) for name in names.imports]
        modules = [each for each in others if type(each) is ModuleType and _is_followed(each)]
        for other in modules:
            for name in names.every & vars(other).keys():
                self._add(other, name)
                if type(inner := vars(other)[name]) is ModuleType and inner not in modules:
                    modules += [inner] * _is_followed(inner)

    def _add(self, owner: Owner, name: str) -> None:
        self.slots[owner, name] = None
        self._pending.append(vars(owner).get(name))

    def changed_slots(self) -> list[Slot]:
        """The slots that are changed by code which the worker will not run."""
        slots = [slot for slot in self.slots if not _is_fixed(*slot)]
        if not slots:
            return []
        homes = [sys.modules["__main__"], *(_module_of(owner) for owner, _ in self.slots)]
        rebound, changed, workers_own = set(), set(), set()
        for module in filter(_is_followed, dict.fromkeys(homes)):
            for write in _writes_in(module):
                owner, name, rest = _resolve(module, write.path)
                rebinds = write.assigns and not rest
                if (module.__name__, write.function) in self.functions:
                    # Such a global is a cache, as with `if MODEL is None: MODEL = load()`.
                    workers_own.update([(owner, name)] * rebinds)
                elif rebinds:
                    rebound.add((owner, name, bool(write.function)))
                elif not isinstance(value := vars(owner).get(name), ModuleType | None):
                    changed.add(id(value))
        return [
            (owner, name)
            for owner, name in slots
            if (owner, name, False) in rebound
            or ((owner, name, True) in rebound and (owner, name) not in workers_own)
            or id(vars(owner).get(name)) in changed
            or _is_guarded(vars(owner).get(name))
        ]


def _contents(cell: Any) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _module_of(owner: Owner) -> ModuleType:
    return owner if isinstance(owner, ModuleType) else sys.modules[module_name_of(owner)]


def _is_fixed(owner: Owner, name: str) -> bool:
    """Whether the worker surely has this already, or it is a notebook's, which is pickled in any case."""
    home = _module_of(owner)
    if name.startswith("__") or file_of(home) is None:
        return True
    if isinstance(owner, type):
        return "<locals>" in owner.__qualname__ or _is_guarded(owner) or callable(vars(owner)[name])
    return False


def is_importable(definition: Any) -> bool:
    """Whether a worker that has the module will find this class or function under its name."""
    module = sys.modules.get(module_name_of(definition))
    qualname = getattr(definition, "__qualname__", None)
    if module is None or not isinstance(qualname, str):
        return False
    found: object = module
    for part in qualname.split("."):
        found = getattr(found, part, None)
    # A class method is a new object each time, so it is compared by equality.
    is_same_method = type(found) in (MethodType, BuiltinMethodType) and found == definition
    if found is not definition and not is_same_method:
        return False
    return module is not sys.modules["__main__"] or not (file_of(module) is None or _is_guarded(definition))


def _is_guarded(definition: Any) -> bool:
    """Whether this class or function is defined under the script's `if __name__ == "__main__":`."""
    if not issubclass(type(definition), type | FunctionType) or module_name_of(definition) != "__main__":
        return False
    script, name = sys.modules["__main__"], definition.__qualname__.partition(".")[0]
    return any(each.defines and each.path == (name,) for each in _writes_in(script))


@dataclass(frozen=True)
class _Write:
    path: tuple[str, ...]
    """A global and its attributes, such as `config.RATE`."""
    assigns: bool
    """Whether the statement assigns to the path. Otherwise it changes the value there."""
    function: str
    """The qualified name of the function that the statement is in, or "" under the script's guard."""
    defines: bool = False


def _resolve(module: ModuleType, path: tuple[str, ...]) -> tuple[Owner, str, list[str]]:
    """Follow a path through the user's modules and classes, and return its slot and what is left of it."""
    owner: Owner = module
    name, *rest = path
    while rest:
        # A module that a function imports for itself is not among the globals.
        value = vars(owner).get(name, sys.modules.get(name) if owner is module else None)
        if not (_is_own_class(value) or (type(value) is ModuleType and _is_followed(value))):
            break
        owner, name = value, rest.pop(0)  # type: ignore[assignment]
    return owner, name, rest


_writes: weakref.WeakKeyDictionary[ModuleType, list[_Write]] = weakref.WeakKeyDictionary()


def _writes_in(module: ModuleType) -> list[_Write]:
    if module not in _writes:
        _writes[module] = list(_writes_below(syntax_of(module), ""))
    return _writes[module]


def _writes_below(parent: ast.AST, prefix: str) -> Iterator[_Write]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, _FUNCTIONS):
            yield from _writes_of_function(node, prefix + node.name)
        elif isinstance(node, ast.ClassDef):
            yield from _writes_below(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.If) and is_guard(node):
            yield from _writes_of_guard(node.body)
        elif not isinstance(node, ast.expr):
            yield from _writes_below(node, prefix)


def _writes_of_guard(statements: Iterable[ast.AST]) -> Iterator[_Write]:
    for node in statements:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield _Write((node.name,), True, "", defines=True)
            if isinstance(node, _FUNCTIONS):
                yield from _writes_of_function(node, node.name)
        elif isinstance(node, ast.alias):
            yield _Write((node.asname or node.name.partition(".")[0],), True, "")
        elif not isinstance(node, ast.comprehension):
            yield from _writes_at(node, "")
            yield from _writes_of_guard(ast.iter_child_nodes(node))


def _writes_of_function(function: ast.AST, qualname: str) -> Iterator[_Write]:
    nodes = list(ast.walk(function))
    local = {each.arg for each in nodes if isinstance(each, ast.arg)}
    local |= {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    local -= {name for each in nodes if isinstance(each, ast.Global) for name in each.names}
    owner = tuple(qualname.split(".")[:-1])
    for write in (write for node in nodes for write in _writes_at(node, qualname)):
        if write.path[0] == "cls" and owner:
            yield _Write(owner + write.path[1:], write.assigns and len(write.path) > 1, qualname)
        elif write.path[0] not in local:
            yield write


def _writes_at(node: ast.AST, function: str) -> Iterator[_Write]:
    match node:
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            path, assigns = _path_of(node)
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            path, assigns = _path_of(node)
        case ast.Call(func=ast.Attribute(value=value, attr=method)) if method in _CHANGING_METHODS:
            path, assigns = _path_of(value)[0], False
        case ast.Call(func=ast.Name(id="setattr"), args=[value, *_]) | ast.keyword("namespace", value):
            path, assigns = _path_of(value)[0], False
        case _:
            return
    if path:
        yield _Write(path, assigns, function)


def _path_of(node: ast.AST) -> tuple[tuple[str, ...], bool]:
    """Return the dotted name that an expression starts with, and whether that is all of it."""
    match node:
        case ast.Name(id=name):
            return (name,), True
        case ast.Attribute(value=value, attr=name):
            path, is_whole = _path_of(value)
            return ((*path, name), True) if is_whole else (path, False)
        case ast.Subscript(value=value):
            return _path_of(value)[0], False
    return (), False
