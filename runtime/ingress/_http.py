"""The part of the ingress that takes each HTTP request to its deployment. It runs on asyncio."""

import asyncio
from time import monotonic
from typing import Any, cast

from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from runtime.base._settings import Settings
from runtime.ingress._apps import AppRequest
from runtime.ingress._bridge import Bridge
from runtime.ingress._budget import BodyBudget
from runtime.ingress._cors import add_cors_headers, answer_preflight, confine_preflight, is_preflight
from runtime.ingress._encodings import read_request
from runtime.ingress._exchange import JSON, HttpExchange
from runtime.ingress._failures import Failure, explain, unavailable
from runtime.ingress._readiness import Readiness
from runtime.ingress._routes import Operation, RouteTable, Served
from runtime.ingress._traffic import Traffic
from runtime.ingress._websockets import SocketApp

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class HttpApp:
    def __init__(
        self,
        routes: RouteTable,
        bridge: Bridge,
        readiness: Readiness,
        traffic: Traffic,
        settings: Settings,
        budget: BodyBudget,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._routes = routes
        self._bridge = bridge
        self._readiness = readiness
        self._traffic = traffic
        self._keep_alive_timeout = settings.keep_alive_timeout
        self._budget = budget
        self._proxies = ProxyHeadersMiddleware(_do_nothing, list(settings.trusted_proxies))
        self.sockets = SocketApp(routes, bridge, traffic)

    async def answer(self, exchange: HttpExchange) -> None:
        connection, path, task = exchange.connection, exchange.path, asyncio.current_task(self._loop)
        assert task is not None
        if connection.lost:
            return connection.tasks.discard(task)
        connection.task, caller = task, exchange.begin(self._budget)
        try:
            try:
                if b"x-forwarded-for" in caller.found or b"x-forwarded-proto" in caller.found:
                    await self._look_behind_proxy(exchange)
                if not await self._route(exchange):
                    await self._route_afresh(exchange)
            except Exception as error:
                await exchange.fail(explain(error, caller.request_id, path))
            except asyncio.CancelledError:
                if caller.cut is None or connection.lost:
                    raise
                await exchange.fail(explain(caller.cut, caller.request_id, path))
        except asyncio.CancelledError:
            if not connection.lost:
                raise
        finally:
            connection.tasks.discard(task)
            self._traffic.end(caller)
            exchange.release()
            caller.record("http", exchange.status, exchange.method, path, caller.client)

    async def _look_behind_proxy(self, exchange: HttpExchange) -> None:
        scope: Any = {"type": "http", "headers": exchange.headers}
        scope["client"], scope["scheme"] = exchange.client, exchange.scheme
        await self._proxies(scope, cast(Any, None), cast(Any, None))
        exchange.client, exchange.scheme = scope["client"], scope["scheme"]
        exchange.caller.client = exchange.client and exchange.client[0]

    async def _route_afresh(self, exchange: HttpExchange) -> None:
        await self._bridge.run(self._routes.refresh)
        if await self._route(exchange):
            return
        if self._routes.stamp is None:
            raise unavailable("this node has not yet learnt the routes")
        hint = ""
        served = self._routes.owner_of(exchange.path)
        if served is not None and served.exposure.methods:
            self._admit(exchange, served)
            paths = [path for path, each in self._routes.endpoints.items() if each.served is served]
            hint = f"; the endpoints here are {', '.join(paths)}"
        raise Failure(404, f"nothing is served at this path{hint}")

    async def _route(self, exchange: HttpExchange) -> bool:
        """Answer the request. Return False, without answering, if no known route has its path."""
        path = exchange.path
        if exchange.method == "OPTIONS" and await self._preflight(exchange):
            return True
        operation, key = self._routes.operation_at(path, exchange.raw_path)
        if operation is not None:
            self._admit(exchange, operation.served)
            _check_method(exchange, "POST")
            if key is not None:
                exchange.caller.use_key(key)
            await (self._stream if operation.message.stream else self._call)(exchange, operation)
        elif path in ("/-/healthz", "/-/ready"):
            _check_method(exchange, "GET", "HEAD")
            if path == "/-/ready":
                await self._check_ready(exchange)
            await exchange.reply(200, JSON, b'{"status":"ok"}')
        elif path.startswith("/-/") or (served := self._routes.owner_of(path)) is None:
            return False
        elif served.exposure.has_app:
            self._admit(exchange, served)
            await AppRequest(exchange, served).run()
        elif path == f"{served.prefix}/openapi.json":
            self._admit(exchange, served)
            _check_method(exchange, "GET", "HEAD")
            await exchange.reply(200, JSON, served.exposure.openapi.encode())
        else:
            return False
        return True

    def _admit(self, exchange: HttpExchange, served: Served) -> None:
        if served.exposure.cors_origins:
            add_cors_headers(exchange, served.exposure.cors_origins)
        exchange.caller.authorize(served)
        self._begin(exchange, served)

    def _begin(self, exchange: HttpExchange, served: Served) -> None:
        self._traffic.begin(exchange.caller, exchange.connection.task, monotonic())
        exchange.connection.patience = min(served.exposure.request_timeout, self._keep_alive_timeout)
        if exchange.connection.is_surplus or self._budget.is_full_of_replies:
            self._check_room(exchange)

    def _check_room(self, exchange: HttpExchange) -> None:
        if exchange.connection.is_surplus:
            raise unavailable("this node has too many connections")
        self._budget.make_room(monotonic())
        if self._budget.is_full_of_replies:
            raise unavailable("this node holds too many replies that are still being read")

    async def _check_ready(self, exchange: HttpExchange) -> None:
        self._traffic.note_probe(exchange.caller.client, monotonic())
        self._check_room(exchange)
        await self._bridge.run(self._readiness.wait_briefly)
        if (problem := self._readiness.problem()) is not None:
            raise unavailable(problem)

    async def _preflight(self, exchange: HttpExchange) -> bool:
        """Answer a browser's preflight, which has no token. Return False to route it like any request."""
        path = exchange.path
        operation, _ = self._routes.operation_at(path, exchange.raw_path)
        served = self._routes.owner_of(path) if operation is None else operation.served
        if served is None or path.startswith("/-/") or not is_preflight(exchange):
            return False
        exposure = served.exposure
        if not exposure.cors_origins and exposure.token_hash is None:
            return False
        if exposure.cors_origins or operation is not None or not exposure.has_app:
            await answer_preflight(exchange, exposure.cors_origins)
        else:
            exchange.caller.served = served
            self._begin(exchange, served)
            confine_preflight(exchange, served)
            await AppRequest(exchange, served).run()
        return True

    async def _call(self, exchange: HttpExchange, operation: Operation) -> None:
        served, caller = operation.served, exchange.caller
        exchange.limit_time(served.exposure.request_timeout)
        payload = await read_request(exchange)
        result = await self._bridge.call(served.target(caller.key), operation.message, payload)
        await exchange.reply(200, b"application/octet-stream" if operation.raw_reply else JSON, result)

    async def _stream(self, exchange: HttpExchange, operation: Operation) -> None:
        served, caller = operation.served, exchange.caller
        seconds = served.exposure.request_timeout
        exchange.limit_time(seconds)
        payload = await read_request(exchange)
        with self._bridge.open_stream(served.target(caller.key), operation.message, payload) as items:
            # Wait for the first item, so that an earlier failure can still get an error status.
            item = await anext(items, None)
            exchange.events = True
            exchange.start(200, _EVENT_HEADERS)
            while item is not None:
                exchange.limit_time(seconds)
                await exchange.write(item)
                item = await anext(items, None)
            await exchange.write(b"", is_last=True)


async def _do_nothing(*_: object) -> None:
    pass


def _check_method(exchange: HttpExchange, *allowed: str) -> None:
    if exchange.method not in allowed:
        raise Failure(405, f"use {allowed[0]} here", headers=[(b"allow", ", ".join(allowed).encode())])
