"""Tools for testing actors: an in-memory network with faults, and a check for leaks."""

from actors.testing._leaks import LeakError, check_leaks, check_process_leaks
from actors.testing._network import Host, MemoryNetwork, open_network
from actors.wire import Limits

__all__ = [
    "Host",
    "LeakError",
    "Limits",
    "MemoryNetwork",
    "check_leaks",
    "check_process_leaks",
    "open_network",
]
