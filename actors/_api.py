"""The public names that take long to import. `actors` imports this when one of them is first used.

A script that only defines its actors then starts its private cluster sooner, by a tenth of the whole start.
"""

import sys

from actors._base.old_paths import set_public_module
from actors._calls.keyed import cancel_timer, commits, post, set_timer, use_idempotency_key
from actors._calls.keys import current_key
from actors._calls.trace import current_request_id, use_request_id
from actors._local.host import count_unclaimed_errors
from actors._local.operations import (
    ActorInfo,
    current,
    current_incarnation,
    exit,
    info,
    kill,
    stop,
    tell,
    wait_dead,
)
from actors._local.restart_policy import Restart, Strategy
from actors._local.supervisor import ChildInfo, Supervisor, SupervisorEvent, open_supervisor
from actors._values.registrations import allow_pickle, register_type

__all__ = [
    "ActorInfo",
    "ChildInfo",
    "Restart",
    "Strategy",
    "Supervisor",
    "SupervisorEvent",
    "allow_pickle",
    "cancel_timer",
    "commits",
    "count_unclaimed_errors",
    "current",
    "current_incarnation",
    "current_key",
    "current_request_id",
    "exit",
    "info",
    "kill",
    "open_supervisor",
    "post",
    "register_type",
    "set_timer",
    "stop",
    "tell",
    "use_idempotency_key",
    "use_request_id",
    "wait_dead",
]

# They are bound now, and not at their own first use, because decoding a message never imports anything.
vars(sys.modules["actors"]).update({name: globals()[name] for name in __all__})
set_public_module("actors", map(globals().get, __all__))
