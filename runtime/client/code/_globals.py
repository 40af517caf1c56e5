"""Finding the globals that a function or class uses, and that the program changes after its imports.

A worker imports the user's files, so it has each global as the import left it. That is right for a lock or a
connection, and wrong for `RATE = options.rate` in `main()`. This file finds the second kind without running
anything. It follows names from the function or class to the globals that it can reach, and then searches the
script, and the modules of those globals, for statements that assign to them or change them. A global that
starts as a literal needs no search, because it can be compared with that literal.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Container, Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from actors.basics import dataclass
from actors.wire import module_name_of
from runtime.client.code._outline import Call, NamePath, Write, outline_of
from runtime.client.code._script import file_of
from runtime.client.code._sources import is_own

Owner = ModuleType | type
Slot = tuple[Owner, str]
"""A global of a module, or an attribute of a class."""

_MAX_ITEMS_FOLLOWED = 256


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


_NO_LITERAL = object()
_ever_changed: set[Slot] = set()
"""Workers may have another value for these, so they must also hear of a change back to the literal."""


@dataclass(eq=False)
class Watched:
    """A slot that the program may change."""

    owner: Owner
    name: str
    literal: object = _NO_LITERAL

    def is_changed(self) -> bool:
        value, slot = vars(self.owner).get(self.name), (self.owner, self.name)
        if self.literal is not _NO_LITERAL and slot not in _ever_changed and _is_same(value, self.literal):
            return False
        if self.literal is not _NO_LITERAL:
            _ever_changed.add(slot)
        return self.name in vars(self.owner)


def _is_same(value: Any, literal: Any) -> bool:
    """Unlike `==`, this tells 1 from 1.0 and True inside a container too."""
    if type(value) is not type(literal):
        return False
    if type(literal) is dict:
        return _is_same(list(value), list(literal)) and _is_same([*value.values()], [*literal.values()])
    if type(literal) in (list, tuple):
        return len(value) == len(literal) and all(map(_is_same, value, literal))
    return bool(value == literal)


class Reach:
    """The user's own functions, classes and globals that some roots can use."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.slots: dict[Slot, None] = {}
        self.functions: set[tuple[str, str]] = set()
        """The module and the qualified name of each function."""
        self.names: set[str] = set()
        self.variables: set[str] = set()
        """If the code reads the environment, the strings that it has, some of which name variables."""
        self._pending = list(roots)
        seen: dict[int, object] = {}
        while self._pending:
            if id(value := self._pending.pop()) not in seen:
                seen[id(value)] = value
                self._follow(value)
            if not self._pending:
                self._pending = [each for each in self._handlers_of(seen) if id(each) not in seen]
        if self.names & {"environ", "getenv"}:
            self.variables = {each for each in seen.values() if type(each) is str and each.isidentifier()}

    def _handlers_of(self, reached: Container[int]) -> Iterator[object]:
        """Yield the functions that a decorator, such as `@app.get("/")`, hands to a reached object."""
        for module in self.modules():
            for holder, function in outline_of(module).handlers:
                if holder in vars(module) and id(vars(module)[holder]) in reached:
                    yield vars(module).get(function)

    def modules(self) -> list[ModuleType]:
        homes = [sys.modules["__main__"], *(_module_of(owner) for owner, _ in self.slots)]
        return list(filter(_is_followed, dict.fromkeys(homes))) if self.slots else []

    def _follow(self, value: Any) -> None:
        # This avoids `isinstance` and `getattr`, which would run the code of a lazy proxy.
        cls: Any = type(value)
        if cls is str:
            return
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
        self.functions.add((module.__name__, function.__code__.co_qualname))
        self.names |= names.every
        self._pending += names.texts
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

    def _runs(self, module: ModuleType, qualname: str) -> bool:
        """Whether this function, or one that it is inside, is reached. A closure does not reach its maker."""
        while qualname and (module.__name__, qualname) not in self.functions:
            qualname = qualname.rpartition(".<locals>.")[0]
        return bool(qualname)

    def watched(self) -> list[Watched]:
        """The slots that may be changed by code which the worker will not run."""
        rebound, changed, cached = set(), set(), set()
        for module in self.modules():
            for write in _writes_in(module):
                owner, name, rest = _resolve(module, write.path)
                rebinds, value = write.assigns and not rest, vars(owner).get(name)
                if self._runs(module, write.function):
                    # The worker changes this for itself, as with `if MODEL is None: MODEL = load()`.
                    cached.add((owner, name) if rebinds else id(value))
                elif rebinds:
                    rebound.add((owner, name, bool(write.function)))
                elif _holds_data(value):
                    changed.add(id(value))
        watched = []
        for owner, name in (slot for slot in self.slots if not _is_fixed(*slot)):
            value = vars(owner).get(name)
            literals = outline_of(owner).literals if isinstance(owner, ModuleType) else {}
            is_cache = (owner, name) in cached
            if (
                (owner, name, False) in rebound
                or ((owner, name, True) in rebound and not is_cache)
                or id(value) in changed
                or _is_guarded(value)
                or (name in literals and not is_cache and id(value) not in cached)
            ):
                watched.append(Watched(owner, name, literals.get(name, _NO_LITERAL)))
        return watched


def _holds_data(value: object) -> bool:
    """A library's callable object, such as a web app, is more code than data. A torch model is not."""
    if value is None or type(value) is ModuleType:
        return False
    return not callable(value) or _is_own_class(type(value)) or hasattr(type(value), "state_dict")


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
    return any(each.defines and each.path == (name,) for each in outline_of(script).writes)


def _resolve(module: ModuleType, path: NamePath) -> tuple[Owner, str, list[str]]:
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


def _writes_in(module: ModuleType) -> Iterator[Write]:
    """Yield the module's writes to globals, with those that it makes by passing one to a function."""
    outline = outline_of(module)
    yield from outline.writes
    for call in (each for calls in outline.calls.values() for each in calls):
        for path in _changed_by(call, module, {}, set()):
            yield Write(path, False, call.function)


def _changed_by(
    call: Call, module: ModuleType, known: dict[str, object], seen: set[object]
) -> Iterator[NamePath]:
    """Yield the arguments that a call of the user's own function changes. `known` has values of locals."""

    def find(path: NamePath) -> Any:
        value = path and (known if path[0] in call.local_names else vars(module)).get(path[0])
        for attribute in path[1:]:
            value = inspect.getattr_static(value, attribute, None)
        return value

    function, arguments = find(call.callee), list(call.arguments)
    if type(function) is not FunctionType:
        return
    if len(call.callee) > 1 and not issubclass(type(find(call.callee[:-1])), ModuleType | type):
        arguments = [
            (0, call.callee[:-1]),
            *((key + 1 if type(key) is int else key, path) for key, path in arguments),
        ]
    for key, path in arguments:
        if (
            path
            and (value := find(path)) is not None
            and _changes(inspect.unwrap(function), key, value, seen)
        ):
            yield path


def _changes(function: Any, key: int | str, value: object, seen: set[object]) -> bool:
    """Whether a function changes the argument at this position or keyword, itself or through another."""
    module = (
        sys.modules.get(function.__globals__.get("__name__", "")) if type(function) is FunctionType else None
    )
    if module is None or not _is_followed(module) or (function, key, id(value)) in seen:
        return False
    seen.add((function, key, id(value)))
    code, outline = function.__code__, outline_of(module)
    name = key if isinstance(key, str) else dict(enumerate(code.co_varnames[: code.co_argcount])).get(key, "")
    return (code.co_qualname, name) in outline.changed_locals or any(
        path[0] == name
        for call in outline.calls.get(code.co_qualname, ())
        for path in _changed_by(call, module, {name: value}, seen)
    )
