"""One HTTP request to a replica's ASGI app. `receive` and `send` behave as uvicorn's do."""

import re
from collections.abc import Iterable

import msgpack

from actors import wire
from runtime.model.serving._app_protocol import Event
from runtime.worker.serving._refusals import RefusalWatch

_PIECE_BYTES = 250 * 1024
_HEADER_NAME = re.compile(rb"[\w!#$%&'*+\-./?^`|~\x80-\xff]*")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


def checked_headers(given: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Check the headers here, so that the app gets the error and not the ingress."""
    headers = []
    for name, value in given:
        if not _HEADER_NAME.fullmatch(name) or _CONTROL_CHARACTER.search(value):
            raise RuntimeError(f"the header {name!r} has a character that HTTP does not allow")
        if (name := bytes(name).lower()) != b"x-request-id":  # The ingress adds that one.
            headers.append((name, value))
    return headers


class HttpCycle:
    def __init__(self, duplex: wire.Duplex, scope: Event, body: bytes, more: bool, seconds: float) -> None:
        self.refusal = RefusalWatch()
        self._duplex = duplex
        self._is_head = scope["method"] == "HEAD"
        self._first_chunk = body if body or not more else None
        self._more_body = more
        self._seconds = seconds
        self._bytes_due: int | None = None
        self._held_back: list[object] | None = None
        self._started = self._complete = False
        # Under uvicorn the app would have begun, and read the request, before this client left.
        self._left_early = duplex.input_ended
        duplex.on_end = self._note_departure
        if self._left_early:
            self._note_departure()

    async def receive(self) -> Event:
        duplex = self._duplex
        if self._first_chunk is not None and not self._complete and self._left_early == duplex.input_ended:
            chunk, self._first_chunk = self._first_chunk, None
            return {"type": "http.request", "body": chunk, "more_body": self._more_body}
        if item := await duplex.receive(unless=lambda: self._is_over() or not self._more_body):
            chunk, self._more_body = msgpack.unpackb(item)
            duplex.notify()
            return {"type": "http.request", "body": chunk, "more_body": self._more_body}
        await duplex.wait_until(self._is_over)
        return {"type": "http.disconnect"}

    async def send(self, event: Event) -> None:
        kind = event["type"]
        if self._duplex.input_ended:
            if kind == "http.response.body" and not event.get("more_body"):
                self._finish()
            else:
                await self._duplex.wait_for_room(unless=self._is_over)
        elif self._complete:
            raise RuntimeError(f"the app sent {kind} after its response was complete")
        elif kind != (expected := "http.response.body" if self._started else "http.response.start"):
            raise RuntimeError(f"expected {expected}, not {kind}")
        elif self._started:
            await self._send_body(event.get("body", b""), bool(event.get("more_body")))
        else:
            self._start(event["status"], checked_headers(event.get("headers", ())))

    def end(self, error: Exception | None) -> None:
        """Call this when the app has returned, or has raised `error`."""
        if not self._started or self._held_back is not None:
            self.refusal.raise_if_uncaught(error)
        self._release()
        if error is not None:
            raise error
        if not self._is_over():
            raise RuntimeError("the ASGI app returned without completing its response")

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        if not isinstance(status, int) or not 100 <= status <= 599:
            raise RuntimeError(f"a status must be a number from 100 to 599, not {status!r}")
        self._bytes_due = 0 if status in (204, 304) else None
        for name, value in headers:
            if name == b"content-length":
                self._bytes_due = int(value)
            elif name == b"transfer-encoding" and value.lower() == b"chunked":
                self._bytes_due = None
                break
        if status == 500 and self.refusal.is_being_handled():
            # Frameworks send their error page first, and only then show whether they meant to.
            self._held_back = []
        self._emit((int(status), headers))
        self._started = True

    async def _send_body(self, body: bytes | memoryview, more: bool) -> None:
        if isinstance(body, memoryview):
            body = body.tobytes()  # Its `len` counts items, which may be wider than a byte.
        if self._is_head:
            body = b""
        elif not isinstance(body, bytes | bytearray):
            raise TypeError(f"a response's body must be bytes, not {type(body).__name__}")
        elif self._bytes_due is not None:
            if len(body) > self._bytes_due:
                raise RuntimeError("the body is longer than its Content-Length, or its status allows none")
            self._bytes_due -= len(body)
        # Pieces keep the ingress's memory flat, and show it that a slow reader is making progress.
        rest = memoryview(body) if len(body) > _PIECE_BYTES else body
        while len(rest) > _PIECE_BYTES and not self._duplex.input_ended:
            await self._send_piece(rest[:_PIECE_BYTES])
            rest = rest[_PIECE_BYTES:]
        is_short = not more and not self._is_head and self._bytes_due
        if more or is_short:
            await self._send_piece(rest)
            if is_short:
                raise RuntimeError("the body is shorter than its Content-Length")
        else:
            self._emit((rest, False))
            self._finish()

    async def _send_piece(self, piece: bytes | memoryview) -> None:
        self._release()
        self._emit((piece, True))
        await self._duplex.wait_for_room(unless=self._is_over)

    def _emit(self, part: object) -> None:
        if self._held_back is not None:
            self._held_back.append(part)
        elif not self._duplex.input_ended:
            self._duplex.send_nowait(part)

    def _release(self) -> None:
        parts, self._held_back = self._held_back or (), None
        for part in parts:
            self._emit(part)

    def _finish(self) -> None:
        self._complete = True
        self._duplex.leave_turns()
        self._duplex.notify()

    def _is_over(self) -> bool:
        return self._complete or self._duplex.input_ended

    def _note_departure(self) -> None:
        # Work that follows a complete reply has no time limit.
        self._duplex.cancel_after(self._seconds, unless=lambda: self._complete)
