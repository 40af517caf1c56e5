"""One HTTP/1.1 connection to the dashboard, through h11."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

import h11
import trio

from actors.basics import dataclass
from runtime.head.dashboard._auth import Request

_REQUEST_SECONDS = 10.0
"""The time allowed for a whole request to arrive. It is also how long an idle connection is kept."""
_SEND_SECONDS = 30.0

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src {}; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "no-referrer"),
    ("Cache-Control", "no-store"),
]


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()
    image_sources: tuple[str, ...] = ()
    """The other origins from which this page may load images."""
    is_public: bool = False
    """Whether the pages of other origins may load it."""


async def serve_connection(
    stream: trio.abc.Stream, scheme: str, local_address: str, answer: Callable[[Request], Awaitable[Response]]
) -> None:
    connection = h11.Connection(h11.SERVER)
    while True:
        try:
            with trio.fail_after(_REQUEST_SECONDS):
                event = await _next_event(connection, stream)
                if not isinstance(event, h11.Request):
                    return
                # Nothing here takes a body. One that is sent all the same is read and dropped.
                while isinstance(await _next_event(connection, stream), h11.Data):
                    pass
        except h11.RemoteProtocolError as error:
            response, with_body = Response(error.error_status_hint, b"This is not valid HTTP.\n"), True
        else:
            headers: dict[str, str] = {}
            for name, value in ((name.decode(), value.decode("latin-1")) for name, value in event.headers):
                headers[name] = f"{headers[name]}, {value}" if name in headers else value
            request = Request(event.method.decode(), event.target.decode(), headers, scheme, local_address)
            response, with_body = await answer(request), request.method != "HEAD"
        with trio.fail_after(_SEND_SECONDS):
            await stream.send_all(_encode(connection, response, with_body))
        if connection.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return
        connection.start_next_cycle()


async def _next_event(connection: h11.Connection, stream: trio.abc.Stream) -> object:
    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(bytes(await stream.receive_some()))
    return event


def _encode(connection: h11.Connection, response: Response, with_body: bool) -> bytes:
    headers = [("Content-Type", response.content_type), ("Content-Length", str(len(response.body)))]
    headers += [
        ("Content-Security-Policy", _POLICY.format(" ".join(["'self'", *response.image_sources]))),
        ("Cross-Origin-Resource-Policy", "cross-origin" if response.is_public else "same-origin"),
        *_HEADERS,
        *response.headers,
    ]
    reason = HTTPStatus(response.status).phrase
    data = connection.send(h11.Response(status_code=response.status, headers=headers, reason=reason))
    try:
        if with_body:
            data += connection.send(h11.Data(response.body))
        return data + connection.send(h11.EndOfMessage())
    except h11.LocalProtocolError:
        # A HEAD request failed half-way, so h11 expects a body. The connection is about to close.
        return data
