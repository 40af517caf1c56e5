"""CORS: the headers that let a web page from another origin call a route."""

from runtime.ingress._exchange import HttpExchange
from runtime.ingress._failures import Failure
from runtime.ingress._routes import Served
from runtime.model.serving._request import RawHeaders

_ALLOW_ORIGIN = b"access-control-allow-origin"
_ALLOW_CREDENTIALS = b"access-control-allow-credentials"
_EXPOSED = b"access-control-expose-headers", b"X-Request-Id, Retry-After, WWW-Authenticate"
_METHOD, _HEADERS = b"access-control-request-method", b"access-control-request-headers"
_STAND_IN_PATH = "/-/preflight"


def is_preflight(exchange: HttpExchange) -> bool:
    found = exchange.caller.found
    has_body = b"transfer-encoding" in found or int(found.get(b"content-length", 0))
    return exchange.method == "OPTIONS" and b"origin" in found and _METHOD in found and not has_body


def add_cors_headers(exchange: HttpExchange, origins: tuple[str, ...]) -> None:
    """Make the reply say whether the request's origin may read it, in place of what an app says of that."""
    added = _permission(exchange.headers, origins)
    added += [(b"vary", b"Origin"), _EXPOSED] if added else [(b"vary", b"Origin")]

    def add(status: int, headers: RawHeaders) -> tuple[int, RawHeaders]:
        kept = [each for each in headers if each[0] not in (_ALLOW_ORIGIN, _ALLOW_CREDENTIALS)]
        return status, kept + added

    exchange.edit_head = add


async def answer_preflight(exchange: HttpExchange, origins: tuple[str, ...]) -> None:
    if not (permission := _permission(exchange.headers, origins)):
        problem = "this origin may not call this route; add it to the deployment's cors_origins"
        raise Failure(403, problem, headers=[(b"vary", b"Origin")])
    found = dict(exchange.headers)
    headers = [
        *permission,
        (b"access-control-allow-methods", found[_METHOD]),
        (b"access-control-max-age", b"600"),
        (b"vary", b"Origin, Access-Control-Request-Method, Access-Control-Request-Headers"),
        (b"content-length", b"0"),
    ]
    if _HEADERS in found:
        headers.append((b"access-control-allow-headers", found[_HEADERS]))
    exchange.start(200, headers)
    await exchange.write(b"", is_last=True)


def confine_preflight(exchange: HttpExchange, served: Served) -> None:
    """Make a preflight, which never has a token, safe to show to the middleware of an app that needs one.

    A view may run for any method, as Django's do. So the app gets a path that has no view, and the client
    gets only the CORS headers of the reply.
    """
    path = served.prefix + _STAND_IN_PATH
    asked = [each for each in exchange.headers if each[0] in (b"host", b"origin") or _is_cors(each[0])]
    exchange.caller.headers, exchange.caller.key = asked, None
    exchange.path, exchange.raw_path, exchange.query_string = path, path.encode(), b""

    def keep_only_cors(status: int, headers: RawHeaders) -> tuple[int, RawHeaders]:
        if status < 500 and not any(_is_cors(name) for name, _ in headers):
            status = 403
        kept = [each for each in headers if _is_cors(each[0]) or each[0] in (b"vary", b"x-request-id")]
        return status, [*kept, (b"content-length", b"0")]

    exchange.edit_head, exchange.sends_body = keep_only_cors, False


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
