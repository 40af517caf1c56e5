"""Passing this process's `register_type` and `allow_pickle` calls on to the workers that it starts."""

import functools
import logging
from typing import Any

import actors
from actors.wire import Registration, registrations
from runtime.client.code._snapshots import restore_function
from runtime.model._registered import Registered, RegisteredType

logger = logging.getLogger("runtime")

_inherited = Registered()


def current_registrations() -> Registered | None:
    return _registered_at(registrations.version)


@functools.lru_cache(maxsize=1)
def _registered_at(version: int) -> Registered | None:
    types = {each.name: each for each in _inherited.types}
    modules = {*_inherited.modules, *(name.partition(":")[0] for name in registrations.pickled)}
    for name, each in registrations.types.items():
        if name in types and not each.replaces_another:
            continue
        from runtime.client.code._pickling import dump

        try:
            functions, used, _ = dump((each.to_wire, each.from_wire), name)
        except actors.SpawnFailed as error:
            # Do not fail, since the worker may make the same registration when it imports the code.
            logger.debug("Workers cannot inherit the registration of %s: %s", name, error.__cause__)
            continue
        types[name] = RegisteredType(name, functions, each.subclasses, each.replaces_another)
        modules |= {name.partition(":")[0], *used}
    if not types and not registrations.pickled:
        return None
    in_order = tuple(types[name] for name in sorted(types))
    return Registered(in_order, tuple(sorted(registrations.pickled)), tuple(sorted(modules)))


def inherit_registrations(registered: Registered) -> None:
    global _inherited
    _inherited = registered
    registrations.inherited.update((each.name, _loaded_on_use(each)) for each in registered.types)
    registrations.pickled.update(registered.pickled)
    registrations.note_change()


def _loaded_on_use(registered: RegisteredType) -> Registration:
    """Loading the functions may import a large library, which a worker should pay for only if it needs it."""

    @functools.cache
    def functions() -> Any:
        return restore_function(registered.functions)()

    return Registration(
        registered.name,
        lambda value: functions()[0](value),
        lambda wire: functions()[1](wire),
        registered.subclasses,
        registered.replaces_another,
    )
