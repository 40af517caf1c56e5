"""A cluster's settings, and the checks on their values."""

import dataclasses
import ipaddress
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import actors
from actors.basics import Limits, dataclass
from runtime.base._checks import is_number
from runtime.base._public import public

_MAX_SECONDS = 1e9  # about 30 years: as good as for ever, and still safe to add and to send
_MAX_BYTES = 2**63 - 1

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", re.IGNORECASE)
_SIZE_UNITS = {
    "": 1,
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", start=1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", start=1)},
}


@public
class ConfigError(actors.ActorError):
    """A setting, a configuration file or `RUNTIME_HOME` cannot be used. The one-line message says why."""


@public
@dataclass(frozen=True)
class Settings:
    """A cluster's timeouts and limits, for `open_cluster(settings=Settings(node_timeout=5))`.

    Times are in seconds. Sizes are in bytes, or text such as "8GiB". A bad value raises `ConfigError`.
    """

    heartbeat_interval: float = Limits.heartbeat_interval
    """How often an idle connection shows that it is alive."""
    silence_timeout: float = Limits.silence_timeout
    """After this much silence, a connection is dialled again and a node gets no new work."""
    unreachable_timeout: float = Limits.unreachable_timeout
    """After this long with no connection to a peer, the calls pending on it fail."""
    handshake_timeout: float = Limits.handshake_timeout
    """How long a new connection has to prove that it holds the token."""
    restart_timeout: float = Limits.restart_timeout
    """How long a call waits for its actor to be restarted."""
    stall_timeout: float = Limits.stall_timeout
    """How long a worker may block its loop, or ignore a cancellation, before it counts as stalled."""
    node_timeout: float = 10.0
    """A node that has been silent this long is declared dead."""
    lease_timeout: float = 30.0
    """The length of a client lease: a client that has been unreachable this long loses its actors."""
    start_timeout: float = 300.0
    """How long an actor may take to start."""
    head_timeout: float = 30.0
    """How long an operation that needs the head waits for it."""
    max_message_size: int = Limits.max_message_size
    """The largest encoded call or reply."""
    max_body_size: int = 64 * 1024**2
    """The largest body of an HTTP request."""
    max_log_file_size: int = 10 * 1024**2
    """A log is rotated at this size, and one earlier part of it is kept."""
    max_log_folder_size: int = 1024**3
    """Past this size, a machine's oldest logs are deleted."""
    env_retry_interval: float = 0.1
    """How long a node waits before it asks its environment agent again."""
    env_retry_timeout: float = 10.0
    """After failing to reach its environment agent for this long, a node fails the starts that wait on it."""
    env_build_timeout: float = 600.0
    """How long an environment may take to build, over all attempts."""
    env_cache_size: int = 10 * 1024**3
    """Past this size, a machine deletes built environments that are not in use."""
    code_cache_size: int = 1024**3
    """Past this size, a machine deletes unpacked code, working directories and wheels that are not in use."""
    memory_threshold: float = 0.95
    """The share of a machine's memory, or its cgroup's, past which a worker is killed. 1 means never."""
    worker_memory_limit: int = 0
    """The most memory that one node's workers may hold together before one is killed. 0 means no limit."""
    shared_memory: bool = Limits.shared_memory
    """Whether large messages pass through shared memory between processes of one machine."""
    scaling_events: bool = True
    """Whether the autoscaler tells clients, on their stderr, about the work that they are waiting for."""
    json_logs: bool = False
    """Whether the head, the nodes and the workers log one JSON object a line."""
    tracing: bool = False
    """Whether calls, tasks and requests are recorded as OpenTelemetry spans."""
    worker_log_level: str = "INFO"
    """The lowest level that workers log, unless the program that starts them sets up logging itself."""
    trusted_proxies: Sequence[str] = ("127.0.0.1", "::1")
    """The addresses and networks whose X-Forwarded-For and X-Forwarded-Proto count. "*" means every peer."""
    keep_alive_timeout: float = 75.0
    """How long an ingress keeps an HTTP connection that is idle, or whose client makes no progress."""
    max_connections: int = 0
    """The most HTTP connections that one node serves at once. With 0, only descriptors limit it."""
    access_log: bool = True
    """Whether each ingress logs a line for every request."""
    store_timeout: float = 10.0
    """How long the turns of keyed actors wait for a store that is away or full, before they fail."""
    max_state_size: int = 16 * 1024**2
    """The largest encoded state of one key."""
    key_idle_timeout: float = 300.0
    """A key that has had no call for this long leaves its replica's memory."""
    max_resident_keys: int = 100_000
    """The most keys that one replica keeps in memory. The least recently used idle ones make room."""
    restart_daemons: bool = True
    """Whether a head or node agent that `runtime start` left in the background is restarted if it dies."""
    leader_timeout: float = 3.0
    """A standby head takes over once the leader has not renewed its lease in Postgres for this long."""
    ingress_processes: int = 0
    """How many ingress processes each node runs. With 0, it is one for every four CPUs, from 1 to 8."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            convert = _to_bool if field.type is bool else to_bytes if field.type is int else to_seconds
            convert = _OWN_CONVERSIONS.get(field.name, convert)
            object.__setattr__(self, field.name, convert(field.name, getattr(self, field.name)))

        for name in ("silence_timeout", "node_timeout", "lease_timeout"):
            if getattr(self, name) <= self.heartbeat_interval:
                raise ConfigError(
                    f"{name} ({getattr(self, name):g}) must be longer than heartbeat_interval "
                    f"({self.heartbeat_interval:g}), or healthy peers would time out; raise the first "
                    "or lower the second."
                )
        if self.unreachable_timeout < self.silence_timeout:
            raise ConfigError(
                f"unreachable_timeout ({self.unreachable_timeout:g}) must be at least silence_timeout "
                f"({self.silence_timeout:g}), or calls would fail before a silent connection is dialled "
                "again; raise the first or lower the second."
            )


SETTING_NAMES = [field.name for field in dataclasses.fields(Settings)]


def limits_of(settings: Settings) -> Limits:
    """Extract the settings that the `actors` package applies to calls and links."""
    shared = {field.name for field in dataclasses.fields(Limits)}.intersection(SETTING_NAMES)
    return Limits(**{name: getattr(settings, name) for name in shared})


def _to_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} is {value!r}; write true or false, with no quotes.")
    return value


def to_seconds(name: str, value: object) -> float:
    if not is_number(value):
        raise ConfigError(f"{name} is {value!r}; write a number of seconds with no quotes or unit, like 2.5.")
    if not 0 < value <= _MAX_SECONDS:
        raise ConfigError(f"{name} is {value!r}; use more than 0 and at most {_MAX_SECONDS:.0f} seconds.")
    return float(value)


def to_bytes(name: str, value: object) -> int:
    written = _SIZE.fullmatch(value) if isinstance(value, str) else None
    if written and written[2].lower() in _SIZE_UNITS:
        size = int(Decimal(written[1]) * _SIZE_UNITS[written[2].lower()])
    elif type(value) is int or (isinstance(value, float) and value.is_integer()):
        size = int(value)
    else:
        raise ConfigError(
            f'{name} is {value!r}; write a whole number of bytes, or a size like "512 MB" or "8GiB".'
        )
    if not 0 < size <= _MAX_BYTES:
        raise ConfigError(f"{name} is {value!r}; use at least 1 byte, and less than 2**63.")
    return size


def _to_fraction(name: str, value: object) -> float:
    if not is_number(value) or not 0 < value <= 1:
        raise ConfigError(f"{name} is {value!r}; write a number above 0 and at most 1, like 0.9.")
    return float(value)


def _to_bytes_or_zero(name: str, value: object) -> int:
    return 0 if type(value) is int and value == 0 else to_bytes(name, value)


def _to_log_level(name: str, value: object) -> str:
    if not isinstance(value, str) or value.upper() not in ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"):
        raise ConfigError(f'{name} is {value!r}; write "DEBUG", "INFO", "WARNING", "ERROR" or "CRITICAL".')
    return value.upper()


def _to_count_or_zero(name: str, value: object) -> int:
    if type(value) is not int or not 0 <= value <= _MAX_BYTES:
        raise ConfigError(f"{name} is {value!r}; write a whole number with no quotes, or 0 for no limit.")
    return value


def _to_process_count(name: str, value: object) -> int:
    if type(value) is not int or not 0 <= value <= 64:
        raise ConfigError(f"{name} is {value!r}; write a whole number up to 64, or 0 to go by the CPUs.")
    return value


def _to_count(name: str, value: object) -> int:
    if type(value) is not int or not 1 <= value <= _MAX_BYTES:
        raise ConfigError(f"{name} is {value!r}; write a whole number of at least 1, with no quotes.")
    return value


def _to_networks(name: str, value: object) -> tuple[str, ...]:
    """Take a list, or uvicorn's form, which is one string with commas."""
    advice = 'write a list of IP addresses or networks, like ["10.0.0.7", "10.1.0.0/16"], or "*" for all'
    entries = [each for each in value.split(",") if each.strip()] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple | set | frozenset):
        raise ConfigError(f"{name} is {value!r}; {advice}.")
    networks = tuple(str(each).strip() for each in entries)
    for each in networks:
        try:
            if each != "*":
                ipaddress.ip_network(each)
        except ValueError as error:
            raise ConfigError(f"{name} cannot be used: {error}; {advice}.") from None
    return ("*",) if "*" in networks else networks


_OWN_CONVERSIONS: dict[str, Any] = {
    "trusted_proxies": _to_networks,
    "max_connections": _to_count_or_zero,
    "ingress_processes": _to_process_count,
    "max_resident_keys": _to_count,
    "worker_log_level": _to_log_level,
    "memory_threshold": _to_fraction,
    "worker_memory_limit": _to_bytes_or_zero,
}
