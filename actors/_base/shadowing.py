"""Explaining the errors of a project whose own `runtime` hides the package of that name."""

import os
import sys
from importlib.machinery import PathFinder
from types import TracebackType


def explain_if_runtime_is_hidden() -> None:
    """Add to the report of an uncaught error. This cannot raise one, since `actors` is of use alone."""
    found = sys.modules["runtime"].__spec__ if "runtime" in sys.modules else PathFinder.find_spec("runtime")
    if found is None or found.origin is None:
        return
    folder = os.path.dirname(found.origin)
    if os.path.exists(os.path.join(folder, "launch", "_private_cluster.py")):
        return
    place, report = folder if found.submodule_search_locations else found.origin, sys.excepthook

    def explain(cls: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, AttributeError | ImportError) and "'runtime" in str(error):
            error.add_note(
                f"Your {place} hides the package `runtime` of trio-actors. To use that, rename yours."
            )
        report(cls, error, traceback)

    sys.excepthook = explain
