"""Tools for testing actors: an in-memory network with faults, and a check for leaks.

Everything here runs in the test's own process. Start with `_network.py`.
"""

from actors import _api  # noqa: F401  # Messages can hold only classes that have been imported.
from actors._base import old_paths as _old_paths
from actors._base.limits import Limits
from actors.testing._leaks import LeakError, check_leaks, check_process_leaks
from actors.testing._network import Host, MemoryNetwork, open_network

__all__ = [
    "Host",
    "LeakError",
    "Limits",
    "MemoryNetwork",
    "check_leaks",
    "check_process_leaks",
    "open_network",
]

# `Limits` is left out: it travels between processes, and most of them never import this package.
_old_paths.set_public_module(__name__, (globals()[name] for name in __all__ if name != "Limits"))
