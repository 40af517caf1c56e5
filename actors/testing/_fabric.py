"""The in-memory network's listeners, connections and faults, by host name."""

import itertools
import math
from functools import partial

import trio

from actors._base.changes import ChangeNotifier
from actors._transport.network import format_url, parse_url
from actors.testing._pipes import Pipe, PipeStream

_BACKLOG = 4096


class Fabric:
    def __init__(self) -> None:
        self.default_delay = 0.0
        self.delays: dict[frozenset[str], float] = {}
        self.partitions: set[frozenset[str]] = set()
        self.healed = ChangeNotifier()
        self.dead: set[str] = set()
        self.listeners: dict[tuple[str, int], _Listener] = {}
        self.streams: dict[PipeStream, tuple[str, str]] = {}
        self.ports = itertools.count(1024)

    def delay_between(self, one: str, other: str) -> float:
        pair = frozenset((one, other))
        return math.inf if pair in self.partitions else self.delays.get(pair, self.default_delay)

    def cut(self, one: str, other: str) -> None:
        for stream, ends in self.streams.items():
            if set(ends) == {one, other}:
                stream.cut()

    def kill(self, host: str) -> None:
        """Close a host's sockets and deliver what it had written, as the kernel does for a dead process."""
        self.dead.add(host)
        for stream, (owner, _) in list(self.streams.items()):
            if owner == host:
                stream.close()
        for place in [place for place in self.listeners if place[0] == host]:
            del self.listeners[place]


class HostNetwork:
    """One host's view of a fabric: the `Network` that its endpoints use."""

    def __init__(self, fabric: Fabric, host: str) -> None:
        self._fabric = fabric
        self._host = host

    async def listen(self, host: str, port: int) -> tuple[trio.abc.Listener[trio.abc.Stream], str]:
        await trio.lowlevel.checkpoint()
        fabric = self._fabric
        place = self._host, port or next(fabric.ports)
        if place in fabric.listeners:
            raise OSError(f"port {port} of {self._host} is in use")
        fabric.listeners[place] = listener = _Listener(fabric.listeners, place)
        return listener, format_url("ws", *place)

    async def connect(self, url: str) -> trio.abc.Stream:
        fabric, source, place = self._fabric, self._host, parse_url(url)
        delay = partial(fabric.delay_between, source, place[0])
        # As TCP does, keep trying to get through.
        await fabric.healed.wait_until(lambda: delay() < math.inf)
        await trio.sleep(2 * delay())
        listener = fabric.listeners.get(place)
        is_full = listener is not None and listener.send.statistics().current_buffer_used == _BACKLOG
        if listener is None or is_full or fabric.dead & {source, place[0]}:
            raise ConnectionRefusedError(f"nothing is listening at {url}")
        there, back = Pipe(delay), Pipe(delay)
        streams = fabric.streams
        ours, theirs = PipeStream(there, back, streams.pop), PipeStream(back, there, streams.pop)
        streams[ours], streams[theirs] = (source, place[0]), (place[0], source)
        listener.send.send_nowait(theirs)
        return ours


class _Listener(trio.abc.Listener[trio.abc.Stream]):
    def __init__(self, table: dict[tuple[str, int], "_Listener"], place: tuple[str, int]) -> None:
        self.send, self._receive = trio.open_memory_channel[PipeStream](_BACKLOG)
        self._table = table
        self._place = place

    async def accept(self) -> trio.abc.Stream:
        return await self._receive.receive()

    async def aclose(self) -> None:
        self._table.pop(self._place, None)
        while self._receive.statistics().current_buffer_used:
            self._receive.receive_nowait().close()
        await trio.lowlevel.checkpoint()
