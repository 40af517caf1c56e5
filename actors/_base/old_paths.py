"""Keeping valid the paths by which stored data names our classes and functions, although their files move.

Records in the head's store and pickled notebook code name their classes as `module:name`. Users keep that
data when they upgrade, so moving or renaming anything that it can name needs a row here.
"""

from collections.abc import Iterable
from types import FunctionType

_DISCARD = f"{__name__}:Discarded"

# A key is an old `module:name`, or an old module for all of its names that have no row of their own.
# A value is the new `module:name`, or only the new module if the name is the same.
_OLD_PATHS = {
    "actors._actor": "actors._calls.actor",
    "actors._bridge._entrances": "actors.wire",
    "actors._bridge._sync_caller": "actors._bridge.sync_caller",
    "actors._causes": "actors",
    "actors._decorators": "actors._calls.decorators",
    "actors._errors": "actors",
    "actors._frames": "actors._base.tracebacks",
    "actors._handlers": "actors._calls.handlers",
    "actors._handlers:Handler": "actors._calls.handlers:MethodHandler",
    "actors._names": "actors._base.class_names",
    "actors._nurseries": "actors",
    "actors._operations": "actors",
    "actors._operations:P": "actors._local.operations",
    "actors._ref": "actors._calls.refs",
    "actors._restoring": "actors._calls.descriptions",
    "actors._site": "actors",
    "actors._supervisor": "actors",
    "actors._supervisor:BaseSupervisor": "actors._local.supervisor",
    "actors._trace": "actors",
    "actors.wire._addresses": "actors._base.addresses",
    "actors.wire._classes:register_type": "actors",
    "actors.wire._limits": "actors._base.limits",
    "runtime._cluster": "runtime",
    "runtime._connect": "runtime",
    "runtime._errors": "runtime",
    "runtime._private_cluster": "runtime",
    "runtime._remote_supervisor": "runtime",
    "runtime._settings": "runtime",
    "runtime._status": "runtime",
    "runtime._tls": "runtime",
    "runtime.autoscaler.providers": "runtime.model._providers",  # for a process that has not imported it
    "runtime.code._guard": "runtime.client.code._guard",
    "runtime.envs._env": "runtime",
    "runtime.jobs._runner:Runner": "runtime.worker.jobs._runner:JobRunner",
    "runtime.serve._decorators": "runtime.model.serving._decorators",
    "runtime.serve._handles": "runtime",
    "runtime.serve._request": "runtime",
    "runtime.serve._spec": "runtime",
    "runtime.tasks._runner:Runner": "runtime.worker.tasks._runner:TaskRunner",
    # Version 0.1.0 pickled a notebook's class together with its cached codecs, which are now built afresh.
    "actors._interface": _DISCARD,
    "actors.wire._arrays": _DISCARD,
    "actors.wire._classes": _DISCARD,
    "actors.wire._codec": _DISCARD,
    "actors.wire._packing": _DISCARD,
    "actors.wire._reference": _DISCARD,
    "actors.wire._shapes": _DISCARD,
    "actors.wire._structure": _DISCARD,
    "actors.wire._unstructure": _DISCARD,
    "actors.wire._walk": _DISCARD,
}


def current_path(path: str) -> str:
    """Translate a stored `module:name` to today's. A path that has not changed is returned as it is."""
    module, _, qualname = path.partition(":")
    name, dot, member = qualname.partition(".")
    new = _OLD_PATHS.get(f"{module}:{name}") or _OLD_PATHS.get(module, module)
    if new == _DISCARD:
        return new
    return f"{new}{dot}{member}" if ":" in new else f"{new}:{qualname}"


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


class Discarded:
    """Takes the place of an object in an old pickle that is loaded but never used."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass
