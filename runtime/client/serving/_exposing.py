"""Checking the options that make a deployment public, and describing its methods for the ingress."""

import importlib.util
import math
import re
from collections.abc import Sequence

from actors.wire import ActorInterface
from runtime.base._checks import is_number
from runtime.client.serving._openapi import describe_api
from runtime.model.serving._decorators import app_method, grpc_methods, public_methods, returns_bytes
from runtime.model.serving._exposure import DEFAULT_REQUEST_TIMEOUT, Exposure, PublicMethod, hash_token
from runtime.model.serving._protobuf import GRPC_ADVICE, files_of, find_rpc

_TOKEN = re.compile(r"[!-~]+")
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_ROUTE = re.compile(r"(/(?!\.+(/|$))[A-Za-z0-9_.~-]+)*/?")


def expose(
    interface: ActorInterface,
    route: str | None,
    grpc: bool = False,
    bearer_token: str | None = None,
    request_timeout: float = DEFAULT_REQUEST_TIMEOUT,
    version: str | None = None,
    cors_origins: Sequence[str] | None = None,
) -> Exposure | None:
    if bearer_token is not None and not (isinstance(bearer_token, str) and _TOKEN.fullmatch(bearer_token)):
        raise ValueError("a bearer token must be a string of printable ASCII, with no spaces and not empty")
    if not is_number(request_timeout) or not 0 < request_timeout < math.inf:
        raise ValueError(f"request_timeout must be a number of seconds above 0, not {request_timeout!r}")
    origins = _check_origins(cors_origins)
    if origins and route is None:
        raise ValueError("cors_origins applies to HTTP only; pass `route` too")
    if route is None and not grpc:
        if bearer_token is not None:
            raise ValueError("a bearer token guards HTTP and gRPC only; pass `route` or `grpc=True` too")
        return None
    names, has_app, openapi = [], False, ""
    if route is not None:
        route = _check_route(route)
        names, has_app = public_methods(interface), app_method(interface) is not None
        if not names and not has_app:
            raise ValueError(
                f"{interface.cls.__name__} has nothing to serve at {route}: "
                "mark its public methods @runtime.endpoint, or the one that returns its app @runtime.asgi"
            )
        if not has_app:
            openapi = describe_api(interface, route, version, guarded=bearer_token is not None)
    grpc_described, grpc_files = _expose_grpc(interface) if grpc else ({}, ())
    return Exposure(
        route,
        {name: _describe(interface, name) for name in names},
        has_app,
        openapi,
        grpc_described,
        None if bearer_token is None else hash_token(bearer_token.encode()),
        float(request_timeout),
        origins,
        interface.options.keyed,
        grpc_files,
    )


def _check_route(route: object) -> str:
    if not isinstance(route, str) or not route or not _ROUTE.fullmatch(route):
        raise ValueError(f"a route is a path such as '/embed', of letters, digits and _.~-, not {route!r}")
    if f"{route}/".startswith("/-/"):
        raise ValueError(f"paths under /- are the ingress's own; pick another route than {route!r}")
    return route.rstrip("/") or "/"


def _check_origins(given: object) -> tuple[str, ...]:
    entries = () if given is None else [given] if isinstance(given, str) else given
    if not isinstance(entries, list | tuple | set | frozenset):
        raise ValueError(f"cors_origins must be a list such as ['https://example.com'], not {given!r}")
    origins = {_check_origin(each.strip()) for entry in entries for each in str(entry).split(",")}
    return ("*",) if "*" in origins else tuple(sorted(origins))


def _check_origin(origin: str) -> str:
    """Return the origin as a browser writes it: in lower case, with no default port and no slash."""
    if origin == "*":
        return origin
    if (parts := _ORIGIN.fullmatch(origin.lower())) is None:
        raise ValueError(
            "each of cors_origins is a scheme, an ASCII host and perhaps a port, such as "
            f"'https://example.com' or 'http://localhost:3000', or else '*' alone; not {origin!r}"
        )
    scheme, host, port = parts.groups()
    return f"{scheme}://{host}" + ("" if port in (None, _DEFAULT_PORTS.get(scheme)) else f":{port}")


def _describe(interface: ActorInterface, name: str, takes_stream: bool = False) -> PublicMethod:
    handler = interface.handlers[name]
    raw_reply = returns_bytes(interface.signature(name))
    return PublicMethod(
        handler.stream or takes_stream, handler.idempotent, handler.shielded, raw_reply, takes_stream
    )


def _expose_grpc(interface: ActorInterface) -> tuple[dict[str, PublicMethod], tuple[bytes, ...]]:
    if not all(map(importlib.util.find_spec, ("grpc", "grpc_health"))):
        raise ModuleNotFoundError(GRPC_ADVICE)
    methods = grpc_methods(interface)
    if not methods:
        raise ValueError(
            f"{interface.cls.__name__} has nothing to serve over gRPC: mark its methods @runtime.grpc_method"
        )
    rpcs = {path: find_rpc(interface, name, path) for path, name in methods.items()}
    described = {path: _describe(interface, methods[path], rpc.takes_stream) for path, rpc in rpcs.items()}
    return described, files_of(rpc.file for rpc in rpcs.values())
