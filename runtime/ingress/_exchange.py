"""One HTTP request and its reply."""

import asyncio
import io
from collections.abc import Callable
from http.client import responses
from time import monotonic
from typing import TypeAlias
from urllib.parse import unquote

import httptools

from runtime.ingress._admission import Caller
from runtime.ingress._budget import STALLED_SECONDS, BodyBudget
from runtime.ingress._connections import Connection
from runtime.ingress._failures import Failure, timed_out, unavailable
from runtime.ingress._trips import CLIENT_LEFT
from runtime.model.serving._request import RawHeaders

HeadEditor: TypeAlias = Callable[[int, RawHeaders], tuple[int, RawHeaders]]

JSON = b"application/json"

_CUT_SECONDS = 5.0
_SMALL_BYTES = 64 * 1024
_SLICE_BYTES = 256 * 1024
_STATUS_LINES = {each: f"HTTP/1.1 {each} {responses.get(each, '')}".encode() for each in range(100, 600)}
_NO_SNIFFING = b"x-content-type-options", b"nosniff"


def format_head(first_line: bytes, headers: RawHeaders) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), b"\r\n"])


class HttpExchange:
    """The protocol makes it and feeds it the body. The rest is for the request's task, after `begin`."""

    caller: Caller
    started = False
    status = CLIENT_LEFT
    events = False
    """Whether the reply is an endpoint's stream of server-sent events."""
    edit_head: HeadEditor | None = None
    has_whole_body = False
    """Whether all of the request's body has arrived."""
    read_ahead = 1024 * 1024
    """How much of the body may wait for the task. A pause after every read would slow a large body."""
    _budget: BodyBudget
    _is_charged = False
    """Whether the budget knows of this exchange. Small bodies, which are most, never reach it."""
    _waits_for_client = False
    _bytes_read = _bytes_arrived = 0
    _arrival: asyncio.Future[None] | None = None
    _has_invited_body = False
    _head = b""
    _is_chunked = _is_complete = False

    def __init__(
        self,
        connection: Connection,
        method: str,
        url: bytes,
        http_version: str,
        headers: RawHeaders,
        keep_alive: bool,
        on_complete: Callable[[], None],
    ) -> None:
        parts = httptools.parse_url(url)
        self.raw_path, self.query_string = parts.path, parts.query or b""
        path = self.raw_path.decode("ascii")
        self.path = unquote(path) if "%" in path else path
        self.connection = connection
        self.method = method
        self.http_version = http_version
        self.headers = headers
        self.client, self.scheme = connection.client, connection.scheme
        self.keep_alive = keep_alive
        self.sends_body = method != "HEAD"
        self._on_complete = on_complete
        # Unlike a list of chunks, this becomes `bytes` with no second copy of the whole.
        self._body = io.BytesIO()

    def add_body(self, chunk: bytes) -> None:
        if not self._is_complete:
            self._bytes_arrived += self._body.write(chunk)
            if self._bytes_arrived - self._bytes_read > self.read_ahead:
                self.connection.stop_reading()
            self._wake_reader()

    def end_body(self) -> None:
        self.has_whole_body = True
        self._wake_reader()

    def begin(self, budget: BodyBudget) -> Caller:
        self._budget = budget
        self.caller = Caller(self.headers, self.client and self.client[0])
        return self.caller

    def limit_time(self, seconds: float) -> None:
        """Cancel the request with 504 after `seconds`, unless its connection's alarm is changed first."""
        self.connection.alarm.set(seconds, self.time_out)

    def time_out(self) -> None:
        self.interrupt(timed_out())

    def interrupt(self, failure: Failure) -> None:
        """Cancel the request's task, which then answers with `failure`."""
        if self.caller.cut is None and not self._is_complete and self.connection.task is not None:
            self.caller.cut = failure
            self.connection.task.cancel()

    async def read_body(self) -> bytes:
        self.check_size(int(self.caller.length or 0))
        charged = 0
        while True:
            if not self.has_whole_body:
                await self._wait_for_body()
            size, is_whole = self._note_read(), self.has_whole_body
            # A trickle of a few bytes is not progress.
            if size - charged >= _SMALL_BYTES:
                await self.hold_upload(size - charged, size)
                charged, self._waits_for_client, self.connection.moved_at = size, True, monotonic()
            if is_whole:
                self._waits_for_client = False
                return self._take()

    async def read_chunk(self) -> tuple[bytes, bool]:
        """Return the next part of a body that is not kept whole, and whether there is more."""
        if self._is_charged:
            self._waits_for_client, self.connection.moved_at = True, monotonic()
        await self._wait_for_body()
        self._waits_for_client = False
        self._note_read()
        return self._take(), not self.has_whole_body

    async def hold_upload(self, added: int, size: int) -> None:
        """Find room for `added` more bytes of a body that now has `size`, or raise a `Failure`."""
        self.check_size(size)
        self._is_charged, self._waits_for_client = True, False
        self._budget.add_upload(self, added)
        if not self._budget.make_room(monotonic()) and size >= _SMALL_BYTES:
            # By then it is clear whether the other clients have stalled.
            await asyncio.sleep(STALLED_SECONDS)
            if not self._budget.make_room(monotonic()):
                self._budget.release(self)
                raise unavailable("the server holds too many large bodies")

    def check_size(self, size: int) -> None:
        if size > self._budget.max_body_size:
            raise Failure(413, f"the body is over the limit of {self._budget.max_body_size:,} bytes")

    def stalled_since(self) -> float | None:
        return self.connection.moved_at if self._waits_for_client else None

    def drop(self) -> None:
        if self.started:
            self.connection.transport.abort()
        else:
            self.interrupt(Failure(408, "the upload stalled while the server was short of memory"))

    def release(self) -> None:
        """Call this when the request's task ends. A reply that is not complete ends its connection."""
        if self._is_charged:
            self._budget.release(self)
        if not self._is_complete:
            self.connection.task = None
            self.connection.close()

    def start(self, status: int, headers: RawHeaders) -> None:
        """Set the reply's head, which leaves with the next write. Names must be valid, and in lower case."""
        headers = [*headers, (b"x-request-id", self.caller.request_id.encode())]
        if self.edit_head is not None:
            status, headers = self.edit_head(status, headers)
        self.started, self.status = True, status
        found, headers = dict(headers), [*self.connection.server_state.default_headers, *headers]
        if b"connection" in found and b"close" in _options(headers, b"connection"):
            self.keep_alive = False
        elif not self.keep_alive:
            headers.append((b"connection", b"close"))
        if b"transfer-encoding" in found and found[b"transfer-encoding"].lower() == b"chunked":
            self._is_chunked = True
        elif b"content-length" not in found and self.method != "HEAD" and status not in (204, 304):
            self._is_chunked = True
            headers.append((b"transfer-encoding", b"chunked"))
        self._head = format_head(_STATUS_LINES[status], headers)

    async def write(self, body: bytes, *, is_last: bool = False) -> None:
        if len(body) > _SLICE_BYTES:
            return await self._write_slices(body, is_last)
        connection = self.connection
        if connection.room is not None:
            await connection.room.wait()
        if not self.sends_body:
            body = b""
        elif self._is_chunked:
            body = (body and b"%x\r\n%b\r\n" % (len(body), body)) + (b"0\r\n\r\n" if is_last else b"")
        if not connection.is_closing():
            connection.write(self._head + body)
        self._head = b""
        if is_last:
            # A client that disconnects from now on cancels nothing.
            self._is_complete, connection.task = True, None
            self._body.close()
            if not self.keep_alive:
                connection.close()
            self._on_complete()
        return None

    async def reply(self, status: int, content_type: bytes, body: bytes, headers: RawHeaders = ()) -> None:
        self.connection.alarm.clear()
        length = b"content-length", b"%d" % len(body)
        self.start(status, [(b"content-type", content_type), length, _NO_SNIFFING, *headers])
        await self.write(body, is_last=True)

    async def fail(self, failure: Failure) -> None:
        self.status = failure.status
        body = failure.to_json(self.caller.request_id)
        if not self.started:
            await self.reply(failure.status, JSON, body, failure.headers)
        elif not self._is_complete:
            await self._cut(body)

    def _wake_reader(self) -> None:
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    async def _wait_for_body(self) -> None:
        self._invite_body()
        while self._bytes_read == self._bytes_arrived and not self.has_whole_body:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival

    def _invite_body(self) -> None:
        if b"expect" in self.caller.found and not self._has_invited_body:
            self._has_invited_body = True
            is_due = not self.started and not self.connection.is_closing()
            if is_due and b"100-continue" in _options(self.headers, b"expect"):
                self.connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _note_read(self) -> int:
        """Check the size of the body so far, and make way for more."""
        self._bytes_read = size = self._bytes_arrived
        self.check_size(size)
        self.connection.go_on_reading()
        return size

    def _take(self) -> bytes:
        body, self._body = self._body, io.BytesIO()
        return body.getvalue()

    async def _write_slices(self, body: bytes, is_last: bool) -> None:
        """Hand over a large body only as fast as the client reads, so that the budget knows what is held."""
        self._is_charged = self._waits_for_client = True
        self._budget.add_reply(self, len(body))
        self.connection.moved_at = monotonic()
        self._budget.make_room(monotonic())
        try:
            for start in range(0, len(body), _SLICE_BYTES):
                end = start + _SLICE_BYTES
                await self.write(body[start:end], is_last=is_last and end >= len(body))
                self.connection.moved_at = monotonic()
        finally:
            self._waits_for_client = False
            self._budget.release_reply(self)

    async def _cut(self, report: bytes) -> None:
        """Close without the last chunk, which every HTTP client takes for an error."""
        transport = self.connection.transport
        self.connection.alarm.set(_CUT_SECONDS, transport.abort)
        if self.events:
            await self.write(b"event: error\ndata: %b\n\n" % report)
        transport.close()
        await asyncio.Future()  # The loss of the connection cancels this.


def _options(headers: RawHeaders, name: bytes) -> list[bytes]:
    """Return the items of a header whose value is a list."""
    listed = b",".join(value for each, value in headers if each == name)
    return [each.strip() for each in listed.lower().split(b",")]
