"""CORS: the headers that let a web page from another origin call a route."""

from collections.abc import Awaitable

from runtime.ingress._exchange import Event, HttpExchange
from runtime.ingress._failures import Failure
from runtime.ingress._routes import Served
from runtime.model.serving._request import RawHeaders

_ALLOW_ORIGIN = b"access-control-allow-origin"
_ALLOW_CREDENTIALS = b"access-control-allow-credentials"
_EXPOSED = b"access-control-expose-headers", b"X-Request-Id, Retry-After, WWW-Authenticate"
_METHOD, _HEADERS = b"access-control-request-method", b"access-control-request-headers"
_STAND_IN_PATH = "/-/preflight"


def is_preflight(scope: Event) -> bool:
    found = dict(scope["headers"])
    has_body = b"transfer-encoding" in found or int(found.get(b"content-length", 0))
    return scope["method"] == "OPTIONS" and b"origin" in found and _METHOD in found and not has_body


def add_cors_headers(exchange: HttpExchange, origins: tuple[str, ...]) -> None:
    """Make the reply say whether the request's origin may read it, in place of what an app says of that."""
    added = _permission(exchange.scope["headers"], origins)
    added += [(b"vary", b"Origin"), _EXPOSED] if added else [(b"vary", b"Origin")]
    send = exchange.send

    def send_with_headers(event: Event) -> Awaitable[None]:
        if event["type"] == "http.response.start":
            kept = [
                each
                for each in event["headers"]
                if each[0].lower() not in (_ALLOW_ORIGIN, _ALLOW_CREDENTIALS)
            ]
            event["headers"] = kept + added
        return send(event)

    exchange.send = send_with_headers


async def answer_preflight(exchange: HttpExchange, origins: tuple[str, ...]) -> None:
    if not (permission := _permission(exchange.scope["headers"], origins)):
        problem = "this origin may not call this route; add it to the deployment's cors_origins"
        raise Failure(403, problem, headers=[(b"vary", b"Origin")])
    found = dict(exchange.scope["headers"])
    headers = [
        *permission,
        (b"access-control-allow-methods", found[_METHOD]),
        (b"access-control-max-age", b"600"),
        (b"vary", b"Origin, Access-Control-Request-Method, Access-Control-Request-Headers"),
        (b"content-length", b"0"),
    ]
    if _HEADERS in found:
        headers.append((b"access-control-allow-headers", found[_HEADERS]))
    await exchange.start(200, headers)
    await exchange.finish()


def confine_preflight(exchange: HttpExchange, served: Served) -> None:
    """Make a preflight, which never has a token, safe to show to the middleware of an app that needs one.

    A view may run for any method, as Django's do. So the app gets a path that has no view, and the client
    gets only the CORS headers of the reply.
    """
    path, send = served.prefix + _STAND_IN_PATH, exchange.send
    asked = [
        each for each in exchange.scope["headers"] if each[0] in (b"host", b"origin") or _is_cors(each[0])
    ]
    exchange.caller.headers, exchange.caller.key = asked, None
    exchange.scope = exchange.scope | {"path": path, "raw_path": path.encode(), "query_string": b""}

    def send_only_cors(event: Event) -> Awaitable[None]:
        if event["type"] != "http.response.start":
            return send(event | {"body": b""})
        if event["status"] < 500 and not any(_is_cors(name) for name, _ in event["headers"]):
            exchange.status = 403
        kept = [
            (name, value)
            for name, value in event["headers"]
            if _is_cors(name) or name.lower() in (b"vary", b"x-request-id")
        ]
        return send(event | {"status": exchange.status, "headers": [*kept, (b"content-length", b"0")]})

    exchange.send = send_only_cors


def _is_cors(name: bytes) -> bool:
    return name.lower().startswith(b"access-control-")


def _permission(request: RawHeaders, origins: tuple[str, ...]) -> list[tuple[bytes, bytes]]:
    """Only an origin that is named may send cookies."""
    if (origin := dict(request).get(b"origin")) is None:
        return []
    if origins == ("*",):
        return [(_ALLOW_ORIGIN, b"*")]
    is_named = origin.decode("latin-1") in origins
    return [(_ALLOW_ORIGIN, origin), (_ALLOW_CREDENTIALS, b"true")] if is_named else []
