"""Refusing to be imported by a project whose own `actors` hides the package of that name."""

import os
import sys
from importlib.machinery import PathFinder


def check_actors_is_ours() -> None:
    found = sys.modules["actors"].__spec__ if "actors" in sys.modules else PathFinder.find_spec("actors")
    if found is None or found.origin is None or not os.path.exists(found.origin):
        return
    folder = os.path.dirname(found.origin)
    if not os.path.exists(os.path.join(folder, "_base", "shadowing.py")):
        place = folder if found.submodule_search_locations else found.origin
        raise ImportError(
            f"Your {place} hides the package `actors` of trio-actors. Rename it.", name="actors"
        )
