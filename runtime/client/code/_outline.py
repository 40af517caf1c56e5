"""Reading a module's source for the statements that assign to a name, change its value, or pass it on."""

import ast
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from types import ModuleType
from typing import TypeAlias

from actors.basics import dataclass
from runtime.client.code._script import is_guard, syntax_of

NamePath: TypeAlias = tuple[str, ...]
"""A name and its attributes, such as `config.RATE`."""

# A library's source is not read, so these are the names of its methods that are known to change an object.
_CHANGING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft"}
    | {"remove", "reverse", "setdefault", "sort", "subtract", "update", "fill", "read", "read_dict"}
    | {"read_file", "read_string", "set", "add_section", "fit", "fit_transform", "fit_predict", "partial_fit"}
    | {"set_params", "load_state_dict", "eval", "train"}
)
_CHANGING_FUNCTIONS = frozenset({"setattr", "delattr", "shuffle", "heappush", "heappop", "heapify", "insort"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Write:
    path: NamePath
    assigns: bool
    """Whether the statement assigns to the path. Otherwise it changes the value there."""
    function: str
    """The qualified name of the function that the statement is in, or "" under the script's guard."""
    defines: bool = False
    local_to: str = ""
    """The outermost function that the statement is in, if the path starts with a local name."""


@dataclass(frozen=True)
class Call:
    callee: NamePath
    arguments: tuple[tuple[int | str, NamePath], ...]
    """The position or keyword of each argument, and its path, which is empty for any other expression."""
    function: str
    outermost: str = ""
    local_names: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Outline:
    writes: list[Write]
    """The writes to globals, except those that an import runs."""
    changed_locals: set[tuple[str, str]]
    """Each function and local name, such as a parameter, whose value the function changes."""
    calls: dict[str, list[Call]]
    """The calls in each outermost function, and under "" those of the script's guard."""
    calls_on_import: list[Call]
    literals: dict[str, object]
    """The globals that an import sets to a literal, and then leaves alone."""
    handlers: list[tuple[str, str]]
    """For each function with a decorator such as `@app.get("/")`, that object's name and its own."""


_outlines: weakref.WeakKeyDictionary[ModuleType, Outline] = weakref.WeakKeyDictionary()


def outline_of(module: ModuleType) -> Outline:
    if module not in _outlines:
        _outlines[module] = _outline(syntax_of(module))
    return _outlines[module]


def _outline(tree: ast.Module) -> Outline:
    statements = [node for node in tree.body if not isinstance(node, _FUNCTIONS) and not is_guard(node)]
    on_import = [each for each in _uses_of_block(statements) if not each.function]
    outline = Outline(
        writes=[],
        changed_locals=set(),
        calls=defaultdict(list),
        calls_on_import=[each for each in on_import if isinstance(each, Call)],
        literals=_literals_in(
            statements, Counter(each.path[0] for each in on_import if isinstance(each, Write))
        ),
        handlers=[
            (path[0], node.name)
            for node in tree.body
            if isinstance(node, _FUNCTIONS)
            for each in node.decorator_list
            if len(path := _path_of(each.func if isinstance(each, ast.Call) else each)[0]) > 1
        ],
    )
    for use in _uses_below(tree, ""):
        if isinstance(use, Call):
            outline.calls[use.outermost].append(use)
        elif use.local_to:
            outline.changed_locals.add((use.local_to, use.path[0]))
        else:
            outline.writes.append(use)
    return outline


def _literals_in(statements: list[ast.stmt], writes: Counter[str]) -> dict[str, object]:
    literals = {}
    for node in statements:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if writes[name] == 1:
                    with suppress(ValueError, TypeError):
                        literals[name] = ast.literal_eval(value)
    return literals


def _uses_below(parent: ast.AST, prefix: str) -> Iterator[Write | Call]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, _FUNCTIONS):
            yield from _uses_of_function(node, prefix + node.name)
        elif isinstance(node, ast.ClassDef):
            yield from _uses_below(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.If) and is_guard(node):
            yield from _uses_of_block(node.body)
        elif not isinstance(node, ast.expr):
            yield from _uses_below(node, prefix)


def _uses_of_block(statements: Iterable[ast.AST]) -> Iterator[Write | Call]:
    for node in statements:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield Write((node.name,), True, "", defines=True)
            if isinstance(node, _FUNCTIONS):
                yield from _uses_of_function(node, node.name)
        elif isinstance(node, ast.alias):
            yield Write((node.asname or node.name.partition(".")[0],), True, "")
        elif not isinstance(node, ast.comprehension):
            yield from _uses_at(node, "")
            yield from _uses_of_block(ast.iter_child_nodes(node))


def _uses_of_function(function: ast.AST, qualname: str) -> Iterator[Write | Call]:
    nodes = list(ast.walk(function))
    names = {each.arg for each in nodes if isinstance(each, ast.arg)}
    names |= {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    local = frozenset(names - {name for each in nodes if isinstance(each, ast.Global) for name in each.names})
    aliases = {name: source for name, source in _aliases_in(nodes) if name in local}
    if owner := tuple(qualname.split(".")[:-1]):
        aliases["cls"] = owner, True

    def original(path: NamePath) -> tuple[NamePath, bool]:
        """Replace an alias by what it stands for. Also say whether the result is the very same place."""
        is_exact, seen = True, set()
        while path and path[0] in aliases and path[0] not in seen:
            seen.add(path[0])
            source, is_whole = aliases[path[0]]
            path, is_exact = (source + path[1:] if is_whole else source), is_exact and is_whole
        return path, is_exact

    for use in _uses_inside(function, qualname, f"{qualname}.<locals>."):
        if isinstance(use, Call):
            arguments = tuple((key, original(path)[0]) for key, path in use.arguments)
            yield Call(original(use.callee)[0], arguments, use.function, qualname, local)
        elif not (use.assigns and len(use.path) == 1 and use.path[0] in local):
            path, is_exact = original(use.path)
            yield replace(
                use, path=path, assigns=use.assigns and is_exact, local_to=qualname * (path[0] in local)
            )


def _aliases_in(nodes: list[ast.AST]) -> Iterator[tuple[str, tuple[NamePath, bool]]]:
    """Yield each name that is given another's value, or a part of it, with the `_path_of` that value."""
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                source = _path_of(value)
            case ast.For(ast.Name(name), ast.Call(ast.Attribute(value, "values")) | value):
                source = _path_of(value)[0], False
            case _:
                continue
        if source[0]:
            yield name, source


def _uses_inside(parent: ast.AST, function: str, prefix: str) -> Iterator[Write | Call]:
    """Give each write and call to the innermost function that it is in."""
    pending = [(node, function, prefix) for node in ast.iter_child_nodes(parent)]
    for node, function, prefix in pending:
        yield from _uses_at(node, function)
        if isinstance(node, (*_FUNCTIONS, ast.Lambda)):
            function = prefix + getattr(node, "name", "<lambda>")
            prefix = f"{function}.<locals>."
        elif isinstance(node, ast.ClassDef):
            prefix = f"{prefix}{node.name}."
        pending += [(each, function, prefix) for each in ast.iter_child_nodes(node)]


def _uses_at(node: ast.AST, function: str) -> Iterator[Write | Call]:
    path: NamePath = ()
    match node:
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            path, assigns = _path_of(node)
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            path, assigns = _path_of(node)
        case ast.keyword("namespace" | "out", value):
            path, assigns = _path_of(value)[0], False
        case ast.Call():
            path, assigns = _changed_by_library(node), False
            if callee := _path_of(node.func)[0]:
                given: list[tuple[int | str, ast.expr]] = [*enumerate(node.args)]
                given += [(each.arg or "", each.value) for each in node.keywords]
                yield Call(callee, tuple((key, _path_of(each)[0]) for key, each in given), function)
    if path:
        yield Write(path, assigns, function)


def _changed_by_library(call: ast.Call) -> NamePath:
    """Return the path that a call changes, as far as the name of its function tells."""
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    if name in _CHANGING_FUNCTIONS and call.args:
        return _path_of(call.args[0])[0]
    # pandas changes a frame under `inplace=True`, and torch a tensor in methods such as `mul_`.
    in_place = any(each.arg == "inplace" for each in call.keywords) or (name[-1:] == "_" and name[0] != "_")
    if isinstance(call.func, ast.Attribute) and (name in _CHANGING_METHODS or in_place):
        return _path_of(call.func.value)[0]
    return ()


def _path_of(node: ast.AST) -> tuple[NamePath, bool]:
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
