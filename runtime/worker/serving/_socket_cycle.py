"""One WebSocket of a replica's ASGI app. `receive` and `send` behave as uvicorn's do."""

import msgpack
import trio

from actors import wire
from runtime.model.serving._app_protocol import SERVICE_RESTART, Event, SocketActivity
from runtime.worker.serving._http_cycle import checked_headers
from runtime.worker.serving._refusals import RefusalWatch

_HANDSHAKE = ("websocket.accept", "websocket.close", "websocket.http.response.start")
_OPEN = ("websocket.send", "websocket.close")
_DENYING = ("websocket.http.response.body",)
_MAX_REASON_BYTES = 123


class ClientDisconnected(OSError):
    """ASGI has `send` raise an `OSError` when the socket is closed."""


class SocketCycle:
    """The handshake takes a turn, like a request. The open socket needs none, as it may wait for anything."""

    def __init__(self, duplex: wire.Duplex, seconds: float) -> None:
        self.refusal = RefusalWatch()
        self._duplex = duplex
        self._seconds = seconds
        self._activity = SocketActivity()
        self._is_connected = self._is_handling = self._is_dismissed = False
        self._expected: tuple[str, ...] = _HANDSHAKE
        self._disconnect: Event | None = None
        duplex.on_end = self._note_departure
        if duplex.input_ended:
            self._note_departure()

    async def receive(self) -> Event:
        if not self._is_connected:
            self._is_connected = True
            return {"type": "websocket.connect"}
        self._is_handling = False
        if item := await self._duplex.receive(unless=lambda: self._disconnect):
            event: Event = msgpack.unpackb(item)
            if event["type"] != "websocket.disconnect":
                self._is_handling = True
                self._activity.note_message(trio.current_time(), from_client=True)
                return event
            self._disconnect = event
        return self._disconnect or {"type": "websocket.disconnect", "code": 1006}

    async def send(self, event: Event) -> None:
        kind = event["type"]
        if self._expected and self._is_lost():
            raise ClientDisconnected("the WebSocket is closed")
        if kind not in self._expected:
            expected = " or ".join(self._expected) or "nothing after the WebSocket was closed"
            raise RuntimeError(f"expected {expected}, not {kind}")
        if kind == "websocket.send":
            await self._send_message(event.get("bytes"), event.get("text"))
        elif kind == "websocket.accept":
            headers = checked_headers(event.get("headers") or ())
            self._duplex.send_nowait(
                {"type": kind, "subprotocol": event.get("subprotocol"), "headers": headers}
            )
            self._expected = _OPEN
            self._duplex.leave_turns()
            self._duplex.park()
            await self._duplex.wait_for_room()
        elif kind == "websocket.close":
            self._close(event.get("code", 1000), event.get("reason") or "")
        elif kind == "websocket.http.response.start":
            headers = checked_headers(event.get("headers") or ())
            self._duplex.send_nowait({"type": kind, "status": int(event["status"]), "headers": headers})
            self._expected = _DENYING
        else:
            more = bool(event.get("more_body"))
            self._duplex.send_nowait({"type": kind, "body": event.get("body", b""), "more_body": more})
            if not more:
                self._note_closed({"code": 1006})
            await self._duplex.wait_for_room(unless=lambda: not more or self._is_lost())

    def end(self, error: Exception | None) -> None:
        """Call this when the app has returned, or has raised `error`."""
        if self._expected is _HANDSHAKE:
            self.refusal.raise_if_uncaught(error)
        if error is not None and not isinstance(error, ClientDisconnected):
            raise error
        if self._expected in (_HANDSHAKE, _DENYING) and not self._is_lost():
            raise RuntimeError("the ASGI app returned without accepting or refusing the WebSocket")

    def is_quiet(self, drain_began: float) -> bool:
        return not self._is_handling and self._activity.is_quiet(drain_began, trio.current_time())

    def dismiss(self, seconds: float) -> None:
        """Close an open socket because the replica is stopping, and give the app `seconds` to end."""
        if self._expected is not _OPEN or self._is_dismissed:
            return
        self._is_dismissed = True
        if not self._is_lost():
            self._close(SERVICE_RESTART, "")
            self._expected = _OPEN  # To the app, it is the client that has left.
        self._duplex.cancel_after(seconds, unless=bool)

    async def _send_message(self, data: bytes | None, text: str | None) -> None:
        if data is not None and isinstance(data, bytes | bytearray | memoryview):
            self._duplex.send_nowait({"type": "websocket.send", "bytes": data})
        elif data is None and isinstance(text, str):
            self._duplex.send_nowait({"type": "websocket.send", "text": text})
        elif data is not None or text is not None:
            raise TypeError("a WebSocket message must have bytes in `bytes`, or a string in `text`")
        self._activity.note_message(trio.current_time(), from_client=False)
        await self._duplex.wait_for_room(unless=self._is_lost)

    def _close(self, code: int, reason: str) -> None:
        is_open = self._expected is _OPEN
        is_valid = 3000 <= code < 5000 or (1000 <= code <= 1014 and code not in (1004, 1005, 1006))
        if is_open and (not is_valid or len(reason.encode()) > _MAX_REASON_BYTES):
            raise RuntimeError(f"a WebSocket cannot be closed with the code {code} and the reason {reason!r}")
        self._duplex.send_nowait({"type": "websocket.close", "code": int(code), "reason": reason})
        self._note_closed({"code": code, "reason": reason} if is_open else {"code": 1006})

    def _note_closed(self, how: Event) -> None:
        self._expected, self._disconnect = (), {"type": "websocket.disconnect", **how}
        self._duplex.leave_turns()
        self._duplex.notify()

    def _is_lost(self) -> bool:
        return self._duplex.input_ended or self._disconnect is not None

    def _note_departure(self) -> None:
        # Work that follows the app's own close has no time limit.
        self._duplex.cancel_after(self._seconds, unless=lambda: not self._expected)
