"""The ASGI app of the ingress, which takes each HTTP request to its deployment. It runs on asyncio."""

import asyncio

import msgpack

from actors.wire import CallerMethod
from runtime.ingress._bridge import Bridge, PassThrough
from runtime.ingress._exchange import JSON, BodyLimits, Event, HttpExchange, Receive, Send
from runtime.ingress._failures import Failure, explain, unavailable
from runtime.ingress._routes import Operation, RouteTable, Served
from runtime.model.serving._request import APP_METHOD, pack_request

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_APP = CallerMethod(APP_METHOD, PassThrough(), stream=True)
_APP_READ = CallerMethod(APP_METHOD, PassThrough(), stream=True, idempotent=True)
_SCOPE_KEYS = ("http_version", "method", "scheme", "path", "raw_path", "query_string", "client", "server")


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
            exchange.caller.record("http", exchange.status)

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
            await self._run_app(exchange, served)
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

    async def _run_app(self, exchange: HttpExchange, served: Served) -> None:
        caller, seconds = exchange.caller, served.exposure.request_timeout
        scope = {key: exchange.scope[key] for key in _SCOPE_KEYS} | {"root_path": served.prefix}
        # HTTP itself says that these are safe to repeat.
        message = _APP_READ if scope["method"] in ("GET", "HEAD", "OPTIONS") else _APP
        async with asyncio.timeout(seconds) as timeout:
            payload = pack_request(caller.request_id, caller.headers, await exchange.read_body(), scope)
            with self._bridge.open_stream(served.target(caller.key), message, payload) as parts:
                async for part in parts:
                    timeout.reschedule(asyncio.get_running_loop().time() + seconds)
                    head, body, complete = msgpack.unpackb(part, use_list=False)
                    if head is not None:
                        status, headers = head
                        await exchange.start(status, [each for each in headers if each[0] != b"x-request-id"])
                    await (exchange.finish if complete else exchange.write)(body)
                    if complete:
                        timeout.reschedule(None)  # The app may go on, with tasks that follow its reply.


def _check_method(exchange: HttpExchange, *allowed: str) -> None:
    if exchange.scope["method"] not in allowed:
        raise Failure(405, f"use {allowed[0]} here", headers=[(b"allow", ", ".join(allowed).encode())])
