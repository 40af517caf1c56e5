"""The ASGI app of the ingress, which takes each HTTP request to its deployment. It runs on asyncio."""

import asyncio

from runtime.ingress._apps import run_app
from runtime.ingress._bridge import Bridge
from runtime.ingress._exchange import JSON, BodyLimits, Event, HttpExchange, Receive, Send
from runtime.ingress._failures import Failure, explain, unavailable
from runtime.ingress._routes import Operation, RouteTable
from runtime.model.serving._request import pack_request

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class HttpApp:
    def __init__(self, routes: RouteTable, bridge: Bridge, max_body_size: int) -> None:
        self._routes = routes
        self._bridge = bridge
        self._limits = BodyLimits(max_body_size)

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        exchange = HttpExchange(scope, receive, send, self._limits)
        connection = exchange.connection
        if connection.lost:
            return
        connection.task = asyncio.current_task()
        try:
            try:
                await self._answer(exchange)
            except Exception as error:
                await exchange.fail(explain(error, exchange.caller.request_id, scope["path"]))
        except asyncio.CancelledError:
            if not connection.lost:
                raise
        finally:
            exchange.release()
            client = scope["client"] and scope["client"][0]
            exchange.caller.record("http", exchange.status, scope["method"], scope["path"], client)

    async def _answer(self, exchange: HttpExchange) -> None:
        if await self._route(exchange):
            return
        await self._bridge.run(self._routes.refresh)
        if await self._route(exchange):
            return
        self._check_ready()
        hint = ""
        served = self._routes.owner_of(exchange.scope["path"])
        if served is not None and served.exposure.methods:
            exchange.caller.authorize(served)
            paths = [path for path, each in self._routes.endpoints.items() if each.served is served]
            hint = f"; the endpoints here are {', '.join(paths)}"
        raise Failure(404, f"nothing is served at this path{hint}")

    async def _route(self, exchange: HttpExchange) -> bool:
        """Answer the request. Return False, without answering, if no known route has its path."""
        path = exchange.scope["path"]
        if (operation := self._routes.endpoints.get(path)) is not None:
            exchange.caller.authorize(operation.served)
            _check_method(exchange, "POST")
            await (self._stream if operation.message.stream else self._call)(exchange, operation)
        elif path in ("/-/healthz", "/-/ready"):
            _check_method(exchange, "GET", "HEAD")
            if path == "/-/ready" and self._routes.stamp is None:
                await self._bridge.run(self._routes.refresh)  # This request may have started the ingress.
                self._check_ready()
            await exchange.reply(200, JSON, b'{"status":"ok"}')
        elif path.startswith("/-/") or (served := self._routes.owner_of(path)) is None:
            return False
        elif served.exposure.has_app:
            exchange.caller.authorize(served)
            await run_app(self._bridge, exchange, served)
        elif path == f"{served.prefix}/openapi.json":
            exchange.caller.authorize(served)
            _check_method(exchange, "GET", "HEAD")
            await exchange.reply(200, JSON, served.exposure.openapi.encode())
        else:
            return False
        return True

    def _check_ready(self) -> None:
        if self._routes.stamp is None:
            raise unavailable("this node has not yet learnt the routes")

    async def _call(self, exchange: HttpExchange, operation: Operation) -> None:
        served, caller = operation.served, exchange.caller
        async with asyncio.timeout(served.exposure.request_timeout):
            payload = pack_request(caller.request_id, caller.headers, await exchange.read_body())
            result = await self._bridge.call(served.target(caller.key), operation.message, payload)
        await exchange.reply(200, b"application/octet-stream" if operation.raw_reply else JSON, result)

    async def _stream(self, exchange: HttpExchange, operation: Operation) -> None:
        served, caller = operation.served, exchange.caller
        seconds = served.exposure.request_timeout
        async with asyncio.timeout(seconds) as timeout:
            payload = pack_request(caller.request_id, caller.headers, await exchange.read_body())
            with self._bridge.open_stream(served.target(caller.key), operation.message, payload) as items:
                # Wait for the first item, so that an earlier failure can still get an error status.
                item = await anext(items, None)
                exchange.events = True
                await exchange.start(200, _EVENT_HEADERS)
                while item is not None:
                    timeout.reschedule(asyncio.get_running_loop().time() + seconds)
                    await exchange.write(item)
                    item = await anext(items, None)
                await exchange.finish()


def _check_method(exchange: HttpExchange, *allowed: str) -> None:
    if exchange.scope["method"] not in allowed:
        raise Failure(405, f"use {allowed[0]} here", headers=[(b"allow", ", ".join(allowed).encode())])
