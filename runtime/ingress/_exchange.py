"""One HTTP request and its reply, over ASGI."""

import asyncio
import io
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, TypeAlias

from runtime.ingress._admission import Caller
from runtime.ingress._budget import STALLED_SECONDS, BodyBudget
from runtime.ingress._connections import Connection
from runtime.ingress._failures import Failure, unavailable
from runtime.ingress._trips import CLIENT_LEFT
from runtime.model.serving._request import RawHeaders

Event: TypeAlias = dict[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Event]]
Send: TypeAlias = Callable[[Event], Awaitable[None]]

JSON = b"application/json"

_CUT_SECONDS = 5.0
_SMALL_BYTES = 64 * 1024
_SLICE_BYTES = 256 * 1024


class HttpExchange:
    _is_charged = False
    """Whether the budget knows of this exchange. Small bodies, which are most, never reach it."""
    _waits_for_client = False
    _bytes_read = 0
    _expects_more = True

    def __init__(self, scope: Event, receive: Receive, send: Send, budget: BodyBudget) -> None:
        self.scope = scope
        client = scope["client"]
        self.caller = Caller(scope["headers"], client and client[0])
        self.connection: Connection = scope["state"]["connection"]
        self.started = False
        self.status = CLIENT_LEFT
        self.events = False
        """Whether the reply is an endpoint's stream of server-sent events."""
        self.send = send
        self._receive = receive
        self._budget = budget

    async def read_body(self) -> bytes:
        self.check_size(int(self.caller.length or 0))
        # Unlike a list of chunks, this becomes `bytes` with no second copy of the whole.
        body, charged = io.BytesIO(), 0
        while True:
            event = await self._receive()
            body.write(event["body"])
            size = body.tell()
            self.check_size(size)
            # A trickle of a few bytes is not progress.
            if size - charged >= _SMALL_BYTES:
                await self.hold_upload(size - charged, size)
                charged, self._waits_for_client, self.connection.moved_at = size, True, monotonic()
            if not event["more_body"]:
                self._waits_for_client = False
                return body.getvalue()

    async def read_chunk(self) -> tuple[bytes, bool]:
        """Return the next part of a body that is not kept whole, and whether there is more."""
        if self._is_charged and self._expects_more:
            self._waits_for_client, self.connection.moved_at = True, monotonic()
        event = await self._receive()
        if event["type"] == "http.disconnect":
            await asyncio.Future()  # The request is over, so this is about to be cancelled.
        self._waits_for_client, self._expects_more = False, event["more_body"]
        self._bytes_read += len(event["body"])
        self.check_size(self._bytes_read)
        return event["body"], event["more_body"]

    async def hold_upload(self, added: int, size: int) -> None:
        """Find room for `added` more bytes of a body that now has `size`, or raise a `Failure`."""
        self.check_size(size)
        self._is_charged, self._waits_for_client = True, False
        self._budget.add_upload(self, added)
        if not self._budget.make_room(monotonic()) and size >= _SMALL_BYTES:
            await asyncio.sleep(
                STALLED_SECONDS
            )  # By then it is clear whether the other clients have stalled.
            if not self._budget.make_room(monotonic()):
                self._budget.release(self)
                raise unavailable("the server holds too many large bodies")

    def stalled_since(self) -> float | None:
        return self.connection.moved_at if self._waits_for_client else None

    def drop(self) -> None:
        if self.started:
            self.connection.transport.abort()
        elif self.connection.task is not None:
            self.caller.cut = Failure(408, "the upload stalled while the server was short of memory")
            self.connection.task.cancel()

    def release(self) -> None:
        if self._is_charged:
            self._budget.release(self)
        if self.connection.task is asyncio.current_task():
            self.connection.task = None

    def start(self, status: int, headers: RawHeaders) -> Awaitable[None]:
        self.started = True
        self.status = status
        headers = [*headers, (b"x-request-id", self.caller.request_id.encode())]
        return self.send({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, body: bytes) -> Awaitable[None]:
        if len(body) > _SLICE_BYTES:
            return self._write_slices(body, self.write)
        return self.send({"type": "http.response.body", "body": body, "more_body": True})

    def finish(self, body: bytes = b"") -> Awaitable[None]:
        if len(body) > _SLICE_BYTES:
            return self._write_slices(body, self.finish)
        self.connection.task = None  # A client that disconnects from now on cancels nothing.
        return self.send({"type": "http.response.body", "body": body})

    async def _write_slices(self, body: bytes, write_last: Callable[[bytes], Awaitable[None]]) -> None:
        """Hand over a large body only as fast as the client reads, so that the budget knows what is held."""
        self._is_charged = self._waits_for_client = True
        self._budget.add_reply(self, len(body))
        self.connection.moved_at = monotonic()
        self._budget.make_room(monotonic())
        try:
            for start in range(0, len(body), _SLICE_BYTES):
                end = start + _SLICE_BYTES
                await (self.write if end < len(body) else write_last)(body[start:end])
                self.connection.moved_at = monotonic()
        finally:
            self._waits_for_client = False
            self._budget.release_reply(self)

    async def reply(self, status: int, content_type: bytes, body: bytes, headers: RawHeaders = ()) -> None:
        self.connection.holds_next_write = 0 < len(body) < _SMALL_BYTES and self.scope["method"] != "HEAD"
        content = (b"content-type", content_type), (b"content-length", b"%d" % len(body))
        await self.start(status, [*content, (b"x-content-type-options", b"nosniff"), *headers])
        await self.finish(body)

    async def fail(self, failure: Failure) -> None:
        self.status = failure.status
        body = failure.to_json(self.caller.request_id)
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

    def check_size(self, size: int) -> None:
        if size > self._budget.max_body_size:
            raise Failure(413, f"the body is over the limit of {self._budget.max_body_size:,} bytes")
