"""What the ingress and a replica send each other for an ASGI app, in one duplex call. Items are msgpack.

The call's payload is a packed request, whose last field is an `Opening`. The ingress ends its input when
the client has left.

| | To the replica | To the ingress |
|---|---|---|
| HTTP | `(chunk, more)`, for what is left of the body | `(status, headers)`, and then `(chunk, more)` |
| WebSocket | ASGI's events, after `websocket.connect` | ASGI's events |
"""

import math
from typing import Any, NamedTuple, TypeAlias

Event: TypeAlias = dict[str, Any]

SERVER_ERROR = 1011
SERVICE_RESTART = 1012
"""A WebSocket's close codes."""

_QUIET_SECONDS = 5.0


class Opening(NamedTuple):
    scope: Event
    more_body: bool
    request_timeout: float


class SocketActivity:
    """Decides whether a drain may close a WebSocket before its time is up."""

    def __init__(self) -> None:
        self._last_message = -math.inf
        self._is_owed_answer = False

    def note_message(self, now: float, *, from_client: bool) -> None:
        self._last_message, self._is_owed_answer = now, from_client

    def is_quiet(self, drain_began: float, now: float) -> bool:
        return not self._is_owed_answer and now - max(drain_began, self._last_message) >= _QUIET_SECONDS
