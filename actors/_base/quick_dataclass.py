"""A `dataclass` decorator that compiles nothing when its class is defined.

The standard one compiles up to six methods for each class, which was a third of the time that a process spent
on imports, and a fifth of a cold start. Here it only collects the fields, so the classes are still real
dataclasses. `__init__` is compiled at its first use, and the other methods are closures.
"""

import dataclasses
import reprlib
import sys
from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any


def _dataclass(
    cls: Any = None,
    /,
    *,
    frozen: bool = False,
    eq: bool = True,
    repr: bool = True,
    slots: bool = False,
    kw_only: bool = False,
) -> Any:
    if cls is None:
        return partial(_dataclass, frozen=frozen, eq=eq, repr=repr, slots=slots, kw_only=kw_only)
    # The standard decorator checks a subclass against its bases. In Python 3.14.1 it cannot add slots to a
    # class that has no `__init__` yet.
    if hasattr(cls, "__dataclass_params__") or (slots and sys.version_info[:3] == (3, 14, 1)):
        return dataclasses.dataclass(cls, frozen=frozen, eq=eq, repr=repr, slots=slots, kw_only=kw_only)
    cls.__doc__ = cls.__doc__ or cls.__name__  # Otherwise one is made from the signature, which is slow.
    cls = dataclasses.dataclass(cls, init=False, repr=False, eq=False, slots=slots, kw_only=kw_only)
    options, fields = cls.__dataclass_params__, dataclasses.fields(cls)
    options.init, options.repr, options.eq, options.frozen = True, repr, eq, frozen
    methods: dict[str, Any] = {"__init__": _LaterInit(cls)}
    if repr:
        methods["__repr__"] = _make_repr([each.name for each in fields if each.repr])
    if eq:
        methods["__eq__"] = _make_eq(_getter([each.name for each in fields if each.compare]))
        hashed = _getter([each.name for each in fields if (each.compare if each.hash is None else each.hash)])
        methods["__hash__"] = (lambda self: hash(hashed(self))) if frozen else None
    if frozen:
        methods |= _make_frozen(cls, {each.name for each in fields})
    if frozen and slots:
        methods |= {"__getstate__": _get_state, "__setstate__": _set_state}
    for name in methods.keys() - vars(cls).keys():
        setattr(cls, name, methods[name])
    return cls


class _Factory:
    def __repr__(self) -> str:
        return "<factory>"


class _LaterInit:
    """Stands in for `__init__`, and replaces itself with the function when that is first looked up."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls
        self._globals = vars(sys.modules[cls.__module__])

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        cls, fields = self._cls, dataclasses.fields(self._cls)
        values: dict[str, Any] = {"_factory": _Factory(), "_set": object.__setattr__}
        positional: list[str] = []
        keywords: list[str] = []
        lines = []
        for each in fields:
            parameter = value = each.name
            default = f"_default_{each.name}"
            if each.default_factory is not MISSING:
                values[default], parameter = each.default_factory, f"{each.name}=_factory"
                value = f"{default}() if {value} is _factory else {value}" if each.init else f"{default}()"
            elif each.default is not MISSING and (each.init or "__slots__" in vars(cls)):
                values[default], parameter = each.default, f"{each.name}={default}"
                value = value if each.init else default
            elif not each.init:
                continue
            if each.init:
                (keywords if each.kw_only else positional).append(parameter)
            is_frozen = cls.__dataclass_params__.frozen
            lines.append(
                f"_set(self, {each.name!r}, {value})" if is_frozen else f"self.{each.name} = {value}"
            )
        lines.append("self.__post_init__()" if hasattr(cls, "__post_init__") else "pass")
        parameters = ", ".join(["self", *positional, *(["*", *keywords] if keywords else [])])
        source = f"def make({', '.join(values)}):\n def __init__({parameters}): {'; '.join(lines)}\n"
        made: dict[str, Any] = {}
        exec(f"{source} return __init__", self._globals, made)
        init = cls.__init__ = made["make"](**values)
        init.__module__, init.__qualname__ = cls.__module__, f"{cls.__qualname__}.__init__"
        init.__annotations__ = {each.name: each.type for each in fields if each.init} | {"return": None}
        return init.__get__(instance, owner)


def _getter(names: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    if len(names) > 1:
        return attrgetter(*names)
    return lambda self: (getattr(self, names[0]),) if names else ()


def _make_eq(compared: Callable[[Any], tuple[Any, ...]]) -> Callable[[Any, Any], Any]:
    def __eq__(self: Any, other: Any) -> Any:
        return compared(self) == compared(other) if other.__class__ is self.__class__ else NotImplemented

    return __eq__


def _make_repr(names: list[str]) -> Callable[[Any], str]:
    @reprlib.recursive_repr()
    def __repr__(self: Any) -> str:
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    return __repr__


def _make_frozen(cls: Any, names: set[str]) -> dict[str, Any]:
    def __setattr__(self: Any, name: str, value: object) -> None:
        if type(self) is cls or name in names:
            raise FrozenInstanceError(f"cannot assign to field {name!r}")
        super(cls, self).__setattr__(name, value)

    def __delattr__(self: Any, name: str) -> None:
        if type(self) is cls or name in names:
            raise FrozenInstanceError(f"cannot delete field {name!r}")
        super(cls, self).__delattr__(name)

    return {"__setattr__": __setattr__, "__delattr__": __delattr__}


def _get_state(self: Any) -> list[Any]:
    return [getattr(self, each.name) for each in dataclasses.fields(self)]


def _set_state(self: Any, state: list[Any]) -> None:
    for each, value in zip(dataclasses.fields(self), state, strict=False):
        object.__setattr__(self, each.name, value)


if TYPE_CHECKING:
    from dataclasses import dataclass as dataclass
else:
    dataclass = _dataclass
