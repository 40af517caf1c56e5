"""What a program has told the codec about its classes: `register_type` and `allow_pickle`.

Between processes, classes are matched by name. A worker can therefore inherit its client's registrations
without importing the classes, or loading the functions, until a value needs them.
"""

from collections.abc import Callable
from dataclasses import field
from functools import lru_cache
from typing import Any, TypeVar

from actors._base.class_names import qualified_name
from actors._base.old_paths import current_path
from actors._base.quick_dataclass import dataclass
from actors._values.packing import PLAIN_TYPES
from actors._values.references import RefBase

T = TypeVar("T")

_BUILT_IN = frozenset({*PLAIN_TYPES, list, dict, tuple, set, frozenset})
_ANYTHING = qualified_name(object)


@dataclass(frozen=True, slots=True)
class Registration:
    name: str
    to_wire: Callable[[Any], Any]
    from_wire: Callable[[Any], Any]
    subclasses: bool
    replaces_another: bool = False


@dataclass
class Registrations:
    types: dict[str, Registration] = field(default_factory=dict)
    by_class: dict[type, Registration] = field(default_factory=dict)
    """This process's own, since the classes that one function makes all have the same name."""
    inherited: dict[str, Registration] = field(default_factory=dict)
    """Those of the client that started this process."""
    pickled: set[str] = field(default_factory=set)
    version: int = 0

    def note_change(self) -> None:
        self.version += 1
        registration_of.cache_clear()
        is_overridden.cache_clear()


registrations = Registrations()


def register_type(
    cls: type[T], to_wire: Callable[[T], Any], from_wire: Callable[[Any], T], *, subclasses: bool = False
) -> None:
    """Teach the codec to send instances of `cls`, and with `subclasses=True` those of its subclasses too.

    `to_wire` turns an instance into any value that can be sent, and `from_wire` turns that value back. The
    registration holds in this process, and in the workers that it starts afterwards:

        actors.register_type(Money, lambda money: money.cents, Money)
    """
    if not isinstance(cls, type) or cls in _BUILT_IN or cls is object:
        raise TypeError(f"register_type takes a class that is not already built in, not {cls!r}")
    name = qualified_name(cls)
    replaces_another = name in registrations.types
    registration = Registration(name, to_wire, from_wire, subclasses, replaces_another)
    registrations.types[name] = registrations.by_class[cls] = registration
    registrations.note_change()


def allow_pickle(*classes: type) -> None:
    """Send instances of `classes` and their subclasses as pickles. With no argument, any unsendable value.

    This holds in this process, and in the workers that it starts afterwards. Loading a pickle can run any
    code, whichever classes you name, so these processes then trust everyone who holds the cluster's token:

        actors.allow_pickle(sklearn.base.BaseEstimator)
    """
    for cls in classes:
        if not isinstance(cls, type):
            raise TypeError(f"allow_pickle takes classes, not {cls!r}")
    registrations.pickled.update(map(qualified_name, classes or (object,)))
    registrations.note_change()


def registration_named(name: str) -> Registration | None:
    own, inherited = registrations.types.get(name), registrations.inherited.get(name)
    # A registration that an import makes is made here too, and the client's copy of it need not be loaded.
    if inherited and (own is None or (inherited.replaces_another and not own.replaces_another)):
        return inherited
    return own or (registration_named(moved) if (moved := current_path(name)) != name else None)


@lru_cache(maxsize=1024)
def registration_of(cls: type) -> Registration | None:
    """The registration of the class itself, or else of its nearest base that covers subclasses."""
    for base in cls.__mro__:
        found = registration_named(name := qualified_name(base))
        if found and found is registrations.types.get(name):
            found = registrations.by_class.get(base)
        if found and (base is cls or found.subclasses):
            return found
    return None


@lru_cache(maxsize=1024)
def is_overridden(cls: type) -> bool:
    """Whether the program has chosen how to send this class, in place of any built-in form."""
    if cls in _BUILT_IN or RefBase in cls.__mro__:
        return False
    bases = map(qualified_name, cls.__mro__[:-1])
    return registration_of(cls) is not None or not registrations.pickled.isdisjoint(bases)


def may_pickle_anything() -> bool:
    return _ANYTHING in registrations.pickled
