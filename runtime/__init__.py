"""A cluster for actors and model serving."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runtime import sync as sync
    from runtime._api import *  # noqa: F403
else:
    # The command line and the daemons live under this package, and each needs only part of it. A script
    # needs only these to get its private cluster under way.
    _EARLY = {
        "Settings": "runtime.base._settings",
        "open_cluster": "runtime.launch._private_cluster",
        **dict.fromkeys(("asgi", "endpoint", "grpc_method"), "runtime.model.serving._decorators"),
    }

    def __getattr__(name):
        if name == "sync":
            return importlib.import_module("runtime.sync")
        if name in _EARLY:
            globals()[name] = getattr(importlib.import_module(_EARLY[name]), name)
        elif name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("runtime._api")
            globals().update({each: getattr(api, each) for each in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'runtime' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return [*__getattr__("__all__"), "sync"]
