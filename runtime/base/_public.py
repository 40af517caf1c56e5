"""Marking the classes and functions that `runtime` exports."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from actors.basics import set_public_module

T = TypeVar("T", bound=Callable[..., Any])


def public(definition: T) -> T:
    """Make `runtime.<name>` the path by which messages, the store and pickles name `definition`.

    That path stays valid when the file moves. The name is also bound in `runtime` now, and not at its first
    use, because decoding a message never imports anything.
    """
    set_public_module("runtime", [definition])
    setattr(sys.modules["runtime"], definition.__name__, definition)
    return definition
