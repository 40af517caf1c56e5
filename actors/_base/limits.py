"""The limits that a process applies to its calls and links."""

from actors._base.quick_dataclass import dataclass


@dataclass(frozen=True)
class Limits:
    """Timeouts, in seconds, and sizes, in bytes, for calls and links. `open_network` takes one."""

    heartbeat_interval: float = 1.0
    """An idle connection sends a heartbeat this often."""
    silence_timeout: float = 3.0
    """A connection that hears nothing for this long is dropped and dialled again."""
    unreachable_timeout: float = 15.0
    """A link fails its calls after this long with no connection and no news of the peer's death."""
    handshake_timeout: float = 5.0
    """The longest that connecting and proving the token may take."""
    flush_timeout: float = 2.0
    """A closing link waits this long for a peer that has stopped reading."""
    restart_timeout: float = 30.0
    """A call waits this long for its actor to restart."""
    stall_timeout: float = 30.0
    """A cancelled handler that runs on for this long has stalled."""
    max_message_size: int = 2 * 1024**3
    """The most that one call's arguments, or one result, may encode to."""
    shared_memory: bool = True
    """Whether large payloads pass through shared memory to a process on the same machine."""
