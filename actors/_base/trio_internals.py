"""Access to Trio's private names. Each is looked up on first use, so a change breaks only one feature."""

import importlib
from operator import attrgetter
from typing import Any

import trio


def private_of_trio(module: str, name: str, feature: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise unsupported_trio(feature) from error


def unsupported_trio(feature: str) -> RuntimeError:
    return RuntimeError(
        f"{feature} relies on internals that Trio {trio.__version__} has changed; "
        "upgrade trio-actors, or install an earlier Trio"
    )


innermost_scope_of = attrgetter("_cancel_status")
"""Return an object that stands for the innermost cancel scope that a task is in.

Its `effectively_cancelled` says whether the task's next checkpoint would raise.
"""
