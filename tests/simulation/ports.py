"""A stand-in for a node's HTTP port and for uvicorn. The rest of the ingress is the real one."""

import asyncio
from contextlib import nullcontext
from contextvars import copy_context
from functools import partial
from types import SimpleNamespace

import trio

from actors.wire import ChangeNotifier
from runtime.ingress import _connections, _draining, _exchange, _http, _server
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
        self._body = body
        self._connection = _connections.Connection(self, 0)
        headers = [(b"content-type", b"application/json"), (b"x-request-id", id.encode())]
        self.scope = {"type": "http", "method": method, "path": path, "raw_path": path.encode()}
        self.scope |= {
            "headers": headers,
            "client": ("balancer", 1),
            "state": {"connection": self._connection},
        }

    async def receive(self):
        return {"type": "http.request", "body": self._body, "more_body": False}

    async def send(self, event) -> None:
        if event["type"] == "http.response.start":
            self.status = event["status"]
        elif not self.over.is_set():
            self.reply += event["body"]
            if not event.get("more_body"):
                self.is_whole = True
                self.over.set()

    def is_closing(self) -> bool:
        return self.over.is_set()

    def close(self) -> None:
        """Either end may do this."""
        self.over.set()
        self._connection.lost = True
        if (task := self._connection.task) is not None:
            task.get_loop().call_soon(task.cancel)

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

    def __init__(self, app, listener, settings, tls) -> None:
        process = current_process.get()
        self.loop = process.loop
        self.context = None
        self._app = app
        self._port = process.port
        self._requests: dict[Request, asyncio.Task] = {}
        self._stopping = asyncio.Event()
        process.on_exit.append(self._hang_up)

    async def serve_until_stopped(self) -> None:
        self.context, self._port.server = copy_context(), self
        self.accept()
        await self._stopping.wait()
        self._port.server = None
        for task in list(self._requests.values()):
            await task

    def accept(self) -> None:
        while self._port.server is self and self._port.backlog:
            request = self._port.backlog.pop(0)
            task = self.loop.create_task(self._app(request.scope, request.receive, request.send))
            task.add_done_callback(partial(self._note_done, request))
            self._requests[request] = task

    def retire_connections(self) -> None:
        """No connection is kept alive."""

    async def close_port(self) -> None:
        self.accept()
        self._port.close()
        await asyncio.sleep(0.01)  # The requests that have just arrived get to begin.

    def stop(self) -> None:
        self._stopping.set()

    def _note_done(self, request: Request, task: asyncio.Task) -> None:
        del self._requests[request]
        request.over.set()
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
        *((each, "monotonic", clock.current_time) for each in (_connections, _draining, _exchange, _http)),
    ]
