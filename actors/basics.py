"""Like `actors.wire`, an interface for the `runtime` package, with the names that are quick to import.

A script imports only this until it has started its private cluster, and the rest while that cluster's
processes import theirs. Applications need none of it, and it may change in any release.
"""

from actors._base.forks import close_in_children
from actors._base.limits import Limits
from actors._base.old_paths import set_public_module
from actors._base.quick_dataclass import dataclass
from actors._calls.any_loop import from_any_loop
from actors._transport.tls import Tls, TlsError

__all__ = [
    "Limits",
    "Tls",
    "TlsError",
    "close_in_children",
    "dataclass",
    "from_any_loop",
    "set_public_module",
]
