"""Takes a WebSocket to the ASGI app of a deployment, and relays its events both ways. It runs on asyncio."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import TypeAlias

import msgpack
import trio
from uvicorn.protocols.utils import ClientDisconnected

from actors import ActorDied, RemoteError, Stopped, wire
from runtime.ingress._admission import Caller
from runtime.ingress._apps import APP_MESSAGE, leave_running
from runtime.ingress._bridge import Bridge, open_duplex
from runtime.ingress._exchange import JSON
from runtime.ingress._failures import Failure, explain, unavailable
from runtime.ingress._routes import RouteTable, Served
from runtime.ingress._traffic import Traffic
from runtime.ingress._trips import CLIENT_LEFT
from runtime.model.serving._app_protocol import SERVER_ERROR, SERVICE_RESTART, Event, SocketActivity
from runtime.model.serving._request import pack_request

Receive: TypeAlias = Callable[[], Awaitable[Event]]
Send: TypeAlias = Callable[[Event], Awaitable[None]]

_SCOPE_KEYS = (
    *("type", "http_version", "scheme", "path", "raw_path", "query_string", "client", "server"),
    *("subprotocols", "extensions"),
)
_ACCEPTED = 101
_CLOSE_SECONDS = 1.0
_LOOK_SECONDS = 0.25


class SocketApp:
    def __init__(self, routes: RouteTable, bridge: Bridge, traffic: Traffic) -> None:
        self._routes = routes
        self._bridge = bridge
        self._traffic = traffic
        self._sockets: set[_Socket] = set()

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        self._sockets.add(socket := _Socket(scope, receive, send))
        caller = socket.caller
        try:
            served = await self._find(scope["path"])
            caller.authorize(served)
            self._traffic.begin(caller, asyncio.current_task(), monotonic())
            await socket.relay(served)
        except Exception as error:
            await socket.fail(explain(error, caller.request_id, scope["path"]), _close_code(error))
        except asyncio.CancelledError:
            if caller.cut is None:
                raise
            await socket.fail(caller.cut, SERVICE_RESTART)
        finally:
            self._sockets.remove(socket)
            self._traffic.end(caller)
            caller.record("websocket", socket.status, "GET", scope["path"], caller.client)

    async def close_quiet_sockets(self) -> None:
        """Run this, on Trio, while the node stops. A socket that stays busy is cut like any request."""
        began = monotonic()
        while True:
            await trio.sleep(_LOOK_SECONDS)
            for socket in self._sockets:
                if socket.status == _ACCEPTED and socket.activity.is_quiet(began, monotonic()):
                    socket.dismiss()

    async def _find(self, path: str) -> Served:
        if self._routes.owner_of(path) is None:
            await self._bridge.run(self._routes.refresh)
        if self._routes.stamp is None:
            raise unavailable("this node has not yet learnt the routes")
        served = self._routes.owner_of(path)
        if served is None or not served.exposure.has_app or path.startswith("/-/"):
            raise Failure(404, "no WebSocket is served at this path")
        return served


def _close_code(error: Exception) -> int | None:
    if isinstance(error, RemoteError):
        return None  # As under uvicorn, the connection of an app that raises ends with no close frame.
    is_orderly = isinstance(error, ActorDied) and isinstance(error.cause, Stopped)
    return SERVICE_RESTART if is_orderly else SERVER_ERROR


class _Socket:
    def __init__(self, scope: Event, receive: Receive, send: Send) -> None:
        client = scope["client"]
        self.caller = Caller(scope["headers"], client and client[0])
        self.status = CLIENT_LEFT
        self.activity = SocketActivity()
        self._scope = scope
        self._receive = receive
        self._send = send
        self._connection = scope["state"]["connection"]
        self._lost: asyncio.Future[None] = scope["state"]["lost"]
        self._dismissed = asyncio.get_running_loop().create_future()

    def dismiss(self) -> None:
        if not self._dismissed.done():
            self._dismissed.set_result(None)

    async def relay(self, served: Served) -> None:
        caller, seconds = self.caller, served.exposure.request_timeout
        scope = {key: self._scope[key] for key in _SCOPE_KEYS}
        scope["root_path"] = served.prefix
        payload = pack_request(caller.request_id, caller.headers, b"", (scope, False, seconds))
        call = open_duplex(served.target(caller.key), APP_MESSAGE, payload, lasting=True)
        await self._receive()  # This is websocket.connect, which the replica makes for itself.
        inward = asyncio.create_task(self._to_app(call))
        outward = asyncio.create_task(self._to_client(call, seconds))
        try:
            ends = inward, outward, self._lost, self._dismissed
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if outward.done():
                outward.result()
            elif not inward.done() and self._lost.done():
                inward.cancel()  # It may be waiting for an app that does not read.
                await self._to_app(call)
        finally:
            inward.cancel()
            outward.cancel()
            if self._dismissed.done() or caller.cut is not None:
                call.send_nowait(msgpack.packb({"type": "websocket.disconnect", "code": SERVICE_RESTART}))
            call.end_input()
            leave_running(call, caller.request_id, scope["path"])
        if self._dismissed.done():
            await self._close(SERVICE_RESTART)

    async def fail(self, failure: Failure, close_code: int | None) -> None:
        if self.status == CLIENT_LEFT:
            start = {"status": failure.status, "headers": [(b"content-type", JSON), *failure.headers]}
            await self._answer({"type": "websocket.http.response.start", **start})
            body = failure.to_json(self.caller.request_id)
            await self._write({"type": "websocket.http.response.body", "body": body})
            return
        is_open = self.status == _ACCEPTED
        if close_code != SERVICE_RESTART:
            self.status = failure.status
        if is_open and close_code is not None:
            await self._close(close_code)

    async def _to_app(self, call: wire.DuplexCall) -> None:
        while True:
            event = await self._receive()
            call.send_nowait(msgpack.packb(event))
            if event["type"] == "websocket.disconnect":
                return
            self.activity.note_message(monotonic(), from_client=True)
            if not self._lost.done():
                await call.wait_until_wanted()

    async def _to_client(self, call: wire.DuplexCall, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                item = await call.receive()
        except TimeoutError:
            call.cancel()
            raise
        if item is None:
            raise RuntimeError("the ASGI app was cancelled before it had answered the WebSocket's handshake")
        await self._answer(event := msgpack.unpackb(item))
        while event["type"] != "websocket.close" and (item := await call.receive()) is not None:
            await self._write(event := msgpack.unpackb(item))
            self.activity.note_message(monotonic(), from_client=False)

    async def _answer(self, event: Event) -> None:
        self.status = {"websocket.accept": _ACCEPTED, "websocket.close": 403}.get(event["type"]) or event[
            "status"
        ]
        self.activity.note_message(monotonic(), from_client=False)
        headers = [*event.get("headers", ()), (b"x-request-id", self.caller.request_id.encode())]
        await self._write(event | {"headers": headers})

    async def _write(self, event: Event) -> None:
        if not self._connection.is_closing():
            try:
                await self._send(event)
            except ClientDisconnected:
                return  # `_to_app` learns of it too.

    async def _close(self, code: int) -> None:
        """Wait for the client's answer, since a reset of the connection could destroy the close frame."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._write({"type": "websocket.close", "code": code})
                await asyncio.shield(self._lost)
