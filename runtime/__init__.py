"""A cluster for actors and model serving. Get one with `open_cluster` or `connect`.

This file only exports the public names. docs/reference/architecture.md is a tour of the folders behind it.
"""

import importlib
from typing import TYPE_CHECKING

from runtime.base._shadowing import check_actors_is_ours as _check_actors_is_ours

_check_actors_is_ours()

if TYPE_CHECKING:
    from runtime import sync as sync
    from runtime import testing as testing
    from runtime.client._api import *  # noqa: F403
    from runtime.launch._private_cluster import open_cluster as open_cluster
else:
    # Names are imported at their first use, because the commands and the daemons live under this package and
    # each needs only part of it. These few have light modules, so that a script can start its private cluster
    # before it imports the rest. `runtime.base._public` binds each name here when its module is imported.
    _MODULES = {
        "Settings": "runtime.base._settings",
        "open_cluster": "runtime.launch._private_cluster",
        **dict.fromkeys(("asgi", "endpoint", "grpc_method"), "runtime.model.serving._decorators"),
        "sync": "runtime.sync",
        "testing": "runtime.testing",
        "autoscaler": "runtime.autoscaler.providers",
    }

    def __getattr__(name):
        if name == "__all__":
            names = dir(importlib.import_module("runtime.client._api"))
            return [*(each for each in names if not each.startswith("_")), "open_cluster"]
        if not name.startswith("_"):
            importlib.import_module(_MODULES.get(name, "runtime.client._api"))
        if name not in globals():
            raise AttributeError(f"module 'runtime' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return [*__getattr__("__all__"), "sync"]
