"""Takes an HTTP request to the ASGI app of a deployment, and writes the app's reply. It runs on asyncio."""

import asyncio
from contextlib import suppress
from contextvars import copy_context
from time import monotonic

import msgpack

from actors import wire
from runtime.client.serving._handles import PassThrough
from runtime.ingress._bridge import open_duplex
from runtime.ingress._exchange import HttpExchange
from runtime.ingress._failures import Failure, explain
from runtime.ingress._routes import Served
from runtime.model.serving._request import APP_METHOD, pack_request

APP_MESSAGE = wire.CallerMethod(APP_METHOD, PassThrough(), stream=True)

_SAFE_MESSAGE = wire.CallerMethod(APP_METHOD, PassThrough(), stream=True, idempotent=True)
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")  # HTTP itself says that these are safe to repeat.
_SMALL_BODY_BYTES = 1024 * 1024
_GATHER_SECONDS = 0.05
_BUFFER_BYTES = 64 * 1024
_NO_CHUNK = msgpack.packb((b"", True))


def leave_running(call: wire.DuplexCall, request_id: str, path: str) -> None:
    """Let the app go on alone, and log its error if it raises one."""
    context = copy_context()
    call.detach(lambda error: context.run(explain, error, request_id, path))


class AppRequest:
    """`request_timeout` limits the time without progress, which is a part of either body."""

    def __init__(self, exchange: HttpExchange, served: Served) -> None:
        self._exchange = exchange
        self._served = served
        self._seconds = served.exposure.request_timeout
        self._moved_at = monotonic()
        self._is_reading = self._is_writing = False
        self._is_apps_delay = False

    async def run(self) -> None:
        exchange = self._exchange
        caller, method = exchange.caller, exchange.method
        exchange.read_ahead = _BUFFER_BYTES  # The app may be in no hurry to read.
        exchange.connection.alarm.set(self._seconds, self._check_progress)
        body, more = await self._gather(is_safe := method in _SAFE_METHODS)
        scope = {
            "type": "http",
            "http_version": exchange.http_version,
            "scheme": exchange.scheme,
            "path": exchange.path,
            "raw_path": exchange.raw_path,
            "query_string": exchange.query_string,
            "client": exchange.client,
            "server": exchange.connection.server,
            "method": method,
            "root_path": self._served.prefix,
        }
        payload = pack_request(caller.request_id, caller.headers, body, (scope, more, self._seconds))
        call = open_duplex(
            self._served.target(caller.key), _SAFE_MESSAGE if is_safe else APP_MESSAGE, payload
        )
        upload = asyncio.create_task(self._upload(call)) if more else None
        del body, payload
        try:
            await self._relay(call)
        except BaseException as error:
            if self._is_apps_delay or not isinstance(error, asyncio.CancelledError):
                call.cancel()
            else:
                call.end_input()
            raise
        finally:
            if upload is not None:
                upload.cancel()
            leave_running(call, caller.request_id, exchange.path)

    async def _gather(self, is_safe: bool) -> tuple[bytes, bool]:
        """Read the body, if it is small and comes at once, so that it can travel with the request."""
        exchange, found = self._exchange, self._exchange.caller.found
        length = int(exchange.caller.length or 0)
        if not length and b"transfer-encoding" not in found:
            return b"", False
        exchange.check_size(length)
        # Reading would send "100 Continue", and it is for the app to decide on that.
        if length > _SMALL_BODY_BYTES or b"expect" in found:
            return b"", True
        if exchange.has_whole_body:
            return await exchange.read_body(), False
        body, more = bytearray(), True
        with suppress(TimeoutError):
            # A request can be sent again only if its whole body went with it.
            async with asyncio.timeout(None if is_safe else _GATHER_SECONDS):
                while more and len(body) <= _SMALL_BODY_BYTES:
                    chunk, more = await self._read()
                    body += chunk
        if len(body) > _BUFFER_BYTES:
            await exchange.hold_upload(len(body), len(body))
        return bytes(body), more

    async def _upload(self, call: wire.DuplexCall) -> None:
        more = True
        try:
            while more:
                await call.wait_until_wanted()
                chunk, more = await self._read()
                call.send_nowait(msgpack.packb((chunk, more)))
        except Failure as failure:
            self._exchange.interrupt(failure)

    async def _read(self) -> tuple[bytes, bool]:
        self._is_reading = True
        try:
            return await self._exchange.read_chunk()
        finally:
            self._is_reading, self._moved_at = False, monotonic()

    async def _relay(self, call: wire.DuplexCall) -> None:
        exchange = self._exchange
        status, headers = msgpack.unpackb(await _next_part(call), use_list=False)
        exchange.start(status, headers)
        # The head leaves with the first part of the body if that is here, and otherwise alone.
        part, more = call.receive_nowait() or _NO_CHUNK, True
        while more:
            self._is_writing, self._moved_at = False, monotonic()
            chunk, more = msgpack.unpackb(part or await _next_part(call))
            self._is_writing, part = True, b""
            await exchange.write(chunk, is_last=not more)

    def _check_progress(self) -> None:
        # While a write waits, the connection itself drops a client that has stopped reading.
        left = self._seconds if self._is_writing else self._moved_at + self._seconds - monotonic()
        if left > 0:
            self._exchange.connection.alarm.set(left, self._check_progress)
        elif self._is_reading:
            self._exchange.interrupt(Failure(408, "the rest of the body did not arrive"))
        else:
            self._is_apps_delay = True
            self._exchange.time_out()


async def _next_part(call: wire.DuplexCall) -> bytes:
    if (part := await call.receive()) is None:
        raise RuntimeError("the ASGI app was cancelled before it had completed its response")
    return part
