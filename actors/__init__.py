"""Supervised actors for Trio.

Subclass `Actor`, start it with a supervisor from `open_supervisor`, and await the methods of its ref.
"""

import importlib
from typing import TYPE_CHECKING

from actors._base import old_paths as _old_paths
from actors._base import shadowing as _shadowing
from actors._base.causes import Cause, Crashed, Killed, NodeLost, OutOfMemory, ProcessExited, Stalled, Stopped
from actors._base.errors import (
    ActorDied,
    ActorError,
    ActorNotFound,
    ActorUnreachable,
    CallCycle,
    EncodingError,
    NameTaken,
    Overloaded,
    RemoteError,
    SpawnFailed,
    TooManyRestarts,
    Unauthorized,
    UnknownMethod,
)
from actors._calls.actor import Actor
from actors._calls.any_loop import open_background
from actors._calls.decorators import batched, blocking, idempotent, readonly, shielded, stream

if TYPE_CHECKING:
    from actors import sync, wire
    from actors._api import *  # noqa: F403
else:

    def __getattr__(name):
        if name in ("sync", "wire"):
            return importlib.import_module(f"actors.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'actors' has no attribute {name!r}")
        return getattr(importlib.import_module("actors._api"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


_shadowing.explain_if_runtime_is_hidden()

__all__ = [
    "Actor",
    "ActorDied",
    "ActorError",
    "ActorInfo",
    "ActorNotFound",
    "ActorUnreachable",
    "CallCycle",
    "Cause",
    "ChildInfo",
    "Crashed",
    "EncodingError",
    "Killed",
    "NameTaken",
    "NodeLost",
    "OutOfMemory",
    "Overloaded",
    "ProcessExited",
    "RemoteError",
    "Restart",
    "SpawnFailed",
    "Stalled",
    "Stopped",
    "Strategy",
    "Supervisor",
    "SupervisorEvent",
    "TooManyRestarts",
    "Unauthorized",
    "UnknownMethod",
    "allow_pickle",
    "batched",
    "blocking",
    "cancel_timer",
    "commits",
    "count_unclaimed_errors",
    "current",
    "current_incarnation",
    "current_key",
    "current_request_id",
    "exit",
    "idempotent",
    "info",
    "kill",
    "open_background",
    "open_supervisor",
    "post",
    "readonly",
    "register_type",
    "set_timer",
    "shielded",
    "stop",
    "stream",
    "sync",
    "tell",
    "use_idempotency_key",
    "use_request_id",
    "wait_dead",
    "wire",
]

_old_paths.set_public_module(__name__, map(globals().get, __all__))
