"""The gRPC server of the ingress. It runs on asyncio, and is imported only once a deployment needs it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from time import monotonic
from typing import Any, cast
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from actors.wire import Tls
from runtime.base._settings import Settings
from runtime.client.serving._handles import Handle
from runtime.ingress._admission import Caller
from runtime.ingress._bridge import Bridge, open_duplex
from runtime.ingress._failures import explain
from runtime.ingress._grpc_streams import Context, Relay
from runtime.ingress._readiness import Readiness
from runtime.ingress._routes import Operation, RouteTable
from runtime.ingress._traffic import Traffic
from runtime.ingress._trips import CLIENT_LEFT
from runtime.ingress._uvicorn import HANDSHAKE_SECONDS
from runtime.model.serving._protobuf import GRPC_ADVICE
from runtime.model.serving._request import RawHeaders, pack_request

_LARGEST_LIMIT = 2**31 - 1
_GRACE_SECONDS = 10**6  # Each deployment's `drain_timeout` is the real limit.
_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    409: StatusCode.ALREADY_EXISTS,
    413: StatusCode.RESOURCE_EXHAUSTED,
    416: StatusCode.OUT_OF_RANGE,
    422: StatusCode.INVALID_ARGUMENT,
    429: StatusCode.RESOURCE_EXHAUSTED,
    501: StatusCode.UNIMPLEMENTED,
    502: StatusCode.ABORTED,  # Not UNAVAILABLE, on which clients retry: the call may have run.
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
# Clients refuse a status whose metadata is over 8 KiB, and a character can take 12 bytes there.
_MAX_DETAILS = 500
_REFLECTION = [
    f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")
]


class GrpcServer(grpc.GenericRpcHandler):
    """grpcio cancels a handler's task when its client leaves or its deadline passes."""

    def __init__(
        self, routes: RouteTable, bridge: Bridge, readiness: Readiness, traffic: Traffic, settings: Settings
    ) -> None:
        self._routes = routes
        self._bridge = bridge
        self._readiness = readiness
        self._traffic = traffic
        self._proxies = ProxyHeadersMiddleware(cast(Any, None), list(settings.trusted_proxies)).trusted_hosts
        self._max_body_size = min(settings.max_body_size, _LARGEST_LIMIT)
        self._health = _Health(routes, bridge, readiness, traffic)

    async def start(self, address: str, tls: Tls | None = None) -> None:
        options = [
            ("grpc.so_reuseport", 1),
            ("grpc.max_receive_message_length", self._max_body_size),
            ("grpc.server_handshake_timeout_ms", HANDSHAKE_SECONDS * 1000),
        ]
        self._server = grpc.aio.server(handlers=[self._health.handler(), self], options=options)
        if tls is None:
            self._server.add_insecure_port(address)
        else:
            self._server.add_secure_port(address, _credentials(tls))
        await self._server.start()

    async def stop(self) -> None:
        """Accept nothing more, and let the calls in flight finish."""
        await self._server.stop(_GRACE_SECONDS)

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        operation = self._routes.rpcs.get(path := details.method)
        if operation is None:
            answer = self._reflect if path in _REFLECTION else partial(self._answer_unknown, path)
            return grpc.stream_stream_rpc_method_handler(answer)
        if operation.message.stream:
            if operation.served.exposure.grpc_methods[path].takes_stream:
                return grpc.stream_stream_rpc_method_handler(partial(self._relay, path, operation))
            return grpc.unary_stream_rpc_method_handler(partial(self._stream, path, operation))
        return grpc.unary_unary_rpc_method_handler(partial(self._call, path, operation))

    async def _answer_unknown(self, path: str, requests: object, context: Context) -> None:
        """Answer a method of any kind. On the wire, a single message is a stream of one."""
        await self._bridge.run(self._routes.refresh)
        if (operation := self._routes.rpcs.get(path)) is None:
            caller = self._caller_of(context)
            caller.record("grpc", 501, "POST", path, caller.client)
            await context.abort(StatusCode.UNIMPLEMENTED, "no deployment serves this method")
        elif operation.served.exposure.grpc_methods[path].takes_stream:
            await self._relay(path, operation, requests, context)
        elif not isinstance(body := await context.read(), bytes):
            await context.abort(StatusCode.INVALID_ARGUMENT, "the call has no message")
        elif operation.message.stream:
            await self._stream(path, operation, body, context)
        else:
            await context.write(await self._call(path, operation, body, context))

    async def _call(self, path: str, operation: Operation, body: bytes, context: Context) -> bytes:
        seconds = operation.served.exposure.request_timeout
        async with self._admit(path, operation, body, context) as (handle, payload), asyncio.timeout(seconds):
            return await self._bridge.call(handle, operation.message, payload)

    async def _stream(self, path: str, operation: Operation, body: bytes, context: Context) -> None:
        seconds = operation.served.exposure.request_timeout
        async with self._admit(path, operation, body, context) as (handle, payload):
            with self._bridge.open_stream(handle, operation.message, payload) as items:
                async with asyncio.timeout(seconds) as timeout:
                    async for item in items:
                        timeout.reschedule(asyncio.get_running_loop().time() + seconds)
                        await context.write(item)

    async def _relay(self, path: str, operation: Operation, requests: object, context: Context) -> None:
        seconds = operation.served.exposure.request_timeout
        async with self._admit(path, operation, b"", context) as (handle, payload):
            call = open_duplex(handle, operation.message, payload, lasting=True)
            await Relay(call, context, seconds).run()

    async def _reflect(self, requests: AsyncIterator[bytes], context: Context) -> None:
        """Describe the deployments that this client may call, until it leaves or the node stops."""
        try:
            from runtime.ingress._reflection import answer
        except ImportError:
            await context.abort(StatusCode.UNIMPLEMENTED, f"this node has no reflection: {GRPC_ADVICE}")
        metadata: Any = context.invocation_metadata() or ()
        authorization = dict(metadata).get("authorization", "").encode()

        async def keep_answering() -> None:
            async for request in requests:
                served = (each.served for each in self._routes.rpcs.values())
                exposures = {each.handle.label: each.exposure for each in served}
                allowed = {name: each for name, each in exposures.items() if each.admits(authorization)}
                await context.write(await answer(request, allowed))

        # Tools keep this stream open, and a server that stops would wait for it.
        stopping = self._bridge.run(self._routes.changes.wait_until, lambda: self._readiness.is_stopping)
        tasks = [asyncio.create_task(keep_answering()), asyncio.create_task(stopping)]
        try:
            await next(asyncio.as_completed(tasks))
        except DecodeError:
            await context.abort(StatusCode.INVALID_ARGUMENT, "the message is not a ServerReflectionRequest")
        finally:
            for task in tasks:
                task.cancel()

    @asynccontextmanager
    async def _admit(
        self, path: str, operation: Operation, body: bytes, context: Context
    ) -> AsyncIterator[tuple[Handle, bytes]]:
        """Authorize a call and give its target and payload. An error in the block becomes its status."""
        caller, status = self._caller_of(context), CLIENT_LEFT
        try:
            caller.authorize(operation.served)
            self._traffic.begin(caller, asyncio.current_task(), monotonic())
            payload = pack_request(caller.request_id, caller.headers, body, caller.client)
            try:
                yield operation.served.target(caller.key), payload
            except asyncio.CancelledError as cancelled:
                raise caller.cut or cancelled from None
            status = 200
        except grpc.aio.BaseError:
            raise  # The client has gone, which grpcio handles itself.
        except Exception as error:
            failure = explain(error, caller.request_id, path)
            status = failure.status
            fallback = StatusCode.FAILED_PRECONDITION if status < 500 else StatusCode.INTERNAL
            details = failure.message[:_MAX_DETAILS].encode(errors="backslashreplace").decode()
            await context.abort(_CODES.get(status, fallback), details)
        finally:
            self._traffic.end(caller)
            caller.record("grpc", status, "POST", path, caller.client)

    def _caller_of(self, context: Context) -> Caller:
        metadata: Any = context.invocation_metadata() or ()
        headers = [
            (name.encode(), value.encode() if isinstance(value, str) else value) for name, value in metadata
        ]
        caller = Caller(headers, self._client_of(context, headers))
        context.set_trailing_metadata((("x-request-id", caller.request_id),))
        return caller

    def _client_of(self, context: Context, headers: RawHeaders) -> str:
        peer = _peer_of(context)
        forwarded = b", ".join(value for name, value in headers if name == b"x-forwarded-for")
        if forwarded and peer in self._proxies:
            return self._proxies.get_trusted_client_address(forwarded.decode("latin-1"))[0] or peer
        return peer


def _peer_of(context: Context) -> str:
    """grpcio gives "ipv4:10.0.0.7:5000" or "ipv6:%5B::1%5D:5000"."""
    return unquote(context.peer().partition(":")[2].rpartition(":")[0]).strip("[]")


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    def latest() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([tls.key_and_chain()])

    return grpc.dynamic_ssl_server_credentials(latest(), latest)


class _Health:
    """The standard grpc.health.v1 service."""

    def __init__(self, routes: RouteTable, bridge: Bridge, readiness: Readiness, traffic: Traffic) -> None:
        self._routes = routes
        self._bridge = bridge
        self._readiness = readiness
        self._traffic = traffic

    def handler(self) -> grpc.GenericRpcHandler:
        codecs: tuple[Callable[..., Any], ...]
        codecs = HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *codecs),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *codecs),
        }
        return grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)

    async def _check(self, request: Any, context: Context) -> Any:
        self._traffic.note_probe(_peer_of(context), monotonic())
        await self._bridge.run(self._readiness.wait_briefly)
        if (status := self._status(request.service)) == "SERVICE_UNKNOWN":
            await context.abort(StatusCode.NOT_FOUND, "no deployment serves this service")
        return HealthCheckResponse(status=status)

    async def _watch(self, request: Any, context: Context) -> None:
        sent = None

        def has_changed() -> bool:
            return self._status(request.service) != sent or self._readiness.is_stopping

        # The stream must end when the server stops, or the server would wait for it.
        while sent != "NOT_SERVING" or not self._readiness.is_stopping:
            await self._bridge.run(self._routes.changes.wait_until, has_changed)
            if (status := self._status(request.service)) != sent:
                await context.write(HealthCheckResponse(status=(sent := status)))

    def _status(self, service: str) -> str:
        problem = self._readiness.problem()
        if not service or self._readiness.is_stopping:
            return "NOT_SERVING" if problem else "SERVING"
        operations = (each for path, each in self._routes.rpcs.items() if path.startswith(f"/{service}/"))
        if not (deployments := {each.served.handle.label for each in operations}):
            return "SERVICE_UNKNOWN"
        return "NOT_SERVING" if deployments & self._readiness.unserved else "SERVING"
