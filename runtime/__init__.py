"""A cluster for actors and model serving. Get one with `open_cluster` or `connect`.

This file only exports the public names. docs/architecture.md is a tour of the folders behind it.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runtime import sync as sync
    from runtime.client._api import *  # noqa: F403
    from runtime.launch._private_cluster import open_cluster as open_cluster
else:
    # The command line and the daemons live under this package, and each needs only part of it. A script
    # needs only these to get its private cluster under way.
    _EARLY = {
        "Settings": "runtime.base._settings",
        "open_cluster": "runtime.launch._private_cluster",
        **dict.fromkeys(("asgi", "endpoint", "grpc_method"), "runtime.model.serving._decorators"),
    }
    _SUBMODULES = {"sync": "runtime.sync", "autoscaler": "runtime.autoscaler.providers"}

    def __getattr__(name):
        if name in _SUBMODULES:
            importlib.import_module(_SUBMODULES[name])
        elif name in _EARLY:
            globals()[name] = getattr(importlib.import_module(_EARLY[name]), name)
        elif name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("runtime.client._api")
            globals().update({each: getattr(api, each) for each in api.__all__})
            globals()["__all__"] = [*api.__all__, "open_cluster"]
        if name not in globals():
            raise AttributeError(f"module 'runtime' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return [*__getattr__("__all__"), "sync"]
