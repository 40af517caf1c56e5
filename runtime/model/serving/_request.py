"""A request from outside, as a handler sees it and as it travels from the ingress."""

from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar, Token
from functools import cached_property
from typing import Any, TypeAlias

import msgpack

from actors import EncodingError
from actors.wire import LARGE_BUFFER_BYTES, MultipartPayload, pack_tree
from runtime.base._public import public

# The ingress calls a replica's public methods by these names, which no method of a class can have.
HTTP_PREFIX = "http:"
GRPC_PREFIX = "grpc:"
APP_METHOD = "asgi:"

FORM_ADVICE = (
    "an endpoint takes no forms; send its arguments as JSON, or a file as the whole body, "
    "as `curl --data-binary @FILE` does"
)

RawHeaders: TypeAlias = Sequence[tuple[bytes, bytes]]


@public
class HTTPError(Exception):
    """Raise this in an endpoint to answer with a `status` from 400 to 599. The client sees `message`."""

    def __init__(self, status: int, message: str = "") -> None:
        if not isinstance(status, int) or not 400 <= status <= 599:
            raise ValueError(f"an HTTPError's status must be from 400 to 599, not {status!r}")
        super().__init__(int(status), str(message))
        self.status = int(status)
        self.message = str(message)

    def __str__(self) -> str:
        return f"{self.status} {self.message}".rstrip()


class BadBody(EncodingError):
    """A request's body cannot be decoded. Other encoding errors are the server's fault."""


class FormBody(BadBody):
    """A request's body is a form, where JSON is due."""


@public
class Request:
    """The HTTP or gRPC request that an actor is handling, as `current_request()` returns it."""

    _token: Token[Any]

    def __init__(
        self, id: str, headers: RawHeaders, client: str | None = None, is_grpc: bool = False
    ) -> None:
        self.id = id
        """The request's id, as in the reply's X-Request-Id header and in the log."""
        self.client = client
        """The client's IP address. Behind one of `trusted_proxies`, it comes from X-Forwarded-For."""
        self._raw_headers = headers
        self._is_grpc = is_grpc

    @cached_property
    def headers(self) -> Mapping[str, Any]:
        """The HTTP headers or gRPC metadata. Names ignore case, and repeated values are joined by commas.

        Each value is a `str`, except that of a gRPC key that ends in "-bin", which is `bytes` as in grpcio.
        """
        return _Headers(self._raw_headers, self._is_grpc)


class _Headers(Mapping[str, str | bytes]):
    def __init__(self, raw: RawHeaders, is_grpc: bool) -> None:
        repeats: dict[str, list[bytes]] = {}
        for name, value in raw:
            repeats.setdefault(header_text(name), []).append(value)
        self._values: dict[str, str | bytes] = {
            name: b",".join(values)
            if is_grpc and name.endswith("-bin")
            else ", ".join(map(header_text, values))
            for name, values in repeats.items()
        }

    def __getitem__(self, name: str) -> str | bytes:
        return self._values[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def header_text(raw: bytes) -> str:
    """Decode a header as UTF-8, which curl sends, or else as Latin-1, which browsers send."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("latin-1")


_current: ContextVar[Request | None] = ContextVar("current_request", default=None)


@public
def current_request() -> Request | None:
    """Return the HTTP or gRPC request being handled, or None in a call through a handle or in a batch."""
    return _current.get()


def enter_request(id: str, headers: RawHeaders, client: str | None = None, is_grpc: bool = False) -> None:
    request = Request(id, headers, client, is_grpc)
    request._token = _current.set(request)


def leave_request() -> None:
    if (request := _current.get()) is not None:
        _current.reset(request._token)


def pack_request(id: str, headers: RawHeaders, body: bytes, scope: object = None) -> bytes:
    """`scope` is an `Opening`'s fields for an app, and the client's address for any other method."""
    if len(body) >= LARGE_BUFFER_BYTES:
        return MultipartPayload(pack_tree((id, headers, None, scope)), [body])
    return pack_tree((id, headers, body, scope))


def unpack_request(data: bytes) -> tuple[str, RawHeaders, bytes, Any]:
    id, headers, body, scope = msgpack.unpackb(data, use_list=False)
    return id, headers, data.buffers[0] if type(data) is MultipartPayload else body, scope
