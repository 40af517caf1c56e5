"""One HTTP request and its reply, over ASGI."""

import asyncio
import io
import json
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from runtime.ingress._admission import CLIENT_LEFT, Caller
from runtime.ingress._failures import Failure, unavailable
from runtime.ingress._uvicorn import Connection
from runtime.model.serving._request import RawHeaders

Event: TypeAlias = dict[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Event]]
Send: TypeAlias = Callable[[Event], Awaitable[None]]

JSON = b"application/json"

_CUT_SECONDS = 5.0
_SMALL_BYTES = 64 * 1024


class BodyLimits:
    """The size limit of one body, and the room that is left for all the bodies that the ingress holds."""

    def __init__(self, each: int) -> None:
        self.each = each
        self.room = max(1024**3, 2 * each)


class HttpExchange:
    def __init__(self, scope: Event, receive: Receive, send: Send, limits: BodyLimits) -> None:
        self.scope = scope
        self.caller = Caller(scope["headers"])
        self.connection: Connection = scope["state"]["connection"]
        self.started = False
        self.status = CLIENT_LEFT
        self.events = False
        """Whether the reply is an endpoint's stream of server-sent events."""
        self._receive = receive
        self._send = send
        self._limits = limits
        self._held = 0

    async def read_body(self) -> bytes:
        self._check_size(int(self.caller.length or 0))
        # Unlike a list of chunks, this becomes `bytes` with no second copy of the whole.
        body = io.BytesIO()
        while True:
            event = await self._receive()
            body.write(chunk := event["body"])
            self._held += len(chunk)
            self._limits.room -= len(chunk)
            self._check_size(self._held)
            if self._limits.room < 0:
                raise unavailable("the server holds too many large requests")
            if not event["more_body"]:
                return body.getvalue()

    def release(self) -> None:
        self._limits.room += self._held
        if self.connection.task is asyncio.current_task():
            self.connection.task = None

    def start(self, status: int, headers: RawHeaders) -> Awaitable[None]:
        self.started = True
        self.status = status
        headers = [*headers, (b"x-request-id", self.caller.request_id.encode())]
        return self._send({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, body: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": body, "more_body": True})

    def finish(self, body: bytes = b"") -> Awaitable[None]:
        self.connection.task = None  # A client that disconnects from now on cancels nothing.
        return self._send({"type": "http.response.body", "body": body})

    async def reply(self, status: int, content_type: bytes, body: bytes, headers: RawHeaders = ()) -> None:
        self.connection.holds_next_write = 0 < len(body) < _SMALL_BYTES and self.scope["method"] != "HEAD"
        content = (b"content-type", content_type), (b"content-length", b"%d" % len(body))
        await self.start(status, [*content, (b"x-content-type-options", b"nosniff"), *headers])
        await self.finish(body)

    async def fail(self, failure: Failure) -> None:
        self.status = failure.status
        report = {"error": failure.message, "status": failure.status, "request_id": self.caller.request_id}
        if failure.field is not None:
            report["field"] = failure.field
        body = json.dumps(report).encode()
        if not self.started:
            await self.reply(failure.status, JSON, body, failure.headers)
        elif self.connection.task is asyncio.current_task():
            await self._cut(body)

    async def _cut(self, report: bytes) -> None:
        """Close without the last chunk, which every HTTP client takes for an error."""
        transport = self.connection.transport
        timer = asyncio.get_running_loop().call_later(_CUT_SECONDS, transport.abort)
        try:
            if self.events:
                await self.write(b"event: error\ndata: %b\n\n" % report)
            transport.close()
            await asyncio.Future()  # The loss of the connection cancels this.
        finally:
            timer.cancel()

    def _check_size(self, size: int) -> None:
        if size > self._limits.each:
            raise Failure(413, f"the body is over the limit of {self._limits.each:,} bytes")
