"""A stand-in for a node's HTTP port and for its listener. The rest of the ingress is the real one."""

import asyncio
from contextlib import nullcontext
from contextvars import copy_context
from functools import partial
from types import SimpleNamespace

import httptools
import trio
from uvicorn.server import ServerState

from actors.wire import ChangeNotifier
from runtime.ingress import _alarm, _connections, _draining, _exchange, _http, _protocol, _server
from runtime.node import _own_workers
from runtime.testing._machines import Process, current_process
from tests.simulation.asyncio_loop import LoopOnTrio


class Request:
    """One request on a connection of its own. It is also that connection's transport."""

    def __init__(self, method: str, path: str, body: bytes, id: str) -> None:
        self.status: int | None = None
        self.reply = b""
        self.is_whole = False
        self.over = trio.Event()
        head = f"{method} {path} HTTP/1.1\r\nContent-Type: application/json\r\nX-Request-Id: {id}\r\n"
        self._sent = f"{head}Content-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body
        self._parser = httptools.HttpResponseParser(self)
        self._note_loss = lambda: None

    def connect(self, protocol, loop) -> None:
        self._note_loss = partial(loop.call_soon, protocol.connection_lost, None)
        protocol.connection_made(self)
        protocol.data_received(self._sent)
        if self.over.is_set():
            self._note_loss()

    def get_extra_info(self, name: str):
        return ("balancer", 1) if name == "peername" else None

    def get_write_buffer_size(self) -> int:
        return 0

    def write(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self.reply += body

    def on_message_complete(self) -> None:
        self.is_whole = True

    def is_closing(self) -> bool:
        return self.over.is_set()

    def close(self) -> None:
        """Either end may do this."""
        if not self.over.is_set():
            self.over.set()
            self._note_loss()

    abort = close


class Port:
    """The node agent holds it, so requests wait in its backlog while the ingress restarts."""

    def __init__(self, agent: Process) -> None:
        self.is_listening = True
        self.backlog: list[Request] = []
        self.changes = ChangeNotifier()
        self.server: _Server | None = None
        agent.on_exit.append(self.close)

    async def ask(self, request: Request) -> None:
        """Return when the reply is whole or the connection is lost."""
        if not self.is_listening:
            raise ConnectionRefusedError
        self.backlog.append(request)
        self.changes.notify()
        if self.server is not None:
            self.server.loop.call_soon(self.server.accept, context=self.server.context)
        try:
            await request.over.wait()
        finally:
            if not request.is_whole:
                request.close()

    def close(self) -> None:
        self.is_listening = False
        while self.backlog:
            self.backlog.pop().close()


class _Server:
    """What `Ingress` expects of `HttpServer`."""

    def __init__(self, answer, socket_app, listener, settings, tls, count_on_node, budget) -> None:
        process = current_process.get()
        self.loop = process.loop
        self.context = None
        self._state = state = ServerState()
        limit = _connections.ConnectionLimit(0, state.connections, count_on_node)
        self._service = _protocol.Service(answer, None, state, limit, settings.keep_alive_timeout)
        self._port = process.port
        self._requests: list[Request] = []
        self._stopping = asyncio.Event()
        process.on_exit.append(self._hang_up)

    async def serve_until_stopped(self) -> None:
        self.context, self._port.server = copy_context(), self
        self.accept()
        await self._stopping.wait()
        self._port.server = None
        for task in list(self._state.tasks):
            await task

    def accept(self) -> None:
        while self._port.server is self and self._port.backlog:
            request = self._port.backlog.pop(0)
            self._requests = [each for each in self._requests if not each.over.is_set()] + [request]
            before = set(self._state.tasks)
            request.connect(_protocol.HttpProtocol(self._service), self.loop)
            for task in self._state.tasks - before:
                task.add_done_callback(self._note_done)

    def retire_connections(self) -> None:
        """No connection is kept alive."""

    async def close_port(self) -> None:
        self.accept()
        self._port.close()
        await asyncio.sleep(0.01)  # The requests that have just arrived get to begin.

    def stop(self) -> None:
        self._stopping.set()

    def _note_done(self, task: asyncio.Task) -> None:
        if not task.cancelled():
            task.result()  # The loop logs an exception, and so it counts as a crash.

    def _hang_up(self) -> None:
        for request in self._requests:
            request.over.set()


async def run_with_a_loop(main, process: Process) -> None:
    """Run the ingress's `main(process)` beside an asyncio loop of its own."""
    process.loop = LoopOnTrio()
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(process.loop.run)
            await main(process)
            nursery.cancel_scope.cancel()
    finally:
        process.loop.drop_tasks()


async def _wait_for_a_request(fd: int) -> None:
    port = current_process.get().port
    await port.changes.wait_until(lambda: port.backlog)


def stand_ins(clock: trio.abc.Clock):
    """Each as an owner, the name of its attribute, and the stand-in."""
    socket = nullcontext(SimpleNamespace(getsockname=lambda: ("simulated", 0)))
    running_loop = asyncio.get_running_loop
    return [
        (_server, "HttpServer", _Server),
        (_server, "socket", SimpleNamespace(socket=lambda fileno: socket)),
        (asyncio, "get_running_loop", lambda: getattr(current_process.get(), "loop", None) or running_loop()),
        (trio.lowlevel, "wait_readable", _wait_for_a_request),
        (_own_workers, "stop_listening", lambda fd: current_process.get().port.close()),
        *(
            (each, "monotonic", clock.current_time)
            for each in (_alarm, _connections, _draining, _exchange, _http)
        ),
    ]
