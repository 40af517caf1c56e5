"""The messages between a head or node process and the launcher that starts it."""

import signal
import struct
from dataclasses import field
from typing import Any

import trio

import actors
from actors.basics import dataclass
from runtime.base._resources import Resources
from runtime.base._settings import Settings
from runtime.model._needs import Labels
from runtime.model._store_url import PostgresUrl

STOP_SCALING = signal.SIGUSR1
"""Tells a head that the cluster is ending, so that it does not replace the nodes that go first."""

DRAIN_SECONDS = 60.0
HURRY_SECONDS = 3.0
_LENGTH = struct.Struct("!I")


@dataclass(frozen=True, kw_only=True)
class DaemonSpec:
    home: str
    tethered: bool = False
    """Whether the daemon exits when its launcher does."""
    temporary_home: bool = False
    host: str
    ports: tuple[int, ...]
    """The ports to try, in order of preference: for the head's endpoint, or for a node's ingress."""
    restarts: int = 0
    """How often the supervisor has started this daemon again. If it has, nobody is waiting for an error."""
    last_exit: str = ""
    """How the daemon died before this restart, such as "signal 9"."""


@dataclass(frozen=True, kw_only=True)
class HeadSpec(DaemonSpec):
    settings: Settings
    scaling: dict[str, Any] = field(default_factory=dict)
    """The autoscaler's tables of cluster.toml."""
    dashboard_ports: tuple[int, ...] = (0,)
    store: PostgresUrl | None = None


@dataclass(frozen=True, kw_only=True)
class NodeSpec(DaemonSpec):
    head_url: str
    token: str = field(repr=False)
    resources: Resources
    beside_head: bool = False
    grpc_port: int = 0
    labels: Labels = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class KeyStoreSpec(DaemonSpec):
    settings: Settings
    tether: int | None = None
    """An inherited pipe. The store exits when the other end closes."""


@dataclass(frozen=True)
class Ready:
    url: str
    """The head's address, or a node's HTTP URL."""
    second_port: int = 0
    """The port of the head's dashboard, or a node's gRPC port. A restart keeps it."""
    wants_restart: bool = True
    """A node's `restart_daemons`, which it has learnt from the head."""
    leader: str = ""
    """For a head that stands by, the address of the one that leads."""


@dataclass(frozen=True)
class Supervision:
    """What a launcher leaves with the parent of its daemons, which then restarts them."""

    specs: dict[str, HeadSpec | NodeSpec]
    """By role. Each asks for exactly the ports that its daemon has."""
    options: str = ""
    """For a node that has joined, a digest of the options that it was started with."""


def frame(value: object) -> bytes:
    body = actors.wire.ValueCodec(Any).encode(value)
    return _LENGTH.pack(len(body)) + body


def unframe(data: bytes, annotation: Any) -> Any:
    """Decode what `frame` has made. Return None if there is only a part of it."""
    if len(data) < _LENGTH.size or len(data) < _LENGTH.size + _LENGTH.unpack_from(data)[0]:
        return None
    return actors.wire.ValueCodec(annotation).decode(data[_LENGTH.size :])


async def receive_framed(stream: trio.abc.ReceiveStream, annotation: Any) -> Any:
    """Receive the one value that is sent on `stream`. Return None if the stream ends first."""
    data = b""
    while (value := unframe(data, annotation)) is None and (more := await stream.receive_some()):
        data += more
    return value
