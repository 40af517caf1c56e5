"""One HTTP connection's transport, and the limit on how many a node serves."""

import asyncio
import errno
import logging
import math
import os
import resource
from collections.abc import Callable, Sized
from time import monotonic
from typing import Any

from uvicorn.protocols.utils import get_local_addr, get_remote_addr, is_ssl
from uvicorn.server import ServerState

from runtime.base._platform import unsent_bytes
from runtime.ingress._alarm import Alarm

logger = logging.getLogger("runtime.ingress")

_LOOK_SECONDS = 0.25
_SPARE_DESCRIPTORS = 512
_MOST_SURPLUS = 1024
_LOG_SECONDS = 10.0


class Connection:
    """A wrapper of a transport, which holds back both directions and drops a client that has stopped reading.

    A WebSocket's protocol uses it as its transport.
    """

    __slots__ = (
        *("_is_reading", "_watch", "alarm", "client", "has_backlog", "is_closing", "is_surplus", "lost"),
        *("moved_at", "patience", "room", "scheme", "server", "server_state", "task", "tasks", "transport"),
        "write",
    )

    def __init__(self, transport: asyncio.Transport, patience: float, server_state: ServerState) -> None:
        self.transport = transport
        self.server_state = server_state
        self.tasks = server_state.tasks
        """The tasks that the server waits for when it stops."""
        self.client, self.server = get_remote_addr(transport), get_local_addr(transport)
        self.scheme = "https" if is_ssl(transport) else "http"
        self.lost = False
        self.task: asyncio.Task[Any] | None = None
        """The task to cancel when the connection is lost."""
        self.alarm = Alarm()
        """The time limit of the request that is running, or else of the wait for the next."""
        self.is_surplus = False
        """Whether it came past the limit, and is open only to be told so."""
        self.has_backlog = False
        """Whether pipelined requests are waiting, so that no more may be read."""
        self.room: asyncio.Event | None = None
        """What a writer must wait for, while the transport's buffer is full."""
        self.patience = patience
        """For how many seconds the client may read nothing of what waits for it."""
        self.moved_at = monotonic()
        """When the client last sent or read part of a large body."""
        self.is_closing, self.write = transport.is_closing, transport.write
        self._is_reading = True
        self._watch: asyncio.TimerHandle | None = None

    def close(self) -> None:
        if not self.is_closing() and self.transport.get_write_buffer_size():
            self.watch_reader()  # The transport would wait for ever to send the rest.
        self.transport.close()

    def stop_reading(self) -> None:
        if self._is_reading:
            self._is_reading = False
            self.transport.pause_reading()

    def go_on_reading(self) -> None:
        if not self._is_reading and not self.has_backlog:
            self._is_reading = True
            self.transport.resume_reading()

    def note_full(self) -> None:
        self.room = self.room or asyncio.Event()
        self.watch_reader()

    def note_room(self) -> None:
        if self.room is not None:
            self.room.set()
            self.room = None
        if self.lost or not self.is_closing():
            self.stop_watching()

    def note_loss(self) -> None:
        self.lost = True
        self.alarm.close()
        if self.task is not None:
            self.task.cancel()
        self.note_room()

    def watch_reader(self) -> None:
        if self._watch is None:
            self.moved_at = monotonic()
            self._watch = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look, None)

    def stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.cancel()
            self._watch = None

    def _look(self, unsent_before: tuple[int, int] | None) -> None:
        # The kernel's buffer counts too, since a slow client may take minutes to make room in it.
        socket = self.transport.get_extra_info("socket")
        unsent = self.transport.get_write_buffer_size(), unsent_bytes(socket.fileno()) if socket else 0
        if unsent != unsent_before:
            self.moved_at = monotonic()
        if monotonic() - self.moved_at >= self.patience:
            self.transport.abort()
        else:
            self._watch = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look, unsent)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.transport, name)


class ConnectionLimit:
    """Keeps connections within `max_connections`, and leaves descriptors for the links to replicas."""

    def __init__(self, most: int, connections: Sized, count_on_node: Callable[[int], int] = int) -> None:
        """`count_on_node` is given the number that this ingress serves, and adds those of the others."""
        self._count_on_node = count_on_node
        self._most = most or math.inf
        self._connections = connections
        self._surplus: set[Connection] = set()
        self._logged_at: dict[str, float] = {}

    def admit(self, connection: Connection) -> None:
        """Judge a new connection, or a surplus one again. Drop it if even an answer would cost too much."""
        self.forget(connection)
        limit = _descriptor_limit()
        spare = min(_SPARE_DESCRIPTORS, limit / 4)
        # The system hands out the lowest free descriptor, so every one below this is in use.
        socket = connection.transport.get_extra_info("socket")
        free = limit - socket.fileno() if socket else limit
        if free <= spare:
            self._log_no_descriptors()
        elif self.recount() > self._most:
            self._log(f"refusing connections, as {self._most} are open; raise max_connections, or add nodes")
        else:
            return
        connection.is_surplus = True
        self._surplus.add(connection)
        self.recount()
        if free <= spare / 2 or len(self._surplus) > _MOST_SURPLUS:
            connection.transport.abort()

    def forget(self, connection: Connection) -> None:
        connection.is_surplus = False
        self._surplus.discard(connection)
        self.recount()

    def recount(self) -> int:
        return self._count_on_node(len(self._connections) - len(self._surplus))

    def check_descriptors(self) -> None:
        """With none left, the event loop closes each new connection and tells nobody."""
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._log_no_descriptors()

    def _log_no_descriptors(self) -> None:
        self._log(
            f"refusing connections, as the ingress is out of file descriptors (too many open files for its "
            f"limit of {_descriptor_limit()}); raise `ulimit -n` for the node, or add nodes"
        )

    def _log(self, message: str) -> None:
        if monotonic() - self._logged_at.get(message, -math.inf) >= _LOG_SECONDS:
            self._logged_at[message] = monotonic()
            logger.warning("%s", message)


def _descriptor_limit() -> float:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit
